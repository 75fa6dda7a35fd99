//! Real `meshnode` processes on loopback, for the tests and the benchmark.

mod browser;
mod bucket;
mod capture;
mod command;
mod compiled;
pub mod database;
mod engines;
mod journal;
mod machines;
#[allow(dead_code, reason = "the tests use only a part")]
pub mod measure;
mod network;
mod pebble;
mod postgres;
mod receiver;
mod remote;
mod server;
pub mod site;
pub mod wasi;
mod writer;

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

pub use browser::{Browser, block_on, browsing, visiting, visiting_with};
pub use bucket::{Bucket, PASSWORD, SECRET_KEY};
pub use capture::Capture;
pub use command::{Finished, Running, this_build};
pub use database::Explain;
pub use engines::{BUSYBOX, REGISTRY};
pub use journal::overlay;
pub use machines::Machines;
pub use network::Network;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
pub use pebble::{Pebble, PebbleOptions};
pub use postgres::Postgres;
pub use receiver::Receiver;
use serde_json::Value;
pub use server::{http, request};
use tempfile::TempDir;
#[allow(unused_imports, reason = "a benchmark uses it")]
pub use writer::uptime;

/// Only a failing test ever waits this long.
const PATIENCE: Duration = Duration::from_secs(90);

/// How many times slower than usual this machine is, as an emulated one is.
fn slowness() -> u32 {
    std::env::var("TEST_SLOWNESS").map_or(1, |it| it.parse().unwrap())
}

fn patience() -> Duration {
    PATIENCE * slowness()
}

/// Polls until `check` gives a value.
#[track_caller]
pub fn eventually<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(began.elapsed() < patience(), "timed out waiting until {what}");
        // Most checks start a process, which takes time from the other tests. Benchmarks, which
        // are optimised, time these waits and so keep the shortest pause.
        let longest = Duration::from_millis(if cfg!(debug_assertions) { 150 } else { 20 });
        let pause = (began.elapsed() / 8).clamp(Duration::from_millis(20), longest);
        std::thread::sleep(pause * slowness().pow(2));
    }
}

#[track_caller]
pub fn until(what: &str, mut check: impl FnMut() -> bool) {
    eventually(what, || check().then_some(()));
}

pub fn is_alive(pid: i32) -> bool {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    stat.rsplit_once(") ").is_some_and(|(_, rest)| !rest.starts_with(['Z', 'X']))
}

pub fn parent(pid: i32) -> i32 {
    procfs::process::Process::new(pid).unwrap().stat().unwrap().ppid
}

pub fn children(pid: i32) -> Vec<i32> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists: String =
        threads.filter_map(|it| fs::read_to_string(it.path().join("children")).ok()).collect();
    lists.split_whitespace().map(|pid| pid.parse().unwrap()).collect()
}

pub fn signal(pid: i32, signal: Signal) {
    let _ = kill(Pid::from_raw(pid), signal);
}

/// A directory of a test's own. Dropping it ends every process that was started in it.
pub struct Scratch {
    root: TempDir,
    /// The binary for the daemons and commands that are started from now on.
    pub program: PathBuf,
}

impl Scratch {
    pub fn new() -> Self {
        let root = tempfile::Builder::new().prefix("mesh").tempdir().unwrap();
        let scratch = Self { root, program: this_build() };
        scratch.write("task.sh", include_str!("task.sh"));
        scratch
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    /// Empty if there is no such file.
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// Runs `script` in this directory.
    #[track_caller]
    pub fn shell(&self, script: &str) {
        Running::start(Command::new("sh").args(["-ec", script]).current_dir(self.root.path()))
            .finish()
            .ok();
    }

    /// A program that runs this build behind `prefix`, such as `env A=1`.
    pub fn wrapped(&self, prefix: &str) -> PathBuf {
        self.write(
            "wrapped.sh",
            format!("#!/bin/sh\nexec {prefix} {} \"$@\"", this_build().display()),
        );
        // Another process makes it, or a thread that forks now could hold it open for writing.
        self.shell("install wrapped.sh wrapped");
        self.path("wrapped")
    }

    /// The binary, with `arguments` split at spaces, and this directory as `$DIR` and `$TMPDIR`.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = command::meshnode(&self.program);
        command.args(arguments.split_whitespace()).current_dir(self.root.path());
        command
            .env("DIR", self.root.path())
            .env("TMPDIR", self.root.path())
            .env("DOCKER_CONFIG", self.path(".docker"))
            .env("COMPOSE_PROJECT_NAME", "app");
        command
    }

    /// The processes with a path under `name` in their arguments or their environment: a node's
    /// daemon, keepers and tasks all have its data directory there.
    pub fn processes(&self, name: &str) -> Vec<i32> {
        let path = self.path(name).display().to_string();
        let mentions = |pid: &i32, file| {
            let text = fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
            String::from_utf8_lossy(&text)
                .replace('\0', "/")
                .contains(&format!("{}/", path.trim_end_matches('/')))
        };
        let all = fs::read_dir("/proc")
            .unwrap()
            .flatten()
            .filter_map(|it| it.file_name().to_str()?.parse().ok());
        all.filter(|pid| mentions(pid, "cmdline") || mentions(pid, "environ")).collect()
    }

    fn kill_all(&self, name: &str) {
        // Stopped first, so that none lives to react to the death of another.
        while let pids @ [_, ..] = &self.processes(name)[..] {
            pids.iter().for_each(|pid| signal(*pid, Signal::SIGSTOP));
            // A container mentions no path, and is known as its shim's child.
            let children: Vec<_> = pids.iter().flat_map(|pid| children(*pid)).collect();
            pids.iter().chain(&children).for_each(|pid| signal(*pid, Signal::SIGKILL));
        }
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        self.kill_all("");
        let logs =
            fs::read_dir(self.root.path()).unwrap().flatten().filter(|_| std::thread::panicking());
        for log in
            logs.map(|it| it.path()).filter(|it| it.extension().is_some_and(|it| it == "log"))
        {
            let text = fs::read_to_string(&log).unwrap_or_default();
            // An engine's shims chatter whatever its log level.
            let lines: Vec<_> = text.lines().filter(|line| !line.contains("level=info")).collect();
            eprintln!("--- {}\n{}", log.display(), lines.join("\n"));
        }
    }
}

pub struct Mesh {
    pub dir: Scratch,
    daemons: Vec<Option<Child>>,
    /// The node that commands go to.
    pub via: usize,
    /// One for each host, and then any other servers.
    engines: Vec<Child>,
    network: Option<Network>,
}

impl Mesh {
    pub fn of(nodes: usize) -> Self {
        Self::with(nodes, "")
    }

    /// `nodes` nodes named `n0`, `n1` and so on, each started with `flags`.
    pub fn with(nodes: usize, flags: &str) -> Self {
        Self::form(nodes, flags, None)
    }

    /// The same, each on a test host of its own. It needs root.
    pub fn on_hosts(nodes: usize, flags: &str) -> Self {
        Self::form(nodes, flags, Some(Network::new(nodes)))
    }

    pub fn network(&self) -> &Network {
        self.network.as_ref().unwrap()
    }

    fn form(nodes: usize, flags: &str, network: Option<Network>) -> Self {
        let mut mesh = Self::empty(network);
        mesh.populate(nodes, flags);
        mesh
    }

    pub fn empty(network: Option<Network>) -> Self {
        Self { dir: Scratch::new(), daemons: Vec::new(), via: 0, engines: Vec::new(), network }
    }

    pub fn populate(&mut self, nodes: usize, flags: &str) {
        (0..nodes).for_each(|_| self.grow(flags));
        let voters = if nodes < 3 { 1 } else { 3 };
        until("the voters are chosen", || {
            self.nodes().iter().filter(|it| it["voter"] == true).count() >= voters
        });
    }

    fn address_for(&self, node: usize) -> String {
        if self.network.is_some() { Network::address(node) } else { own_address() }
    }

    pub fn grow(&mut self, flags: &str) {
        let node = self.daemons.len();
        let address = self.address_for(node);
        let mut flags = format!("--name n{node} --listen {address}:0 {flags}");
        if node > 0 {
            self.dir.write("token", self.run("token").ok().stdout);
            flags += &format!(" --join {} --token-file token", self.address(self.via));
        }
        self.daemons.push(None);
        self.launch(node, &flags);
        self.finish_first_start(node);
    }

    /// The same for `count` nodes on loopback that all start at once.
    #[allow(dead_code, reason = "a benchmark uses it")]
    pub fn grow_by(&mut self, count: usize) {
        self.dir.write("token", self.run("token").ok().stdout);
        let (seed, first) = (self.address(self.via), self.daemons.len());
        for node in first..first + count {
            self.daemons.push(None);
            let address = own_address();
            self.launch(
                node,
                &format!("--name n{node} --listen {address}:0 --join {seed} --token-file token"),
            );
        }
        (first..first + count).for_each(|node| self.finish_first_start(node));
    }

    /// A new node creates its own data directory, and compiles no policy until it has a service.
    fn finish_first_start(&mut self, node: usize) {
        self.until_listening(node);
        compiled::seed(&self.dir.path(&format!("n{node}/compiled")));
    }

    /// Starts a node that has lost its key, at the address that it had.
    pub fn join_anew(&mut self, node: usize, address: &str) {
        let seed = self.list("nodes").into_iter().find(|it| it["leader"] == true).unwrap();
        self.dir.write("token", self.run("token").ok().stdout);
        let seed = seed["address"].as_str().unwrap();
        self.start(
            node,
            &format!("--name n{node} --listen {address} --join {seed} --token-file token"),
        );
    }

    /// Makes room for a node that [`Self::start`] is to start, and gives its number.
    pub fn add_host(&mut self) -> usize {
        self.daemons.push(None);
        self.daemons.len() - 1
    }

    pub fn start(&mut self, node: usize, flags: &str) {
        self.launch(node, flags);
        self.until_listening(node);
    }

    /// Starts a daemon, and does not wait for it.
    pub fn launch(&mut self, node: usize, flags: &str) {
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.dir.path(&format!("n{node}.log")))
            .unwrap();
        let mut command = self.dir.command(&format!("start {flags} --data-dir"));
        command.env("DOCKER_CONFIG", self.dir.path(&format!("login{node}")));
        // No test's node trusts a public authority.
        command.env("SSL_CERT_FILE", self.dir.path("roots.pem"));
        if node < self.engines.len() {
            command.env("DOCKER_HOST", self.engine_socket(node));
        }
        if let Some(network) = &self.network {
            command = network.on(node, &command);
        }
        command
            .arg(self.dir.path(&format!("n{node}")))
            .env("DAEMON_ONLY", "1")
            .stdout(Stdio::null())
            .stderr(log);
        self.daemons[node] = Some(command.spawn().unwrap());
    }

    pub fn until_listening(&mut self, node: usize) {
        let (socket, daemon) = (self.socket(node), self.daemons[node].as_mut().unwrap());
        until("the node listens", || {
            assert!(daemon.try_wait().unwrap().is_none(), "n{node} did not start");
            std::os::unix::net::UnixStream::connect(&socket).is_ok()
        });
    }

    pub fn socket(&self, node: usize) -> PathBuf {
        self.dir.path(&format!("n{node}/meshnode.sock"))
    }

    /// What its daemons have logged.
    pub fn log(&self, node: usize) -> String {
        self.dir.read(&format!("n{node}.log"))
    }

    pub fn pid(&self, node: usize) -> i32 {
        self.daemons[node].as_ref().unwrap().id() as i32
    }

    pub fn address(&self, node: usize) -> String {
        self.node(node)["address"].as_str().unwrap().into()
    }

    /// Ends the daemon alone.
    pub fn stop_daemon(&mut self, node: usize, how: Signal) {
        signal(self.pid(node), how);
        self.daemons[node].take().unwrap().wait().unwrap();
        self.via = self.daemons.iter().position(Option::is_some).unwrap_or(0);
    }

    /// Restarts the daemon from `program`, and waits until it takes part again.
    pub fn restart_as(&mut self, node: usize, program: &Path) {
        let (via, before) = (self.via, std::mem::replace(&mut self.dir.program, program.into()));
        self.stop_daemon(node, Signal::SIGTERM);
        self.start(node, "");
        (self.via, self.dir.program) = (via, before);
        until("it is current", || self.http(node, "GET", "/v1/health").0 == 200);
    }

    /// Ends all that runs on the node, as a loss of power would.
    pub fn kill_host(&mut self, node: usize) {
        self.dir.kill_all(&format!("n{node}"));
        self.dir.kill_all(&format!("e{node}"));
        self.stop_daemon(node, Signal::SIGKILL);
    }

    /// The same for several, within a moment of each other.
    #[allow(dead_code, reason = "a benchmark uses it")]
    pub fn kill_hosts(&mut self, nodes: &[usize]) {
        let pids =
            Vec::from_iter(nodes.iter().flat_map(|it| self.dir.processes(&format!("n{it}"))));
        for how in [Signal::SIGSTOP, Signal::SIGKILL] {
            pids.iter().for_each(|pid| signal(*pid, how));
        }
    }

    pub fn spawn(&self, arguments: &str) -> Running {
        Running::start(self.dir.command(arguments).env("MESHNODE_SOCKET", self.socket(self.via)))
    }

    pub fn run(&self, arguments: &str) -> Finished {
        self.spawn(arguments).finish()
    }

    /// The status and the body of a request to a node's socket.
    pub fn http(&self, node: usize, method: &str, path: &str) -> (u16, String) {
        http(std::os::unix::net::UnixStream::connect(self.socket(node)).unwrap(), method, path)
    }

    /// Runs `script` in a task.
    pub fn exec(&self, slot: &str, script: &str) -> Finished {
        let mut command = self.dir.command(&format!("exec {slot} -- sh -c"));
        Running::start(command.arg(script).env("MESHNODE_SOCKET", self.socket(self.via))).finish()
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{arguments} --json")).ok().stdout).unwrap()
    }

    #[track_caller]
    pub fn list(&self, arguments: &str) -> Vec<Value> {
        serde_json::from_value(self.json(arguments)).unwrap()
    }

    pub fn nodes(&self) -> Vec<Value> {
        self.list("nodes")
    }

    pub fn node(&self, node: usize) -> Value {
        self.nodes().into_iter().find(|it| it["name"] == format!("n{node}")).unwrap()
    }
}

impl Drop for Mesh {
    fn drop(&mut self) {
        for daemon in self.daemons.iter_mut().flatten() {
            let _ = daemon.kill();
            let _ = daemon.wait();
        }
        if !self.engines.is_empty() {
            self.remove_containers();
        }
    }
}

/// A loopback address that no other test has, so that none can take the port of a node that is
/// being restarted.
pub fn own_address() -> String {
    static NEXT: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(0);
    let number = NEXT.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
    format!("127.{}.{}.{}", 1 + std::process::id() % 250, number / 250, 1 + number % 250)
}

/// `n2` is node 2.
pub fn number(name: &Value) -> usize {
    name.as_str().unwrap()[1..].parse().unwrap()
}
