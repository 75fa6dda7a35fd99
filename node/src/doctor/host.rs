//! The checks that need no running node.

use std::{
    net::{Ipv4Addr, TcpListener, UdpSocket},
    path::Path,
    time::{Duration, Instant},
};

use mesh_api::Check;
use mesh_core::{
    ids::TaskId,
    model::{Limits, VXLAN_PORT},
    text,
};
use mesh_engine::Engine;
use mesh_keeper::{cgroup, engine::flaws};
use mesh_os::data_dir::DataDir;
use nix::{sys::statvfs::statvfs, unistd::geteuid};
use tokio::{process::Command, task::spawn_blocking};

use super::or_ok;

const ENGINE_TIMEOUT: Duration = Duration::from_secs(5);
const LITTLE_SPACE: u64 = 1 << 30;
const TOO_LITTLE_SPACE: u64 = 64 << 20;
/// Every change waits for a majority's disks, and so do the heartbeats behind it.
const SLOW_SYNC: Duration = Duration::from_millis(250);

pub async fn examine(data: &DataDir, engine: &Engine) -> Vec<Check> {
    let directory = data.path().to_owned();
    let local = spawn_blocking(move || [disk(&directory), cgroups()].concat());
    let (engine, firewall, local) = tokio::join!(self::engine(data, engine), firewall(), local);
    [engine, firewall, local.unwrap_or_default()].concat()
}

/// For a host whose node is not running.
pub fn default_ports() -> Vec<Check> {
    let address = (Ipv4Addr::UNSPECIFIED, VXLAN_PORT);
    let findings = [
        TcpListener::bind(address).err().map(|error| {
            let message = format!("cannot listen on TCP port {VXLAN_PORT}: {error}");
            Check::warning("ports", message, "stop the program that uses it, or change --listen")
        }),
        UdpSocket::bind(address)
            .err()
            .filter(|_| !Path::new("/sys/class/net/meshnode-vxlan").exists())
            .map(|error| {
                let message =
                    format!("the containers' network cannot open UDP port {VXLAN_PORT}: {error}");
                Check::warning("ports", message, "stop the program that uses it")
            }),
    ];
    or_ok(findings.into_iter().flatten().collect(), "ports", format!("port {VXLAN_PORT} is free"))
}

async fn engine(data: &DataDir, engine: &Engine) -> Vec<Check> {
    let flaws = match engine.ping(ENGINE_TIMEOUT).await {
        Ok(()) => flaws::of(engine, data, ENGINE_TIMEOUT).await,
        Err(why) => Err(why),
    };
    let flaws = match flaws {
        Ok(flaws) => flaws,
        Err(why) => {
            let remedy = "to run containers, install Docker, give this user access to its socket, \
                          or pass --docker-host";
            return vec![Check::warning(
                "engine",
                format!("only processes can run here ({why:#})"),
                remedy,
            )];
        }
    };
    let mut findings: Vec<_> =
        flaws.iter().map(|it| Check::warning("engine", it.to_string(), it.remedy())).collect();
    if !geteuid().is_root() {
        let message = "containers here are cut off from those on other hosts";
        findings.push(Check::warning("engine", message, "run meshnode as root"));
    } else if output("nft", "--version").await.is_none() {
        findings.push(Check::problem(
            "engine",
            "the containers' network needs `nft`",
            "install nftables",
        ));
    }
    if Path::new("/sys/fs/selinux/enforce").exists() {
        let message =
            "under SELinux, a container cannot read a bind mount that is not labelled for it";
        findings.push(Check::warning(
            "engine",
            message,
            "add `:z` to such mounts; meshnode labels its own files",
        ));
    }
    or_ok(findings, "engine", "the container engine is running and fully supported")
}

async fn firewall() -> Vec<Check> {
    let rules = output("iptables", "-w 2 -S").await.unwrap_or_default();
    let denies = rules.lines().any(|it| it == "-P INPUT DROP");
    let is_open = |protocol: &str| {
        let port = format!("--dport {VXLAN_PORT} ");
        rules
            .lines()
            .any(|it| it.contains(protocol) && it.contains(&port) && it.ends_with("-j ACCEPT"))
    };
    let finding = (denies && !(is_open("-p tcp") && is_open("-p udp"))).then(|| {
        let message = format!(
            "the firewall denies by default, \
            and does not open port {VXLAN_PORT} for TCP and UDP"
        );
        let remedy = "allow the other nodes, for example with `ufw allow from 10.0.0.0/24`; \
                      `meshnode doctor` on one of them shows whether they get through";
        Check::warning("firewall", message, remedy)
    });
    or_ok(
        finding.into_iter().collect(),
        "firewall",
        "found no iptables rule that blocks other nodes",
    )
}

async fn output(program: &str, arguments: &str) -> Option<String> {
    let finished = Command::new(program).args(arguments.split(' ')).output().await.ok()?;
    finished.status.success().then(|| String::from_utf8_lossy(&finished.stdout).into_owned())
}

fn disk(data: &Path) -> Vec<Check> {
    let directory = data.ancestors().find(|it| it.exists()).unwrap_or(data);
    let measure = || {
        let (file, began) = (tempfile::tempfile_in(directory)?, Instant::now());
        std::io::Write::write_all(&mut &file, &[0; 4096]).and_then(|()| file.sync_all())?;
        let space = statvfs(directory)?;
        std::io::Result::Ok((space.blocks_available() * space.fragment_size(), began.elapsed()))
    };
    let remedy = "free some space, or choose another --data-dir";
    let (free, sync) = match measure() {
        Ok(measured) => measured,
        Err(error) => {
            return vec![Check::problem(
                "disk",
                format!("cannot write to {}: {error}", directory.display()),
                remedy,
            )];
        }
    };
    let state = format!(
        "{} has {} MiB free, and a sync took {}",
        directory.display(),
        free >> 20,
        text::duration(sync)
    );
    let finding = match free {
        ..TOO_LITTLE_SPACE => Some(Check::problem("disk", &state, remedy)),
        TOO_LITTLE_SPACE..LITTLE_SPACE => Some(Check::warning("disk", &state, remedy)),
        _ if sync > SLOW_SYNC => {
            Some(Check::warning("disk", &state, "put --data-dir on a faster or quieter disk"))
        }
        _ => None,
    };
    or_ok(finding.into_iter().collect(), "disk", state)
}

fn cgroups() -> Vec<Check> {
    let limits = Limits { millicpus: Some(1000), memory: Some(1 << 30), pids: Some(100) };
    let made = cgroup::create(TaskId(rand::random()), &limits).map(|it| cgroup::remove(&it));
    let finding = made.err().map(|error| {
        let message = format!("a process with resource limits cannot start: {error:#}");
        let remedy = "run meshnode as root, as a unit of `systemctl --user`, or in a unit \
                      with Delegate=yes and DelegateSubgroup=";
        Check::warning("cgroups", message, remedy)
    });
    or_ok(finding.into_iter().collect(), "cgroups", "resource limits work for processes")
}
