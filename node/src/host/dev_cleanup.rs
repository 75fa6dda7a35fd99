//! Taking down the mesh of `meshnode dev`. A separate process does this once its input ends, so
//! that nothing is left even if `dev` is killed.

use std::{os::fd::OwnedFd, path::Path, time::Duration};

use anyhow::Result;
use futures::future::join_all;
use mesh_cli::{commands::dev::Item, output::warn};
use mesh_core::{catalog::Catalog, ids::NodeId};
use mesh_engine::Engine;
use mesh_gateway::control;
use mesh_keeper::{
    client as keepers, discovery,
    engine::{bridges, containers, images, images::Images, volumes},
    leftovers,
};
use mesh_os::data_dir::DataDir;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tokio::net::unix::pipe;

/// The longest grace period that a task gets.
const GRACE: Duration = Duration::from_secs(3);
const ENGINE_TIMEOUT: Duration = Duration::from_secs(60);

pub async fn main(directory: &Path) -> Result<()> {
    let (mut daemons, mut ids) = (Vec::new(), Vec::new());
    for item in
        serde_json::Deserializer::from_reader(std::io::stdin()).into_iter().map_while(Result::ok)
    {
        match item {
            Item::Daemon(pid) => daemons.extend(pid.and_then(hold)),
            Item::Node(id) => ids.push(id),
        }
    }
    for daemon in daemons {
        let _ = pidfd_send_signal(&daemon, Signal::KILL);
        // A pidfd becomes readable when its process ends.
        pipe::Receiver::from_owned_fd_unchecked(daemon)?.readable().await?;
    }
    let entries = std::fs::read_dir(directory)?.flatten().map(|entry| entry.path());
    let nodes: Vec<_> = entries.filter(|it| it.is_dir()).flat_map(|it| DataDir::at(&it)).collect();
    join_all(nodes.iter().map(end_tasks)).await;
    match tokio::time::timeout(ENGINE_TIMEOUT, clear_engine(&nodes, &ids)).await {
        Ok(Ok(())) => {}
        Ok(Err(error)) => {
            warn(format_args!("something may be left in the container engine: {error:#}"))
        }
        Err(_) => warn("something may be left in the container engine, which does not answer"),
    }
    Ok(std::fs::remove_dir_all(directory)?)
}

/// Opens a pidfd right away, because the PID may be reused later.
fn hold(pid: u32) -> Option<OwnedFd> {
    pidfd_open(Pid::from_raw(pid.try_into().ok()?)?, PidfdFlags::empty()).ok()
}

async fn end_tasks(data: &DataDir) {
    if !keepers::stop_all(data, Some(GRACE)).await.is_empty() {
        let left = discovery::tasks(data);
        left.values().flatten().for_each(|keeper| keeper.kill());
        leftovers::kill_all(left.into_keys());
    }
    control::stop(control::connect(data), Duration::ZERO).await;
}

/// Removes everything that the nodes created. A volume that existed before them stays.
async fn clear_engine(nodes: &[DataDir], ids: &[NodeId]) -> Result<()> {
    let Ok(docker) = &Engine::find(None)?.connect().await else { return Ok(()) };
    let nothing = Catalog::default();
    for &id in ids {
        for (_, container) in containers::own(docker, id).await? {
            containers::remove(docker, &container).await?;
        }
    }
    for &id in ids {
        bridges::remove_unused(docker, id, &nothing).await?;
        for volume in volumes::names(docker, Some(id)).await? {
            volumes::remove(docker, &volume).await?;
        }
    }
    for image in nodes.iter().flat_map(|data| Images::new(data).unneeded(&nothing)) {
        images::remove(docker, image).await?;
    }
    Ok(())
}
