//! The mesh itself: its nodes, token, settings, backups and recovery.

use std::collections::BTreeMap;

use axum::{
    Json,
    extract::{Path, State},
    response::Response,
};
use mesh_api::{Changed, Check, FailureKind, NodeView, Token};
use mesh_core::{
    catalog::{Command, NodeCommand, state, view::node_removal::RemovalMode},
    model::{
        AccessRole::{Admin, Read},
        Presence,
    },
    status::DrainStep,
};
use mesh_os::clock;
use serde_json::{Value, json};

use super::{
    Reply,
    caller::Acting,
    handles::Handle,
    openapi::{BYTES, Body, Route},
    view::Reader,
};
use crate::{
    admission::{nodes, settings},
    backup,
    doctor::{self, Doctor},
    membership::{Membership, join},
    policy::PolicyLibrary,
};

pub fn routes() -> Vec<Route> {
    vec![
        Route::new(Read, "GET nodes", nodes, "List the nodes").lists::<NodeView>(),
        Route::new(
            Admin,
            "POST nodes/{node}/{action}",
            change_node,
            "Change a node. The actions are drain, activate, remove, force-remove, discard \
             (force-remove and give up its data), and label (with the labels to set or remove)",
        )
        .takes(Body::json::<Labels>())
        .changes(),
        Route::new(Admin, "GET drains/{node}", preview_drain, "Preview the drain of a node")
            .lists::<DrainStep>(),
        Route::new(Admin, "GET doctor", doctor, "Check this node's host and its network links")
            .lists::<Check>(),
        Route::new(
            Read,
            "GET encryption",
            encryption,
            "List the reasons why traffic between hosts is not encrypted",
        )
        .lists::<Check>(),
        Route::new(Admin, "GET token", token, "Get the join token").gives(Body::json::<Token>()),
        Route::new(Admin, "POST token", rotate_token, "Replace the join token")
            .gives(Body::json::<Token>()),
        Route::new(Read, "GET settings", settings, "Get the mesh's settings")
            .gives(Body::json::<BTreeMap<String, Value>>()),
        Route::new(Admin, "POST settings", set, "Change a setting, given as its key and its value")
            .takes(Body::json::<(String, String)>())
            .changes(),
        Route::new(Admin, "GET backup", backup, "Back up the catalog, with policies and secrets")
            .gives(BYTES),
        Route::new(Admin, "POST recover", recover, "Start a new mesh from this node's catalog")
            .gives(Body::json::<BTreeMap<String, Value>>()),
    ]
}

async fn nodes(reader: Reader, State(membership): Handle<Membership>) -> Response {
    let view = reader.view().await;
    let voters = reader.replica.voters();
    let leader = reader.replica.leader().filter(|_| !view.stale);
    let nodes =
        view.catalog.nodes.values().filter(|node| !membership.is_removed(node)).map(|node| {
            let state = membership.state_of(node);
            let rebooting = node.shutdown.is_some() && !node.is_lost();
            let availability = match node.presence {
                _ if node.removal.is_some() => "removing",
                _ if node.draining => "drained",
                _ if rebooting => "rebooting",
                Presence::Away => "restarting",
                _ if node.flaps.quarantined_until() > clock::wall() => "flapping",
                _ => "active",
            };
            NodeView {
                name: node.name().into(),
                id: node.id,
                state: state.into(),
                health: membership.health_of(&view.catalog, node),
                voter: voters.contains(&node.id),
                leader: leader == Some(node.id),
                version: node.profile.version_number().into(),
                format: node.profile.format(),
                address: node.profile.address.to_string(),
                availability: availability.into(),
                rebooting,
                labels: node.labels.clone(),
                tasks: view.catalog.ledger().tasks_on(node.id),
                engine: node.has_engine,
                successor: state::successor_of(&view.catalog, node).map(|it| it.id),
                unknown_tasks: node
                    .strays
                    .iter()
                    .map(|(id, stray)| (*id, stray.description.clone()))
                    .collect(),
            }
        });
    let mut nodes: Vec<_> = nodes.collect();
    nodes.sort_by(|a, b| a.name.cmp(&b.name));
    view.reply(nodes)
}

pub type Labels = BTreeMap<String, Option<String>>;

async fn change_node(
    Acting(admission): Acting,
    Path((name, action)): Path<(String, String)>,
    labels: Option<Json<Labels>>,
) -> Reply<Json<Changed>> {
    let remove = async |mode| nodes::remove(&admission, &name, mode).await.map(Json);
    let command = match action.as_str() {
        "drain" => return nodes::drain(&admission, &name).await.map(Json),
        "activate" => NodeCommand::Drain(false),
        "remove" => return remove(RemovalMode::Orderly).await,
        "force-remove" => return remove(RemovalMode::Forced).await,
        "discard" => return remove(RemovalMode::DiscardingData).await,
        "label" => NodeCommand::Label(labels.unwrap_or_default().0),
        _ => {
            return Err(FailureKind::NotFound.because(
                "unknown action; use drain, activate, remove, force-remove, discard or label",
            ));
        }
    };
    admission
        .write(|catalog| Ok(Command::Node(catalog.find_node(&name)?.id, command)))
        .await
        .map(Json)
}

async fn preview_drain(
    reader: Reader,
    State(library): Handle<PolicyLibrary>,
    Path(name): Path<String>,
) -> Reply<Response> {
    let view = reader.view().await;
    let preview = nodes::preview_drain(&library, &view.catalog, view.catalog.find_node(&name)?);
    Ok(view.reply(preview.await?.steps))
}

async fn doctor(State(doctor): Handle<Doctor>) -> Json<Vec<Check>> {
    Json(doctor.examine().await)
}

async fn encryption(reader: Reader) -> Json<Vec<Check>> {
    Json(doctor::encryption::of_mesh(&reader.restrict(reader.replica.catalog())))
}

async fn token(reader: Reader) -> Reply<Response> {
    let view = reader.view().await;
    if view.catalog.token.is_empty() {
        return Err(
            FailureKind::NoQuorum.because("this node has not received the catalog yet; try again")
        );
    }
    Ok(view.reply(Token { token: view.catalog.token.to_string() }))
}

async fn rotate_token(Acting(admission): Acting) -> Reply<Json<Token>> {
    let token = join::new_token();
    admission.write(|_| Ok(Command::RotateToken(token.clone()))).await?;
    Ok(Json(Token { token }))
}

async fn settings(reader: Reader) -> Response {
    let view = reader.view().await;
    let settings = &view.catalog.settings;
    let zone = settings.time_zone.as_deref().unwrap_or("UTC");
    let ingress = &settings.ingress;
    let proxies: Vec<_> = ingress.trusted_proxies.iter().map(ToString::to_string).collect();
    view.reply(json!({
        "acme-directory": ingress.acme_directory.as_deref().unwrap_or("off"),
        "acme-dns-command": *ingress.acme_dns_command,
        "acme-dns-port": ingress.acme_dns_port(),
        // Its key is a secret.
        "acme-eab": ingress.acme_external_account.as_ref().map(|it| &it.id),
        "acme-email": ingress.acme_email,
        "acme-resolver": *ingress.acme_resolver,
        "container-subnet": view.catalog.addresses.subnet,
        "disable-cascading-deletion": settings.disable_cascading_deletion,
        "encrypt-traffic": settings.encrypt_traffic,
        "format": view.catalog.format,
        "http-port": ingress.http_port,
        "https-port": ingress.https_port,
        "time-zone": zone,
        "traefik-labels": ingress.traefik_labels,
        "trusted-proxies": proxies.join(","),
    }))
}

async fn set(
    Acting(admission): Acting,
    Json((key, value)): Json<(String, String)>,
) -> Reply<Json<Changed>> {
    settings::set(&admission, &key, value).await.map(Json)
}

async fn backup(reader: Reader, State(policies): Handle<PolicyLibrary>) -> Reply<Response> {
    let view = reader.view().await;
    let (mut head, _) = view.reply(()).into_parts();
    head.headers.remove("content-type");
    Ok(Response::from_parts(head, backup::file::pack(&view.catalog, &policies).await?.into()))
}

async fn recover(State(membership): Handle<Membership>) -> Reply<Json<Value>> {
    Ok(Json(json!({"mesh": membership.recover().await?})))
}
