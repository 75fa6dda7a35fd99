//! A task's response body, and the request that lasts as long as it does.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::{HeaderMap, Response, StatusCode, header::CONTENT_TYPE};
use hyper::{
    body::{Body, Frame, Incoming, SizeHint},
    upgrade::{OnUpgrade, Upgraded},
};
use tokio::sync::futures::OwnedNotified;

use super::{
    hang::Unanswered,
    http1::{Http1, without_waking},
    task::{Backend, Reserved},
    usage::InUse,
};

/// Counts as one of a backend's requests, and returns its connection to the pool when dropped.
pub(super) struct InFlight {
    backend: Arc<Backend>,
    pub connection: Option<Http1>,
    /// The connection's owner, if it is not shared.
    pub login: Option<Arc<Reserved>>,
    pub stream: Option<Arc<()>>,
    /// If this is dropped with one, the client has given up.
    pub unanswered: Option<Unanswered>,
    pace: Pace,
}

/// What the request adds to its backend's progress.
#[derive(Clone, Copy, PartialEq)]
enum Pace {
    AwaitsTask,
    AwaitsClient,
    Endless,
}

pub struct TaskBody {
    body: Incoming,
    in_flight: InFlight,
    /// Created only once the body has to wait.
    death: Option<Pin<Box<OwnedNotified>>>,
    /// Keeps the service awake.
    pub in_use: Option<InUse>,
}

/// Whether a response with these headers is a stream, which need never end.
pub fn is_endless(headers: &HeaderMap) -> bool {
    const TYPES: [&[u8]; 3] = [b"text/event-stream", b"application/grpc", b"multipart/x-mixed"];
    let media_type = headers.get(CONTENT_TYPE).map_or(&[][..], |it| it.as_bytes());
    TYPES
        .iter()
        .any(|it| media_type.get(..it.len()).is_some_and(|own| own.eq_ignore_ascii_case(it)))
}

impl InFlight {
    pub fn new(backend: &Arc<Backend>, login: Option<Arc<Reserved>>) -> Self {
        backend.busy.fetch_add(1, Relaxed);
        backend.progress.begin();
        let (connection, stream, unanswered) = Default::default();
        let pace = Pace::AwaitsTask;
        Self { backend: backend.clone(), connection, login, stream, unanswered, pace }
    }

    pub fn answered_by(mut self, response: Response<Incoming>) -> Response<TaskBody> {
        if response.status() == StatusCode::SWITCHING_PROTOCOLS || is_endless(response.headers()) {
            self.set_pace(Pace::Endless);
        }
        response.map(|body| TaskBody { body, in_flight: self, death: None, in_use: None })
    }

    fn set_pace(&mut self, pace: Pace) {
        if self.pace == pace || self.pace == Pace::Endless {
            return;
        }
        let (progress, before) = (&self.backend.progress, std::mem::replace(&mut self.pace, pace));
        if before == Pace::AwaitsClient || pace == Pace::AwaitsClient {
            progress.note_wait_for_client(pace == Pace::AwaitsClient);
        }
        if pace == Pace::Endless {
            progress.end();
        }
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.set_pace(Pace::Endless);
        self.backend.busy.fetch_sub(1, Relaxed);
        if let Some(unanswered) = self.unanswered.take() {
            unanswered.abandon(&self.backend);
        }
        if let Some(connection) = self.connection.take_if(Http1::is_reusable) {
            self.backend.put_idle(connection, self.login.as_deref());
        }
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

    fn poll_task(
        &mut self,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, <Self as Body>::Error>>> {
        let Self { body, in_flight, death, .. } = self;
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
}

impl Body for TaskBody {
    type Data = Bytes;
    type Error = Box<dyn std::error::Error + Send + Sync>;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        self.in_flight.set_pace(Pace::AwaitsTask);
        let frame = ready!(self.poll_task(context));
        if frame.is_some() && !self.body.is_end_stream() {
            self.in_flight.set_pace(Pace::AwaitsClient);
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
