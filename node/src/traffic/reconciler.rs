//! The loop that makes the tunnel, the kernel's rules and the gateway match this node's routes.

use std::{
    net::Ipv4Addr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use anyhow::anyhow;
use futures::future::OptionFuture;
use mesh_core::{
    catalog::Catalog,
    model::Profile,
    routes::{
        Overlay, ProcessWall, RouteChanges, RouteTracker, Standpoint, TUNNEL_NEEDS, TURN_OFF,
        nodes_without_encryption,
    },
};
use mesh_wire::gateway::Table;
use tokio::time::{Instant, sleep};

use super::{
    CATCH_UP, REPAIR_INTERVAL, RETRY_PAUSE,
    failure::{LastError, SetupError},
    gateway::{Gateway, Version},
    offers::Offers,
    overlay::{self, Kernel},
    process_walls::ProcessWalls,
    state::{Applied, State, TunnelState},
    task_ports::TaskPorts,
    tunnel::{self, Mode, WireGuard},
};

pub struct Reconciler {
    state: Arc<State>,
    offers: Arc<Offers>,
    gateway: Arc<Gateway>,
    task_ports: Arc<TaskPorts>,
    /// Whether this node manages its host's network. If not, `wireguard` is only ever removed.
    owns_network: bool,
    wireguard: WireGuard,
    tracker: RouteTracker,
    kernel: Kernel,
    walls: ProcessWalls,
    name_server: Option<Ipv4Addr>,
    overlay_error: LastError,
    disturbed: Arc<Disturbances>,
}

/// What has changed in the kernel since the last pass.
#[derive(Default)]
struct Disturbances {
    links: AtomicBool,
    rules: AtomicBool,
    tunnel: AtomicBool,
}

impl Reconciler {
    pub fn new(
        profile: &Profile,
        offers: &Arc<Offers>,
        gateway: &Arc<Gateway>,
        task_ports: &Arc<TaskPorts>,
        wireguard: WireGuard,
    ) -> Self {
        Self {
            state: offers.state.clone(),
            offers: offers.clone(),
            gateway: gateway.clone(),
            task_ports: task_ports.clone(),
            owns_network: profile.underlay.is_some(),
            wireguard,
            tracker: RouteTracker::default(),
            kernel: Kernel::default(),
            walls: ProcessWalls::default(),
            name_server: None,
            overlay_error: LastError::default(),
            disturbed: Arc::default(),
        }
    }

    pub async fn run(mut self) {
        let (state, offers) = (self.state.clone(), self.offers.clone());
        if self.owns_network {
            tokio::spawn(watch_kernel(state.clone(), self.disturbed.clone()));
        }
        // The tunnel comes first, because a host that has just booted has no rules. No task starts
        // until its ports are closed.
        let tunnel = self.update_tunnel(&state.replica.catalog(), false).await;
        state.applied.send_modify(|it| it.tunnel = tunnel);
        tokio::spawn(
            self.task_ports.clone().keep_closed(state.replica.clone(), offers.net.clone()),
        );

        // Until the peers reply, the last daemon's routes beat any made from half of the offers.
        let nodes = state.replica.catalog().nodes.clone();
        offers
            .until_heard_by(move |id| nodes.get(id).is_some_and(|it| !it.is_lost()), CATCH_UP)
            .await;
        let (mut catalogs, mut registered) =
            (state.replica.subscribe(), state.replica.registered.subscribe());
        let (mut requested, mut alive) = (state.requested.subscribe(), offers.alive.clone());
        let gateway_in_use = if self.owns_network { overlay::gateway_in_use().await } else { None };
        state.request_pass();
        loop {
            let is_confirmed = *registered.borrow_and_update();
            let request = *requested.borrow_and_update();
            let catalog = catalogs.borrow_and_update().catalog.clone();

            let tunnel = self.update_tunnel(&catalog, is_confirmed).await;
            // The kernel blocks other traffic to peers, unless setting those rules is what failed.
            let is_cut_off = tunnel.failure.is_some() && matches!(tunnel.mode, Mode::On(_));
            let is_changing_over = self.wireguard.is_changing_over();
            let heard = alive.borrow_and_update().clone();
            let changes =
                self.update_routes(&catalog, &Standpoint { me: offers.net.me, heard, is_cut_off });
            let mut wanted = self.tracker.routes().overlay.clone();
            if let Some(wanted) = &mut wanted {
                gateway_in_use.inspect(|in_use| wanted.keep_gateway(*in_use, &catalog));
                wanted.other_hosts.retain(|_| !is_cut_off);
                wanted.accepts_clear |= is_changing_over;
            }
            let bridge = wanted.as_ref().map(|it| it.gateway);
            // The kernel comes before the gateway, whose name server listens on the bridge.
            let overlay = self.update_kernel(&catalog, wanted).await;
            self.update_gateway(&catalog, is_confirmed, changes, bridge).await;

            let must_retry = matches!(overlay, Some(Err(_))) || is_cut_off || is_changing_over;
            let (index, name_server) = (catalog.index, self.name_server);
            let applied = Applied { request, index, overlay, name_server, tunnel, has_left: false };
            state.applied.send_replace(applied);
            let tunnel_broke = self.owns_network.then(|| self.wireguard.until_broken());
            tokio::select! {
                _ = catalogs.changed() => {}
                _ = requested.changed() => {}
                _ = alive.changed() => {}
                _ = registered.changed() => {}
                () = sleep(if must_retry { RETRY_PAUSE } else { REPAIR_INTERVAL }) => {}
                Some(()) = OptionFuture::from(tunnel_broke) => {}
                () = self.walls.until_disturbed() => {}
                () = state.leave.notified() => break,
            }
        }
        self.tear_down().await;
    }

    async fn update_tunnel(&mut self, catalog: &Catalog, is_confirmed: bool) -> TunnelState {
        let (me, address) = (self.offers.net.me, self.offers.net.address.ip());
        let tunnel = if self.owns_network {
            let is_tried = self.state.trial_ends.lock().is_some_and(|it| Instant::now() < it);
            let mode = self.wireguard.plan(catalog, (me, address), is_confirmed, is_tried);
            let Some(mode) = mode else { return TunnelState::default() };
            let is_disturbed = self.disturbed.tunnel.swap(false, Relaxed);
            let failure = self.wireguard.follow(&mode, catalog.index, is_disturbed).await.err();
            let is_on = matches!(mode, Mode::On(_));
            self.state.trial_ends.lock().take_if(|_| is_on);
            self.task_ports.set_tunnel_only(is_on && !self.wireguard.is_changing_over());
            TunnelState { mode, failure }
        } else {
            // An earlier daemon's tunnel blocks all traffic to other hosts until it is removed.
            if is_confirmed && !catalog.encrypts_traffic() {
                self.remove_tunnel().await;
            }
            let is_wanted = nodes_without_encryption(catalog).any(|it| it.id == me);
            let failure = is_wanted.then(|| anyhow!("encryption needs {TUNNEL_NEEDS}").into());
            TunnelState { mode: Mode::Off, failure }
        };
        let is_new = tunnel.failure != self.state.applied.borrow().tunnel.failure;
        if let Some(why) = tunnel.failure.as_ref().filter(|_| is_new && catalog.encrypts_traffic())
        {
            tracing::error!(
                "cannot encrypt the traffic to other hosts, so it is blocked: {why}. Fix that; \
                 or, {TURN_OFF}"
            );
        }
        tunnel
    }

    /// Returns `None` if the routes were recomputed from scratch.
    fn update_routes(&mut self, catalog: &Catalog, from: &Standpoint) -> Option<RouteChanges> {
        let mut known = self.offers.known.lock();
        catalog.revoked.iter().for_each(|node| known.forget(*node));
        self.tracker.follow(catalog, &mut known, from)
    }

    async fn update_kernel(
        &mut self,
        catalog: &Catalog,
        wanted: Option<Overlay>,
    ) -> Option<Result<Overlay, SetupError>> {
        let Some(wanted) = wanted else {
            self.overlay_error.0 = None;
            return None;
        };
        let walls = ProcessWall::plan(catalog, self.offers.net.me, &self.offers.known.lock());
        self.walls.follow(walls).await;
        let was_flushed = self.disturbed.rules.swap(false, Relaxed);
        let links_changed = self.disturbed.links.swap(false, Relaxed);
        let result = self.kernel.follow(&wanted, was_flushed, links_changed).await;
        if let Some(why) = self.overlay_error.replace(result.err()) {
            tracing::error!("cannot set up the container network: {why}");
        }
        Some(self.overlay_error.0.clone().map_or(Ok(wanted), Err))
    }

    async fn update_gateway(
        &mut self,
        catalog: &Catalog,
        is_confirmed: bool,
        changes: Option<RouteChanges>,
        bridge: Option<Ipv4Addr>,
    ) {
        let version = Version { catalog: (catalog.mesh, catalog.index), is_confirmed };
        if let Some(changes) = changes {
            return self.gateway.follow_changes(version, changes).await;
        }
        self.name_server = bridge.filter(|_| {
            catalog
                .services
                .values()
                .flat_map(|it| it.templates_in_use())
                .any(|it| it.is_networked())
        });
        let routes = self.tracker.routes();
        let table = Table {
            ports: routes.listeners.clone(),
            ingress: routes.ingress.clone(),
            doubtful: routes.doubtful.clone(),
            name_server: self.name_server,
            names: routes.names.clone(),
        };
        self.gateway.follow(version, table, routes.certificates.clone().into()).await;
    }

    async fn remove_tunnel(&mut self) {
        if (self.owns_network || self.wireguard.is_left_on())
            && let Err(error) = self.wireguard.follow(&Mode::Off, 0, false).await
        {
            tracing::error!("cannot remove the tunnel: {error}");
        }
    }

    async fn tear_down(&mut self) {
        self.gateway.stop().await;
        if self.owns_network {
            self.walls.follow(Vec::new()).await;
        }
        if let Err(error) = self.kernel.clear().await {
            tracing::error!("cannot remove the container network: {error:#}");
        }
        self.remove_tunnel().await;
        self.state.applied.send_modify(|it| it.has_left = true);
    }
}

/// Requests a pass whenever something in the kernel may need repair.
async fn watch_kernel(state: Arc<State>, disturbed: Arc<Disturbances>) {
    let note = |flag: &AtomicBool| {
        flag.store(true, Relaxed);
        state.request_pass();
    };
    let links = async {
        if let Err(error) = overlay::watch_links(|| note(&disturbed.links)).await {
            tracing::warn!(
                "cannot watch this host's links, so a restarted container may be cut off for a \
                 while: {error:#}"
            );
        }
    };
    let routes = async {
        if let Err(error) = tunnel::watch(|| note(&disturbed.tunnel)).await {
            tracing::warn!(
                "cannot watch this host's routes, so deleted ones may take a while to come back: \
                 {error:#}"
            );
        }
    };
    tokio::join!(links, overlay::watch_rules(|| note(&disturbed.rules)), routes);
}
