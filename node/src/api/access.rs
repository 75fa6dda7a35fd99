//! Credentials.

use std::time::Duration;

use axum::{
    Json,
    extract::{Path, State},
    response::Response,
};
use mesh_api::{AccessView, CallerView, Changed, CreateAccess, CreatedAccess};
use mesh_core::{
    catalog::Command,
    codec::Feature,
    ids::Digest,
    model::{
        AccessRole::{Admin, Read},
        Credential,
    },
};
use mesh_os::clock;
use mesh_transport::credential::Secret;

use super::{
    Reply,
    caller::Acting,
    handles::Handle,
    openapi::{Body, Route},
    view::Reader,
};
use crate::{admission::Caller, catalog::Replica};

pub fn routes() -> Vec<Route> {
    vec![
        Route::new(Read, "GET caller", caller, "Get the caller's identity and role")
            .gives(Body::json::<CallerView>()),
        Route::new(Admin, "GET access", list, "List the credentials").lists::<AccessView>(),
        Route::new(Admin, "POST access/{name}", create, "Create a credential")
            .takes(Body::json::<CreateAccess>())
            .gives(Body::json::<CreatedAccess>()),
        Route::new(Admin, "DELETE access/{name}", remove, "Revoke and disconnect a credential")
            .changes(),
    ]
}

async fn caller(
    Caller { actor, holder }: Caller,
    State(replica): Handle<Replica>,
) -> Json<CallerView> {
    let (role, projects) = holder.map_or((Admin, Default::default()), |it| {
        (it.credential.role, it.credential.projects.clone())
    });
    Json(CallerView { actor, role, projects, mesh: Some(replica.catalog().mesh.to_string()) })
}

async fn list(reader: Reader) -> Response {
    let view = reader.view().await;
    let describe = |it: &Credential| AccessView {
        name: it.name.clone(),
        role: it.role,
        projects: it.projects.clone(),
        allow: it.grants.clone(),
        created_at: it.created_at,
        expires_at: it.expires_at,
        expired: it.has_expired(clock::wall()),
    };
    let mut all = Vec::from_iter(view.catalog.credentials.values().map(|it| describe(it)));
    all.sort_by(|a, b| a.name.cmp(&b.name));
    view.reply(all)
}

async fn create(
    Acting(admission): Acting,
    Path(name): Path<String>,
    Json(request): Json<CreateAccess>,
) -> Reply<Json<CreatedAccess>> {
    let (CreateAccess { role, projects, allow, expires_in_seconds }, secret, now) =
        (request, Secret::random(), clock::wall());
    let expires_at = expires_in_seconds.map(|it| now + Duration::from_secs(it.into()));
    let credential = Credential {
        name,
        role,
        projects,
        grants: allow,
        proof_key: secret.proof_key(),
        created_at: now,
        expires_at,
    };
    let has_pattern = credential.projects.iter().any(|it| it.contains('*'));
    let command = Command::AddCredential(Digest::of(&secret.public_key()), credential);
    let Changed { warnings, .. } =
        admission.write_needing(has_pattern.then_some(Feature::Previews), command).await?;
    Ok(Json(CreatedAccess { credential: secret.to_string(), warnings }))
}

async fn remove(Acting(admission): Acting, Path(name): Path<String>) -> Reply<Json<Changed>> {
    admission.write(|_| Ok(Command::RemoveCredential(name))).await.map(Json)
}
