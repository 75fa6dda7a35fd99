//! One client's connection, from its first byte to its close.

use std::{
    convert::Infallible,
    net::IpAddr,
    pin::pin,
    sync::{Arc, LazyLock},
};

use futures::FutureExt;
use http::Request;

use hyper::{body::Incoming, server::conn::http1::Builder, service::service_fn};
use hyper_util::rt::TokioIo;
use mesh_core::routes::Listener;
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader},
    net::TcpStream,
    time::timeout,
};

use super::{
    client::{Alarm, Client, OpenRequest},
    headers::{MAX_HEAD_BYTES, address_value},
    http2,
    request::respond,
    upload,
    watchdog::{Activity, FIRST_REQUEST_TIMEOUT, Verdict, Watched},
};
use crate::{limits::Permit, proxy_protocol, shared::Shared};

const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

static HTTP1: LazyLock<Builder> = LazyLock::new(|| {
    let mut builder = Builder::new();
    builder.max_buf_size(MAX_HEAD_BYTES).header_read_timeout(None);
    builder
});

pub async fn serve(
    shared: &'static Shared,
    (mut stream, mut address, permit): (TcpStream, IpAddr, Permit),
    listener: Listener,
    is_tls: bool,
) {
    if shared.routing().trusts(address) {
        let announced =
            Box::pin(timeout(FIRST_REQUEST_TIMEOUT, proxy_protocol::receive(&mut stream)));
        let Ok(Ok(announced)) = announced.await else { return };
        address = announced.unwrap_or(address);
    }
    let activity = Arc::new(Activity::default());
    let stream = Watched::new(stream, activity.clone());
    let client = Arc::new(Client {
        shared,
        listener,
        address,
        address_header: address_value(address),
        is_tls,
        activity,
        logins: Default::default(),
        _permit: permit,
    });
    // Boxed separately, so that a plain connection does not take the memory of a TLS one.
    if !is_tls {
        return Box::pin(serve_requests(stream, client)).await;
    }
    let secure = async move {
        if let Ok(Ok(stream)) = timeout(FIRST_REQUEST_TIMEOUT, shared.tls.accept(stream)).await {
            serve_requests(stream, client).await;
        }
    };
    Box::pin(secure).await;
}

async fn serve_requests(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    client: Arc<Client>,
) {
    // So small a buffer is bypassed by every later read.
    let mut stream = BufReader::with_capacity(HTTP2_PREFACE.len(), stream);
    let Ok(Ok(start)) = timeout(FIRST_REQUEST_TIMEOUT, stream.fill_buf()).await else { return };
    match start.len() > 1 && HTTP2_PREFACE.starts_with(start) {
        true => Box::pin(http2::serve(stream, client)).await,
        false => serve_http1(stream, client).await,
    }
}

async fn serve_http1(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    client: Arc<Client>,
) {
    let requests = client.clone();
    let service = service_fn(move |request: Request<Incoming>| {
        let (request, closing) = upload::take(request);
        let responding = respond(OpenRequest::new(requests.clone()), request);
        responding.map(|response| Ok::<_, Infallible>(closing.announce(response)))
    });
    let mut connection =
        pin!(HTTP1.serve_connection(TokioIo::new(stream), service).with_upgrades());
    let mut alarm = Alarm::new(false);
    loop {
        tokio::select! {
            biased;
            _ = &mut connection => return,
            verdict = alarm.next(&client) => match verdict {
                Verdict::Abort => return,
                _ => connection.as_mut().graceful_shutdown(),
            },
        }
    }
}
