//! From a data directory and some flags to a member of a mesh.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use mesh_core::{
    catalog::Catalog,
    ids::{MeshId, NodeId},
    model::Profile,
};
use mesh_keeper::engine::Engine;
use mesh_os::{clock, data_dir::DataDir};
use mesh_wire::{peer::Roster, stored::Identity};

use super::{identity, options::Options};
use crate::{
    backup, catalog,
    catalog::{
        Replica, store,
        store::{Store, key},
    },
    membership::{gossip::Gossip, join},
    net::{Listener, Net},
    traffic::overlay,
};

const ENGINE_TIMEOUT: Duration = Duration::from_secs(1);

/// The parts that run on the mesh's own thread.
pub struct Member {
    pub store: Store,
    pub profile: Profile,
    pub net: Arc<Net>,
    pub listener: Listener,
    pub gossip: Gossip,
    pub replica: Arc<Replica>,
    pub engine: Engine,
}

pub async fn become_member(data: DataDir, options: Options) -> Result<Member> {
    let unreadable = |error| store::explain(&data.store(), error);
    let store = Store::open(&data.store())?;
    let stored = store.get::<Identity>(key::IDENTITY).map_err(unreadable)?;
    let known = known_roster(&store).map_err(unreadable)?;
    let mut identity = identity::next(stored, &options)?;
    let key = identity::key(&identity).map_err(unreadable)?;
    let me = NodeId::of_key(&key.public().to_peer_id().to_bytes());
    let before =
        known.as_ref().and_then(|roster| roster.members.get(&me)).map(|member| member.address);

    let listener = Listener::bind(&key, identity.listen)?;
    identity.listen = listener.address;
    let net = Net::new(&key, identity::address(&identity, &options.join, before))?;
    if let Some(before) = before {
        join::refuse_duplicate(&net, &net.key, before, net.address).await?;
    }
    let engine = Engine::find(identity.docker_host.as_deref())?;
    let answer = engine.ping(ENGINE_TIMEOUT).await;
    if let Err(why) = &answer {
        tracing::info!(
            "there is no container engine, so this node runs only processes for now ({why})"
        );
    }
    let profile = identity::profile(
        &identity,
        &net,
        answer.is_ok(),
        overlay::underlay(net.address.ip()).await,
    );
    store
        .write(move |writer| writer.put(key::IDENTITY, &identity))
        .await
        .context("cannot write to the store")?;

    match (known, &options.restore) {
        (Some(_), Some(_)) => bail!(
            "{} already holds a mesh; restore into an empty data directory",
            data.path().display()
        ),
        (Some(roster), None) => {
            if !options.join.is_empty() && roster.members.len() == 1 {
                tracing::warn!(
                    "--join is ignored, as this node has a mesh of its own; to join another, start with an empty data directory"
                );
            }
            net.learn(roster);
        }
        (None, Some(path)) => {
            let catalog = backup::unpack(path, &data)?.recovered(
                MeshId(rand::random()),
                profile.clone(),
                clock::wall(),
            );
            catalog::found(&store, &catalog, me).await?;
            tracing::info!("restored {} as mesh {}", path.display(), catalog.mesh);
        }
        (None, None) if options.join.is_empty() => {
            let catalog = Catalog::found(
                MeshId(rand::random()),
                &join::new_token(),
                profile.clone(),
                clock::wall(),
            );
            catalog::found(&store, &catalog, me).await?;
            let address = net.address;
            tracing::info!(
                "founded a new mesh; others join with `--join {address}` and the output of `meshnode token`"
            );
        }
        (None, None) => {
            let roster = join::join(&net, &options.join, options.token()?.as_deref(), &profile)
                .await?
                .roster;
            net.learn(roster.clone());
            store.write(move |writer| writer.put(key::ROSTER, &roster)).await?;
            tracing::info!("joined the mesh");
        }
    }

    let gossip = Gossip::start(net.clone(), profile.generation, profile.failure_timeout);
    let replica =
        Replica::start(store.clone(), net.clone(), gossip.alive.clone(), profile.failure_timeout)
            .await
            .map_err(unreadable)?;
    Ok(Member { store, profile, net, listener, gossip, replica, engine })
}

/// The newest list of members in the store, if it belongs to a mesh.
fn known_roster(store: &Store) -> Result<Option<Roster>> {
    let own = catalog::salvage(store)?.map(|catalog| Roster::of(&catalog));
    // The log's tail may never be committed, so any real roster must count as newer.
    Ok(own.map(|roster| Roster { index: 0, ..roster }).or(store.get(key::ROSTER)?))
}
