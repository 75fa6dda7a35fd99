//! A response's body on its way to a client.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header::CONTENT_TYPE};
use http_body_util::{Either, Full};
use hyper::body::{Body, Frame, SizeHint};

use super::{access_log::Entry, client::OpenRequest};
use crate::observe::MeasuredBody;

pub type Content = Either<MeasuredBody, Full<Bytes>>;

pub struct ResponseBody {
    content: Content,
    log_entry: Option<Box<Entry>>,
    request: OpenRequest,
    /// The body has yielded a frame, and has not been polled for the next.
    awaits_client: bool,
}

impl ResponseBody {
    pub fn new(content: Content, log_entry: Option<Box<Entry>>, request: OpenRequest) -> Self {
        Self { content, log_entry, request, awaits_client: false }
    }

    fn set_awaits_client(&mut self, awaits: bool) {
        if std::mem::replace(&mut self.awaits_client, awaits) != awaits {
            self.request.client.activity.note_response(awaits);
        }
    }
}

impl Drop for ResponseBody {
    fn drop(&mut self) {
        self.set_awaits_client(false);
    }
}

/// The gateway's own answer.
pub fn text(status: StatusCode, text: impl Into<Bytes>) -> Response<Content> {
    let mut response = Response::new(Either::Right(Full::new(text.into())));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    response
}

pub fn refusal(status: StatusCode, why: &str) -> Response<Content> {
    text(status, format!("{status}: {why}\n"))
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = <Content as Body>::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        self.set_awaits_client(false);
        let frame = ready!(Pin::new(&mut self.content).poll_frame(context));
        self.set_awaits_client(frame.is_some());
        if let (Some(entry), Some(Ok(frame))) = (&mut self.log_entry, &frame) {
            entry.bytes += frame.data_ref().map_or(0, Bytes::len) as u64;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.content.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.content.size_hint()
    }
}
