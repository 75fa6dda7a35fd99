//! The mesh itself: its nodes, token, settings, backups and recovery.

use std::{collections::BTreeMap, time::Duration};

use axum::{
    Json,
    extract::{Path, State},
    response::Response,
};
use mesh_core::{
    catalog::{Command, NodeCommand, Setting, Subnet},
    ids::MeshId,
    model::{self, Presence},
};
use serde_json::{Value, json};

use super::{
    Node, Reply,
    reads::View,
    types::{Changed, FailureKind, NodeView, Token},
    writes::write,
};
use crate::{
    catalog, clock,
    daemon::{Daemon, backup},
    membership::join,
    net::wire::Survey,
};

pub const STATES: [&str; 3] = ["alive", "suspect", "lost"];

pub fn state(daemon: &Daemon, node: &model::Node) -> &'static str {
    let [alive, suspect, lost] = STATES;
    match node.presence {
        Presence::Lost { .. } => lost,
        Presence::Alive
            if node.id == daemon.net.me || daemon.gossip.alive.borrow().contains(&node.id) =>
        {
            alive
        }
        _ => suspect,
    }
}

pub async fn nodes(State(daemon): Node) -> Response {
    let view = View::of(&daemon).await;
    let voters = daemon.replica.voters();
    let leader = daemon.replica.leader().filter(|_| !view.stale);
    let nodes = view.catalog.nodes.values().map(|node| {
        let state = state(&daemon, node);
        let availability = match node.presence {
            _ if node.removal.is_some() => "removing",
            _ if node.draining => "drained",
            Presence::Away => "restarting",
            _ if node.flaps.quarantined_until() > clock::wall() => "flapping",
            _ => "active",
        };
        NodeView {
            name: node.name().into(),
            id: node.id,
            state: state.into(),
            voter: voters.contains(&node.id),
            leader: leader == Some(node.id),
            version: node.profile.version.clone(),
            address: node.profile.address.to_string(),
            availability: availability.into(),
            labels: node.labels.clone(),
            tasks: view.catalog.ledger().tasks_on(node.id),
            engine: node.has_engine,
            unknown_tasks: node
                .strays
                .iter()
                .map(|(id, stray)| (*id, stray.description.clone()))
                .collect(),
        }
    });
    let mut nodes: Vec<_> = nodes.collect();
    nodes.retain(|it| {
        it.id != daemon.net.me || !daemon.is_removed.load(std::sync::atomic::Ordering::Relaxed)
    });
    nodes.sort_by(|a, b| a.name.cmp(&b.name));
    view.reply(nodes)
}

pub type Labels = BTreeMap<String, Option<String>>;

pub async fn change_node(
    State(daemon): Node,
    Path((name, action)): Path<(String, String)>,
    labels: Option<Json<Labels>>,
) -> Reply<Json<Changed>> {
    let command = match action.as_str() {
        "drain" => NodeCommand::Drain(true),
        "activate" => NodeCommand::Drain(false),
        "remove" => NodeCommand::Remove { force: false },
        "force-remove" => NodeCommand::Remove { force: true },
        "label" => NodeCommand::Label(labels.unwrap_or_default().0),
        _ => {
            return Err(FailureKind::NotFound
                .because("the actions are drain, activate, remove, force-remove and label"));
        }
    };
    write(&daemon, |catalog| Ok(Command::Node(catalog.find_node(&name)?.id, command))).await
}

pub async fn token(State(daemon): Node) -> Reply<Response> {
    let view = View::of(&daemon).await;
    if view.catalog.token.is_empty() {
        return Err(
            FailureKind::NoQuorum.because("this node has yet to receive the catalog; try again")
        );
    }
    Ok(view.reply(Token { token: view.catalog.token.to_string() }))
}

pub async fn rotate_token(State(daemon): Node) -> Reply<Json<Token>> {
    let token = join::new_token();
    daemon.replica.write(Command::RotateToken(token.clone())).await?;
    Ok(Json(Token { token }))
}

pub async fn settings(State(daemon): Node) -> Response {
    let view = View::of(&daemon).await;
    let settings = &view.catalog.settings;
    let zone = settings.time_zone.as_deref().unwrap_or("UTC");
    view.reply(json!({
        "container-subnet": view.catalog.addresses.subnet,
        "disable-cascading-deletion": settings.disable_cascading_deletion,
        "time-zone": zone,
    }))
}

pub async fn set(
    State(daemon): Node,
    Json((key, value)): Json<(String, String)>,
) -> Reply<Json<Changed>> {
    let setting = match key.as_str() {
        "disable-cascading-deletion" => value
            .parse()
            .map(Setting::DisableCascadingDeletion)
            .map_err(|_| "it takes true or false"),
        "time-zone" => jiff::tz::TimeZone::get(&value)
            .map(|_| Setting::TimeZone(value))
            .map_err(|_| "it takes a name such as Europe/Paris"),
        "container-subnet" => value
            .parse()
            .map(|it| Setting::ContainerSubnet(Subnet(it)))
            .map_err(|_| "it takes a subnet such as 10.210.0.0/16"),
        _ => Err("the settings are container-subnet, disable-cascading-deletion and time-zone"),
    };
    let setting =
        setting.map_err(|why| FailureKind::Invalid.because(format!("cannot set {key}: {why}")))?;
    write(&daemon, |_| Ok(Command::Set(setting))).await
}

pub async fn backup(State(daemon): Node) -> Reply<Response> {
    let view = View::of(&daemon).await;
    let (mut head, _) = view.reply(()).into_parts();
    head.headers.remove("content-type");
    Ok(Response::from_parts(head, backup::pack(&view.catalog, &daemon.policies).await?.into()))
}

/// Founds a new mesh from this node's copy. The new id keeps the old majority from writing to it.
pub async fn recover(State(daemon): Node) -> Reply<Json<Value>> {
    const PATIENCE: Duration = Duration::from_secs(3);
    let survey = async |node| {
        Some((node, daemon.net.call(node, Survey {}, PATIENCE).await.ok()?.last_log_index))
    };
    let surveys = futures::future::join_all(
        daemon.net.peers().into_iter().chain([daemon.net.me]).map(survey),
    );
    let (surveys, fresh) =
        tokio::join!(surveys, daemon.replica.fresh(tokio::time::Instant::now() + PATIENCE));
    let (answered, voters): (BTreeMap<_, _>, _) =
        (surveys.into_iter().flatten().collect(), daemon.replica.voters());
    if fresh.is_ok()
        || voters.iter().filter(|id| answered.contains_key(id)).count() * 2 > voters.len()
    {
        return Err(FailureKind::Refused.because(
            "a quorum answers, so there is nothing to recover; `node rm` removes a dead node",
        ));
    }
    if let Some((ahead, _)) =
        answered.iter().find(|(_, last)| **last > daemon.replica.last_log_index())
    {
        let name = daemon.replica.catalog().node_name(*ahead);
        return Err(FailureKind::Refused
            .because(format!("node {name} has a newer catalog; run `recover` there")));
    }
    let old = catalog::salvage(&daemon.store)?
        .ok_or_else(|| FailureKind::Refused.because("this node has no catalog to recover from"))?;
    let recovered = old.recovered(MeshId(rand::random()), daemon.profile.clone(), clock::wall());
    let mesh = recovered.mesh;
    // In a task of its own: once Raft is stopped there must be a restart, whatever the client does.
    let founding = tokio::spawn(async move {
        let _ = daemon.replica.raft.shutdown().await;
        let founded = catalog::found(&daemon.store, &recovered, daemon.net.me).await;
        tokio::spawn(async move {
            // Time for the reply to leave.
            tokio::time::sleep(Duration::from_millis(50)).await;
            daemon.restart.notify_one();
        });
        founded
    });
    founding.await.map_err(anyhow::Error::from)??;
    Ok(Json(json!({"mesh": mesh})))
}
