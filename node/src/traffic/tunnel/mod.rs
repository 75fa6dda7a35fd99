//! Encrypting the traffic between hosts with WireGuard: the kernel's, or else that of a process which
//! outlives the daemon.
//!
//! Packets keep their addresses, and only their route changes. So no task needs to know, and open
//! connections carry on.

mod device;
mod keys;
pub mod process;
mod routing;

use std::time::Instant;

use anyhow::{Context, Result};
use device::Device;
pub use device::stop_process;
use libp2p_identity::Keypair;
use mesh_core::routes::Tunnel;
use mesh_os::data_dir::DataDir;

use super::REPAIR_INTERVAL;

pub const LINK: &str = "meshnode-wg";

pub struct WireGuard {
    key: Keypair,
    listen_port: u16,
    device: Device,
    applied: Option<(Option<Tunnel>, Instant)>,
}

impl WireGuard {
    /// `listen_port` is the node's own.
    pub fn new(data: DataDir, key: Keypair, listen_port: u16) -> Self {
        Self { key, listen_port, device: Device::new(data), applied: None }
    }

    /// Only for the node that has its host's network. With nothing, it removes what there is.
    pub async fn follow(&mut self, tunnel: Option<Tunnel>) -> Result<()> {
        let is_current = |(old, at): &(Option<_>, Instant)| {
            *old == tunnel && (old.is_none() || at.elapsed() < REPAIR_INTERVAL)
        };
        if self.applied.as_ref().is_some_and(is_current) {
            return Ok(());
        }
        self.applied = None;
        match &tunnel {
            Some(tunnel) => {
                // First, so that whatever fails after it leaves no way in the clear.
                routing::divert(tunnel, self.listen_port)
                    .await
                    .context("cannot add its routing rules")?;
                self.device.follow(keys::of(&self.key, tunnel)?).await?;
                routing::connect(tunnel).await.context("cannot add its routes")?;
                self.device.shake_hands(tunnel);
            }
            None => {
                self.device.stop().await;
                routing::remove().await?;
            }
        }
        self.applied = Some((tunnel, Instant::now()));
        Ok(())
    }

    /// Until the process has ended, and so must be started again.
    pub async fn until_broken(&mut self) {
        self.device.until_ended().await;
        self.applied = None;
    }
}
