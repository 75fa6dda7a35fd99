//! HTTPS to an ACME authority.

use std::{pin::Pin, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use bytes::Bytes;
use http::{
    Request, Response, Uri,
    header::{HOST, RETRY_AFTER},
};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use instant_acme::{BodyWrapper, BytesResponse, Error, HttpClient};
use parking_lot::Mutex;
use rustls::{ClientConfig, RootCertStore};
use tokio::{net::TcpStream, sync::OnceCell, task::spawn_blocking, time::timeout};
use tokio_rustls::TlsConnector;

const MAX_RESPONSE_BYTES: usize = 64 << 10;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
/// Let's Encrypt's longest limit is of a week.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(7 * 86_400);

/// One for each order, so that each knows what it has been told.
#[derive(Clone, Default)]
pub struct Authority {
    connector: Arc<OnceCell<TlsConnector>>,
    retry_after: Arc<Mutex<Duration>>,
}

impl Authority {
    /// How long its refusals have asked to be left alone.
    pub fn retry_after(&self) -> Duration {
        *self.retry_after.lock()
    }

    async fn send(self, request: Request<BodyWrapper<Bytes>>) -> Result<Response<Full<Bytes>>> {
        let (mut head, body) = request.into_parts();
        let authority = head.uri.authority().context("the URL has no host")?.clone();
        head.uri = head.uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();
        head.headers.insert(HOST, authority.as_str().try_into()?);
        let host = authority.host().trim_matches(['[', ']']).to_owned();
        let connecting = async {
            let stream = TcpStream::connect((&*host, authority.port_u16().unwrap_or(443))).await?;
            let connector =
                self.connector.get_or_try_init(async || spawn_blocking(connector).await?).await?;
            anyhow::Ok(connector.connect(host.clone().try_into()?, stream).await?)
        };
        let stream = connecting.await.with_context(|| format!("cannot reach {authority}"))?;
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let body = Full::new(body.collect().await?.to_bytes());
        let (head, body) = sender.send_request(Request::from_parts(head, body)).await?.into_parts();
        if let Some(pause) = head.headers.get(RETRY_AFTER).filter(|_| !head.status.is_success()) {
            *self.retry_after.lock() =
                pause.to_str().ok().and_then(parse_pause).unwrap_or_default().min(MAX_RETRY_AFTER);
        }
        let body = Limited::new(body, MAX_RESPONSE_BYTES)
            .collect()
            .await
            .map_err(anyhow::Error::from_boxed)?;
        Ok(Response::from_parts(head, Full::new(body.to_bytes())))
    }
}

/// Seconds, or a date.
fn parse_pause(text: &str) -> Option<Duration> {
    let until = || {
        jiff::fmt::rfc2822::parse(text)
            .ok()?
            .timestamp()
            .duration_since(jiff::Timestamp::now())
            .try_into()
            .ok()
    };
    text.parse().ok().map(Duration::from_secs).or_else(until)
}

/// With the system's roots as they are now, or those of `SSL_CERT_FILE`.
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

impl HttpClient for Authority {
    fn request(
        &self,
        request: Request<BodyWrapper<Bytes>>,
    ) -> Pin<Box<dyn Future<Output = Result<BytesResponse, Error>> + Send>> {
        let sending = timeout(REQUEST_TIMEOUT, self.clone().send(request));
        Box::pin(async move {
            let response = sending.await.context("the authority does not answer").flatten();
            response
                .map(BytesResponse::from)
                .map_err(|error| Error::Other(format!("{error:#}").into()))
        })
    }
}
