//! Sending one request to one task.

use std::{
    error::Error,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use http::{
    HeaderValue, Request, Response, StatusCode, Uri, Version,
    header::{CONNECTION, HOST, UPGRADE},
    request::Parts,
};
use hyper::{
    body::Incoming,
    client::conn::{TrySendError, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use mesh_core::model::AppProtocol;

use super::{
    http1::Http1,
    login::binds_connection,
    request_body::{RequestBody, Rewind},
    response_body::{InFlight, TaskBody},
    task::{Backend, Http2, Reserved},
};

/// The lowest stream limit recommended for servers. Past the limit, a request would queue.
const STREAMS: usize = 100;
const STREAM_WINDOW_BYTES: u32 = 256 << 10;
/// Large, so that a few clients that do not read cannot stall the others on the connection.
const CONNECTION_WINDOW_BYTES: u32 = 1 << 30;

pub enum SendError {
    /// It has had no effect, or can safely have it twice. So it can go to another task.
    Unsent(Box<Request<RequestBody>>),
    /// The request may have taken effect. The cause is `None` if the task's host is gone.
    Failed(Option<hyper::Error>),
}

impl From<TrySendError<Request<RequestBody>>> for SendError {
    fn from(mut error: TrySendError<Request<RequestBody>>) -> Self {
        match error.take_message() {
            Some(request) => Self::Unsent(request.into()),
            None => Self::Failed(Some(error.into_error())),
        }
    }
}

/// What decides which connection a request takes.
#[derive(Default)]
pub struct SendOptions {
    pub is_grpc: bool,
    pub login: Option<Arc<Reserved>>,
    /// It only tests whether a task that hangs is back.
    pub is_ping: bool,
}

type Sent = Result<Response<Incoming>, SendError>;

impl Backend {
    /// `request` is in HTTP/1.1 form, and so is one that comes back unsent.
    pub async fn send(
        self: &Arc<Self>,
        mut request: Request<RequestBody>,
        SendOptions { is_grpc, login, is_ping }: SendOptions,
    ) -> Result<Response<TaskBody>, SendError> {
        let mut in_flight = InFlight::new(self, login);
        in_flight.unanswered = (!is_ping).then(|| self.hang.note_request());
        if let http::header::Entry::Vacant(host) = request.headers_mut().entry(HOST)
            && let Ok(own) = HeaderValue::try_from(self.address.to_string())
        {
            host.insert(own);
        }
        request.body_mut().report_to(&self.progress);
        let sending = async {
            // HTTP/2 cannot switch protocols.
            let switches = request.headers().contains_key(UPGRADE);
            match is_grpc || self.task.app_protocol == AppProtocol::H2c && !switches {
                true => Box::pin(self.send_http2(request, &mut in_flight.stream)).await,
                false => self.send_http1(request, &mut in_flight).await,
            }
        };
        let sent = tokio::select! {
            biased;
            sent = sending => sent,
            () = self.until_dead() => Err(SendError::Failed(None)),
        };
        if in_flight.unanswered.take().is_some() && sent.is_ok() {
            self.hang.note_answer();
        }
        Ok(in_flight.answered_by(sent?))
    }

    /// A server may close an idle connection just as a request is sent on it. The request is then
    /// sent once more, on a new connection, if that is safe.
    async fn send_http1(
        self: &Arc<Self>,
        mut request: Request<RequestBody>,
        in_flight: &mut InFlight,
    ) -> Sent {
        let idle = match &in_flight.login {
            Some(login) => login.0.lock().take_if(Http1::is_reusable),
            None => self.take_idle(),
        };
        if let Some(connection) = idle {
            let (first, spare) = Spare::of(request);
            let sent = self.exchange(in_flight.connection.insert(connection), first).await;
            let may_repeat = match &sent {
                Ok(it) => it.status() == StatusCode::REQUEST_TIMEOUT && is_closing(it),
                Err(SendError::Unsent(_)) => true,
                Err(SendError::Failed(cause)) => {
                    spare.0.method.is_idempotent() && cause.as_ref().is_some_and(is_unanswered)
                }
            };
            let Some(again) = may_repeat.then(|| spare.into_request()).flatten() else {
                return sent;
            };
            (request, in_flight.connection) = (again, None);
        }
        match Box::pin(async { Http1::over(self.connect(None).await?).await }).await {
            Some(new) => self.exchange(in_flight.connection.insert(new), request).await,
            None => Err(SendError::Unsent(request.into())),
        }
    }

    async fn exchange(&self, connection: &mut Http1, request: Request<RequestBody>) -> Sent {
        let sent = connection.send(request).await;
        if sent.as_ref().is_err_and(|it| !it.error().is_user()) {
            self.keeps_alive.store(false, Relaxed);
        }
        Ok(sent?)
    }

    async fn send_http2(
        self: &Arc<Self>,
        request: Request<RequestBody>,
        stream: &mut Option<Arc<()>>,
    ) -> Sent {
        let connection = match binds_connection(request.headers()) {
            true => self.open_http2().await,
            false => self.http2_connection().await,
        };
        let Some(Http2 { mut sender, streams, is_reused }) = connection else {
            return Err(SendError::Unsent(request.into()));
        };
        *stream = Some(streams);
        let (mut request, spare) = Spare::of(request);
        let (target, host) = (request.uri().clone(), request.headers_mut().remove(HOST));
        let authority = host.as_ref().map_or(&[][..], HeaderValue::as_bytes);
        let uri = Uri::builder().scheme("http").authority(authority);
        let uri = uri.path_and_query(target.path_and_query().map_or("/", |it| it.as_str())).build();
        (*request.uri_mut(), *request.version_mut()) = (uri.unwrap_or_default(), Version::HTTP_2);
        let cause = match sender.try_send_request(request).await.map_err(SendError::from) {
            Ok(response) => return Ok(response),
            Err(SendError::Unsent(_)) => None,
            Err(SendError::Failed(cause)) => cause,
        };
        let may_repeat = cause.as_ref().is_none_or(|it| {
            is_unprocessed(it) || is_reused && spare.0.method.is_idempotent() && sender.is_closed()
        });
        let again = may_repeat.then(|| spare.into_request()).flatten();
        Err(again.map_or(SendError::Failed(cause), |it| SendError::Unsent(it.into())))
    }

    /// Requests share connections, which close once the task is withdrawn and they have ended.
    async fn http2_connection(self: &Arc<Self>) -> Option<Http2> {
        let was_down = self.is_down();
        let mut open = self.http2.lock().await;
        open.retain(|it| !it.sender.is_closed());
        while open.len() > 1 && open.pop_if(|it| Arc::strong_count(&it.streams) == 1).is_some() {}
        if let Some(connection) = open.iter().find(|it| Arc::strong_count(&it.streams) <= STREAMS) {
            return Some(Http2 { is_reused: true, ..connection.clone() });
        }
        // Requests that queued behind a failed attempt do not each repeat it.
        (was_down || !self.is_down()).then_some(())?;
        open.push(self.open_http2().await?);
        open.last().cloned()
    }

    async fn open_http2(self: &Arc<Self>) -> Option<Http2> {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder.initial_stream_window_size(STREAM_WINDOW_BYTES);
        builder.initial_connection_window_size(CONNECTION_WINDOW_BYTES);
        let stream = TokioIo::new(self.connect(None).await?);
        let (sender, connection) = builder.handshake(stream).await.ok()?;
        tokio::spawn(connection);
        Some(Http2 { sender, streams: Arc::default(), is_reused: false })
    }
}

/// What it takes to send a request again.
struct Spare(Parts, Rewind);

impl Spare {
    fn of(request: Request<RequestBody>) -> (Request<RequestBody>, Self) {
        let (head, body) = request.into_parts();
        let spare = Self(head.clone(), body.rewinder());
        (Request::from_parts(head, body), spare)
    }

    fn into_request(self) -> Option<Request<RequestBody>> {
        Some(Request::from_parts(self.0, self.1.body()?))
    }
}

/// Whether the connection ended before the task had answered anything.
fn is_unanswered(error: &hyper::Error) -> bool {
    !error.is_user() && !error.is_parse()
}

/// Whether the task has refused the stream, or has closed the connection before it came to it.
fn is_unprocessed(error: &hyper::Error) -> bool {
    let cause = error.source().and_then(|it| it.downcast_ref::<h2::Error>());
    cause.is_some_and(|it| {
        it.is_remote() && (it.is_go_away() || it.reason() == Some(h2::Reason::REFUSED_STREAM))
    })
}

/// With 408, that is how a server ends an idle connection, without having read a request.
fn is_closing(response: &Response<Incoming>) -> bool {
    response
        .headers()
        .get(CONNECTION)
        .is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(b"close"))
}
