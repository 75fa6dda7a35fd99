//! One client's connection, from its first byte to its close.

use std::{
    convert::Infallible,
    net::IpAddr,
    pin::pin,
    sync::{Arc, LazyLock, atomic::Ordering::Relaxed},
};

use futures::FutureExt;
use hyper::service::service_fn;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto::Builder,
};
use mesh_core::routes::Listener;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::{Instant, sleep, timeout},
};

use super::{
    client::{Client, OpenRequest},
    headers::address_value,
    request::respond,
    watchdog::{Activity, FIRST_REQUEST_TIMEOUT, TICK, Verdict, Watched},
};
use crate::{
    limits::{CONNECTIONS, Permit},
    proxy_protocol,
    shared::Shared,
};

/// Also limits how much of a body is buffered in each direction.
const MAX_HEAD_BYTES: u32 = 64 << 10;
const STREAMS: u32 = 128;
const STREAM_WINDOW_BYTES: u32 = 256 << 10;
const CONNECTION_WINDOW_BYTES: u32 = 1 << 20;

static PROTOCOLS: LazyLock<Builder<TokioExecutor>> = LazyLock::new(|| {
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().max_buf_size(MAX_HEAD_BYTES as usize).header_read_timeout(None);
    builder
        .http2()
        .max_header_list_size(MAX_HEAD_BYTES)
        .max_send_buf_size(MAX_HEAD_BYTES as usize)
        .max_concurrent_streams(STREAMS)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES);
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
        is_http2: false.into(),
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
    let requests = client.clone();
    let service = service_fn(move |request| {
        respond(OpenRequest::new(requests.clone()), request).map(Ok::<_, Infallible>)
    });
    let mut connection =
        pin!(PROTOCOLS.serve_connection_with_upgrades(TokioIo::new(stream), service));
    let (mut tick, mut is_closing) = (pin!(sleep(TICK)), false);
    loop {
        tokio::select! {
            biased;
            _ = &mut connection => return,
            () = &mut tick => tick.as_mut().reset(Instant::now() + TICK),
        }
        // Closing an idle HTTP/1 connection could lose a request, so a retiring gateway sends
        // `Connection: close` with the next response instead.
        let is_unwanted = client.shared.is_retiring.load(Relaxed) && client.is_http2.load(Relaxed)
            || !client.shared.routing().listeners.contains_key(&client.listener);
        match client.activity.tick(CONNECTIONS.is_nearly_full()) {
            Verdict::Abort => return,
            Verdict::Keep if !is_unwanted => {}
            _ if std::mem::replace(&mut is_closing, true) => {}
            _ => connection.as_mut().graceful_shutdown(),
        }
    }
}
