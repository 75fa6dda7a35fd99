//! HTTP to servers outside the mesh.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use http::{HeaderMap, Request, Response, header::RETRY_AFTER, uri::Scheme};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::TokioExecutor,
};
use rustls::{ClientConfig, RootCertStore};
use tokio::{sync::OnceCell, task::spawn_blocking};

const MAX_RESPONSE_BYTES: usize = 64 << 10;

/// Loads the system's root certificates, or those of `SSL_CERT_FILE`, on first use.
#[derive(Clone, Default)]
pub struct Client(Arc<OnceCell<Loaded>>);

struct Loaded {
    client: legacy::Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
    has_roots: bool,
}

impl Client {
    pub async fn send(&self, request: Request<Bytes>) -> Result<Response<Incoming>> {
        let authority = request.uri().authority().context("the URL has no host")?.clone();
        let loaded = self.0.get_or_try_init(async || spawn_blocking(load).await?).await?;
        ensure!(
            loaded.has_roots || request.uri().scheme() == Some(&Scheme::HTTP),
            "cannot reach {authority}: this host has no root certificates; install ca-certificates"
        );
        let response = loaded.client.request(request.map(Full::new)).await;
        response
            .map_err(|error| anyhow!("cannot reach {authority}: {}", anyhow!(error).root_cause()))
    }
}

fn load() -> Result<Loaded> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    let has_roots = !roots.is_empty();
    let tls = ClientConfig::builder_with_provider(mesh_gateway::tls::provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    let connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
    let mut builder = legacy::Client::builder(TokioExecutor::new());
    // A POST is lost on a kept connection that the server has just closed.
    let client = builder.pool_max_idle_per_host(0).build(connector.enable_http1().build());
    Ok(Loaded { client, has_roots })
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
