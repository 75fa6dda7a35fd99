//! One HTTP request to a server outside the mesh.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use bytes::Bytes;
use http::{
    HeaderMap, Request, Response, Uri,
    header::{HOST, RETRY_AFTER},
    uri::Scheme,
};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use rustls::{ClientConfig, RootCertStore};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    sync::OnceCell,
    task::spawn_blocking,
};
use tokio_rustls::TlsConnector;

const MAX_RESPONSE_BYTES: usize = 64 << 10;

/// Loads the system's root certificates once, on first use.
#[derive(Clone, Default)]
pub struct Client(Arc<OnceCell<TlsConnector>>);

impl Client {
    /// Uses TLS unless the URL's scheme is `http`.
    pub async fn send(&self, mut request: Request<Bytes>) -> Result<Response<Incoming>> {
        let uri = request.uri().clone();
        let (authority, is_plain) =
            (uri.authority().context("the URL has no host")?, uri.scheme() == Some(&Scheme::HTTP));
        *request.uri_mut() = uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();
        request.headers_mut().insert(HOST, authority.as_str().try_into()?);
        let host = authority.host().trim_matches(['[', ']']);
        let port = authority.port_u16().unwrap_or(if is_plain { 80 } else { 443 });
        let unreachable = || format!("cannot reach {authority}");
        let stream = TcpStream::connect((host, port)).await.with_context(unreachable)?;
        if is_plain {
            return exchange(stream, request).await;
        }
        let connector = self.0.get_or_try_init(async || spawn_blocking(connector).await?).await;
        let handshake =
            connector.with_context(unreachable)?.connect(host.to_owned().try_into()?, stream);
        exchange(handshake.await.with_context(unreachable)?, request).await
    }
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    request: Request<Bytes>,
) -> Result<Response<Incoming>> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    Ok(sender.send_request(request.map(Full::new)).await?)
}

pub async fn read_body(response: Response<Incoming>) -> Result<Response<Bytes>> {
    let (head, body) = response.into_parts();
    let body = Limited::new(body, MAX_RESPONSE_BYTES).collect().await;
    Ok(Response::from_parts(head, body.map_err(anyhow::Error::from_boxed)?.to_bytes()))
}

/// Parses `Retry-After`, which may be a number of seconds or a date.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?;
    let until = || {
        let date = jiff::fmt::rfc2822::parse(text).ok()?.timestamp();
        date.duration_since(jiff::Timestamp::now()).try_into().ok()
    };
    text.parse().ok().map(Duration::from_secs).or_else(until)
}

/// Uses the system's current root certificates, or those of `SSL_CERT_FILE`.
fn connector() -> Result<TlsConnector> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    anyhow::ensure!(
        !roots.is_empty(),
        "this host has no root certificates; install ca-certificates"
    );
    let builder = ClientConfig::builder_with_provider(mesh_gateway::tls::provider());
    let config = builder
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok(Arc::new(config).into())
}
