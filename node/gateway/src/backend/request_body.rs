//! A client's body on its way to a task.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use hyper::body::{Body, Frame, SizeHint};
use parking_lot::Mutex;
use tokio::time::{Sleep, sleep};

use super::progress::Progress;

const STALL_TIMEOUT: Duration = Duration::from_secs(60);
/// A request cannot be sent again once more of its body than this has been read.
const KEPT_BYTES: usize = 64 << 10;

pub type ClientBody = UnsyncBoxBody<Bytes, Box<dyn std::error::Error + Send + Sync>>;

/// One attempt to send the body, which is empty if it has no source.
pub struct RequestBody {
    source: Option<Arc<Mutex<Source>>>,
    attempt: u32,
    /// What earlier attempts have read.
    unsent: Bytes,
    progress: Option<Arc<Progress>>,
}

struct Source {
    body: ClientBody,
    bytes_left: u64,
    /// A gRPC client may stay silent for any length of time.
    may_pause: bool,
    stall: Option<Pin<Box<Sleep>>>,
    /// All that has been read, unless that is too much.
    kept: Option<Vec<u8>>,
    /// The only attempt that may read on.
    attempt: u32,
}

/// Starts a body over, if that is still possible.
pub struct Rewind(Option<Arc<Mutex<Source>>>);

#[derive(Debug, thiserror::Error)]
pub enum BodyError {
    #[error("the request body is too large")]
    TooLarge,
    #[error("the request body timed out")]
    Stalled,
    #[error("the request body is malformed")]
    Broken,
}

impl RequestBody {
    pub fn new(body: ClientBody, max_bytes: u64, may_pause: bool) -> Self {
        let (bytes_left, kept) = (max_bytes, Some(Vec::new()));
        let source = Source { body, bytes_left, may_pause, stall: None, kept, attempt: 0 };
        Self { source: Some(Arc::new(Mutex::new(source))), ..Self::empty() }
    }

    pub fn empty() -> Self {
        Self { source: None, attempt: 0, unsent: Bytes::new(), progress: None }
    }

    pub(super) fn report_to(&mut self, progress: &Arc<Progress>) {
        self.progress = self.source.as_ref().map(|_| progress.clone());
    }

    pub(super) fn rewinder(&self) -> Rewind {
        Rewind(self.source.clone())
    }
}

impl Rewind {
    pub(super) fn body(self) -> Option<RequestBody> {
        let Some(shared) = self.0 else { return Some(RequestBody::empty()) };
        let mut source = shared.lock();
        let unsent = Bytes::copy_from_slice(source.kept.as_ref()?);
        source.attempt += 1;
        let attempt = source.attempt;
        drop(source);
        Some(RequestBody { source: Some(shared), attempt, unsent, progress: None })
    }
}

impl Source {
    fn poll_frame(
        &mut self,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let frame = match Pin::new(&mut self.body).poll_frame(context) {
            Poll::Ready(None) => return Poll::Ready(None),
            Poll::Ready(Some(frame)) => frame.map_err(|_| BodyError::Broken)?,
            Poll::Pending if self.may_pause => return Poll::Pending,
            Poll::Pending => {
                let stall = self.stall.get_or_insert_with(|| Box::pin(sleep(STALL_TIMEOUT)));
                ready!(stall.as_mut().poll(context));
                return Poll::Ready(Some(Err(BodyError::Stalled)));
            }
        };
        let data = frame.data_ref().map_or(&[][..], |it| it);
        self.bytes_left =
            self.bytes_left.checked_sub(data.len() as u64).ok_or(BodyError::TooLarge)?;
        self.kept.take_if(|it| frame.is_trailers() || it.len() + data.len() > KEPT_BYTES);
        self.kept.iter_mut().for_each(|it| it.extend_from_slice(data));
        self.stall = None;
        Poll::Ready(Some(Ok(frame)))
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        if !self.unsent.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.unsent)))));
        }
        let Some(mut source) = self.source.as_ref().map(|it| it.lock()) else {
            return Poll::Ready(None);
        };
        if source.attempt != self.attempt {
            return Poll::Ready(Some(Err(BodyError::Broken)));
        }
        let frame = ready!(source.poll_frame(context));
        self.progress.iter().for_each(|it| it.note_bytes());
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.unsent.is_empty()
            && self.source.as_ref().is_none_or(|it| it.lock().body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        let rest = self.source.as_ref().map_or(Some(0), |it| it.lock().body.size_hint().exact());
        rest.map_or_else(SizeHint::new, |it| SizeHint::with_exact(it + self.unsent.len() as u64))
    }
}
