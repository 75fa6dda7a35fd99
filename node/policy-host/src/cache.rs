//! Compiled policies: made in a child process, cached on disk, and mapped from there.
//!
//! Compiling a large module takes seconds and hundreds of megabytes, which a daemon would keep.

use std::{
    collections::{BTreeSet, HashMap},
    hash::{DefaultHasher, Hash, Hasher},
    io::{Read, Write},
    path::{Path, PathBuf},
    process::Stdio,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use mesh_core::{ids::Digest, policy::BUILT_IN, text};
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

/// In processor time, so that a busy host refuses no module that an idle one accepted.
const COMPILE_SECONDS: u64 = 300;
const COMPILE_MEMORY_BYTES: u64 = 4 << 30;
/// How the compiler says that the fault is the module's.
const BAD_MODULE: u8 = 3;

const SHIPPED: &[(&str, &[u8])] = &[
    (BUILT_IN, include_bytes!("../../../policies/built/builtin.wasm")),
    ("autoscale", include_bytes!("../../../policies/built/autoscale.wasm")),
    ("pack", include_bytes!("../../../policies/built/pack.wasm")),
    ("regression-guard", include_bytes!("../../../policies/built/regression-guard.wasm")),
    ("restricted", include_bytes!("../../../policies/built/restricted.wasm")),
    ("canary", include_bytes!("../../../policies/built/canary.wasm")),
    ("deploy-window", include_bytes!("../../../policies/built/deploy-window.wasm")),
    ("protect", include_bytes!("../../../policies/built/protect.wasm")),
    ("quorum-guard", include_bytes!("../../../policies/built/quorum-guard.wasm")),
];

/// A policy inside the binary.
pub fn shipped(name: &str) -> Option<&'static [u8]> {
    SHIPPED.iter().find(|(shipped, _)| *shipped == name).map(|(_, wasm)| *wasm)
}

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    /// The module's own fault, and the same on every node.
    #[error("{0}")]
    Unusable(String),
    /// This node's trouble, which may pass.
    #[error("{0:#}")]
    Unavailable(#[from] anyhow::Error),
}

type Loaded = Result<Arc<Program>, String>;

pub struct Cache {
    engine: Engine,
    directory: PathBuf,
    /// Machine code suits one version of wasmtime, and one kind of processor.
    compatibility: u64,
    programs: Mutex<HashMap<Digest, Arc<OnceCell<Loaded>>>>,
    shipped: HashMap<&'static str, Digest>,
    compilers: Semaphore,
}

impl Cache {
    pub fn new(directory: PathBuf) -> Result<Self> {
        let engine = sandbox::engine()?;
        let mut hasher = DefaultHasher::new();
        engine.precompile_compatibility_hash().hash(&mut hasher);
        let shipped = SHIPPED.iter().map(|(name, wasm)| (*name, Digest::of(wasm))).collect();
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
        self.shipped.get(name).copied()
    }

    pub async fn shipped(&self, name: &str) -> Result<Arc<Program>, LoadError> {
        let found = self.shipped_digest(name).zip(shipped(name));
        let (digest, wasm) =
            found.ok_or_else(|| LoadError::Unusable(format!("there is no policy `{name}`")))?;
        self.get(digest, async { Ok(wasm.to_vec()) }).await
    }

    /// `wasm` is awaited only if it has yet to be compiled.
    pub async fn get(
        &self,
        digest: Digest,
        wasm: impl Future<Output = Result<Vec<u8>>>,
    ) -> Result<Arc<Program>, LoadError> {
        let cell = self.programs.lock().entry(digest).or_default().clone();
        let loaded = cell.get_or_try_init(async || {
            let path = self.path(digest);
            if let Ok(program) = Program::load(&self.engine, &path) {
                return anyhow::Ok(Ok(Arc::new(program)));
            }
            let wasm = wasm.await?;
            // A shipped policy is small, and must not queue behind a user's.
            let _permit = if self.shipped.values().any(|it| *it == digest) {
                None
            } else {
                Some(self.compilers.acquire().await?)
            };
            let compiled = compile_in_child(&wasm, &path).await?;
            Ok(compiled.and_then(|()| {
                Program::load(&self.engine, &path)
                    .map(Arc::new)
                    .map_err(|error| format!("{error:#}"))
            }))
        });
        loaded.await?.clone().map_err(LoadError::Unusable)
    }

    /// For a caller that can start no process. A later [`Self::get`] finds it compiled.
    pub fn compile_here(&self, wasm: &[u8]) -> Result<()> {
        Ok(write_durably(&self.path(Digest::of(wasm)), &program::compile(&self.engine, wasm)?)?)
    }

    fn path(&self, digest: Digest) -> PathBuf {
        self.directory.join(format!("{}-{:016x}", digest.hex(), self.compatibility))
    }

    /// Forgets every user's module but those in `wanted`, and all that other versions compiled.
    pub fn retain(&self, wanted: &BTreeSet<Digest>) {
        let wanted: BTreeSet<_> = wanted.iter().chain(self.shipped.values()).copied().collect();
        self.programs.lock().retain(|digest, _| wanted.contains(digest));
        delete_unused(&self.directory, &wanted.into_iter().map(|it| self.path(it)).collect());
    }
}

async fn compile_in_child(wasm: &[u8], output: &Path) -> Result<Result<(), String>> {
    let mut command = tokio::process::Command::from(this_program::command());
    command.arg("compile-policy").arg(output).env_clear().kill_on_drop(true);
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .context("cannot start the compiler")?;
    child.stdin.take().context("the compiler has no input")?.write_all(wasm).await?;
    let finished = child.wait_with_output().await?;
    let said = text::clip(String::from_utf8_lossy(&finished.stderr).trim(), 2048);
    match (finished.status.code(), std::os::unix::process::ExitStatusExt::signal(&finished.status))
    {
        (Some(0), _) => Ok(Ok(())),
        (Some(code), _) if code == i32::from(BAD_MODULE) => Ok(Err(said)),
        (_, Some(nix::libc::SIGXCPU | nix::libc::SIGABRT)) => Ok(Err(format!(
            "compiling it takes more than {} or {} GiB",
            text::duration(Duration::from_secs(COMPILE_SECONDS)),
            COMPILE_MEMORY_BYTES >> 30
        ))),
        _ => anyhow::bail!("the compiler failed ({}): {said}", finished.status),
    }
}

/// The child's side: a module on standard input, and machine code in `output`.
pub fn compiler_main(output: &Path) -> Result<u8> {
    this_program::name_process(c"meshnode-wasm");
    #[cfg(target_os = "linux")]
    let _ = nix::sys::prctl::set_pdeathsig(nix::sys::signal::Signal::SIGKILL);
    // Lower limits than these may be in force already.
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
