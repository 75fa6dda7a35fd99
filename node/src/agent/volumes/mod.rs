//! This node's part in moving, exporting and importing volumes.

mod receiver;
mod store;
mod transfers;

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use mesh_core::ids::Index;
use mesh_wire::{peer::MeasureVolumes, volume::Measures};
use parking_lot::Mutex;
use store::Store;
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

    pub async fn measure(&self, call: MeasureVolumes) -> Result<Measures> {
        let (store, mut used) = (Store::open(&self.host, call.in_engine).await?, BTreeMap::new());
        for name in call.names {
            if let Some(path) = store.find(&name).await? {
                used.insert(name, spawn_blocking(move || mesh_volume::measure(&path)).await??);
            }
        }
        Ok(Measures { used, free: mesh_volume::free_space(&store.root().await?)? })
    }
}
