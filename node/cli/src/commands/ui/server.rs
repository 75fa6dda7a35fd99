//! Serving the dashboard's files, and forwarding its requests to the mesh.

use std::{
    cell::Cell,
    convert::Infallible,
    net::{Ipv4Addr, SocketAddr, SocketAddrV4},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use bytes::Bytes;
use futures::{StreamExt, stream};
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Either, Full, Limited};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use mesh_api::{DecisionView, Failure, FailureKind, client::Client};
use mesh_core::ids::Digest;
use mesh_policy_host::Program;
use serde::Deserialize;
use serde_json::{Map, Value};
use tokio::{net::TcpListener, sync::Mutex};

use super::{assets, guard};
use crate::{exit::invalid, modules, replay::Replayed};

const CONNECTIONS: usize = 256;
const HEADER_TIMEOUT: Duration = Duration::from_secs(10);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const TICKET_LIFETIME: Duration = Duration::from_secs(60);
const MAX_REQUEST_BYTES: usize = 1 << 20;
const HEADERS: &[(&str, &str)] = &[
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src \
         'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
         require-trusted-types-for 'script'; trusted-types lit-html",
    ),
    ("x-content-type-options", "nosniff"),
    // The URL contains the secret.
    ("referrer-policy", "same-origin"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cache-control", "no-store"),
];

type Answer = Response<Either<Full<Bytes>, Incoming>>;

pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    /// The first part of every path. A cookie would go to every other port of this host too.
    secret: String,
    /// Redirects to the secret once. It goes on the browser's command line, which other users can
    /// read.
    ticket: Cell<Option<(u128, Instant)>>,
    /// The connection flags, for the commands that the pages show.
    flags: Vec<String>,
    /// The policy that was last replayed.
    compiled: Mutex<Option<(Digest, Arc<Program>)>>,
}

#[derive(Deserialize)]
struct Replay {
    /// A policy's name, never a file's path.
    policy: String,
    decision: DecisionView,
    settings: Option<Map<String, Value>>,
}

impl Server {
    pub const ANY_PORT: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0));

    pub async fn bind(address: SocketAddr, flags: Vec<String>) -> Result<Self> {
        if !address.ip().is_loopback() {
            return Err(invalid(
                "--listen must be a loopback address; run `meshnode ui --host` on the browser's \
                 machine, or forward the port over SSH",
            ));
        }
        let listener = TcpListener::bind(address)
            .await
            .with_context(|| format!("cannot listen on {address}; choose another --listen"))?;
        Ok(Self {
            address: listener.local_addr()?,
            listener,
            secret: format!("{:032x}", rand::random::<u128>()),
            ticket: Cell::new(None),
            flags,
            compiled: Mutex::default(),
        })
    }

    pub fn address(&self) -> String {
        format!("http://{}/{}/", self.address, self.secret)
    }

    pub fn single_use_address(&self) -> String {
        let ticket = rand::random();
        self.ticket.set(Some((ticket, Instant::now())));
        format!("http://{}/{ticket:032x}", self.address)
    }

    pub fn withdraw_single_use_address(&self) {
        self.ticket.set(None);
    }

    pub async fn serve(&self, client: &Client) {
        let answer = |request| async move {
            let mut answer = self.answer(client, request).await.unwrap_or_else(refusal);
            for (name, value) in HEADERS {
                answer.headers_mut().insert(*name, HeaderValue::from_static(value));
            }
            Ok::<_, Infallible>(answer)
        };
        let accepted = stream::repeat(()).then(|()| self.listener.accept());
        let serving = accepted.for_each_concurrent(CONNECTIONS, |accepted| async move {
            let Ok((connection, _)) = accepted else {
                return tokio::time::sleep(ACCEPT_PAUSE).await;
            };
            let mut server = http1::Builder::new();
            server.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT);
            let _ = server.serve_connection(TokioIo::new(connection), service_fn(answer)).await;
        });
        serving.await;
    }

    async fn answer(&self, client: &Client, request: Request<Incoming>) -> Result<Answer> {
        let (head, body) = request.into_parts();
        let path = head.uri.path().trim_start_matches('/');
        let (secret, path) =
            path.split_once('/').map_or((path, None), |(secret, path)| (secret, Some(path)));
        // Compare hashes, so that timing does not leak the secret.
        let is = |wanted: &str| Digest::of(secret.as_bytes()) == Digest::of(wanted.as_bytes());
        let is_ticket = || {
            self.ticket
                .get()
                .is_some_and(|(it, at)| at.elapsed() < TICKET_LIFETIME && is(&format!("{it:032x}")))
                && self.ticket.take().is_some()
        };
        if !guard::is_from_own_page(&head.method, &head.headers)
            || !is(&self.secret) && !is_ticket()
        {
            let advice = "Open the full URL that meshnode printed.\n";
            return Ok(text(StatusCode::FORBIDDEN, "text/plain", advice));
        }
        let Some(path) = path.filter(|_| is(&self.secret)) else {
            let mut answer = text(StatusCode::SEE_OTHER, "text/plain", "");
            answer.headers_mut().insert(header::LOCATION, format!("/{}/", self.secret).parse()?);
            return Ok(answer);
        };
        if let Some((media_type, content)) =
            assets::find(path).filter(|_| head.method == Method::GET)
        {
            return Ok(text(StatusCode::OK, media_type, content));
        }
        let body = Limited::new(body, MAX_REQUEST_BYTES).collect().await;
        let body =
            body.map_err(|error| invalid(format!("cannot read the request: {error}")))?.to_bytes();
        match path.strip_prefix("v1/") {
            Some(route) if guard::is_forwarded(&head.method, route) => {
                let route = format!("{route}?{}", head.uri.query().unwrap_or_default());
                Ok(client.send(head.method, &route, body.into()).await?.map(Either::Right))
            }
            None if path == "flags" => json(&self.flags),
            None if head.method == Method::POST && path == "replay" => {
                let request =
                    serde_json::from_slice(&body).map_err(|error| invalid(error.to_string()))?;
                json(&self.replay(client, request).await?)
            }
            _ => Err(FailureKind::NotFound.because("the dashboard does not use this route").into()),
        }
    }

    async fn replay(
        &self,
        client: &Client,
        Replay { policy, decision, settings }: Replay,
    ) -> Result<Replayed> {
        let mut compiled = self.compiled.lock().await;
        let wasm = modules::named(client, &policy).await?;
        let known = compiled.take().filter(|(digest, _)| *digest == Digest::of(&wasm));
        let (_, program) = compiled.insert(match known {
            Some(known) => known,
            None => modules::compile(&policy, wasm).await?,
        });
        modules::require(program, &policy, decision.hook)?;
        Replayed::by(program, decision, settings.as_ref()).await
    }
}

fn text(status: StatusCode, media_type: &'static str, content: impl Into<Bytes>) -> Answer {
    let mut answer = Response::new(Either::Left(Full::new(content.into())));
    *answer.status_mut() = status;
    answer.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(media_type));
    answer
}

fn json(value: &impl serde::Serialize) -> Result<Answer> {
    Ok(text(StatusCode::OK, "application/json", serde_json::to_vec(value)?))
}

/// Any error other than a [`Failure`] means that the mesh could not be reached.
fn refusal(error: anyhow::Error) -> Answer {
    let (status, failure) = match error.downcast_ref::<Failure>() {
        Some(failure) => (failure.kind.status(), failure.clone()),
        None => (StatusCode::BAD_GATEWAY, error.into()),
    };
    text(status, "application/json", serde_json::to_vec(&failure).unwrap_or_default())
}
