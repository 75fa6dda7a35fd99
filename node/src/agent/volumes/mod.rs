//! This node's part in moving, exporting and importing volumes.

pub(super) mod notes;
mod receiver;
mod store;
mod transfers;

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use mesh_core::{ids::Index, model::check_volume_name};
use mesh_wire::{
    peer::{AcceptVolume, DescribeVolume, MeasureVolumes},
    volume::{Contents, Measures},
};
use notes::Note;
use parking_lot::Mutex;
pub(super) use store::Store;
use tokio::task::spawn_blocking;

use super::prepare::Host;

pub struct Volumes {
    host: Arc<Host>,
    /// Of the move that this node is receiving: its id, its bytes so far, and what it waits for.
    progress: Mutex<Option<(Index, u64, Option<String>)>>,
}

impl Volumes {
    pub(super) fn new(host: Arc<Host>) -> Self {
        Self { host, progress: Mutex::default() }
    }

    pub fn progress(&self) -> Option<(Index, u64, Option<String>)> {
        self.progress.lock().clone()
    }

    pub async fn describe(&self, call: DescribeVolume) -> Result<Option<Contents>> {
        let store = Store::open(&self.host, call.in_engine).await?;
        let Some(path) = store.find(&call.name).await? else { return Ok(None) };
        spawn_blocking(move || mesh_volume::measure(&path)).await?.map(Some)
    }

    pub async fn accept(&self, call: AcceptVolume) -> Result<()> {
        check_volume_name(&call.name).map_err(anyhow::Error::msg)?;
        let store = Store::open(&self.host, call.in_engine).await?;
        if !store.exists(&call.name).await? {
            store.make(&call.name).await?;
        }
        Ok(notes::set(&self.host.data, &call.name, Some(Note::InUse))?)
    }

    /// Notes each copy on this node that another node's takes the place of.
    pub async fn keep_notes(&self) {
        let Host { replica, data, me, .. } = &*self.host;
        let mut earlier = replica.catalog();
        let follow = replica.follow(async |catalog| {
            for name in catalog.volumes.left_behind_since(&earlier.volumes, *me) {
                if let Err(error) = notes::set(data, name, Some(Note::LeftBehind)) {
                    tracing::warn!(
                        "cannot note that volume {name} has moved to another node: {error}"
                    );
                }
            }
            earlier = catalog;
        });
        follow.await;
    }

    pub async fn measure(&self, call: MeasureVolumes) -> Result<Measures> {
        let (store, mut used) = (Store::open(&self.host, call.in_engine).await?, BTreeMap::new());
        for name in call.names {
            if let Some(path) = store.find(&name).await? {
                used.insert(
                    name,
                    spawn_blocking(move || mesh_volume::measure(&path)).await??.space,
                );
            }
        }
        Ok(Measures { used, free: mesh_volume::free_space(&store.root().await?)? })
    }
}
