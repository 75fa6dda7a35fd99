//! A client's body on its way to a task.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::time::{Sleep, sleep};

const STALL_TIMEOUT: Duration = Duration::from_secs(60);

pub struct RequestBody {
    body: Option<Incoming>,
    bytes_left: u64,
    /// A gRPC client may stay silent for any length of time.
    may_pause: bool,
    stall: Option<Pin<Box<Sleep>>>,
}

#[derive(Debug, thiserror::Error)]
pub enum BodyError {
    #[error("the request body is too large")]
    TooLarge,
    #[error("the request body timed out")]
    Stalled,
    #[error("the request body is malformed")]
    Broken(#[from] hyper::Error),
}

impl RequestBody {
    pub fn new(body: Incoming, max_bytes: u64, may_pause: bool) -> Self {
        Self { body: Some(body), bytes_left: max_bytes, may_pause, stall: None }
    }

    pub fn empty() -> Self {
        Self { body: None, bytes_left: 0, may_pause: false, stall: None }
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let Some(body) = &mut self.body else { return Poll::Ready(None) };
        let frame = match Pin::new(body).poll_frame(context)? {
            Poll::Ready(frame) => frame,
            Poll::Pending if self.may_pause => return Poll::Pending,
            Poll::Pending => {
                let stall = self.stall.get_or_insert_with(|| Box::pin(sleep(STALL_TIMEOUT)));
                ready!(stall.as_mut().poll(context));
                return Poll::Ready(Some(Err(BodyError::Stalled)));
            }
        };
        let length = frame.as_ref().and_then(Frame::data_ref).map_or(0, Bytes::len);
        self.bytes_left = self.bytes_left.checked_sub(length as u64).ok_or(BodyError::TooLarge)?;
        self.stall = None;
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Incoming::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map_or(SizeHint::with_exact(0), Incoming::size_hint)
    }
}
