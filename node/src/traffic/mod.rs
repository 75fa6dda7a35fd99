//! Getting connections to healthy tasks: published ports, names, and the containers' network.
//!
//! What to send where is decided in [`mesh_core::routes`]. This tells the other nodes of this one's
//! tasks, and makes the gateway and the kernel match the routes.

pub mod drain;
mod gateway;
pub mod launcher;
mod netlink;
mod nft;
mod offers;
pub mod overlay;
mod process_walls;
mod task_ports;
pub mod trial;
pub mod tunnel;

use futures::future::OptionFuture;
use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr},
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};
use tunnel::{Mode, WireGuard};

use anyhow::{Context, Result};
pub use gateway::Gateway;
use gateway::Version;
use launcher::Launcher;
use mesh_core::{
    catalog::Catalog,
    codec,
    ids::{Index, NodeId},
    model::Profile,
    routes::{
        KnownOffers, Offer, Overlay, ProcessWall, RouteTracker, Routes, Standpoint, TUNNEL_NEEDS,
        TURN_OFF, Tunnel,
    },
};
use mesh_os::data_dir::DataDir;
use mesh_wire::{gateway::Table, peer};
pub use offers::Offers;
use parking_lot::Mutex;
pub use task_ports::Exposure;
use task_ports::TaskPorts;
use tokio::{
    runtime::Handle,
    sync::{Notify, watch},
    time::{Instant, timeout},
};

use crate::catalog::Replica;

/// For this node's catalog to catch up with an offer, and for its routes to follow.
const CATCH_UP: Duration = Duration::from_secs(1);
/// Covers a firewall reload that has flushed the kernel's rules.
const REPAIR_INTERVAL: Duration = Duration::from_secs(30);
/// The least time between two repairs, should another program undo each.
const REPAIR_PAUSE: Duration = Duration::from_millis(100);
const REMEMBER_INTERVAL: Duration = Duration::from_millis(100);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// How long a tunnel stays up for a trial, if encryption is not turned on after it.
const TRIAL: Duration = Duration::from_secs(60);

pub struct Router {
    me: NodeId,
    replica: Arc<Replica>,
    runtime: Handle,
    pub offers: Arc<Offers>,
    pub gateway: Arc<Gateway>,
    pub task_ports: Arc<TaskPorts>,
    /// The latest from each node, this one included.
    known: Mutex<KnownOffers>,
    /// How many times someone has asked for the routes to be brought up to date.
    asked: watch::Sender<u64>,
    applied: watch::Sender<Applied>,
    leave: Notify,
    /// Absent unless this node has its host's network. It is taken once the routes are being followed.
    wireguard: Mutex<Option<WireGuard>>,
    /// Of a node that could encrypt, and no longer can. Its rules hold all traffic to other hosts back.
    abandoned_tunnel: Mutex<Option<WireGuard>>,
    links_changed: AtomicBool,
    rules_flushed: AtomicBool,
    listen_port: u16,
    is_tunnel_disturbed: AtomicBool,
    trial_ends: Mutex<Option<Instant>>,
}

#[derive(Default)]
struct Applied {
    asked: u64,
    index: Index,
    /// Or why the kernel could not be set up.
    overlay: Option<Result<Overlay, String>>,
    name_server: Option<Ipv4Addr>,
    has_left: bool,
    tunnel: TunnelState,
}

#[derive(Clone, Default)]
struct TunnelState {
    mode: Mode,
    /// Why it is not so.
    failure: Option<String>,
}

impl Router {
    /// `runtime` is its own, so that routes and the rest of the daemon never wait for each other.
    pub fn start(
        data: &DataDir,
        profile: &Profile,
        runtime: Handle,
        launcher: Arc<dyn Launcher>,
        offers: Offers,
        wireguard: WireGuard,
    ) -> Arc<Self> {
        let (me, _context) = (offers.net.me, runtime.enter());
        let remembered =
            std::fs::read(data.offers()).ok().and_then(|bytes| codec::decode(&bytes).ok());
        let mut remembered: BTreeMap<NodeId, Offer> = remembered.unwrap_or_default();
        remembered.remove(&me);
        let listen_port = wireguard.listen_port;
        let (wireguard, abandoned_tunnel) = match profile.underlay {
            Some(_) => (Some(wireguard), None),
            None => (None, Some(wireguard).filter(WireGuard::is_left_on)),
        };
        let router = Arc::new(Self {
            gateway: Gateway::start(launcher),
            me,
            replica: offers.replica.clone(),
            offers: Arc::new(offers),
            runtime: runtime.clone(),
            known: Mutex::new(remembered.into_iter().collect()),
            asked: watch::Sender::new(0),
            applied: watch::Sender::default(),
            leave: Notify::new(),
            task_ports: Arc::new(TaskPorts::new(data, profile.address.ip())),
            listen_port,
            is_tunnel_disturbed: AtomicBool::new(false),
            trial_ends: Mutex::default(),
            wireguard: Mutex::new(wireguard),
            abandoned_tunnel: Mutex::new(abandoned_tunnel),
            links_changed: AtomicBool::new(false),
            rules_flushed: AtomicBool::new(false),
        });
        runtime.spawn(router.clone().remember_offers(data.offers()));
        router
    }

    /// Once the tasks that outlived the last daemon are in [`Self::offers`].
    pub fn begin(self: &Arc<Self>) {
        self.runtime.spawn(self.offers.clone().spread(self.clone()));
        self.runtime.spawn(self.clone().run());
    }

    /// For the next daemon, to which a node whose own daemon is down can say nothing of its tasks.
    async fn remember_offers(self: Arc<Self>, path: PathBuf) {
        let mut asked = self.asked.subscribe();
        while asked.changed().await.is_ok() {
            let (bytes, draft) =
                (codec::encode(&self.known.lock().by_node()), path.with_extension("new"));
            if tokio::fs::write(&draft, bytes).await.is_ok() {
                let _ = tokio::fs::rename(draft, &path).await;
            }
            tokio::time::sleep(REMEMBER_INTERVAL).await;
        }
    }

    fn learn(&self, node: NodeId, offer: Offer) {
        if self.known.lock().learn(node, offer) {
            self.asked.send_modify(|count| *count += 1);
        }
    }

    /// Answers once no new connection will go against the offer. The reply is this node's own.
    pub async fn receive(&self, from: NodeId, call: peer::Exchange) -> Option<Offer> {
        self.learn(from, call.offer);
        self.put_into_effect(call.index).await;
        call.wants_reply.then(|| self.offers.current())?
    }

    /// The same, unless it lacks the offer that was changed.
    pub async fn receive_change(&self, from: NodeId, call: peer::ChangeOffer) -> bool {
        let is_taken = self.known.lock().learn_change(from, call.change);
        if is_taken {
            self.asked.send_modify(|count| *count += 1);
            self.put_into_effect(call.index).await;
        }
        is_taken
    }

    async fn put_into_effect(&self, index: Index) {
        let _ = timeout(CATCH_UP, self.replica.reach(index)).await;
        if self.applied.borrow().asked > 0 {
            self.settle().await;
        }
    }

    /// Waits until the routes follow all that this node knows now.
    pub async fn settle(&self) {
        let (asked, index) = (*self.asked.borrow(), self.replica.catalog().index);
        let _ = self
            .applied
            .subscribe()
            .wait_for(|it| it.has_left || it.asked >= asked && it.index >= index)
            .await;
    }

    pub async fn settle_at(&self, index: Index) {
        if timeout(CATCH_UP * 5, self.replica.reach(index)).await.is_ok() {
            self.settle().await;
        }
    }

    /// The containers' network as it stands in the kernel.
    pub async fn overlay(&self) -> Result<Overlay> {
        self.settle().await;
        let overlay = self
            .applied
            .borrow()
            .overlay
            .clone()
            .context("this node is not on the containers' network")?;
        overlay.map_err(anyhow::Error::msg).context("cannot set up the containers' network")
    }

    /// The same without waiting, and nothing if this node is not to be on it.
    pub fn applied_overlay(&self) -> Option<Result<Overlay, String>> {
        self.applied.borrow().overlay.clone()
    }

    pub fn tunnel_failure(&self) -> Option<String> {
        self.applied.borrow().tunnel.failure.clone()
    }

    /// What the kernel lacks at this moment, of a tunnel that is on.
    pub async fn missing_from_tunnel(&self) -> Vec<&'static str> {
        let mode = self.applied.borrow().tunnel.mode.clone();
        match mode {
            Mode::On(tunnel) => tunnel::missing(&tunnel, self.listen_port).await,
            _ => Vec::new(),
        }
    }

    /// Brings the tunnel up for a trial, and gives the port at which probes are echoed.
    pub async fn prepare_tunnel(&self, index: Index) -> Result<u16> {
        timeout(CATCH_UP * 2, self.replica.reach(index)).await.context("its catalog is behind")?;
        *self.trial_ends.lock() = Some(Instant::now() + TRIAL);
        self.asked.send_modify(|count| *count += 1);
        self.settle().await;
        let tunnel = self.working_tunnel().inspect_err(|_| *self.trial_ends.lock() = None)?;
        tunnel::probe::answer(&tunnel).await
    }

    pub async fn probe_tunnel(&self, call: peer::ProbeTunnel) -> Result<BTreeSet<IpAddr>> {
        let patience = self.offers.net.allowing_for_distance(call.patience);
        tunnel::probe::silent_peers(&self.working_tunnel()?, call.ports, patience).await
    }

    fn working_tunnel(&self) -> Result<Tunnel> {
        match self.applied.borrow().tunnel.clone() {
            TunnelState { failure: Some(why), .. } => anyhow::bail!(why),
            TunnelState { mode: Mode::On(tunnel) | Mode::Trial(tunnel), .. } => Ok(tunnel),
            TunnelState { mode: Mode::Off, .. } => {
                anyhow::bail!("it is still starting, or has no other host to reach")
            }
        }
    }

    pub fn name_server(&self) -> Option<Ipv4Addr> {
        self.applied.borrow().name_server
    }

    /// For a container that has just started, before it is offered.
    pub async fn prepare_for_container(&self) {
        let is_on_overlay = self.applied.borrow().overlay.is_some();
        if is_on_overlay && let Err(error) = overlay::allow_hairpins().await {
            tracing::warn!("a container may not reach itself by its service's name: {error:#}");
        }
    }

    /// Undoes all that this node has set up, for good.
    pub async fn leave(&self) {
        self.leave.notify_one();
        let _ = self.applied.subscribe().wait_for(|it| it.has_left).await;
    }

    async fn watch_links(self: Arc<Self>) {
        let changed = || {
            self.links_changed.store(true, Ordering::Relaxed);
            self.asked.send_modify(|count| *count += 1);
        };
        if let Err(error) = overlay::watch_links(changed).await {
            tracing::warn!(
                "cannot watch this host's links, so a restarted container may be cut off for a while: {error:#}"
            );
        }
    }

    async fn watch_rules(self: Arc<Self>) {
        let flushed = || {
            self.rules_flushed.store(true, Ordering::Relaxed);
            self.asked.send_modify(|count| *count += 1);
        };
        overlay::watch_rules(flushed).await;
    }

    async fn watch_tunnel(self: Arc<Self>) {
        let disturbed = || {
            self.is_tunnel_disturbed.store(true, Ordering::Relaxed);
            self.asked.send_modify(|count| *count += 1);
        };
        if let Err(error) = tunnel::watch(disturbed).await {
            tracing::warn!(
                "cannot watch this host's routes, so deleted ones may take a while to come back: {error:#}"
            );
        }
    }

    async fn encrypt(
        &self,
        wireguard: Option<&mut WireGuard>,
        catalog: &Catalog,
        is_confirmed: bool,
    ) -> TunnelState {
        let state = match wireguard {
            Some(wireguard) => {
                let is_tried = self.trial_ends.lock().is_some_and(|it| Instant::now() < it);
                let Some(mode) = wireguard.plan(
                    catalog,
                    (self.me, self.offers.net.address.ip()),
                    is_confirmed,
                    is_tried,
                ) else {
                    return TunnelState::default();
                };
                let is_disturbed = self.is_tunnel_disturbed.swap(false, Ordering::Relaxed);
                let followed = wireguard.follow(&mode, catalog.index, is_disturbed).await;
                let is_on = matches!(mode, Mode::On(_));
                self.trial_ends.lock().take_if(|_| is_on);
                self.task_ports.set_tunnel_only(is_on && !wireguard.is_changing_over());
                TunnelState { mode, failure: followed.err() }
            }
            None => {
                if is_confirmed && !catalog.encrypts_traffic() {
                    let abandoned = self.abandoned_tunnel.lock().take();
                    remove_tunnel(abandoned).await;
                }
                let is_wanted = catalog.nodes_without_encryption().any(|it| it.id == self.me);
                let failure = is_wanted.then(|| format!("that needs {TUNNEL_NEEDS}"));
                TunnelState { mode: Mode::Off, failure }
            }
        };
        let is_news = catalog.encrypts_traffic() && state.failure != self.tunnel_failure();
        if let Some(why) = state.failure.as_ref().filter(|_| is_news) {
            tracing::error!(
                "cannot encrypt the traffic to other hosts, so none goes there: {why}. Fix that; or, {TURN_OFF}"
            );
        }
        state
    }

    async fn run(self: Arc<Self>) {
        let mut wireguard = self.wireguard.lock().take();
        if wireguard.is_some() {
            tokio::spawn(self.clone().watch_links());
            tokio::spawn(self.clone().watch_rules());
            tokio::spawn(self.clone().watch_tunnel());
        }
        // First, as a host that has just booted has no rules. No task starts until its ports are closed.
        let tunnel = self.encrypt(wireguard.as_mut(), &self.replica.catalog(), false).await;
        self.applied.send_modify(|it| it.tunnel = tunnel);
        let (replica, net) = (self.replica.clone(), self.offers.net.clone());
        tokio::spawn(self.task_ports.clone().keep_closed(replica, net));

        // The kernel still has the last daemon's routes, which beat any made from half the picture.
        let catalog = self.replica.catalog();
        self.offers
            .until_heard_by(
                |id| catalog.nodes.get(id).is_some_and(|node| !node.is_lost()),
                CATCH_UP,
            )
            .await;
        drop(catalog);
        let (mut catalogs, mut asked, mut alive) =
            (self.replica.subscribe(), self.asked.subscribe(), self.offers.alive.clone());
        let gateway_in_use = OptionFuture::from(wireguard.is_some().then(overlay::gateway_in_use));
        let gateway_in_use = gateway_in_use.await.flatten();
        let (mut tracker, mut name_server) = (RouteTracker::default(), None);
        let (mut kernel, mut registered) =
            (overlay::Kernel::default(), self.replica.registered.subscribe());
        let mut walls = process_walls::ProcessWalls::default();
        self.asked.send_modify(|count| *count += 1);
        loop {
            let is_confirmed = *registered.borrow_and_update();
            let (asked_now, catalog) =
                (*asked.borrow_and_update(), catalogs.borrow_and_update().catalog.clone());
            let tunnel = self.encrypt(wireguard.as_mut(), &catalog, is_confirmed).await;
            // The kernel holds the rest back, unless it was the very rules for that which failed.
            let is_cut_off = tunnel.failure.is_some() && matches!(tunnel.mode, Mode::On(_));
            let is_changing_over = wireguard.as_ref().is_some_and(WireGuard::is_changing_over);
            let standpoint =
                Standpoint { me: self.me, heard: alive.borrow_and_update().clone(), is_cut_off };
            let changes = {
                let mut known = self.known.lock();
                catalog.revoked.iter().for_each(|node| known.forget(*node));
                tracker.follow(&catalog, &mut known, &standpoint)
            };
            let mut overlay = tracker.routes().overlay.clone();
            overlay
                .iter_mut()
                .zip(gateway_in_use)
                .for_each(|(it, in_use)| it.keep_gateway(in_use, &catalog));
            overlay.iter_mut().filter(|_| is_cut_off).for_each(|it| it.other_hosts.clear());
            overlay.iter_mut().for_each(|it| it.accepts_clear |= is_changing_over);
            if changes.is_none() {
                let mut templates = catalog.services.values().flat_map(|it| it.templates_in_use());
                name_server = overlay
                    .as_ref()
                    .map(|it| it.gateway)
                    .filter(|_| templates.any(|it| it.is_networked()));
            }
            if overlay.is_some() {
                let wanted = ProcessWall::plan(&catalog, self.me, &self.known.lock());
                walls.follow(wanted).await;
            }
            kernel.was_flushed = self.rules_flushed.swap(false, Ordering::Relaxed);
            // The kernel first, as the name server's address is the bridge's.
            let overlay = match overlay {
                Some(overlay) => Some(
                    kernel
                        .follow(&overlay, self.links_changed.swap(false, Ordering::Relaxed))
                        .await
                        .map(|()| overlay)
                        .map_err(|error| format!("{error:#}")),
                ),
                None => None,
            };
            let version = Version { catalog: (catalog.mesh, catalog.index), is_confirmed };
            match changes {
                Some(changes) => self.gateway.follow_changes(version, changes).await,
                None => {
                    let routes = tracker.routes();
                    let certificates = routes.certificates.clone().into();
                    self.gateway.follow(version, table(routes, name_server), certificates).await;
                }
            }
            let failure = overlay.as_ref().and_then(|it| it.clone().err());
            let before = self.applied.send_replace(Applied {
                asked: asked_now,
                index: catalog.index,
                overlay,
                name_server,
                has_left: false,
                tunnel,
            });
            if let Some(why) =
                failure.as_ref().filter(|why| before.overlay != Some(Err((*why).clone())))
            {
                tracing::error!("cannot set up the containers' network: {why}");
            }
            tokio::select! {
                _ = catalogs.changed() => {}
                _ = asked.changed() => {}
                _ = alive.changed() => {}
                _ = registered.changed() => {}
                () = tokio::time::sleep(if failure.is_some() || is_cut_off || is_changing_over { RETRY_PAUSE } else { REPAIR_INTERVAL }) => {}
                Some(()) = OptionFuture::from(wireguard.as_mut().map(WireGuard::until_broken)) => {}
                () = walls.until_disturbed() => {}
                () = self.leave.notified() => break,
            }
        }
        self.gateway.stop().await;
        if wireguard.is_some() {
            walls.follow(Vec::new()).await;
        }
        if let Err(error) = kernel.clear().await {
            tracing::error!("cannot remove the containers' network: {error:#}");
        }
        let wireguard = wireguard.or_else(|| self.abandoned_tunnel.lock().take());
        remove_tunnel(wireguard).await;
        self.applied.send_modify(|it| it.has_left = true);
    }
}

async fn remove_tunnel(wireguard: Option<WireGuard>) {
    if let Some(mut wireguard) = wireguard
        && let Err(error) = wireguard.follow(&Mode::Off, 0, false).await
    {
        tracing::error!("cannot remove the tunnel: {error}");
    }
}

fn table(routes: &Routes, name_server: Option<Ipv4Addr>) -> Table {
    Table {
        ports: routes.listeners.clone(),
        ingress: routes.ingress.clone(),
        doubtful: routes.doubtful.clone(),
        name_server,
        names: routes.names.clone(),
    }
}
