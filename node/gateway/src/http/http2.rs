//! Serving a client's HTTP/2 connection. This uses `h2` directly, because hyper can neither send
//! Early Hints nor end one stream whose client has stopped reading.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::{Arc, LazyLock, Weak},
    task::{Context, Poll, ready},
    time::SystemTime,
};

use bytes::Bytes;
use h2::{
    Reason, RecvStream, SendStream,
    server::{Builder, SendResponse},
};
use http::{
    HeaderMap, Method, Request, Response, StatusCode,
    header::{CONTENT_LENGTH, CONTENT_SECURITY_POLICY, DATE, EXPECT, LINK},
};
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, SizeHint};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::timeout,
};

use super::{
    body::ResponseBody,
    client::{Alarm, Client, OpenRequest},
    headers::MAX_HEAD_BYTES,
    request::respond,
    watchdog::{FIRST_REQUEST_TIMEOUT, Verdict, stall_timeout},
};
use crate::{backend::is_endless, limits::CONNECTIONS};

const STREAMS: u32 = 128;
const STREAM_WINDOW_BYTES: u32 = 256 << 10;

static PROTOCOL: LazyLock<Builder> = LazyLock::new(|| {
    let mut builder = Builder::new();
    builder
        .max_header_list_size(MAX_HEAD_BYTES as u32)
        .max_send_buffer_size(MAX_HEAD_BYTES)
        .max_concurrent_streams(STREAMS)
        .initial_window_size(STREAM_WINDOW_BYTES)
        // So that streams whose tasks do not read cannot stall the others.
        .initial_connection_window_size(STREAMS * STREAM_WINDOW_BYTES);
    builder
});

pub async fn serve(stream: impl AsyncRead + AsyncWrite + Unpin, client: Arc<Client>) {
    let Ok(Ok(mut connection)) = timeout(FIRST_REQUEST_TIMEOUT, PROTOCOL.handshake(stream)).await
    else {
        return;
    };
    let mut alarm = Alarm::new(true);
    loop {
        tokio::select! {
            biased;
            verdict = alarm.next(&client) => match verdict {
                Verdict::Abort => return,
                _ => connection.graceful_shutdown(),
            },
            accepted = connection.accept() => {
                let Some(Ok((request, reply))) = accepted else { return };
                tokio::spawn(serve_stream(OpenRequest::new(client.clone()), request, reply));
            }
        }
    }
}

async fn serve_stream(open: OpenRequest, request: Request<RecvStream>, reply: SendResponse<Bytes>) {
    let length =
        request.headers().get(CONTENT_LENGTH).and_then(|it| it.to_str().ok()?.parse().ok());
    let has_body = !request.body().is_end_stream();
    let reply = Arc::new(Mutex::new(reply));
    let awaits_consent = request.headers().contains_key(EXPECT).then(|| Arc::downgrade(&reply));
    let mut request = request
        .map(|stream| has_body.then(|| Upload { stream, length, awaits_consent }.boxed_unsync()));
    if request.method() == Method::GET {
        let reply = Arc::downgrade(&reply);
        hyper::ext::on_informational(&mut request, move |interim| {
            if let Some(reply) =
                reply.upgrade().filter(|_| interim.status() == StatusCode::EARLY_HINTS)
            {
                let _ = reply.lock().send_informational(early_hints(interim.headers()));
            }
        });
    }
    let (mut head, body) = tokio::select! {
        biased;
        response = respond(open, request) => response.into_parts(),
        _ = poll_fn(|context| reply.lock().poll_reset(context)) => return,
    };
    if let Some(length) = body.size_hint().exact().filter(|it| *it > 0) {
        head.headers.entry(CONTENT_LENGTH).or_insert(length.into());
    }
    if !head.headers.contains_key(DATE) {
        let now = httpdate::fmt_http_date(SystemTime::now()).try_into();
        head.headers.extend(now.map(|it| (DATE, it)));
    }
    let (has_ended, may_pause) = (body.is_end_stream(), is_endless(&head.headers));
    let sent = reply.lock().send_response(Response::from_parts(head, ()), has_ended);
    if let (Ok(mut stream), false) = (sent, has_ended)
        && let Err(reason) = send_body(&mut stream, body, may_pause).await
    {
        stream.send_reset(reason);
    }
}

fn interim(status: StatusCode) -> Response<()> {
    let mut response = Response::new(());
    *response.status_mut() = status;
    response
}

fn early_hints(headers: &HeaderMap) -> Response<()> {
    let mut hints = interim(StatusCode::EARLY_HINTS);
    for name in [LINK, CONTENT_SECURITY_POLICY] {
        headers
            .get_all(&name)
            .iter()
            .for_each(|it| _ = hints.headers_mut().append(&name, it.clone()));
    }
    hints
}

async fn send_body(
    stream: &mut SendStream<Bytes>,
    body: ResponseBody,
    may_pause: bool,
) -> Result<(), Reason> {
    let (mut body, failed) = (pin!(body), |_| Reason::INTERNAL_ERROR);
    loop {
        let next = poll_fn(|context| match stream.poll_reset(context) {
            Poll::Ready(_) => Poll::Ready(Err(Reason::CANCEL)),
            Poll::Pending => body.as_mut().poll_frame(context).map(Ok),
        });
        let Some(frame) = next.await?.transpose().map_err(|_| Reason::INTERNAL_ERROR)? else {
            return stream.send_data(Bytes::new(), true).map_err(failed);
        };
        let data = match frame.into_data() {
            Ok(data) => data,
            Err(other) => {
                return stream
                    .send_trailers(other.into_trailers().unwrap_or_default())
                    .map_err(failed);
            }
        };
        let is_last = body.is_end_stream();
        until_writable(stream, may_pause).await?;
        stream.send_data(data, is_last).map_err(failed)?;
        if is_last {
            return Ok(());
        }
    }
}

/// The reader of a gRPC stream may pause for any length of time.
async fn until_writable(stream: &mut SendStream<Bytes>, may_pause: bool) -> Result<(), Reason> {
    stream.reserve_capacity(1);
    while stream.capacity() == 0 {
        let limit = stall_timeout(CONNECTIONS.is_nearly_full());
        match timeout(limit, poll_fn(|context| stream.poll_capacity(context))).await {
            Ok(Some(Ok(_))) => {}
            Err(_) if may_pause && !CONNECTIONS.is_nearly_full() => {}
            _ => return Err(Reason::CANCEL),
        }
    }
    Ok(())
}

/// A request's body.
struct Upload {
    stream: RecvStream,
    /// What is left of its `Content-Length`, which `h2` enforces.
    length: Option<u64>,
    /// The client is yet to be told to send it.
    awaits_consent: Option<Weak<Mutex<SendResponse<Bytes>>>>,
}

impl Body for Upload {
    type Data = Bytes;
    type Error = Box<dyn std::error::Error + Send + Sync>;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        if let Some(reply) = self.awaits_consent.take().and_then(|it| it.upgrade()) {
            let _ = reply.lock().send_informational(interim(StatusCode::CONTINUE));
        }
        let Some(data) = ready!(self.stream.poll_data(context)).transpose()? else {
            let trailers = ready!(self.stream.poll_trailers(context))?;
            return Poll::Ready(trailers.map(|it| Ok(Frame::trailers(it))));
        };
        self.stream.flow_control().release_capacity(data.len())?;
        self.length = self.length.map(|it| it.saturating_sub(data.len() as u64));
        Poll::Ready(Some(Ok(Frame::data(data))))
    }

    fn is_end_stream(&self) -> bool {
        self.stream.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.length.map_or_else(SizeHint::new, SizeHint::with_exact)
    }
}
