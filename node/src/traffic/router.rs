//! The daemon's handle to this node's routing.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use mesh_core::{
    ids::Index,
    model::Profile,
    routes::{Overlay, Tunnel},
};
use mesh_os::data_dir::DataDir;
use mesh_wire::peer::ProbeTunnel;
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    time::{Instant, timeout},
};

use super::{
    CATCH_UP,
    failure::SetupError,
    gateway::Gateway,
    launcher::Launcher,
    offers::Offers,
    overlay,
    reconciler::Reconciler,
    state::{State, TunnelState},
    task_ports::TaskPorts,
    tunnel::{self, Mode, WireGuard},
    wake,
};

/// How long the tunnel stays up for a test, unless encryption is turned on.
const TRIAL: Duration = Duration::from_secs(60);

pub struct Router {
    pub offers: Arc<Offers>,
    pub gateway: Arc<Gateway>,
    pub task_ports: Arc<TaskPorts>,
    state: Arc<State>,
    runtime: Handle,
    listen_port: u16,
    /// Taken by [`Self::begin`].
    reconciler: Mutex<Option<Reconciler>>,
}

impl Router {
    /// Routing gets its own `runtime`, so it and the rest of the daemon never block each other.
    pub fn start(
        data: &DataDir,
        profile: &Profile,
        runtime: Handle,
        launcher: Arc<dyn Launcher>,
        offers: Offers,
        wireguard: WireGuard,
    ) -> Arc<Self> {
        let _context = runtime.enter();
        runtime.spawn(wake::on_demand(launcher.clone(), offers.state.replica.clone()));
        let (offers, gateway) = (Arc::new(offers), Gateway::start(launcher));
        let task_ports = Arc::new(TaskPorts::new(data, profile.address.ip()));
        let (state, listen_port) = (offers.state.clone(), wireguard.listen_port);
        let reconciler = Reconciler::new(profile, &offers, &gateway, &task_ports, wireguard);
        let reconciler = Mutex::new(Some(reconciler));
        runtime.spawn(offers.clone().keep_saved(data.offers()));
        Arc::new(Self { offers, gateway, task_ports, state, runtime, listen_port, reconciler })
    }

    /// Call once the tasks that outlived the last daemon are in [`Self::offers`].
    pub fn begin(&self) {
        let Some(reconciler) = self.reconciler.lock().take() else { return };
        self.runtime.spawn(self.offers.clone().spread());
        self.runtime.spawn(reconciler.run());
    }

    /// Waits until the routes reflect everything that this node knows now.
    pub async fn settle(&self) {
        self.state.settle().await;
    }

    pub async fn settle_at(&self, index: Index) {
        if timeout(CATCH_UP * 5, self.state.replica.reach(index)).await.is_ok() {
            self.settle().await;
        }
    }

    /// The container network as it is set up in the kernel, once the routes have settled.
    pub async fn overlay(&self) -> Result<Overlay> {
        self.settle().await;
        let overlay =
            self.applied_overlay().context("this node is not on the container network")?;
        overlay.context("cannot set up the container network")
    }

    /// `None` if this node does not belong on the container network.
    pub fn applied_overlay(&self) -> Option<Result<Overlay, SetupError>> {
        self.state.applied.borrow().overlay.clone()
    }

    pub fn name_server(&self) -> Option<Ipv4Addr> {
        self.state.applied.borrow().name_server
    }

    /// Call for a container that has just started, before it is offered.
    pub async fn prepare_for_container(&self) {
        let is_on_overlay = self.state.applied.borrow().overlay.is_some();
        if is_on_overlay && let Err(error) = overlay::allow_hairpins().await {
            tracing::warn!("a container may not reach itself by its service's name: {error:#}");
        }
    }

    fn tunnel(&self) -> TunnelState {
        self.state.applied.borrow().tunnel.clone()
    }

    pub fn tunnel_failure(&self) -> Option<SetupError> {
        self.tunnel().failure
    }

    /// The parts of an active tunnel that are missing from the kernel right now.
    pub async fn missing_from_tunnel(&self) -> Vec<&'static str> {
        let Mode::On(tunnel) = self.tunnel().mode else { return Vec::new() };
        tunnel::missing(&tunnel, self.listen_port).await
    }

    /// Brings the tunnel up for a test, and returns the port that echoes probes.
    pub async fn prepare_tunnel(&self, index: Index) -> Result<u16> {
        let caught_up = timeout(CATCH_UP * 2, self.state.replica.reach(index)).await;
        caught_up.context("the node's catalog is behind")?;
        *self.state.trial_ends.lock() = Some(Instant::now() + TRIAL);
        self.state.request_pass();
        self.settle().await;
        let tunnel = self.working_tunnel().inspect_err(|_| *self.state.trial_ends.lock() = None)?;
        tunnel::probe::answer(&tunnel).await
    }

    pub async fn probe_tunnel(&self, call: ProbeTunnel) -> Result<BTreeSet<IpAddr>> {
        let limit = self.offers.net.allowing_for_distance(call.patience);
        tunnel::probe::silent_peers(&self.working_tunnel()?, call.ports, limit).await
    }

    fn working_tunnel(&self) -> Result<Tunnel> {
        match self.tunnel() {
            TunnelState { failure: Some(error), .. } => Err(error.into()),
            TunnelState { mode: Mode::On(tunnel) | Mode::Trial(tunnel), .. } => Ok(tunnel),
            _ => bail!("the node is still starting, or has no other host to reach"),
        }
    }

    /// Removes everything that this node has set up, for good.
    pub async fn leave(&self) {
        self.state.leave.notify_one();
        let _ = self.state.applied.subscribe().wait_for(|it| it.has_left).await;
    }
}
