//! This node's part in moving, restoring, exporting, importing and deleting volumes.

pub(super) mod incoming_move;
pub(super) mod notes;
pub(super) mod restore;
pub(super) mod rounds;
mod set_aside;
mod sizes;
mod snapshot;
mod steps;
mod store;
mod transfers;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Result, bail};
use mesh_core::{
    catalog::{Location, state},
    model::check_volume_name,
};
use mesh_engine::RETRY_PAUSE;
use mesh_wire::{
    peer::{AcceptVolume, DeleteVolume, DescribeVolume, MeasureVolumes},
    volume::{Contents, Measures},
};
use notes::Note;
pub use restore::fetch;
pub use set_aside::set_aside;
pub use sizes::Sizes;
pub use snapshot::{Snapshot, TooSlow, now};
pub(super) use steps::{Progress, Steps};
pub use store::Store;
use tokio::time::{Instant, sleep};
pub use transfers::open;

use super::host::Host;

/// How long to wait for the containers of a service that was just removed.
const IN_USE_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn describe(host: &Arc<Host>, call: DescribeVolume) -> Result<Option<Contents>> {
    Store::open(host, call.in_engine).await?.measure(&call.name).await
}

pub async fn measure(host: &Arc<Host>, call: MeasureVolumes) -> Result<Measures> {
    let (store, mut used) = (Store::open(host, call.in_engine).await?, BTreeMap::new());
    for name in call.names {
        used.extend(store.measure(&name).await?.map(|it| (name, it.space)));
    }
    Ok(Measures { used, free: mesh_volume::free_space(&store.root().await?)? })
}

pub async fn accept(host: &Arc<Host>, call: AcceptVolume) -> Result<()> {
    check_volume_name(&call.name).map_err(anyhow::Error::msg)?;
    let store = Store::open(host, call.in_engine).await?;
    if !store.exists(&call.name).await? {
        store.make(&call.name).await?;
    }
    Ok(notes::set(&host.data, &call.name, Some(Note::InUse))?)
}

pub async fn delete(host: &Arc<Host>, DeleteVolume { name, index }: DeleteVolume) -> Result<()> {
    check_volume_name(&name).map_err(anyhow::Error::msg)?;
    // A deploy may have come in between.
    let catalog = host.replica.reach(index).await;
    let is_spare = state::spare_copies(&catalog, &name).is_ok_and(|it| it.contains(&host.me));
    // A task that was replaced while this node was lost may still be running here.
    if let Some(user) = state::users_of_copy(&catalog, &name, host.me).first() {
        bail!("a task of {} is still using that copy", user.name);
    }
    let volume =
        if is_spare { catalog.volume(&name) } else { state::unused_volume(&catalog, &name) };
    let in_engine = volume?.in_engine;
    let (store, began) = (Store::open(host, in_engine).await?, Instant::now());
    while let Err(error) = store.remove(&name).await {
        if !in_engine || began.elapsed() >= IN_USE_TIMEOUT {
            return Err(error);
        }
        sleep(RETRY_PAUSE).await;
    }
    Ok(notes::set(&host.data, &name, None)?)
}

/// Whether another node's copy has replaced this one.
pub fn is_left_behind(host: &Host, location: &Location) -> bool {
    let Location::Volume { name, .. } = location else { return false };
    Note::of(&host.data, name) == Some(Note::LeftBehind)
}

/// Marks each copy on this node as left behind when its volume moves to another node.
pub(super) async fn keep_notes(Host { replica, data, me, .. }: &Host) {
    let mut earlier = replica.catalog();
    let follow = replica.follow(async |catalog| {
        for name in catalog.volumes.left_behind_since(&earlier.volumes, *me) {
            if let Err(error) = notes::set(data, name, Some(Note::LeftBehind)) {
                tracing::warn!("cannot record that volume {name} has moved: {error}");
            }
        }
        earlier = catalog;
    });
    follow.await;
}
