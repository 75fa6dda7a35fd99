//! Calls between nodes, over libp2p. Noise proves each side's key, and the catalog says which
//! keys are members.

mod directory;
mod distance;
mod link;
mod network;
mod pool;
mod server;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::{IpAddr, SocketAddr},
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use directory::Directory;
use futures::{
    FutureExt, TryFutureExt,
    future::{BoxFuture, Shared},
};
use libp2p_core::muxing::SubstreamBox;
use libp2p_identity::Keypair;
pub use link::Link;
use mesh_core::{catalog::Catalog, codec, ids::NodeId};
use mesh_transport::Transport;
use mesh_wire::peer::{Call, Envelope, Lane, Member, Refusal, Request, Roster};
pub use network::{Listener, Network, Tcp};
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::{mpsc, watch},
    task::JoinSet,
};

/// How long a member's recorded address is tried before the one that it last called from.
const HEAD_START: Duration = Duration::from_millis(300);

/// Answers a request from the holder of a key, with an encoded `Ok(reply)`.
pub type Handler =
    Box<dyn Fn(Arc<[u8]>, Request) -> BoxFuture<'static, Option<Vec<u8>>> + Send + Sync>;

/// Admits the holder of a credential, by its key. Returns the mesh's proof, and a sender for the
/// connection's further streams. The connection ends when their receiver is dropped.
pub type Greeter = Box<
    dyn Fn(Arc<[u8]>) -> BoxFuture<'static, Result<([u8; 32], mpsc::Sender<SubstreamBox>), String>>
        + Send
        + Sync,
>;

/// The other nodes that gossip reports as neither suspected nor down.
pub type Alive = watch::Receiver<BTreeSet<NodeId>>;

type Dialing = Shared<BoxFuture<'static, Result<Arc<Link>, Unsent>>>;

pub struct Net {
    pub me: NodeId,
    pub key: Arc<[u8]>,
    /// Where peers reach this node.
    pub address: SocketAddr,
    pub network: Arc<dyn Network>,
    runtime: Handle,
    /// Runs transfers and sends large appends, so that encrypting them delays no heartbeat.
    transfers: Handle,
    dialler: Mutex<Transport>,
    directory: Mutex<Directory>,
    links: Mutex<HashMap<(NodeId, Lane), Dialing>>,
    round_trips: Mutex<distance::RoundTrips>,
    handler: OnceLock<Handler>,
    members_changed: watch::Sender<()>,
    /// A peer's notice that this node no longer belongs to the mesh.
    dismissal: watch::Sender<Option<Refusal>>,
    sources: watch::Sender<HashMap<NodeId, IpAddr>>,
}

impl Net {
    /// Must be called on the runtime that will run all connections except transfers.
    pub fn new(
        network: Arc<dyn Network>,
        key: &Keypair,
        address: SocketAddr,
        transfers: Handle,
    ) -> Result<Arc<Self>> {
        let public = key.public().to_peer_id().to_bytes();
        Ok(Arc::new(Self {
            me: NodeId::of_key(&public),
            key: public.into(),
            address,
            runtime: Handle::current(),
            transfers,
            dialler: Mutex::new(network.dialler(key)?),
            network,
            directory: Mutex::default(),
            links: Mutex::default(),
            round_trips: Mutex::default(),
            handler: OnceLock::new(),
            members_changed: watch::Sender::new(()),
            dismissal: watch::Sender::new(None),
            sources: watch::Sender::default(),
        }))
    }

    pub fn serve(self: &Arc<Self>, listener: Listener, handler: Handler, greeter: Greeter) {
        self.handler.get_or_init(|| handler);
        self.runtime.spawn(server::serve(self.clone(), listener.transport, Arc::new(greeter)));
    }

    pub fn roster(&self) -> Roster {
        self.directory.lock().roster.clone()
    }

    pub fn peers(&self) -> Vec<NodeId> {
        self.directory.lock().roster.members.keys().copied().filter(|id| *id != self.me).collect()
    }

    /// The number of members, including this node.
    pub fn size(&self) -> usize {
        self.directory.lock().roster.members.len()
    }

    pub fn learn(&self, roster: Roster) {
        let before = self.directory.lock().learn(roster);
        self.after_update(before);
    }

    /// For a node that has joined another mesh.
    pub fn replace_roster(&self, roster: Roster) {
        *self.directory.lock() = Directory::default();
        self.dismissal.send_replace(None);
        self.learn(roster);
    }

    pub fn follow(&self, catalog: &Catalog) {
        let before = self.directory.lock().follow(catalog);
        self.after_update(before);
    }

    /// Notes that the holder of `key`, if that is a member, has been found at `address`.
    pub fn hint(&self, key: &[u8], address: SocketAddr) {
        let mut directory = self.directory.lock();
        if directory.is_member(key) {
            directory.hint(NodeId::of_key(key), address);
        }
    }

    /// `before` are the members, if they have changed.
    fn after_update(&self, before: Option<BTreeMap<NodeId, Member>>) {
        let Some(before) = before else { return };
        let (mut links, directory) = (self.links.lock(), self.directory.lock());
        let members = &directory.roster.members;
        // Anything that still answers at a node's old address is a clone.
        links.retain(|(id, _), _| members.get(id).is_some_and(|it| before.get(id) == Some(it)));
        self.members_changed.send_replace(());
    }

    pub fn members_changed(&self) -> watch::Receiver<()> {
        self.members_changed.subscribe()
    }

    /// The address that each member's latest connection came from.
    pub fn sources(&self) -> watch::Receiver<HashMap<NodeId, IpAddr>> {
        self.sources.subscribe()
    }

    fn note_source(&self, member: NodeId, source: IpAddr) {
        self.sources.send_if_modified(|sources| {
            let is_news = sources.insert(member, source) != Some(source);
            if is_news {
                let directory = self.directory.lock();
                sources.retain(|id, _| directory.roster.members.contains_key(id));
            }
            is_news
        });
    }

    pub fn dismissal(&self) -> watch::Receiver<Option<Refusal>> {
        self.dismissal.subscribe()
    }

    pub fn is_member(&self, key: &[u8]) -> bool {
        self.directory.lock().is_member(key)
    }

    async fn handle(&self, key: Arc<[u8]>, request: Request) -> Option<Vec<u8>> {
        self.handler.get()?(key, request).await
    }

    /// The round-trip time to the farthest node.
    pub fn round_trip(&self) -> Duration {
        self.round_trips.lock().longest
    }

    /// Extends `limit` by the time to connect to the farthest node, and for that to ask another.
    pub fn allowing_for_distance(&self, limit: Duration) -> Duration {
        limit.saturating_add(self.round_trip() * 4)
    }

    pub fn is_connected<C: Call>(&self, node: NodeId) -> bool {
        let links = self.links.lock();
        let dialed = links.get(&(node, C::LANE)).and_then(|dialing| dialing.peek());
        dialed.is_some_and(|it| it.as_ref().is_ok_and(|link| link.is_usable()))
    }

    /// Starts connecting ahead of a call.
    pub fn prepare<C: Call>(self: &Arc<Self>, node: NodeId) {
        if node != self.me {
            drop(self.link(node, C::LANE));
        }
    }

    /// Calls a member, which may be this node itself. `limit` need not allow for distance.
    pub async fn call<C: Call>(
        self: &Arc<Self>,
        node: NodeId,
        call: C,
        limit: Duration,
    ) -> Result<C::Reply> {
        self.call_in_lane(C::LANE, node, call, limit).await
    }

    /// As [`Self::call`], and also fails with the error that the node reports.
    pub async fn ask<T>(
        self: &Arc<Self>,
        node: NodeId,
        call: impl Call<Reply = Result<T, String>>,
        limit: Duration,
    ) -> Result<T> {
        self.call(node, call, limit).await?.map_err(anyhow::Error::msg)
    }

    pub async fn call_in_lane<C: Call>(
        self: &Arc<Self>,
        lane: Lane,
        node: NodeId,
        call: C,
        limit: Duration,
    ) -> Result<C::Reply> {
        let limit = self.allowing_for_distance(limit);
        let reply = tokio::time::timeout(limit, self.exchange(node, lane, call.into())).await;
        let reply = decode::<C>(&reply.map_err(|_| anyhow!("the node does not answer"))??)?;
        if let Err(refusal @ (Refusal::Removed | Refusal::Recovered)) = &reply {
            self.dismissal
                .send_if_modified(|held| held.replace(refusal.clone()).as_ref() != Some(refusal));
        }
        Ok(reply?)
    }

    /// Calls whoever is at the other end of `link`, member or not.
    pub async fn call_over<C: Call>(&self, link: &Link, call: C) -> Result<C::Reply> {
        Ok(decode::<C>(&link.exchange(self.seal(call.into())).await?)??)
    }

    async fn exchange(
        self: &Arc<Self>,
        node: NodeId,
        lane: Lane,
        request: Request,
    ) -> Result<Vec<u8>> {
        if node == self.me {
            let reply = self.handle(self.key.clone(), request).await;
            return reply.context("this node is not serving");
        }
        let link = self.link(node, lane).await?;
        // Gossip is answered at once, so its latency is the network's.
        let is_sample = matches!(request, Request::Gossip(_) | Request::ForwardGossip(_));
        let began = Instant::now();
        let sealed = self.seal(request);
        let exchanging = async move { link.exchange(sealed).await };
        let reply = if lane == Lane::Bulk {
            // On the connection's own thread, or each frame of a large reply would wake another.
            // The set cancels it if the caller gives up.
            let mut task = JoinSet::new();
            task.spawn_on(exchanging, &self.transfers);
            task.join_next().await.context("the call was cancelled")???
        } else {
            exchanging.await?
        };
        if is_sample {
            self.round_trips.lock().record(node, began.elapsed());
        }
        Ok(reply)
    }

    fn seal(&self, request: Request) -> Vec<u8> {
        let mesh = self.directory.lock().roster.mesh;
        codec::encode(&Envelope { mesh, address: self.address, request })
    }

    /// Callers share one dial, which continues even if they give up.
    fn link(self: &Arc<Self>, node: NodeId, lane: Lane) -> Dialing {
        let mut links = self.links.lock();
        if let Some(dialing) = links.get(&(node, lane))
            && dialing.peek().is_none_or(|done| done.as_ref().is_ok_and(|link| link.is_usable()))
        {
            return dialing.clone();
        }
        let net = self.clone();
        let dialing = self.runtime.spawn(async move { net.dial_member(node, lane).await });
        let dialing = async { dialing.await? }.map_err(|error| Unsent(format!("{error:#}")));
        let dialing = dialing.boxed().shared();
        self.runtime.spawn(dialing.clone());
        links.insert((node, lane), dialing.clone());
        dialing
    }

    async fn dial_member(&self, node: NodeId, lane: Lane) -> Result<Arc<Link>> {
        let addresses = self.directory.lock().addresses(node);
        ensure!(!addresses.is_empty(), "the node is not a member of this mesh");
        let carrier = match lane {
            Lane::Control | Lane::Work => &self.runtime,
            Lane::Bulk | Lane::Log => &self.transfers,
        };
        let attempts = (0..).zip(addresses).map(|(position, address)| {
            Box::pin(async move {
                if position > 0 {
                    tokio::time::sleep(HEAD_START).await;
                }
                let link = self.dial_on(carrier, address).await?;
                let is_right = NodeId::of_key(&link.key) == node && self.is_member(&link.key);
                ensure!(is_right, "another node now has the address {address}");
                Ok(Arc::new(link))
            })
        });
        futures::future::select_ok(attempts).await.map(|(link, _)| link)
    }

    /// `HOST:PORT`, as given to `--join`.
    pub async fn dial_seed(&self, seed: &str) -> Result<(Link, SocketAddr)> {
        let mut failure = anyhow!("the host name has no address");
        let addresses = tokio::net::lookup_host(seed).await;
        for address in addresses.context("cannot resolve the host name")? {
            let dialed = match address == self.address {
                true => Err(anyhow!("that is this node's own address")),
                false => self.dial(address).await,
            };
            match dialed {
                Ok(link) => return Ok((link, address)),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    pub async fn dial(&self, address: SocketAddr) -> Result<Link> {
        self.dial_on(&self.runtime, address).await
    }

    async fn dial_on(&self, carrier: &Handle, address: SocketAddr) -> Result<Link> {
        let dialing = {
            let _context = carrier.enter();
            mesh_transport::dial(&mut self.dialler.lock(), address)
        };
        carrier.spawn(async { dialing.await.map(|(peer, muxer)| Link::spawn(peer, muxer)) }).await?
    }
}

/// A call that certainly never reached its node.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unsent(String);

fn decode<C: Call>(bytes: &[u8]) -> Result<Result<C::Reply, Refusal>> {
    codec::decode(bytes).context("cannot read the node's reply")
}

/// Encodes what a [`Handler`] returns for a call of type `C`.
pub fn reply<C: Call>(reply: C::Reply) -> Vec<u8> {
    codec::encode(&Ok::<_, Refusal>(reply))
}
