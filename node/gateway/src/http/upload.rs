//! The body of an HTTP/1 request, which may be answered before it has been read.
//!
//! hyper then closes the connection without saying so, and the client loses its next request. So
//! the rest of a small body is read, and for any other the response announces the close.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::{
    HeaderValue, Request, Response, StatusCode,
    header::{CONNECTION, EXPECT},
};
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming, SizeHint};

use crate::backend::ClientBody;

const MAX_SKIPPED_BYTES: u64 = 1 << 20;

struct Upload {
    /// `None` once it has ended.
    body: Option<Incoming>,
    /// `None` if its rest is skipped.
    is_unread: Option<Arc<AtomicBool>>,
}

/// Whether the connection is bound to close after the response.
pub struct Closing(Option<Arc<AtomicBool>>);

pub fn take(request: Request<Incoming>) -> (Request<Option<ClientBody>>, Closing) {
    if request.body().is_end_stream() {
        return (request.map(|_| None), Closing(None));
    }
    let is_small = request.body().size_hint().exact().is_some_and(|it| it <= MAX_SKIPPED_BYTES);
    // Such a client may never send its body.
    let awaits_consent = request.headers().contains_key(EXPECT);
    let is_unread = (!is_small || awaits_consent).then(|| Arc::new(AtomicBool::new(true)));
    let upload = |body| Upload { body: Some(body), is_unread: is_unread.clone() }.boxed_unsync();
    (request.map(upload).map(Some), Closing(is_unread))
}

impl Closing {
    pub fn announce<B>(self, mut response: Response<B>) -> Response<B> {
        if self.0.is_some_and(|it| it.load(Relaxed))
            && response.status() != StatusCode::SWITCHING_PROTOCOLS
        {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        response
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = Box<dyn std::error::Error + Send + Sync>;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let Some(body) = &mut self.body else { return Poll::Ready(None) };
        let frame = ready!(Pin::new(&mut *body).poll_frame(context)).transpose()?;
        if frame.is_none() || body.is_end_stream() {
            self.body = None;
            self.is_unread.iter().for_each(|it| it.store(false, Relaxed));
        }
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map_or(SizeHint::with_exact(0), Body::size_hint)
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(mut rest) = self.body.take().filter(|_| self.is_unread.is_none()) {
            // It ends with the connection, which the watchdog limits.
            tokio::spawn(async move { while let Some(Ok(_)) = rest.frame().await {} });
        }
    }
}
