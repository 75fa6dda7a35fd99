//! Encrypting the traffic between hosts with WireGuard, in the kernel or else in a user-space
//! process that outlives the daemon.
//!
//! Packets keep their addresses, and only their route changes. So no task needs to know, and open
//! connections survive.

mod device;
mod guard;
mod keys;
pub mod probe;
pub mod process;
mod routing;
mod saved;

use std::{
    net::IpAddr,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use device::Device;
pub use device::stop_process;
use libp2p_identity::Keypair;
use mesh_core::{
    catalog::Catalog,
    ids::{Index, NodeId},
    routes::Tunnel,
};
use mesh_os::data_dir::DataDir;
use saved::SavedTunnel;

use super::{
    REPAIR_INTERVAL, REPAIR_PAUSE, RETRY_PAUSE,
    failure::{LastError, SetupError},
    nft,
};

pub const LINK: &str = "meshnode-wg";
/// Nodes learn at different times that encryption is on. For this long after a test, cleartext from
/// the slower ones is still accepted.
const CHANGEOVER: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Mode {
    #[default]
    Off,
    /// The link is up, and carries only probes.
    Trial(Tunnel),
    On(Tunnel),
}

pub struct WireGuard {
    key: Keypair,
    /// The port on which the daemon listens for other nodes.
    pub listen_port: u16,
    device: Device,
    saved: SavedTunnel,
    applied: Option<(Mode, Instant)>,
    /// The last attempt, if it failed, and why.
    failed: Option<(Mode, Instant, SetupError)>,
    changeover_ends: Option<Instant>,
    guard_failure: LastError,
}

impl WireGuard {
    pub fn new(data: DataDir, key: Keypair, listen_port: u16) -> Self {
        Self {
            key,
            listen_port,
            saved: SavedTunnel::load(&data),
            device: Device::new(data),
            applied: None,
            failed: None,
            changeover_ends: None,
            guard_failure: LastError::default(),
        }
    }

    /// `is_confirmed` means that `catalog` is known to be current. Until then it may be missing the
    /// change that turned encryption on, so nothing is planned that would undo that.
    pub fn plan(
        &self,
        catalog: &Catalog,
        (me, address): (NodeId, IpAddr),
        is_confirmed: bool,
        is_tried: bool,
    ) -> Option<Mode> {
        // Until this daemon has registered, what is stored may have the host's former address.
        let here = |tunnel: Tunnel| match tunnel.own_host.is_ipv4() == address.is_ipv4() {
            true => Tunnel { own_host: address, ..tunnel },
            false => tunnel,
        };
        if let Some(tunnel) = self.saved.newer_than(catalog.index).filter(|_| !is_confirmed) {
            return Some(Mode::On(here(tunnel.clone())));
        }
        let is_on = catalog.encrypts_traffic();
        match (is_on || is_tried).then(|| Tunnel::plan(catalog, me)).flatten().map(here) {
            Some(tunnel) if is_on => Some(Mode::On(tunnel)),
            _ if !is_confirmed => None,
            Some(tunnel) => Some(Mode::Trial(tunnel)),
            None => Some(Mode::Off),
        }
    }

    /// Whether an earlier daemon of this node has left a tunnel on.
    pub fn is_left_on(&self) -> bool {
        self.saved.newer_than(0).is_some()
    }

    pub fn is_changing_over(&self) -> bool {
        self.changeover_ends.is_some_and(|it| Instant::now() < it)
    }

    /// Only for the node that manages its host's network. `mode` is planned from the catalog at
    /// `index`. `is_disturbed` means that the kernel's state may have changed since the last call.
    pub async fn follow(
        &mut self,
        mode: &Mode,
        index: Index,
        is_disturbed: bool,
    ) -> Result<(), SetupError> {
        // An attempt itself changes the kernel's state, which would trigger the next one at once.
        if let Some((tried, at, why)) = &self.failed
            && tried == mode
            && at.elapsed() < RETRY_PAUSE
        {
            return Err(why.clone());
        }
        let result = self.apply(mode, index, is_disturbed).await.map_err(SetupError::from);
        self.failed = result.clone().err().map(|why| (mode.clone(), Instant::now(), why));
        result
    }

    async fn apply(&mut self, mode: &Mode, index: Index, is_disturbed: bool) -> Result<()> {
        let before = self.applied.take();
        if let Some((_, at)) = before.as_ref().filter(|(old, _)| old == mode) {
            let missing = match mode {
                Mode::On(tunnel) if is_disturbed => missing(tunnel, self.listen_port).await,
                _ => Vec::new(),
            };
            if !missing.is_empty() {
                tracing::warn!("restoring the tunnel's {}", mesh_core::text::list(missing));
                tokio::time::sleep(REPAIR_PAUSE.saturating_sub(at.elapsed())).await;
            } else if *mode == Mode::Off || at.elapsed() < REPAIR_INTERVAL {
                self.applied = before;
                return Ok(());
            }
        }
        let before = before.map(|(mode, _)| mode).unwrap_or_default();
        match mode {
            Mode::On(tunnel) => {
                if matches!(before, Mode::Trial(_)) {
                    self.changeover_ends = Some(Instant::now() + CHANGEOVER);
                }
                self.turn_on(tunnel, index, before != Mode::Off).await?;
            }
            Mode::Trial(tunnel) => {
                self.unguard().await?;
                routing::admit_probes(tunnel)
                    .await
                    .context("cannot add the tunnel's routing rules")?;
                self.bring_up(tunnel).await?;
            }
            Mode::Off => {
                self.unguard().await?;
                routing::remove_rules().await?;
                self.device.stop().await;
                routing::remove().await?;
            }
        }
        self.applied = Some((mode.clone(), Instant::now()));
        Ok(())
    }

    /// This order loses the fewest packets. A link that `is_up` takes them at once. Otherwise the
    /// guard drops them, which TCP survives, whereas the routing rules alone would refuse
    /// connections.
    async fn turn_on(&mut self, tunnel: &Tunnel, index: Index, is_up: bool) -> Result<()> {
        let listen_port = self.listen_port;
        let divert = async || {
            routing::divert(tunnel, listen_port)
                .await
                .context("cannot add the tunnel's routing rules")
        };
        let diverted = if is_up { Some(divert().await) } else { None };
        let guard = guard::table(tunnel, listen_port);
        // The traffic is still encrypted without the guard, so carry on if it fails.
        let failure = guard.replace().await.err();
        if let Some(why) = self.guard_failure.replace(failure) {
            tracing::error!(
                "cannot add the firewall table {}, so traffic would cross in the clear if another \
                 program deleted the routing rules: {why}",
                guard::TABLE
            );
        }
        let brought_up = self.bring_up(tunnel).await;
        let diverted = match diverted {
            Some(done) => done,
            None => divert().await,
        };
        if brought_up.is_ok() && diverted.is_ok() {
            device::shake_hands(tunnel);
        }
        if let Err(error) = self.saved.store(index, tunnel, &guard).await {
            tracing::warn!("cannot save the tunnel's rules for this host's next boot: {error}");
        }
        diverted.and(brought_up)
    }

    async fn bring_up(&mut self, tunnel: &Tunnel) -> Result<()> {
        self.device.follow(keys::of(&self.key, tunnel)?).await?;
        routing::connect(tunnel).await.context("cannot add the tunnel's routes")
    }

    async fn unguard(&mut self) -> Result<()> {
        self.saved.forget();
        nft::remove("inet", guard::TABLE).await
    }

    /// Returns when the user-space process has ended, and must be restarted.
    pub async fn until_broken(&mut self) {
        self.device.until_ended().await;
        self.applied = None;
    }
}

/// The parts of an active tunnel that are missing from the kernel right now.
pub async fn missing(tunnel: &Tunnel, listen_port: u16) -> Vec<&'static str> {
    let guard = guard::table(tunnel, listen_port);
    let (missing, is_guarded) =
        tokio::join!(routing::missing(tunnel, listen_port), guard.is_in_kernel());
    let mut missing = missing.unwrap_or_else(|_| vec!["routes"]);
    missing.extend((!is_guarded).then_some("firewall table"));
    missing
}

/// Calls `disturbed` whenever a part of the tunnel may have been removed.
pub async fn watch(disturbed: impl Fn()) -> Result<()> {
    let firewall = async {
        let watcher = nft::Watcher::new(guard::TABLE);
        loop {
            watcher.changed().await;
            disturbed();
        }
    };
    tokio::select! {
        result = routing::watch(&disturbed) => result,
        never = firewall => never,
    }
}
