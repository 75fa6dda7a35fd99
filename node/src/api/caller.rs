//! Who is at the other end of the socket.

use axum::{
    extract::{ConnectInfo, FromRequestParts, connect_info::Connected},
    http::request::Parts,
    serve::IncomingStream,
};
use nix::unistd::{Uid, User};
use tokio::net::UnixListener;

use super::handles::Handles;
use crate::admission::Admission;

/// By the kernel's word.
#[derive(Clone, Copy)]
pub struct Caller(Option<u32>);

impl Connected<IncomingStream<'_, UnixListener>> for Caller {
    fn connect_info(stream: IncomingStream<UnixListener>) -> Self {
        Self(stream.io().peer_cred().ok().map(|it| it.uid()))
    }
}

/// Admission on the caller's behalf.
pub struct Acting(pub Admission);

impl FromRequestParts<Handles> for Acting {
    type Rejection = std::convert::Infallible;

    async fn from_request_parts(
        request: &mut Parts,
        handles: &Handles,
    ) -> Result<Self, Self::Rejection> {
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
