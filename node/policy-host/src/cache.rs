//! Compiled policies: made in a child process, cached on disk, and mapped from there.
//!
//! Compiling a large module takes hundreds of megabytes, which the daemon would never give back.

use std::{
    collections::{BTreeSet, HashMap},
    hash::{DefaultHasher, Hash, Hasher},
    io::{Read, Write},
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::{Output, Stdio},
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use mesh_core::{ids::Digest, text};
use mesh_os::{
    data_dir::{delete_unused, write_durably},
    this_program,
};
use nix::sys::resource::{Resource, setrlimit};
use parking_lot::Mutex;
use tokio::{
    io::AsyncWriteExt,
    sync::{OnceCell, Semaphore},
};
use wasmtime::Engine;

use crate::{program, program::Program, sandbox};

/// CPU time, not wall time, so that a busy host accepts the same modules as an idle one.
const COMPILE_SECONDS: u64 = 300;
const COMPILE_MEMORY_BYTES: u64 = 4 << 30;
/// The compiler's exit status when the module is at fault.
const BAD_MODULE: u8 = 3;

macro_rules! shipped {
    ($($name:literal),+ $(,)?) => {
        &[$(($name, include_bytes!(concat!("../../../policies/built/", $name, ".wasm")))),+]
    };
}

const SHIPPED: &[(&str, &[u8])] = shipped![
    "builtin",
    "autoscale",
    "pack",
    "regression-guard",
    "restricted",
    "canary",
    "deploy-window",
    "protect",
    "quorum-guard",
    "rules",
    "approval",
];

/// The module of a policy that ships in the binary.
pub fn shipped(name: &str) -> Option<&'static [u8]> {
    SHIPPED.iter().find(|(shipped, _)| *shipped == name).map(|(_, wasm)| *wasm)
}

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    /// The module is at fault, so every node would fail in the same way.
    #[error("{0}")]
    Unusable(String),
    /// This node is at fault, so a retry may succeed.
    #[error("{0:#}")]
    Unavailable(#[from] anyhow::Error),
}

type Loaded = Result<Arc<Program>, String>;

pub struct Cache {
    engine: Engine,
    directory: PathBuf,
    /// Identifies the wasmtime version and the CPU, which machine code is specific to.
    compatibility: u64,
    programs: Mutex<HashMap<Digest, Arc<OnceCell<Loaded>>>>,
    /// Each is computed on first use, so that an unused module is never even paged in.
    shipped: HashMap<&'static str, OnceLock<Digest>>,
    compilers: Semaphore,
}

impl Cache {
    pub fn new(directory: PathBuf) -> Result<Self> {
        let engine = sandbox::engine()?;
        let mut hasher = DefaultHasher::new();
        engine.precompile_compatibility_hash().hash(&mut hasher);
        let shipped = SHIPPED.iter().map(|(name, _)| (*name, OnceLock::new())).collect();
        Ok(Self {
            compatibility: hasher.finish(),
            engine,
            directory,
            programs: Mutex::default(),
            shipped,
            compilers: Semaphore::new(2),
        })
    }

    pub fn shipped_digest(&self, name: &str) -> Option<Digest> {
        let (digest, wasm) = self.shipped.get(name).zip(shipped(name))?;
        Some(*digest.get_or_init(|| Digest::of(wasm)))
    }

    fn shipped_in_use(&self) -> impl Iterator<Item = &Digest> {
        self.shipped.values().filter_map(OnceLock::get)
    }

    pub async fn shipped(&self, name: &str) -> Result<Arc<Program>, LoadError> {
        let found = self.shipped_digest(name).zip(shipped(name));
        let (digest, wasm) =
            found.ok_or_else(|| LoadError::Unusable(format!("there is no policy `{name}`")))?;
        self.get(digest, async { Ok(wasm.to_vec()) }).await
    }

    /// The modules that someone is waiting for, because they are being fetched or compiled.
    pub fn awaited(&self) -> Vec<Digest> {
        let programs = self.programs.lock();
        let awaited =
            programs.iter().filter(|(_, it)| !it.initialized() && Arc::strong_count(it) > 1);
        awaited.map(|(digest, _)| *digest).collect()
    }

    /// Never compiles or waits.
    pub fn loaded(&self, digest: Digest) -> Option<Arc<Program>> {
        self.programs.lock().get(&digest)?.get()?.clone().ok()
    }

    /// `wasm` is awaited only if the module is not in the cache.
    pub async fn get(
        &self,
        digest: Digest,
        wasm: impl Future<Output = Result<Vec<u8>>>,
    ) -> Result<Arc<Program>, LoadError> {
        let cell = self.programs.lock().entry(digest).or_default().clone();
        // A broken module is remembered. A fault of this node is not, so that it is retried.
        let loaded = cell.get_or_try_init(async || match self.load(digest, wasm).await {
            Ok(program) => Ok(Ok(Arc::new(program))),
            Err(LoadError::Unusable(why)) => Ok(Err(why)),
            Err(unavailable) => Err(unavailable),
        });
        loaded.await?.clone().map_err(LoadError::Unusable)
    }

    async fn load(
        &self,
        digest: Digest,
        wasm: impl Future<Output = Result<Vec<u8>>>,
    ) -> Result<Program, LoadError> {
        let path = self.path(digest);
        if let Ok(program) = Program::load(&self.engine, &path) {
            return Ok(program);
        }
        let wasm = wasm.await?;
        // A shipped policy is small, and must not queue behind a user's.
        let is_shipped = self.shipped_in_use().any(|it| *it == digest);
        let _permit = if is_shipped { None } else { self.compilers.acquire().await.ok() };
        compile_in_child(&wasm, &path).await?;
        Program::load(&self.engine, &path).map_err(|why| LoadError::Unusable(format!("{why:#}")))
    }

    /// Compiles into the cache without a child process, for programs other than `meshnode`.
    pub fn compile_here(&self, wasm: &[u8]) -> Result<()> {
        Ok(write_durably(&self.path(Digest::of(wasm)), &program::compile(&self.engine, wasm)?)?)
    }

    fn path(&self, digest: Digest) -> PathBuf {
        self.directory.join(format!("{}-{:016x}", digest.hex(), self.compatibility))
    }

    /// Deletes users' modules that are not in `wanted`, and whatever other versions compiled.
    pub fn retain(&self, wanted: &BTreeSet<Digest>) {
        let wanted: BTreeSet<_> = wanted.iter().chain(self.shipped_in_use()).copied().collect();
        self.programs.lock().retain(|digest, _| wanted.contains(digest));
        delete_unused(&self.directory, &wanted.into_iter().map(|it| self.path(it)).collect());
    }
}

async fn compile_in_child(wasm: &[u8], output: &Path) -> Result<(), LoadError> {
    let run = async {
        let mut command = tokio::process::Command::from(this_program::command());
        command.arg("compile-policy").arg(output).env_clear().kill_on_drop(true);
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
        let mut child = command.spawn()?;
        child.stdin.take().context("the compiler has no stdin")?.write_all(wasm).await?;
        anyhow::Ok(child.wait_with_output().await?)
    };
    let Output { status, stderr, .. } = run.await.context("cannot run the policy compiler")?;
    let message = text::clip(String::from_utf8_lossy(&stderr).trim(), 2048);
    match (status.code(), status.signal()) {
        (Some(0), _) => Ok(()),
        (Some(code), _) if code == i32::from(BAD_MODULE) => Err(LoadError::Unusable(message)),
        (_, Some(nix::libc::SIGXCPU | nix::libc::SIGABRT)) => Err(LoadError::Unusable(format!(
            "compiling the module needs more than {} of CPU time or {} GiB of memory",
            text::duration(Duration::from_secs(COMPILE_SECONDS)),
            COMPILE_MEMORY_BYTES >> 30
        ))),
        _ => Err(anyhow!("the policy compiler failed ({status}): {message}").into()),
    }
}

/// The child process: reads a module from standard input, and writes machine code to `output`.
pub fn compiler_main(output: &Path) -> Result<u8> {
    this_program::name_process(c"meshnode-wasm");
    #[cfg(target_os = "linux")]
    let _ = nix::sys::prctl::set_pdeathsig(nix::sys::signal::Signal::SIGKILL);
    // These fail if lower limits are already in force, which is fine.
    let _ = setrlimit(Resource::RLIMIT_CPU, COMPILE_SECONDS, COMPILE_SECONDS + 1);
    let _ = setrlimit(Resource::RLIMIT_DATA, COMPILE_MEMORY_BYTES, COMPILE_MEMORY_BYTES);
    let _ = setrlimit(Resource::RLIMIT_CORE, 0, 0);
    let mut wasm = Vec::new();
    std::io::stdin().read_to_end(&mut wasm)?;
    match program::compile(&sandbox::engine()?, &wasm) {
        Ok(code) => write_durably(output, &code)
            .map(|()| 0)
            .with_context(|| format!("cannot write {}", output.display())),
        Err(error) => Ok(write!(std::io::stderr(), "{error:#}").map(|()| BAD_MODULE)?),
    }
}
