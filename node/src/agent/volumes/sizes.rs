//! The sizes for `volume ls`. Measuring reads a whole tree, so a listing may not wait for it.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use mesh_core::catalog::Location;
use parking_lot::Mutex;
use tokio::{task::spawn_blocking, time::timeout};

use super::store::Store;
use crate::agent::host::Host;

const PATIENCE: Duration = Duration::from_millis(500);
/// A size is used for this many times as long as it took to measure.
const REUSE_FACTOR: u32 = 100;
const FORGOTTEN_AFTER: Duration = Duration::from_secs(24 * 3600);

#[derive(Default)]
pub struct Sizes {
    /// Each with the time at which it is to be measured again.
    known: Mutex<BTreeMap<Location, (Option<u64>, Instant)>>,
    measuring: Arc<tokio::sync::Mutex<()>>,
}

impl Sizes {
    pub async fn read(
        self: &Arc<Self>,
        host: &Arc<Host>,
        locations: Vec<Location>,
    ) -> Vec<Option<u64>> {
        let refreshing = async {
            let turn = self.measuring.clone().lock_owned().await;
            let (this, host, locations) = (self.clone(), host.clone(), locations.clone());
            tokio::spawn(async move {
                this.refresh(&host, locations).await;
                drop(turn);
            })
            .await
        };
        let _ = timeout(PATIENCE, refreshing).await;
        let known = self.known.lock();
        locations.iter().map(|it| known.get(it)?.0).collect()
    }

    async fn refresh(&self, host: &Arc<Host>, locations: Vec<Location>) {
        self.known.lock().retain(|_, (_, until)| until.elapsed() < FORGOTTEN_AFTER);
        for location in locations {
            let began = Instant::now();
            if self.known.lock().get(&location).is_none_or(|(_, until)| *until <= began) {
                let bytes = measure(host, &location).await.ok();
                self.known.lock().insert(location, (bytes, began + began.elapsed() * REUSE_FACTOR));
            }
        }
    }
}

async fn measure(host: &Arc<Host>, location: &Location) -> Result<u64> {
    let store = Store::open(host, location.is_in_engine()).await?;
    let Some(path) = store.locate(location).await? else { return Ok(0) };
    Ok(spawn_blocking(move || mesh_volume::measure(&path)).await??.space.bytes)
}
