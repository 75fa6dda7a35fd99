//! Sending one request to one task.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll},
};

use bytes::Bytes;
use http::{
    HeaderValue, Request, Response, Uri, Version,
    header::{HOST, UPGRADE},
};
use hyper::{
    body::{Body, Frame, Incoming, SizeHint},
    client::conn::{TrySendError, http2},
    upgrade::{OnUpgrade, Upgraded},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use mesh_core::model::AppProtocol;
use tokio::sync::futures::OwnedNotified;

use super::{
    http1::{Http1, without_waking},
    login::binds_connection,
    request_body::RequestBody,
    task::{Backend, Http2, Reserved},
};

/// The lowest stream limit recommended for servers. Past the limit, a request would queue.
const STREAMS: usize = 100;
const STREAM_WINDOW_BYTES: u32 = 256 << 10;
/// Large, so that a few clients that do not read cannot stall the others on the connection.
const CONNECTION_WINDOW_BYTES: u32 = 1 << 30;

pub enum SendError {
    /// No byte was sent, so the request can go to another task.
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
}

/// Counts as one of a backend's requests, and returns its connection to the pool when dropped.
struct InFlight {
    backend: Arc<Backend>,
    connection: Option<Http1>,
    /// The connection's owner, if it is not shared.
    login: Option<Arc<Reserved>>,
    stream: Option<Arc<()>>,
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.backend.busy.fetch_sub(1, Relaxed);
        if let Some(connection) = self.connection.take_if(Http1::is_reusable) {
            self.backend.put_idle(connection, self.login.as_deref());
        }
    }
}

pub struct TaskBody {
    body: Incoming,
    in_flight: InFlight,
    /// Created only once the body has to wait.
    death: Option<Pin<Box<OwnedNotified>>>,
}

impl Backend {
    /// `request` is in HTTP/1.1 form, and so is one that comes back unsent.
    pub async fn send(
        self: &Arc<Self>,
        mut request: Request<RequestBody>,
        SendOptions { is_grpc, login }: SendOptions,
    ) -> Result<Response<TaskBody>, SendError> {
        self.busy.fetch_add(1, Relaxed);
        let mut in_flight =
            InFlight { backend: self.clone(), connection: None, login, stream: None };
        if let http::header::Entry::Vacant(host) = request.headers_mut().entry(HOST)
            && let Ok(own) = HeaderValue::try_from(self.address.to_string())
        {
            host.insert(own);
        }
        let sending = async {
            // HTTP/2 cannot switch protocols.
            let switches = request.headers().contains_key(UPGRADE);
            if is_grpc || self.task.app_protocol == AppProtocol::H2c && !switches {
                return Box::pin(self.send_http2(request, &mut in_flight.stream)).await;
            }
            let idle = match &in_flight.login {
                Some(login) => login.0.lock().take_if(Http1::is_reusable),
                None => self.take_idle(),
            };
            let connection = match idle {
                None => Box::pin(async { Http1::over(self.connect(None).await?).await }).await,
                idle => idle,
            };
            let Some(connection) = connection else {
                return Err(SendError::Unsent(request.into()));
            };
            let sent = in_flight.connection.insert(connection).send(request).await;
            if sent.as_ref().is_err_and(|it| !it.error().is_user()) {
                self.keeps_alive.store(false, Relaxed);
            }
            Ok(sent?)
        };
        let response = tokio::select! {
            biased;
            response = sending => response?,
            () = self.until_dead() => return Err(SendError::Failed(None)),
        };
        Ok(response.map(|body| TaskBody { body, in_flight, death: None }))
    }

    async fn send_http2(
        self: &Arc<Self>,
        mut request: Request<RequestBody>,
        stream: &mut Option<Arc<()>>,
    ) -> Result<Response<Incoming>, SendError> {
        let connection = match binds_connection(request.headers()) {
            true => self.open_http2().await,
            false => self.http2_connection().await,
        };
        let Some(Http2 { mut sender, streams }) = connection else {
            return Err(SendError::Unsent(request.into()));
        };
        *stream = Some(streams);
        let (target, host) = (request.uri().clone(), request.headers_mut().remove(HOST));
        let authority = host.as_ref().map_or(&[][..], HeaderValue::as_bytes);
        let uri = Uri::builder().scheme("http").authority(authority);
        let uri = uri.path_and_query(target.path_and_query().map_or("/", |it| it.as_str())).build();
        (*request.uri_mut(), *request.version_mut()) = (uri.unwrap_or_default(), Version::HTTP_2);
        let mut sent = sender.try_send_request(request).await.map_err(SendError::from);
        if let Err(SendError::Unsent(request)) = &mut sent {
            (*request.uri_mut(), *request.version_mut()) = (target, Version::HTTP_11);
            request.headers_mut().extend(host.map(|it| (HOST, it)));
        }
        sent
    }

    /// Requests share connections, which close once the task is withdrawn and they have ended.
    async fn http2_connection(self: &Arc<Self>) -> Option<Http2> {
        let was_down = self.is_down();
        let mut open = self.http2.lock().await;
        open.retain(|it| !it.sender.is_closed());
        while open.len() > 1 && open.pop_if(|it| Arc::strong_count(&it.streams) == 1).is_some() {}
        if let Some(connection) = open.iter().find(|it| Arc::strong_count(&it.streams) <= STREAMS) {
            return Some(connection.clone());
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
        Some(Http2 { sender, streams: Arc::default() })
    }
}

impl TaskBody {
    pub fn backend(&self) -> &Arc<Backend> {
        &self.in_flight.backend
    }

    /// The bare connection, after a response that switches protocols.
    pub async fn upgraded(&mut self, upgrade: OnUpgrade) -> hyper::Result<Upgraded> {
        let mut upgrade = pin!(upgrade);
        poll_fn(|context| {
            self.in_flight.connection.iter_mut().for_each(|it| it.drive(context));
            upgrade.as_mut().poll(context)
        })
        .await
    }
}

impl Body for TaskBody {
    type Data = Bytes;
    type Error = Box<dyn std::error::Error + Send + Sync>;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let Self { body, in_flight, death } = &mut *self;
        if let Some(connection) = &mut in_flight.connection {
            if let ready @ Poll::Ready(_) = Pin::new(&mut *body).poll_frame(&mut without_waking()) {
                return ready.map_err(Into::into);
            }
            connection.drive(context);
        }
        if let ready @ Poll::Ready(_) = Pin::new(body).poll_frame(context) {
            return ready.map_err(Into::into);
        }
        let death = death
            .get_or_insert_with(|| Box::pin(in_flight.backend.is_dead.clone().notified_owned()));
        death.as_mut().poll(context).map(|()| Some(Err("the task's host is gone".into())))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
