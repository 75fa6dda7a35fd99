//! A response's body on its way to a client.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::body::{Body, Frame, SizeHint};

use super::{access_log::Entry, client::OpenRequest, compress::TaskContent};
use crate::backend::TaskBody;

/// From the rule's task, plain or compressed; or else from the gateway or a login service.
pub type Content = Either<TaskContent, Either<Full<Bytes>, TaskBody>>;

pub struct ResponseBody {
    content: Content,
    log_entry: Option<Box<Entry>>,
    _request: OpenRequest,
}

impl ResponseBody {
    pub fn new(content: Content, log_entry: Option<Box<Entry>>, request: OpenRequest) -> Self {
        Self { content, log_entry, _request: request }
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = <Content as Body>::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let frame = ready!(Pin::new(&mut self.content).poll_frame(context));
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
