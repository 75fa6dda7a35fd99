//! What a node does to its own host: upgrading its binary, rebooting, and shutting down in order.

mod readiness;
mod systemd;
pub mod upgrade;

use std::{fs, path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use futures::future::OptionFuture;
use mesh_core::{
    catalog::{Command, NodeCommand},
    codec::Feature,
    ids::Digest,
};
use mesh_os::this_program;
use mesh_wire::{
    host::HostStatus,
    peer::{RebootHost, UpgradeHost},
};
use nix::unistd::geteuid;
pub use readiness::Readiness;
use tokio::{sync::OnceCell, task::spawn_blocking, time::timeout};
use upgrade::Staging;

use crate::{agent::AgentHandle, images};

/// Leaves `stop-tasks` some of the 90 s that systemd allows by default.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(75);
const SYSTEMD_TIMEOUT: Duration = Duration::from_secs(5);

pub struct HostControl {
    pub readiness: Readiness,
    agent: AgentHandle,
    socket: PathBuf,
    program: OnceCell<Digest>,
    /// Keeps a look at the upgrade's lock from being taken for an upgrade.
    locking: parking_lot::Mutex<()>,
}

impl HostControl {
    pub fn new(agent: AgentHandle, socket: PathBuf) -> Self {
        let (readiness, program, locking) = Default::default();
        Self { readiness, agent, socket, program, locking }
    }

    fn is_upgrading(&self) -> Result<bool> {
        let _turn = self.locking.lock();
        Ok(Staging::of(&self.agent.host.data).lock()?.is_none())
    }

    pub async fn status(&self) -> Result<HostStatus> {
        let hash = async || anyhow::Ok(spawn_blocking(this_program::digest).await??);
        let unit = unit().await;
        Ok(HostStatus {
            boot_id: boot_id()?,
            program: *self.program.get_or_try_init(hash).await?,
            architecture: std::env::consts::ARCH.into(),
            starts_at_boot: OptionFuture::from(unit.as_deref().ok().map(systemd::is_enabled)).await
                == Some(true),
            obstacle: unit.err().map(|it| it.to_string()),
            // In this order, because a helper writes its note before it lets go of the lock.
            is_upgrading: self.is_upgrading()?,
            upgrade_failure: Staging::of(&self.agent.host.data).failure(),
        })
    }

    pub async fn upgrade(&self, UpgradeHost { program, patience }: UpgradeHost) -> Result<()> {
        let (host, unit) = (&self.agent.host, unit().await?);
        let staging = Staging::of(&host.data);
        let lock =
            (self.locking.lock(), staging.lock()).1?.context("another upgrade is under way")?;
        images::fetch(&host.library, program).await.context("cannot get the binary")?;
        let options = upgrade::Options {
            data_dir: host.data.path().into(),
            unit,
            program: this_program::installed_path()?,
            api_socket: std::path::absolute(&self.socket)?,
            patience,
        };
        staging.begin(lock, &host.library.store.path(program), &options).await
    }

    /// The caller has recorded the reboot in the catalog. This takes that back if it fails.
    pub async fn reboot(&self, call: RebootHost) -> Result<()> {
        let rebooting = async {
            unit().await?;
            ensure!(!self.is_upgrading()?, "the node is being upgraded; try again afterwards");
            ensure!(call.boot_id == boot_id()?, "the host has been rebooted meanwhile");
            systemd::systemctl(&["reboot"]).await
        };
        match rebooting.await {
            Err(error) if !systemd::is_host_shutting_down().await => {
                let host = &self.agent.host;
                let _ =
                    host.replica.write(Command::Node(host.me, NodeCommand::CancelReboot(()))).await;
                Err(error)
            }
            _ => Ok(()),
        }
    }

    /// Call when the daemon is told to stop. If its whole host is going down, this takes the node
    /// out of service while it can still tell the others.
    pub async fn leave_if_shutting_down(&self, generation: u64) {
        if timeout(SYSTEMD_TIMEOUT, systemd::is_host_shutting_down()).await != Ok(true) {
            return;
        }
        tracing::info!("the host is shutting down; taking its tasks out of the routes");
        let host = &self.agent.host;
        let leaving = async {
            if host.replica.catalog().has(Feature::Health) {
                let command = Command::Node(host.me, NodeCommand::ShutDown { generation });
                let _ = host.replica.write(command).await;
            }
            self.agent.shut_down().await;
        };
        let _ = tokio::join!(timeout(SHUTDOWN_TIMEOUT, leaving), self.readiness.withdraw());
    }
}

fn boot_id() -> Result<String> {
    let id = fs::read_to_string("/proc/sys/kernel/random/boot_id");
    Ok(id.context("cannot read the host's boot id")?.trim().into())
}

/// Only such a daemon is certain to be started again, whatever becomes of it.
async fn unit() -> Result<String> {
    systemd::own_unit().await.filter(|_| geteuid().is_root()).context(
        "its daemon is not a systemd service that runs as root, so nothing would start it again; \
         do this on its host by hand",
    )
}
