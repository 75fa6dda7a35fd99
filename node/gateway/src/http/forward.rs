//! Passing a request on to a task, and its response back.

use std::{error::Error, net::IpAddr, pin::pin, sync::Arc};

use ::headers::{Cookie, HeaderMapExt};
use http::{
    HeaderValue, Request, Response, StatusCode, Uri, Version,
    header::{CONNECTION, CONTENT_TYPE, LOCATION, SET_COOKIE, TRANSFER_ENCODING, UPGRADE},
    request::Parts,
};
use http_body_util::Either;
use hyper::{body::Body, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;
use mesh_core::{ids::TaskId, signals::Outcome};

use super::{
    body::Content,
    client::Client,
    headers::remove_hop_by_hop,
    own_answer::{self, refusal},
};
use crate::{
    backend::{
        BodyError, ClientBody, Pool, RequestBody, Search, SendError, SendOptions, TaskBody, assets,
    },
    observe::{Measurement, Observer, SampledRequest},
};

pub struct Forwarding<'a> {
    pub client: &'a Arc<Client>,
    /// The original client's address, even behind a trusted proxy.
    pub address: IpAddr,
    pub pool: &'a Arc<Pool>,
    pub observer: &'a Arc<Observer>,
    /// What the client asked for, if that may be replayed.
    pub anonymous_uri: Option<Uri>,
    /// The protocol that the client asks to switch to.
    pub upgrade: Option<HeaderValue>,
    pub is_grpc: bool,
    pub is_https: bool,
    pub sticky_cookie: Option<&'a str>,
    pub max_body: u64,
}

/// Matches gRPC, which needs HTTP/2 end to end, but not gRPC-Web.
pub fn is_grpc(request: &Parts) -> bool {
    let media_type =
        || request.headers.get(CONTENT_TYPE)?.as_bytes().strip_prefix(b"application/grpc");
    request.version == Version::HTTP_2
        && media_type().is_some_and(|rest| !rest.starts_with(b"-web"))
}

impl Forwarding<'_> {
    pub async fn send(mut self, mut head: Parts, body: Option<ClientBody>) -> Response<Content> {
        let size = body.as_ref().map_or(Some(0), |it| it.size_hint().exact());
        if size > Some(self.max_body) {
            return too_large();
        }
        let in_use = self.pool.begin_use();
        if size.is_none() {
            head.headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        let tunnel = self.upgrade.clone().and_then(|protocol| {
            head.headers.extend([(CONNECTION, UPGRADE.into()), (UPGRADE, protocol)]);
            head.extensions.remove::<OnUpgrade>()
        });
        let sticks_to = self
            .sticky_cookie
            .and_then(|name| head.headers.typed_get::<Cookie>()?.get(name)?.parse().ok());
        let mut measurement = Measurement::new(self.observer, &head, self.is_grpc);
        let is_plain = body.is_none() && tunnel.is_none();
        if let Some(uri) = self.anonymous_uri.take().filter(|_| is_plain) {
            measurement.offer(|| SampledRequest::of(&head, &uri, self.pool));
        }
        let may_borrow = is_plain && self.pool.members().is_mixed && assets::is_asset(&head);
        let stuck_uri = sticks_to.map(|_| Box::new(head.uri.clone()));
        let asset = may_borrow.then(|| Box::new(head.clone()));
        let limited = |body| RequestBody::new(body, self.max_body, self.is_grpc);
        let request = Request::from_parts(head, body.map_or_else(RequestBody::empty, limited));
        let mut response = match self.send_to_any_task(request, sticks_to, &mut measurement).await {
            Ok(response) => response,
            Err(answer) => return *answer,
        };
        let task = response.body().backend().task;
        if let Some(head) = asset.filter(|it| assets::is_missing(it, &response))
            && let Some(lent) = Box::pin(assets::borrow(self.pool, &head, task.revision)).await
        {
            measurement.end(Outcome::Borrowed);
            response = lent;
        }
        if sticks_to == Some(task.id)
            && stuck_uri.is_some_and(|it| is_about_session(&it, &response))
        {
            measurement.end(Outcome::Session);
        }
        if sticks_to != Some(task.id) {
            response.headers_mut().extend(self.cookie_for(task.id).map(|it| (SET_COOKIE, it)));
        }
        response.body_mut().in_use = in_use;
        match (response.status() == StatusCode::SWITCHING_PROTOCOLS, tunnel) {
            (true, Some(tunnel)) => open_tunnel(self.client.clone(), tunnel, response),
            (true, None) => {
                measurement.end(Outcome::NoAnswer);
                failure(None)
            }
            (false, _) => {
                remove_hop_by_hop(response.headers_mut());
                response.map(|body| Either::Left(Either::Left(measurement.watch(body))))
            }
        }
    }

    /// The error is the response to send instead.
    async fn send_to_any_task(
        &self,
        mut request: Request<RequestBody>,
        sticks_to: Option<TaskId>,
        measurement: &mut Measurement,
    ) -> Result<Response<TaskBody>, Box<Response<Content>>> {
        let logins = &self.client.logins;
        let mut search =
            Search::new(self.pool, logins.task_in(self.pool, self.address).or(sticks_to));
        while let Some(backend) = search.next().await {
            let login = logins.for_request(self.address, &backend, request.headers());
            let options = SendOptions { is_grpc: self.is_grpc, login, is_ping: false };
            let sent =
                measurement.wait_for(backend.task, pin!(backend.send(request, options))).await;
            match sent {
                Ok(response) => {
                    measurement.answered(&response);
                    return Ok(response);
                }
                Err(SendError::Failed(cause)) => {
                    let answer = failure(cause);
                    let is_tasks_fault = answer.status().is_server_error();
                    measurement.end(if is_tasks_fault {
                        Outcome::NoAnswer
                    } else {
                        Outcome::Abandoned
                    });
                    return Err(answer.into());
                }
                Err(SendError::Unsent(unsent)) => request = *unsent,
            }
            // Counts as one failure, however many retries follow.
            measurement
                .end_unsent(backend.is_down() && !backend.is_starting() && !search.has_failed());
            search.failed(backend);
        }
        Err(refusal(StatusCode::SERVICE_UNAVAILABLE, "the service has no healthy task").into())
    }

    fn cookie_for(&self, task: TaskId) -> Option<HeaderValue> {
        let (name, secure) = (self.sticky_cookie?, if self.is_https { "; Secure" } else { "" });
        format!("{name}={task}; Path=/; HttpOnly; SameSite=Lax{secure}").try_into().ok()
    }
}

/// Whether the response may say no more than that this client's login has expired.
fn is_about_session(uri: &Uri, response: &Response<TaskBody>) -> bool {
    let location =
        response.headers().get(LOCATION).and_then(|it| Uri::try_from(it.as_bytes()).ok());
    matches!(response.status().as_u16(), 401 | 403 | 429)
        || response.status().is_redirection() && location.is_some_and(|it| it.path() != uri.path())
}

fn too_large() -> Response<Content> {
    refusal(StatusCode::PAYLOAD_TOO_LARGE, "the request body is larger than this service accepts")
}

fn failure(cause: Option<hyper::Error>) -> Response<Content> {
    match cause.as_ref().and_then(|it| it.source()?.downcast_ref()) {
        Some(BodyError::TooLarge) => too_large(),
        Some(BodyError::Stalled) => {
            refusal(StatusCode::REQUEST_TIMEOUT, "the request body timed out")
        }
        Some(BodyError::Broken) => {
            refusal(StatusCode::BAD_REQUEST, "the request body is malformed")
        }
        None => refusal(StatusCode::BAD_GATEWAY, "the task sent no valid response"),
    }
}

/// Relays an upgraded connection, such as a WebSocket. It counts as a request while it is open.
fn open_tunnel(
    client: Arc<Client>,
    downstream: OnUpgrade,
    mut response: Response<TaskBody>,
) -> Response<Content> {
    let upstream = hyper::upgrade::on(&mut response);
    let (head, mut body) = response.into_parts();
    tokio::spawn(async move {
        let Ok((near, far)) = tokio::try_join!(downstream, body.upgraded(upstream)) else { return };
        let (mut near, mut far) = (TokioIo::new(near), TokioIo::new(far));
        tokio::select! {
            _ = tokio::io::copy_bidirectional(&mut near, &mut far) => {}
            () = body.backend().until_dead() => {}
        }
        drop(client);
    });
    Response::from_parts(head, own_answer::bytes(""))
}
