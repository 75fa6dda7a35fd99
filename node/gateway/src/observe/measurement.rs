//! Counting one request against the task that it was sent to, once its outcome is known.

use std::{
    pin::Pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll},
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::{HeaderMap, Method, Response, StatusCode, header::SET_COOKIE, request::Parts};
use hyper::body::{Body, Frame, SizeHint};
use mesh_core::{
    routes::BackendTask,
    signals::{Attempt, Outcome, Route, route_of},
};
use mesh_os::clock;
use tokio::time::{Sleep, sleep, timeout};

use super::{Observer, sample::SampledRequest};
use crate::backend::{Backend, TaskBody};

/// A request is counted after waiting this long for its answer or its body, which may never come.
const OVERDUE: Duration = Duration::from_secs(5);

/// Records when dropped, so a request that the client abandons counts too.
pub struct Measurement {
    observer: Arc<Observer>,
    route: Route,
    is_grpc: bool,
    is_head: bool,
    is_replay: bool,
    awaits: Awaited,
    /// `None` while there is nothing to record.
    task: Option<BackendTask>,
    /// Of the request, and then of the response's body.
    began: Instant,
    has_head: bool,
    attempt: Attempt,
    /// It joins the sample if it succeeds.
    candidate: Option<Box<SampledRequest>>,
}

/// What the body must bring for the request to have succeeded.
#[derive(Clone, Copy, PartialEq)]
enum Awaited {
    Nothing,
    Content,
    GrpcStatus,
}

impl Measurement {
    pub fn new(observer: &Arc<Observer>, request: &Parts, is_grpc: bool) -> Self {
        Self {
            observer: observer.clone(),
            route: route_of(request.method.as_str(), request.uri.path(), is_grpc),
            is_grpc,
            is_head: request.method == Method::HEAD,
            is_replay: false,
            awaits: Awaited::Nothing,
            task: None,
            began: Instant::now(),
            has_head: false,
            attempt: Attempt::default(),
            candidate: None,
        }
    }

    pub(super) fn of_replay(observer: &Arc<Observer>, request: &Parts) -> Self {
        let mut measurement = Self::new(observer, request, false);
        measurement.is_replay = true;
        measurement
    }

    /// For a request that may be replayed. `copy` is called only if the sample wants it.
    pub fn offer(&mut self, copy: impl FnOnce() -> Option<SampledRequest>) {
        let is_wanted = self.observer.sample.lock().wants(&self.route, clock::monotonic());
        self.candidate = is_wanted.then(copy).flatten().map(Box::new);
    }

    pub async fn wait_for<T>(
        &mut self,
        task: BackendTask,
        mut answer: Pin<&mut impl Future<Output = T>>,
    ) -> T {
        (self.task, self.began) = (Some(task), Instant::now());
        self.attempt = Attempt { outcome: Some(Outcome::Abandoned), ..Attempt::default() };
        if let Ok(answer) = timeout(OVERDUE, &mut answer).await {
            return answer;
        }
        let (outcome, latency) = (Some(Outcome::Overdue), Some(self.began.elapsed()));
        self.candidate = None;
        self.record(Attempt { outcome, latency, ..Attempt::default() });
        answer.await
    }

    /// Ends an attempt that was never sent, which counts only if that is the task's fault.
    pub fn end_unsent(&mut self, is_refused: bool) {
        if is_refused {
            self.record(Attempt { outcome: Some(Outcome::NoAnswer), ..Attempt::default() });
        }
        self.task = None;
    }

    /// For a request whose response, if it has one, is not passed on.
    pub fn end(&mut self, outcome: Outcome) {
        (self.attempt.outcome, self.candidate) = (Some(outcome), None);
        self.finish();
    }

    /// Notes the response's head. Its body may still change the outcome.
    pub fn answered(&mut self, response: &Response<TaskBody>) {
        let (status, headers, now) = (response.status(), response.headers(), Instant::now());
        self.attempt.latency = Some(now - std::mem::replace(&mut self.began, now));
        self.attempt.outcome = Some(Outcome::of_status(status.as_u16()));
        self.has_head = true;
        self.candidate.take_if(|_| headers.contains_key(SET_COOKIE));
        self.awaits = match status {
            StatusCode::OK if self.is_grpc => Awaited::GrpcStatus,
            StatusCode::OK if !self.is_head => Awaited::Content,
            _ => Awaited::Nothing,
        };
        self.note_grpc_status(headers);
    }

    pub fn watch(mut self, body: TaskBody) -> MeasuredBody {
        if body.is_end_stream() {
            self.note_end();
        }
        MeasuredBody { body, measurement: self, overdue: Overdue::NotWaited }
    }

    fn note_grpc_status(&mut self, headers: &HeaderMap) {
        if self.awaits == Awaited::GrpcStatus
            && let Some(status) = headers.get("grpc-status")
        {
            let code = status.to_str().ok().and_then(|it| it.parse().ok());
            self.attempt.outcome = Some(code.map_or(Outcome::GrpcUnknown, Outcome::of_grpc));
            self.awaits = Awaited::Nothing;
        }
    }

    fn note_end(&mut self) {
        match self.awaits {
            Awaited::GrpcStatus => self.attempt.outcome = Some(Outcome::Broken),
            Awaited::Content if self.attempt.body_bytes == 0 => {
                self.attempt.outcome = Some(Outcome::Empty);
            }
            _ => {}
        }
        let has_succeeded = matches!(self.attempt.outcome, Some(Outcome::Ok | Outcome::Empty));
        if let Some(request) = self.candidate.take().filter(|_| has_succeeded) {
            self.observer.sample.lock().add(&self.route, *request, clock::monotonic());
        }
        self.finish();
    }

    fn note_overdue_body(&mut self) {
        let (outcome, latency) = (Some(Outcome::Unfinished), self.attempt.latency.take());
        self.candidate = None;
        self.record(Attempt { outcome, latency, ..Attempt::default() });
    }

    fn finish(&mut self) {
        if self.task.is_some() {
            let (mut attempt, elapsed) = (self.attempt, self.began.elapsed());
            match self.has_head {
                true => attempt.body_time = elapsed,
                false => attempt.latency = Some(elapsed),
            }
            self.record(attempt);
            self.task = None;
        }
    }

    fn record(&mut self, attempt: Attempt) {
        let Some(task) = self.task else { return };
        let is_counted = std::mem::replace(&mut self.attempt.is_counted, true);
        let (attempt, now) = (Attempt { is_counted, ..attempt }, clock::monotonic());
        let (by_task, by_route) = &mut *self.observer.meters.lock();
        if self.is_replay {
            return by_route.record_replay(&self.route, task.revision, attempt, now);
        }
        if self.has_head
            && attempt.outcome.is_some_and(|it| it.is_failure() && it != Outcome::ServerError)
        {
            self.observer.late_failures.fetch_add(1, Relaxed);
        }
        by_task.record(task.id, task.revision, attempt, now);
        by_route.record(&self.route, task.revision, attempt, now);
    }
}

impl Drop for Measurement {
    fn drop(&mut self) {
        self.finish();
    }
}

/// A task's response body, which completes its request's measurement.
pub struct MeasuredBody {
    body: TaskBody,
    measurement: Measurement,
    overdue: Overdue,
}

/// Most bodies never wait, and need no timer.
enum Overdue {
    NotWaited,
    At(Pin<Box<Sleep>>),
    Counted,
}

impl MeasuredBody {
    pub fn backend(&self) -> &Arc<Backend> {
        self.body.backend()
    }

    fn note_wait(&mut self, context: &mut Context) {
        if let Overdue::NotWaited = self.overdue {
            self.overdue = Overdue::At(Box::pin(sleep(OVERDUE)));
        }
        if let Overdue::At(timer) = &mut self.overdue
            && timer.as_mut().poll(context).is_ready()
        {
            self.overdue = Overdue::Counted;
            self.measurement.note_overdue_body();
        }
    }
}

impl Body for MeasuredBody {
    type Data = Bytes;
    type Error = <TaskBody as Body>::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let polled = Pin::new(&mut self.body).poll_frame(context);
        let Self { body, measurement, .. } = &mut *self;
        match &polled {
            Poll::Pending => self.note_wait(context),
            Poll::Ready(None) => measurement.note_end(),
            Poll::Ready(Some(Err(_))) => measurement.end(Outcome::Broken),
            Poll::Ready(Some(Ok(frame))) => {
                measurement.attempt.body_bytes += frame.data_ref().map_or(0, Bytes::len) as u64;
                frame.trailers_ref().into_iter().for_each(|it| measurement.note_grpc_status(it));
                // Hyper polls no further in either case.
                if frame.is_trailers() || body.is_end_stream() {
                    measurement.note_end();
                }
            }
        }
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
