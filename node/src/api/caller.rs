//! Who asks: a user of the socket, who may do anything, or the holder of a credential.

use std::sync::Arc;

use axum::{
    extract::{ConnectInfo, FromRequestParts, Request, State, connect_info::Connected},
    http::request::Parts,
    serve::IncomingStream,
};
use axum::{middleware::Next, response::Response};
use mesh_api::{Failure, FailureKind};
use mesh_core::model::AccessRole;
use mesh_os::clock;
use nix::unistd::{Uid, User};
use tokio::net::UnixListener;

use super::handles::Handles;
use crate::{
    admission::{Admission, Holder},
    catalog::{Replica, write_deadline},
};

/// By the kernel's word.
#[derive(Clone, Copy)]
pub struct Caller(Option<u32>);

impl Connected<IncomingStream<'_, UnixListener>> for Caller {
    fn connect_info(stream: IncomingStream<UnixListener>) -> Self {
        Self(stream.io().peer_cred().ok().map(|it| it.uid()))
    }
}

/// Around every route, before its body is read.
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

/// Admission on the caller's behalf.
pub struct Acting(pub Admission);

impl FromRequestParts<Handles> for Acting {
    type Rejection = std::convert::Infallible;

    async fn from_request_parts(
        request: &mut Parts,
        handles: &Handles,
    ) -> Result<Self, Self::Rejection> {
        if let Some(holder) = request.extensions.get::<Holder>() {
            let (actor, holder) = (Some(holder.credential.actor()), Some(holder.clone()));
            return Ok(Self(Admission { actor, holder, ..Admission::clone(&handles.admission) }));
        }
        let uid = request.extensions.get::<ConnectInfo<Caller>>().and_then(|it| it.0.0);
        // The host may have to ask a directory for it.
        let name = move || {
            uid.map(|uid| {
                User::from_uid(Uid::from_raw(uid))
                    .ok()
                    .flatten()
                    .map_or(uid.to_string(), |it| it.name)
            })
        };
        let user =
            tokio::task::spawn_blocking(name).await.ok().flatten().unwrap_or("unknown".into());
        let actor = Some(format!("{user}@{}", handles.membership.profile.name));
        Ok(Self(Admission { actor, ..Admission::clone(&handles.admission) }))
    }
}
