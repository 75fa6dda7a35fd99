//! Getting connections to healthy tasks: published ports, names, and the containers' network.
//!
//! What to send where is decided in [`mesh_core::routes`]. This tells the other nodes of this one's
//! tasks, and makes the sockets and the kernel match the routes.

pub mod drain;
mod offers;
pub mod overlay;

use std::{collections::BTreeMap, net::Ipv4Addr, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use mesh_core::{
    codec,
    ids::{Index, NodeId},
    model::Profile,
    routes::{Names, Offer, Overlay, Routes},
};
use mesh_gateway::{dns, proxy};
use mesh_os::data_dir::DataDir;
use mesh_wire::peer;
pub use offers::Offers;
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::{Notify, watch},
    time::timeout,
};

use crate::{
    catalog::Replica,
    net::{Alive, Net},
};

/// For this node's catalog to catch up with an offer, and for its routes to follow.
const CATCH_UP: Duration = Duration::from_secs(1);
/// Covers a firewall reload that has flushed the kernel's rules.
const REPAIR_INTERVAL: Duration = Duration::from_secs(30);
const REMEMBER_INTERVAL: Duration = Duration::from_millis(100);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

pub struct Router {
    me: NodeId,
    replica: Arc<Replica>,
    runtime: Handle,
    pub offers: Arc<Offers>,
    /// The latest from each node, this one included.
    known: Mutex<BTreeMap<NodeId, Offer>>,
    /// How many times someone has asked for the routes to be brought up to date.
    asked: watch::Sender<u64>,
    applied: watch::Sender<Applied>,
    leave: Notify,
}

#[derive(Default)]
struct Applied {
    asked: u64,
    index: Index,
    /// Or why the kernel could not be set up.
    overlay: Option<Result<Overlay, String>>,
    has_left: bool,
}

impl Router {
    /// On threads of its own, so that traffic and the rest of the daemon never wait for each other.
    pub fn start(
        data: &DataDir,
        profile: &Profile,
        net: Arc<Net>,
        replica: Arc<Replica>,
        alive: Alive,
    ) -> Result<Arc<Self>> {
        let threads =
            std::thread::available_parallelism().map_or(1, |cores| (cores.get() / 2).clamp(1, 4));
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(threads)
            .thread_name("traffic")
            .enable_all()
            .build()?;
        let remembered =
            std::fs::read(data.offers()).ok().and_then(|bytes| codec::decode(&bytes).ok());
        let mut remembered: BTreeMap<NodeId, Offer> = remembered.unwrap_or_default();
        remembered.remove(&net.me);
        let router = Arc::new(Self {
            me: net.me,
            offers: Arc::new(Offers::new(profile.generation, net, replica.clone(), alive.clone())),
            replica,
            runtime: runtime.handle().clone(),
            known: Mutex::new(remembered),
            asked: watch::Sender::new(0),
            applied: watch::Sender::default(),
            leave: Notify::new(),
        });
        runtime.spawn(router.clone().remember_offers(data.offers()));
        std::mem::forget(runtime);
        Ok(router)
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
            let (bytes, draft) = (codec::encode(&*self.known.lock()), path.with_extension("new"));
            if tokio::fs::write(&draft, bytes).await.is_ok() {
                let _ = tokio::fs::rename(draft, &path).await;
            }
            tokio::time::sleep(REMEMBER_INTERVAL).await;
        }
    }

    fn learn(&self, node: NodeId, offer: Offer) {
        let mut known = self.known.lock();
        if known.get(&node).is_none_or(|held| held.sequence < offer.sequence) {
            known.insert(node, offer);
            self.asked.send_modify(|count| *count += 1);
        }
    }

    /// Answers once no new connection will go against the offer. The reply is this node's own.
    pub async fn receive(&self, from: NodeId, call: peer::Exchange) -> Option<Offer> {
        self.learn(from, call.offer);
        let _ = timeout(CATCH_UP, self.replica.reach(call.index)).await;
        if self.applied.borrow().asked > 0 {
            self.settle().await;
        }
        self.offers.current().filter(|_| call.wants_reply)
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

    pub fn gateway(&self) -> Option<Ipv4Addr> {
        Some(self.applied_overlay()?.ok()?.gateway)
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

    async fn run(self: Arc<Self>) {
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
        let gateway_in_use = overlay::gateway_in_use().await;
        let names = watch::Sender::new(Names::default());
        let (mut proxy, mut kernel) = (proxy::Proxy::default(), overlay::Kernel::default());
        let mut server: Option<(Ipv4Addr, dns::Server)> = None;
        self.asked.send_modify(|count| *count += 1);
        loop {
            let (asked_now, catalog) =
                (*asked.borrow_and_update(), catalogs.borrow_and_update().catalog.clone());
            let routes = {
                let mut known = self.known.lock();
                known.retain(|node, _| !catalog.revoked.contains(node));
                Routes::new(&catalog, self.me, &known, &alive.borrow_and_update())
            };
            names.send_replace(routes.names);
            proxy.follow(routes.listeners, routes.doubtful).await;
            let overlay = match routes.overlay {
                Some(mut overlay) => {
                    gateway_in_use.into_iter().for_each(|it| overlay.keep_gateway(it, &catalog));
                    let mut result = kernel.follow(&overlay).await;
                    if result.is_ok()
                        && server.as_ref().is_none_or(|(address, _)| *address != overlay.gateway)
                    {
                        result = dns::Server::start(overlay.gateway, names.subscribe())
                            .await
                            .map(|it| server = Some((overlay.gateway, it)));
                    }
                    Some(result.map(|()| overlay).map_err(|error| format!("{error:#}")))
                }
                None => None,
            };
            let failure = overlay.as_ref().and_then(|it| it.clone().err());
            let before = self.applied.send_replace(Applied {
                asked: asked_now,
                index: catalog.index,
                overlay,
                has_left: false,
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
                () = tokio::time::sleep(if failure.is_some() { RETRY_PAUSE } else { REPAIR_INTERVAL }) => {}
                () = self.leave.notified() => break,
            }
        }
        if let Err(error) = kernel.clear().await {
            tracing::error!("cannot remove the containers' network: {error:#}");
        }
        self.applied.send_modify(|it| it.has_left = true);
    }
}
