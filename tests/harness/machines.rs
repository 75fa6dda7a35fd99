//! Bare hosts with systemd and sshd, and a laptop beside them. `SYSTEMD_ROOT` is a directory from
//! `tests/make-systemd-root`.

use std::{
    fs::File,
    path::PathBuf,
    process::{Child, Command, Stdio},
};

use nix::{
    sched::{CloneFlags, setns},
    sys::signal::Signal,
};
use serde_json::Value;

use super::{Finished, Network, Running, Scratch, patience, signal, this_build, until};

const SSH_CONFIG: &str = "IdentityFile $PWD/key
StrictHostKeyChecking no
UserKnownHostsFile /dev/null
LogLevel ERROR
BatchMode yes
ConnectTimeout 30";

/// The hosts are named `h0`, `h1` and so on. The laptop has the network's last address.
pub struct Machines {
    hosts: Vec<Child>,
    pub network: Network,
    pub dir: Scratch,
}

impl Machines {
    pub fn boot(count: usize) -> Self {
        let root = std::env::var("SYSTEMD_ROOT").expect("SYSTEMD_ROOT is not set");
        let (mut dir, network) = (Scratch::new(), Network::new(count + 1));
        dir.shell(&format!(
            r#"ssh-keygen -q -t ed25519 -N '' -f key; mkdir bin; echo "{SSH_CONFIG}" >ssh_config
            printf '#!/bin/sh\necho "$*" >>%s/ssh_calls\n' $PWD >bin/ssh
            printf 'exec /usr/bin/ssh -F %s/ssh_config "$@"' $PWD >>bin/ssh
            chmod +x bin/ssh; install --strip {} meshnode"#,
            this_build().display()
        ));
        dir.program = dir.path("meshnode");
        let boot = |host| {
            dir.shell(&format!("mkdir h{host}; cp key.pub h{host}/authorized_keys"));
            let log = File::create(dir.path(&format!("h{host}.log"))).unwrap();
            let mut command = Command::new(Self::source("tests/systemd-host"));
            command.arg(&root).arg(dir.path(&format!("h{host}")));
            command.args([network.namespace(host), format!("h{host}")]).stdin(Stdio::null());
            command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap()
        };
        let machines = Self { hosts: (0..count).map(boot).collect(), network, dir };
        (0..count).for_each(|host| {
            until("sshd answers", || machines.ssh(host, "true").status == Some(0))
        });
        machines
    }

    pub fn source(path: &str) -> PathBuf {
        PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
    }

    fn on_laptop(&self, mut command: Command) -> Running {
        let path = format!("{}:/usr/bin:/bin", self.dir.path("bin").display());
        command.env("PATH", path).env("HOME", self.dir.path("")).current_dir(self.dir.path(""));
        Running::start(self.network.on(self.hosts.len(), &command).stdin(Stdio::null()))
    }

    /// Runs `script` as root on `host`.
    pub fn ssh(&self, host: usize, script: &str) -> Finished {
        let mut ssh = Command::new("ssh");
        ssh.args([&format!("root@{}", Network::address(host)), script]);
        self.on_laptop(ssh).finish()
    }

    pub fn copy(&self, file: &str, host: usize, to: &str) {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("ssh root@{} 'cat >{to}' <{file}", Network::address(host))]);
        self.on_laptop(shell).finish().ok();
    }

    /// Runs `meshnode` on the laptop.
    pub fn run(&self, arguments: &str) -> Finished {
        self.spawn(arguments).finish_within(patience() * 4)
    }

    pub fn spawn(&self, arguments: &str) -> Running {
        self.on_laptop(self.dir.command(arguments))
    }

    #[track_caller]
    pub fn list(&self, arguments: &str) -> Vec<Value> {
        serde_json::from_str(&self.run(&format!("{arguments} --json")).ok().stdout).unwrap()
    }

    /// Moves the calling thread, and those that it starts, to the laptop's network.
    pub fn enter_laptop(&self) {
        let namespace = format!("/run/netns/{}", self.network.namespace(self.hosts.len()));
        setns(File::open(namespace).unwrap(), CloneFlags::CLONE_NEWNET).unwrap();
    }
}

impl Drop for Machines {
    fn drop(&mut self) {
        self.hosts.iter().for_each(|it| signal(it.id() as i32, Signal::SIGTERM));
        self.hosts.iter_mut().for_each(|it| _ = it.wait());
    }
}
