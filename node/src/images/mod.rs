//! The images that the mesh keeps itself, and that nodes get from each other.
//!
//! No node knows where an image is: it asks. So the catalog holds only a digest, whoever has a blob can
//! give it, and the digest proves what was given.

mod answers;
mod fetch;
mod load;
mod senders;
mod upkeep;

use std::{sync::Arc, time::Duration};

pub use answers::{in_engine, missing_from};
use anyhow::{Result, anyhow};
use futures::{
    FutureExt, StreamExt,
    stream::{self, BoxStream},
};
use mesh_core::{codec::FIRST_FORMAT, ids::NodeId, model::ImageKey};
use mesh_engine::Engine;
use mesh_image::{Locks, Store};
use mesh_os::data_dir::DataDir;
use mesh_wire::peer::{Call, FindImage, ImageCopy};
use parking_lot::Mutex;
use rand::seq::SliceRandom;
use tokio::sync::Notify;

use crate::{
    catalog::Replica,
    net::{Alive, Net},
};

const ASKED_AT_ONCE: usize = 8;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

pub struct ImageLibrary {
    pub store: Store,
    pub engine: Engine,
    net: Arc<Net>,
    replica: Arc<Replica>,
    alive: Alive,
    /// Likely to have the next blob too.
    last_source: Mutex<Option<NodeId>>,
    saving: Locks,
    loading: Locks,
    /// Told when the revisions change, and when the store learns which files one needs.
    needs_cleaning: Notify,
}

impl ImageLibrary {
    /// Must be called on an actix thread.
    pub fn start(
        data: &DataDir,
        engine: Engine,
        net: Arc<Net>,
        replica: Arc<Replica>,
        alive: Alive,
    ) -> Arc<Self> {
        let library = Arc::new(Self {
            store: Store::at(&data.layers()),
            engine,
            net,
            replica,
            alive,
            last_source: Mutex::default(),
            saving: Locks::default(),
            loading: Locks::default(),
            needs_cleaning: Notify::new(),
        });
        actix::spawn(library.clone().keep_up());
        library
    }

    /// The other nodes' answers as they come. The order of asking is random, to spread the load.
    fn ask_peers<C: Call<Reply = Option<T>> + Send + 'static, T: Send + 'static>(
        &self,
        call: impl Fn() -> C,
    ) -> BoxStream<'static, (NodeId, T)> {
        let catalog = self.replica.catalog();
        let can_answer = |id: &NodeId| {
            catalog.nodes.get(id).is_some_and(|it| it.profile.format() > FIRST_FORMAT)
        };
        let mut peers: Vec<_> = self.alive.borrow().iter().copied().filter(can_answer).collect();
        peers.shuffle(&mut rand::rng());
        let last = *self.last_source.lock();
        peers.sort_by_key(|it| Some(*it) != last);
        let ask = |node| {
            let (net, call) = (self.net.clone(), call());
            async move { Some((node, net.call(node, call, ANSWER_TIMEOUT).await.ok()??)) }.boxed()
        };
        let asking = stream::iter(Vec::from_iter(peers.into_iter().map(ask)));
        asking.buffer_unordered(ASKED_AT_ONCE).filter_map(std::future::ready).boxed()
    }

    fn other_copies(&self, key: &ImageKey) -> BoxStream<'static, (NodeId, ImageCopy)> {
        self.ask_peers(|| FindImage { key: key.clone() })
    }

    /// Whether some node that answers has all of it.
    pub async fn exists(&self, key: &ImageKey) -> bool {
        self.own_copy(key).await.is_some() || self.other_copies(key).next().await.is_some()
    }

    /// Has one of `nodes` hold an image, if only other nodes do.
    pub async fn keep_on_one_of(&self, key: &ImageKey, nodes: &[NodeId]) -> Result<()> {
        let own = self.own_copy(key).await.map(|_| self.net.me);
        let mut holders = stream::iter(own).chain(self.other_copies(key).map(|(node, _)| node));
        let mut exists = false;
        while let Some(holder) = holders.next().await {
            if nodes.contains(&holder) {
                return Ok(());
            }
            exists = true;
        }
        if exists { self.spread(key, nodes, 1).await } else { Ok(()) }
    }

    /// Has `count` of `nodes` hold an image, the first that can. The error is the last that one gave.
    pub async fn spread(&self, key: &ImageKey, nodes: &[NodeId], count: usize) -> Result<()> {
        let is_up = |id: &NodeId| *id == self.net.me || self.alive.borrow().contains(id);
        let untried = Mutex::new(Vec::from_iter(nodes.iter().copied().filter(is_up)).into_iter());
        let next = || untried.lock().next();
        let make_copy = || async {
            let mut failure = anyhow!("too few nodes answer");
            while let Some(node) = next() {
                match self.ask_to_hold(node, key).await {
                    Ok(_) => return Ok(()),
                    Err(error) => {
                        failure = error
                            .context(format!("node {}", self.replica.catalog().node_name(node)))
                    }
                }
            }
            Err(failure)
        };
        futures::future::try_join_all(Vec::from_iter((0..count).map(|_| make_copy())))
            .await
            .map(drop)
    }

    /// Uses the store off this thread, which a slow disk must not hold up.
    async fn in_store<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> T + Send + 'static,
    ) -> Result<T> {
        let store = self.store.clone();
        Ok(tokio::task::spawn_blocking(move || work(&store)).await?)
    }
}
