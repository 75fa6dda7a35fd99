//! The images that the mesh stores itself, and that nodes fetch from each other.
//!
//! Nothing records where an image is: a node asks its peers. The catalog holds only a digest, so
//! any node that has a blob can serve it, and the receiver verifies it against the digest.

mod engine;
mod fetch;
mod load;
pub mod senders;
mod upkeep;

use std::{sync::Arc, time::Duration};

use anyhow::{Result, anyhow};
pub use engine::{in_engine, missing_from};
pub use fetch::{fetch, hold, size_anywhere};
use futures::{
    FutureExt, StreamExt,
    stream::{self, BoxStream},
};
pub use load::load;
use mesh_core::{
    ids::{Digest, NodeId},
    model::ImageKey,
};
use mesh_engine::Engine;
use mesh_image::{Locks, Store, TRANSFER_TIMEOUT};
use mesh_os::data_dir::DataDir;
use mesh_wire::peer::{Call, FindImage, HoldImage, ImageCopy, ReadImageBlob};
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
    /// The node that served the last blob, which probably has the next one too.
    last_source: Mutex<Option<NodeId>>,
    saving: Locks,
    loading: Locks,
    /// Notified when the revisions change, or the store learns which files one of them needs.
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
        actix::spawn(upkeep::run(library.clone()));
        library
    }

    pub async fn own_copy(&self, key: &ImageKey) -> Option<ImageCopy> {
        if let Some(manifest) = self.whole(key).await {
            return Some(ImageCopy::InStore(manifest));
        }
        let has_engine = self.replica.catalog().nodes.get(&self.net.me)?.has_engine;
        // Saving from the engine would produce a different manifest than the one requested.
        if !has_engine || matches!(key, ImageKey::Manifest(_)) {
            return None;
        }
        in_engine(&self.engine.connect().await.ok()?, key).await.ok()?.map(|_| ImageCopy::InEngine)
    }

    async fn whole(&self, key: &ImageKey) -> Option<Digest> {
        let key = key.clone();
        self.in_store(move |store| store.whole(&key)).await.ok()?
    }

    pub async fn own_size(&self, digest: Digest) -> Option<u64> {
        self.in_store(move |store| store.claim(digest)).await.ok()?
    }

    pub async fn read(&self, ReadImageBlob { digest, offset }: ReadImageBlob) -> Result<Vec<u8>> {
        Ok(self.in_store(move |store| store.chunk(digest, offset)).await??)
    }

    pub async fn verify(&self, digest: Digest) {
        let _ = self.in_store(move |store| store.discard_if_damaged(digest)).await;
    }

    async fn ask_to_hold(&self, node: NodeId, key: &ImageKey) -> Result<Digest> {
        self.net.ask(node, HoldImage { key: key.clone() }, TRANSFER_TIMEOUT).await
    }

    /// Streams the peers' answers as they arrive. They are asked in random order, to spread load.
    fn ask_peers<C: Call<Reply = Option<T>> + Send + 'static, T: Send + 'static>(
        &self,
        call: impl Fn() -> C,
    ) -> BoxStream<'static, (NodeId, T)> {
        let mut peers = Vec::from_iter(self.alive.borrow().iter().copied());
        peers.shuffle(&mut rand::rng());
        let last = *self.last_source.lock();
        peers.sort_by_key(|it| Some(*it) != last);
        self.ask_each(peers, call)
    }

    fn ask_each<C: Call<Reply = Option<T>> + Send + 'static, T: Send + 'static>(
        &self,
        peers: Vec<NodeId>,
        call: impl Fn() -> C,
    ) -> BoxStream<'static, (NodeId, T)> {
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

    /// Whether a reachable node has the complete image.
    pub async fn exists(&self, key: &ImageKey) -> bool {
        self.own_copy(key).await.is_some() || self.other_copies(key).next().await.is_some()
    }

    /// Copies an image to one of `nodes`, if only other nodes have it.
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

    /// Copies an image to the first `count` of `nodes` that accept it. Fails with the last error.
    pub async fn spread(&self, key: &ImageKey, nodes: &[NodeId], count: usize) -> Result<()> {
        let is_up = |id: &NodeId| *id == self.net.me || self.alive.borrow().contains(id);
        let untried = Mutex::new(Vec::from_iter(nodes.iter().copied().filter(is_up)).into_iter());
        let next = || untried.lock().next();
        let make_copy = || async {
            let mut failure = anyhow!("too few nodes are reachable");
            while let Some(node) = next() {
                match self.ask_to_hold(node, key).await {
                    Ok(_) => return Ok(()),
                    Err(error) => failure = error.context(self.label(node)),
                }
            }
            Err(failure)
        };
        futures::future::try_join_all(Vec::from_iter((0..count).map(|_| make_copy())))
            .await
            .map(drop)
    }

    fn label(&self, node: NodeId) -> String {
        format!("node {}", self.replica.catalog().node_name(node))
    }

    /// Runs `work` on the blocking pool, so that a slow disk does not stall this thread.
    async fn in_store<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> T + Send + 'static,
    ) -> Result<T> {
        let store = self.store.clone();
        Ok(tokio::task::spawn_blocking(move || work(&store)).await?)
    }
}
