//! Identifies the caller: a user of the socket, who may do anything, or the holder of a credential.

use std::{convert::Infallible, sync::Arc};

use axum::{
    extract::{ConnectInfo, FromRequestParts, Request, State, connect_info::Connected},
    http::request::Parts,
    middleware::Next,
    response::Response,
    serve::IncomingStream,
};
use mesh_api::{Failure, FailureKind};
use mesh_core::model::AccessRole;
use mesh_os::clock;
use nix::unistd::{Uid, User};
use tokio::net::UnixListener;

use super::handles::Handles;
use crate::{
    admission::{Admission, Caller, Holder},
    catalog::{Replica, write_deadline},
};

/// The user id at the other end of the socket, as the kernel reports it.
#[derive(Clone, Copy)]
pub struct SocketUser(Option<u32>);

impl Connected<IncomingStream<'_, UnixListener>> for SocketUser {
    fn connect_info(stream: IncomingStream<UnixListener>) -> Self {
        Self(stream.io().peer_cred().ok().map(|it| it.uid()))
    }
}

/// Runs for every route, before its body is read.
pub async fn require_role(
    State(role): State<AccessRole>,
    request: Request,
    next: Next,
) -> Result<Response, Failure> {
    request.extensions().get::<Holder>().map_or(Ok(()), |it| it.credential.check_role(role))?;
    Ok(next.run(request).await)
}

/// A node that is cut off does not hear of a revocation, so it must not go by its own catalog.
pub async fn confirm_credential(
    State(replica): State<Arc<Replica>>,
    request: Request,
    next: Next,
) -> Result<Response, Failure> {
    if let Some(key) = request.extensions().get::<Holder>().map(|it| it.key) {
        let catalog = replica.fresh(write_deadline()).await.map_err(|_| {
            FailureKind::NoQuorum.because(format!(
                "refused: the mesh has no quorum (missing: {}), so this node cannot tell whether \
                 your credential has been revoked. Nothing was changed. Try another node, or use \
                 this one's socket, as with `--host ssh://HOST`",
                mesh_core::text::list(replica.missing_voters())
            ))
        })?;
        catalog.credential(&key, clock::wall())?;
    }
    Ok(next.run(request).await)
}

impl FromRequestParts<Handles> for Caller {
    type Rejection = Infallible;

    async fn from_request_parts(
        request: &mut Parts,
        handles: &Handles,
    ) -> Result<Self, Infallible> {
        if let Some(holder) = request.extensions.get::<Holder>() {
            return Ok(Self { actor: holder.credential.actor(), holder: Some(holder.clone()) });
        }
        let uid = request.extensions.get::<ConnectInfo<SocketUser>>().and_then(|it| it.0.0);
        // The host may have to ask a directory service for the name.
        let user = tokio::task::spawn_blocking(move || uid.map(user_name)).await.ok().flatten();
        let (user, node) = (user.as_deref().unwrap_or("unknown"), &handles.membership.profile.name);
        Ok(Self { actor: format!("{user}@{node}"), holder: None })
    }
}

fn user_name(uid: u32) -> String {
    User::from_uid(Uid::from_raw(uid)).ok().flatten().map_or(uid.to_string(), |it| it.name)
}

/// Admission on the caller's behalf.
pub struct Acting(pub Admission);

impl FromRequestParts<Handles> for Acting {
    type Rejection = Infallible;

    async fn from_request_parts(
        request: &mut Parts,
        handles: &Handles,
    ) -> Result<Self, Infallible> {
        let caller = Caller::from_request_parts(request, handles).await?;
        Ok(Self(handles.admission.on_behalf_of(caller)))
    }
}
