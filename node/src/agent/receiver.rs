//! Receiving the volumes that are moved or restored to this node, one at a time.

use std::sync::Arc;

use mesh_core::catalog::Catalog;
use parking_lot::Mutex;

use super::{
    host::Host,
    standby::Standbys,
    volumes::{Progress, Steps, Store, incoming_move, restore},
};

pub struct Receiver {
    host: Arc<Host>,
    standbys: Arc<Standbys>,
    progress: Mutex<Option<Progress>>,
}

impl Receiver {
    pub fn new(host: Arc<Host>, standbys: Arc<Standbys>) -> Self {
        Self { host, standbys, progress: Mutex::default() }
    }

    pub fn progress(&self) -> Option<Progress> {
        self.progress.lock().clone()
    }

    pub async fn run(&self) {
        let Self { host, standbys, progress } = self;
        // Registering has ended whatever an earlier daemon was receiving.
        host.until_registered().await;
        restore::settle(host).await;
        for in_engine in [false, true] {
            let _ = async { Store::open(host, in_engine).await?.discard_leftovers().await }.await;
        }
        let next = |catalog: &Catalog| {
            catalog.moves.iter().find(|it| it.to == host.me && it.is_under_way()).cloned()
        };
        while host.replica.subscribe().wait_for(|it| next(&it.catalog).is_some()).await.is_ok() {
            let Some(record) = &next(&host.replica.catalog()) else { continue };
            *progress.lock() = Some((record.id, 0, None));
            let steps = Steps { host, record, progress };
            let set = host.replica.catalog().standbys.for_move(&record.volumes, host.me).cloned();
            let received = match (&*record.restore, set) {
                (Some(restore), _) => restore::run(&steps, restore).await,
                (None, Some(set)) => standbys.receive_move(&steps, &set).await,
                (None, None) => incoming_move::run(&steps).await,
            };
            steps.end(&received).await;
        }
    }
}
