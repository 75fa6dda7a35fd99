//! Container engines that speak the Docker API but cannot do everything that meshnode needs.

use std::{net::IpAddr, path::Path, time::Duration};

use anyhow::Result;
use bollard::models::{SystemInfo, SystemVersion};
use mesh_engine::{Engine, explain};
use mesh_os::data_dir::DataDir;

/// Where a confined snap can read, besides what is its own under `/var/snap`.
const OPEN_TO_SNAPS: [&str; 3] = ["/home", "/media", "/mnt"];
const SNAP_DATA: &str = "/var/snap/docker";

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Flaw {
    #[error(
        "the Docker engine is a snap, which cannot read this data directory: containers here get \
         no configs, secrets or copied files, and cannot reach containers on other hosts"
    )]
    Snap,
    #[error(
        "the Docker engine is on another machine: containers there get no configs, secrets or \
         copied files, cannot be reached through published ports, and are not fenced if the \
         engine hangs"
    )]
    Remote,
    #[error(
        "the Docker engine is rootless, with its own network: containers here cannot reach \
         containers on other hosts, and resource limits need cgroup delegation"
    )]
    Rootless,
    #[error(
        "the container engine is Podman, which cannot share meshnode's bridge: containers here \
         cannot reach containers on other hosts, and images' own health checks may be missing"
    )]
    Podman,
}

impl Flaw {
    pub fn remedy(self) -> &'static str {
        match self {
            Self::Snap => {
                "install Docker from its packages, or use --data-dir \
                 /var/snap/docker/common/meshnode"
            }
            Self::Remote => "run meshnode on the Docker engine's host",
            Self::Rootless | Self::Podman => {
                "for a mesh of several hosts, use a Docker engine that runs as root"
            }
        }
    }

    /// Whether the engine cannot mount what meshnode writes for a task.
    pub fn hides_files(self) -> bool {
        matches!(self, Self::Snap | Self::Remote)
    }
}

/// Finds the engine's flaws. Any of them keeps the node off the container network.
pub async fn of(engine: &Engine, data: &DataDir, limit: Duration) -> Result<Vec<Flaw>> {
    let asking = async {
        let docker = engine.connect().await?;
        tokio::try_join!(docker.info(), docker.version())
    };
    let (info, version) = tokio::time::timeout(limit, asking).await?.map_err(explain)?;
    Ok(among(engine, &info, &version, data.path()))
}

pub fn among(
    engine: &Engine,
    info: &SystemInfo,
    version: &SystemVersion,
    data: &Path,
) -> Vec<Flaw> {
    let is_snap = info.docker_root_dir.as_ref().is_some_and(|it| it.starts_with(SNAP_DATA));
    let is_hidden = data.iter().any(|part| part.as_encoded_bytes().starts_with(b"."));
    let snap_can_read = data.starts_with(SNAP_DATA)
        || !is_hidden && OPEN_TO_SNAPS.iter().any(|it| data.starts_with(it));
    let mut components = version.components.iter().flatten();
    let found = [
        (Flaw::Snap, is_snap && !snap_can_read),
        (Flaw::Remote, is_remote(engine, info)),
        (Flaw::Rootless, has_security_option(info, "rootless")),
        (Flaw::Podman, components.any(|it| it.name.contains("Podman"))),
    ];
    found.into_iter().filter(|(_, is_there)| *is_there).map(|(flaw, _)| flaw).collect()
}

/// A Unix socket may be forwarded too, so compare the kernels as well as the addresses.
fn is_remote(engine: &Engine, info: &SystemInfo) -> bool {
    let own = nix::sys::utsname::uname().ok();
    let kernels = own.as_ref().map(|it| it.release()).zip(info.kernel_version.as_ref());
    let host = engine.host().strip_prefix("tcp://").and_then(|it| Some(it.rsplit_once(':')?.0));
    let is_elsewhere = |host: &str| match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(address) => std::net::UdpSocket::bind((address, 0)).is_err(),
        Err(_) => {
            host != "localhost"
                && info.name.as_deref() != own.as_ref().and_then(|it| it.nodename().to_str())
        }
    };
    kernels.is_some_and(|(own, its)| own != its.as_str()) || host.is_some_and(is_elsewhere)
}

pub fn has_security_option(info: &SystemInfo, name: &str) -> bool {
    let mut options = info.security_options.iter().flatten();
    options.any(|it| it.split(',').next().and_then(|it| it.strip_prefix("name=")) == Some(name))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn flaws(host: &str, info: Value, version: Value, data: &str) -> Vec<Flaw> {
        let (info, version) = (serde_json::from_value(info), serde_json::from_value(version));
        among(&Engine::find(Some(host)).unwrap(), &info.unwrap(), &version.unwrap(), data.as_ref())
    }

    #[test]
    fn each_kind_of_engine_is_known_by_what_it_says_of_itself() {
        let local = |info, data| flaws("/docker.sock", info, json!({}), data);
        let snap = json!({"DockerRootDir": "/var/snap/docker/common/var-lib-docker"});
        assert_eq!(local(snap.clone(), "/var/lib/meshnode"), [Flaw::Snap]);
        assert_eq!(local(snap.clone(), "/home/me/.local/state/meshnode"), [Flaw::Snap]);
        assert_eq!(local(snap, "/var/snap/docker/common/meshnode"), []);
        assert_eq!(local(json!({"SecurityOptions": ["name=rootless"]}), "/d"), [Flaw::Rootless]);
        assert_eq!(local(json!({"SecurityOptions": ["name=seccomp,profile=builtin"]}), "/d"), []);
        assert_eq!(local(json!({"KernelVersion": "6.10-linuxkit"}), "/d"), [Flaw::Remote]);
        assert_eq!(flaws("tcp://192.0.2.1:2375", json!({}), json!({}), "/d"), [Flaw::Remote]);
        assert_eq!(flaws("tcp://127.0.0.1:2375", json!({}), json!({}), "/d"), []);
        let podman = json!({"Components": [{"Name": "Podman Engine", "Version": "5.8"}]});
        assert_eq!(flaws("/podman.sock", json!({}), podman, "/d"), [Flaw::Podman]);
    }
}
