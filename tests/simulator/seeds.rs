//! Running each seed in a process of its own, as it takes over the clock.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::{
        LazyLock,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
};

use parking_lot::Mutex;
use tracing_subscriber::{filter::Targets, fmt::format::Writer, prelude::*};

use super::{clock, coverage, policy, replication, standbys};

pub const DIGEST: &str = "digest of all traffic: ";
/// Part of every secret and of every service's environment. No log may have it.
pub const SECRET: &str = "correct-horse";
const CHILD_SEED: &str = "SIMULATED_SEED";
const CHILD_DIRECTORY: &str = "SIMULATED_IN";
const INHERITED: [&str; 3] = ["MESHNODE_LOG", "RUST_BACKTRACE", "SEED"];
const LONGEST_SECONDS: u32 = 1200;

pub fn chosen() -> Vec<u64> {
    let number = |text: &str| text.parse::<u64>().expect("SEED and SEEDS take numbers");
    if let Ok(seed) = env::var("SEED") {
        return vec![number(&seed)];
    }
    let seeds = env::var("SEEDS").unwrap_or("1".into());
    let (first, end) = seeds.split_once("..").unwrap_or(("0", &seeds));
    (number(first)..number(end)).collect()
}

/// The log then names the host of each line, which takes time.
pub fn is_one_seed() -> bool {
    static IS_ONE_SEED: LazyLock<bool> = LazyLock::new(|| env::var_os("SEED").is_some());
    *IS_ONE_SEED
}

/// The child process's directory. The compiled policies are beside it.
pub fn directory() -> PathBuf {
    env::var_os(CHILD_DIRECTORY).unwrap().into()
}

/// The rest of the line that has `prefix`.
pub fn printed<'a>(output: &'a str, prefix: &str) -> Option<&'a str> {
    output.lines().find_map(|line| Some(line.split_once(prefix)?.1))
}

/// Returns each seed's output. `test` is the name of the calling test, which the children run.
pub fn run(test: &str, seeds: Vec<u64>, scenario: fn(u64)) -> Vec<String> {
    if let Ok(seed) = env::var(CHILD_SEED) {
        be_child(seed.parse().unwrap(), scenario);
    }
    let root = tempfile::tempdir().unwrap();
    policy::compile_into(&root.path().join(policy::COMPILED));
    let (next, results) = (AtomicUsize::new(0), Mutex::new(vec![Ok(String::new()); seeds.len()]));
    let work = || loop {
        let at = next.fetch_add(1, Ordering::Relaxed);
        let Some(&seed) = seeds.get(at) else { break };
        let result = run_child(test, seed, root.path(), seeds.len() == 1);
        results.lock()[at] =
            result.map_err(|why| format!("SEED={seed}: {why}")).inspect_err(|it| println!("{it}"));
    };
    let workers = thread::available_parallelism().map_or(1, usize::from);
    thread::scope(|scope| (0..workers).for_each(|_| drop(scope.spawn(work))));
    let results = results.into_inner();
    let failures = results.iter().filter(|it| it.is_err()).count();
    assert!(failures == 0, "{failures} of {} seeds failed", seeds.len());
    results.into_iter().flatten().collect()
}

fn run_child(test: &str, seed: u64, root: &Path, shows_log: bool) -> Result<String, String> {
    let directory = tempfile::tempdir_in(root).unwrap();
    let log = fs::File::create(directory.path().join("log")).unwrap();
    let status = Command::new(env::current_exe().unwrap())
        .args([&format!("simulator::{test}"), "--exact", "--nocapture", "--include-ignored"])
        // A second thread would wait for the first with a timeout, which spins on this clock.
        .arg("--test-threads=1")
        .env_clear()
        .envs(env::vars().filter(|(name, _)| INHERITED.contains(&&**name)))
        // Capturing a backtrace for each error is slow.
        .env("RUST_LIB_BACKTRACE", "0")
        .env(CHILD_SEED, seed.to_string())
        .env(CHILD_DIRECTORY, directory.path())
        .stdin(Stdio::null())
        .stdout(log.try_clone().unwrap())
        .stderr(log)
        .status()
        .unwrap();
    let log = fs::read_to_string(directory.path().join("log")).unwrap();
    if shows_log {
        println!("{log}");
    }
    match printed(&log, DIGEST) {
        _ if log.contains(SECRET) => Err("a secret is in the log".into()),
        Some(_) if status.success() => {
            // Without the log, which would fill the memory over thousands of seeds.
            let results = [
                DIGEST,
                coverage::PREFIX,
                standbys::COUNTS,
                replication::COUNTS,
                replication::WAITS,
            ];
            let is_result = |line: &&str| results.iter().any(|it| line.contains(it));
            Ok(Vec::from_iter(log.lines().filter(is_result)).join("\n"))
        }
        _ => Err(log
            .find("panicked at")
            .map_or(status.to_string(), |at| mesh_core::text::clip(&log[at..], 600))),
    }
}

fn be_child(seed: u64, scenario: fn(u64)) -> ! {
    // Ends a seed that hangs.
    nix::unistd::alarm::set(LONGEST_SECONDS);
    // A runtime would swallow a daemon's panic.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(101);
    }));
    let filter = env::var("MESHNODE_LOG").unwrap_or("meshnode=info".into());
    let time: fn(&mut Writer) -> std::fmt::Result =
        |to| write!(to, "{:.2}", clock::now() as f64 / 1000.0);
    let lines =
        tracing_subscriber::fmt::layer().with_timer(time).with_target(false).with_ansi(false);
    tracing_subscriber::registry().with(lines).with(filter.parse::<Targets>().unwrap()).init();
    clock::take_over(seed);
    let simulation = thread::Builder::new().stack_size(64 << 20).spawn(move || {
        scenario(seed);
        std::process::exit(0)
    });
    simulation.unwrap().join().unwrap()
}
