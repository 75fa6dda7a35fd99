//! From a data directory and some flags to a member of a mesh.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use libp2p_identity::Keypair;
use mesh_core::{
    catalog::Catalog,
    ids::{Index, MeshId, NodeId},
    model::Profile,
};
use mesh_engine::Engine;
use mesh_keeper::engine::flaws;
use mesh_os::{clock, data_dir::DataDir};
use mesh_wire::{peer::Roster, stored::Identity};
use tokio::runtime::Handle;

use super::{identity, options::Options, platform::Platform, restore};
use crate::{
    catalog,
    catalog::{
        Replica, store,
        store::{Store, key},
    },
    membership::{
        comeback::{self, Findings},
        gossip::Gossip,
        join, versions,
    },
    net::{Listener, Net},
    traffic::overlay,
};

const ENGINE_TIMEOUT: Duration = Duration::from_secs(1);
const SURVEY_TIMEOUT: Duration = Duration::from_millis(2500);

/// The parts that run on the mesh's own thread.
pub struct Member {
    pub runtime: Handle,
    pub data: DataDir,
    /// The addresses given to `--join`.
    pub seeds: Vec<String>,
    pub key: Keypair,
    pub store: Store,
    pub profile: Profile,
    pub net: Arc<Net>,
    pub listener: Listener,
    pub gossip: Gossip,
    pub replica: Arc<Replica>,
    pub engine: Engine,
    pub has_new_address: bool,
    /// The catalog index at which this node has just joined.
    pub joined_at: Option<Index>,
    /// Another node has a longer log.
    pub is_behind: bool,
}

impl Member {
    pub async fn start(
        platform: Arc<dyn Platform>,
        data: DataDir,
        options: Options,
    ) -> Result<Self> {
        platform.runtime("mesh")?.spawn(become_member(platform, data, options)).await?
    }
}

async fn become_member(
    platform: Arc<dyn Platform>,
    data: DataDir,
    options: Options,
) -> Result<Member> {
    let unreadable = |error| store::explain(&data.store(), error);
    let store = platform.open_store(options.store_keys()?)?;
    let stored = store.get::<Identity>(key::IDENTITY).map_err(unreadable)?;
    let own = catalog::salvage(&store).map_err(unreadable)?;
    let known = known_roster(&store, own.as_ref()).map_err(unreadable)?;
    let mut identity = identity::next(stored, own.as_ref(), &options)?;
    let members = Vec::from_iter(own.iter().flat_map(|it| it.nodes.values().cloned()));
    drop(own);
    let restore = restore::due(&options, &data, known.is_some())?;
    let key = identity::key(&identity).map_err(unreadable)?;
    let me = NodeId::of_key(&key.public().to_peer_id().to_bytes());
    let before =
        known.as_ref().and_then(|roster| roster.members.get(&me)).map(|member| member.address);

    let network = platform.network();
    let listener = network.listen(&key, identity.listen)?;
    identity.listen = listener.address;
    let address = identity::address(&identity, &options.join, before);
    let net = Net::new(network, &key, address, platform.runtime("transfers")?)?;
    let mut findings = Findings::default();
    if let Some(roster) = known.clone() {
        net.learn(roster);
        let limit = (identity.failure_timeout / 2).min(SURVEY_TIMEOUT);
        let survey = comeback::survey(&net, &options.join, limit);
        let (surveyed, versions) =
            tokio::join!(survey, versions::check_members(&net, &members, limit));
        findings = versions.map(|()| surveyed)?;
    }
    let mut elsewhere = BTreeSet::from_iter(before.into_iter().chain(findings.recorded_at));
    elsewhere.remove(&net.address);
    for &other in &elsewhere {
        join::refuse_duplicate(&net, &net.key, other, net.address).await?;
        tracing::warn!(
            "this node was previously at {other}. If this is a copy, do not start the original, \
             and stop that host's tasks with `meshnode stop-tasks`"
        );
    }
    let engine = Engine::find(identity.docker_host.as_deref())?;
    let answer = engine.ping(ENGINE_TIMEOUT).await;
    if let Err(why) = &answer {
        tracing::info!(
            "no container engine was found, so this node runs only processes for now ({why:#})"
        );
    }
    let mut flaws = Vec::new();
    if answer.is_ok() {
        flaws = flaws::of(&engine, &data, ENGINE_TIMEOUT).await.unwrap_or_default();
        flaws.iter().for_each(|flaw| tracing::warn!("{flaw}; {}", flaw.remedy()));
    }
    let underlay = overlay::underlay(net.address.ip()).await.filter(|_| flaws.is_empty());
    let profile = identity::profile(&identity, &net, platform.capacity(), answer.is_ok(), underlay);
    let has_new_address =
        !elsewhere.is_empty() || store.get(key::HAS_MOVED).map_err(unreadable)? == Some(true);
    let saving = store.write(move |writer| {
        writer.put(key::IDENTITY, &identity)?;
        writer.put(key::HAS_MOVED, &has_new_address)
    });
    saving.await.context("cannot write to the store")?;

    let mut joined_at = None;
    match (known, restore) {
        (Some(_), _) if findings.is_superseded => {
            if let Err(error) = rejoin(&data, &store, &net, &options, &profile).await {
                tracing::error!(
                    "the mesh was recovered without this node, which cannot rejoin it: {error:#}"
                );
            }
        }
        (Some(roster), _) => {
            if !options.join.is_empty() && roster.members.len() == 1 {
                tracing::warn!(
                    "--join is ignored, because this node has its own mesh; to join another, \
                     start with an empty data directory"
                );
            }
        }
        (None, Some(source)) => {
            restore::found(&source, &options, &data, &store, &profile, &engine).await?
        }
        (None, None) if options.join.is_empty() => {
            let (mesh, token) = (MeshId(rand::random()), join::new_token());
            let mut catalog = Catalog::found(mesh, &token, profile.clone(), clock::wall());
            *catalog.settings.encrypt_traffic = true;
            catalog::found(&store, &catalog, me).await?;
            let address = net.address;
            tracing::info!(
                "created a new mesh; other nodes join with `--join {address}` and the output of \
                 `meshnode token`"
            );
        }
        (None, None) => {
            let roster = join::join(&net, &options.join, options.token()?, &profile).await?;
            joined_at = Some(roster.index);
            net.learn(roster.clone());
            store.write(move |writer| writer.put(key::ROSTER, &roster)).await?;
            tracing::info!("joined the mesh");
        }
    }

    let is_behind = findings.longest_log > catalog::last_log_index(&store).map_err(unreadable)?;
    if is_behind {
        catalog::step_down(&store, me).await?;
    }
    let gossip = Gossip::start(net.clone(), profile.generation, profile.failure_timeout);
    let replica =
        Replica::start(store.clone(), net.clone(), gossip.alive.clone(), profile.failure_timeout)
            .await
            .map_err(unreadable)?;
    Ok(Member {
        runtime: Handle::current(),
        data,
        seeds: options.join,
        key,
        store,
        profile,
        net,
        listener,
        gossip,
        replica,
        engine,
        has_new_address,
        joined_at,
        is_behind,
    })
}

/// Joins the mesh that was recovered from this node's. The node keeps its id, tasks and volumes.
async fn rejoin(
    data: &DataDir,
    store: &Store,
    net: &Net,
    options: &Options,
    profile: &Profile,
) -> Result<()> {
    let roster = join::join(net, &options.join, options.token()?, profile).await?;
    let kept = data.store().with_extension("before-recovery");
    std::fs::copy(data.store(), &kept).context("cannot keep a copy of the old catalog")?;
    net.replace_roster(roster.clone());
    store
        .write(move |writer| writer.forget_mesh().and_then(|()| writer.put(key::ROSTER, &roster)))
        .await?;
    tracing::info!(
        "joined the recovered mesh; the catalog of the old one is in {}",
        kept.display()
    );
    Ok(())
}

/// The newest list of members in the store, if it belongs to a mesh.
fn known_roster(store: &Store, own: Option<&Catalog>) -> Result<Option<Roster>> {
    let own = own.map(Roster::of);
    // The log's tail may never be committed, so any real roster must count as newer.
    Ok(own.map(|roster| Roster { index: 0, ..roster }).or(store.get(key::ROSTER)?))
}
