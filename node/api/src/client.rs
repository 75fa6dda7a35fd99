//! Calling a node's API, on its socket or over any other stream.

use std::{cell::Cell, error::Error, io::ErrorKind, path::PathBuf, pin::Pin};

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
pub use hyper::Method;
use hyper::{
    Request, Response,
    body::{Body, Incoming},
};
use mesh_core::catalog::refuse_older_nodes;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::UnixStream,
};

use crate::{
    Changed, Failure, FailureKind, NodeView, REQUEST_ID, STALE_HEADER, early_answer::ReadToTheEnd,
};

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub type Connecting<'a> = Pin<Box<dyn Future<Output = Result<Box<dyn Stream>>> + 'a>>;

/// Gives a stream to a node for each request.
pub trait Connector {
    fn connect(&self) -> Connecting<'_>;
}

struct Socket(PathBuf);

impl Connector for Socket {
    fn connect(&self) -> Connecting<'_> {
        Box::pin(async move { Ok(Box::new(open_socket(&self.0).await?) as _) })
    }
}

pub async fn open_socket(path: &std::path::Path) -> Result<UnixStream> {
    let socket = path.display();
    UnixStream::connect(path).await.map_err(|error| match error.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => anyhow!(
            "no meshnode is running at {socket}; start one with `meshnode start`, or name its socket with --socket"
        ),
        ErrorKind::PermissionDenied => {
            anyhow!("the socket {socket} belongs to another user; run this as that user, or as root")
        }
        _ => anyhow!("cannot connect to {socket}: {error}"),
    })
}

/// A write was sent, and no whole answer came.
#[derive(Debug, thiserror::Error)]
pub enum HungUp {
    #[error("outcome unknown: the node hung up; the command is safe to repeat")]
    Repeatable,
    #[error(
        "outcome unknown: the node hung up, and the command may have taken effect; find out before you repeat it"
    )]
    Unrepeatable,
}

impl HungUp {
    fn at(path: &str) -> Self {
        // Every other write says what is to be, and so does nothing the second time.
        const DEEDS: [&str; 6] =
            ["exec/", "run/", "sessions/", "trigger/", "rollouts/restart/", "rollouts/resume/"];
        let has_id = path.split(['?', '&']).skip(1).any(|it| it.starts_with(REQUEST_ID));
        match !has_id && DEEDS.iter().any(|it| path.starts_with(it)) {
            true => Self::Unrepeatable,
            false => Self::Repeatable,
        }
    }
}

pub struct Client {
    connector: Box<dyn Connector>,
    warn: fn(&str),
    has_warned_of_staleness: Cell<bool>,
}

pub fn escape(text: &str) -> impl std::fmt::Display {
    utf8_percent_encode(text, NON_ALPHANUMERIC)
}

impl Client {
    pub fn at(socket: PathBuf) -> Self {
        Self::over(Socket(socket))
    }

    pub fn over(connector: impl Connector + 'static) -> Self {
        Self {
            connector: Box::new(connector),
            warn: |_| {},
            has_warned_of_staleness: Cell::new(false),
        }
    }

    /// `warn` is given each write's warnings, and one for the first answer that may be stale.
    #[must_use]
    pub fn on_warning(self, warn: fn(&str)) -> Self {
        Self { warn, ..self }
    }

    /// The response, if it is a success. A failure is a [`Failure`].
    pub async fn send(
        &self,
        method: Method,
        path: &str,
        body: Vec<u8>,
    ) -> Result<Response<Incoming>> {
        let media_type = (!body.is_empty()).then_some("application/json");
        self.stream(method, path, media_type, Full::new(Bytes::from(body))).await
    }

    /// The same for a body of any length.
    pub async fn stream(
        &self,
        method: Method,
        path: &str,
        media_type: Option<&str>,
        body: impl Body<Data = Bytes, Error: Into<Box<dyn Error + Send + Sync>>> + Send + 'static,
    ) -> Result<Response<Incoming>> {
        let stream = ReadToTheEnd(self.connector.connect().await?);
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(hyper_util::rt::TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let mut request =
            Request::builder().method(&method).uri(format!("/v1/{path}")).header("host", "mesh");
        if let Some(media_type) = media_type {
            request = request.header("content-type", media_type);
        }
        let response = sender.send_request(request.body(body)?).await;
        let response = match method {
            Method::GET => response.context("the node hung up")?,
            _ => response.context(HungUp::at(path))?,
        };
        if response.status().is_success() {
            return Ok(response);
        }
        let (status, body) = (response.status(), bytes(response).await?);
        let failure = serde_json::from_slice::<Failure>(&body).map(|it| {
            match it.error.starts_with("there is no such route") {
                true => FailureKind::Refused.because(
                    "this node runs an older meshnode, which lacks this command; upgrade it first",
                ),
                false => it,
            }
        });
        Err(failure.map_or_else(
            |_| anyhow!("the node answered {status}: {}", String::from_utf8_lossy(&body)),
            Into::into,
        ))
    }

    /// A read, with a warning if its answer may be stale.
    pub async fn read(&self, path: &str) -> Result<Response<Incoming>> {
        let response = self.send(Method::GET, path, Vec::new()).await?;
        if response.headers().contains_key(STALE_HEADER)
            && !self.has_warned_of_staleness.replace(true)
        {
            (self.warn)("this may be stale: a quorum or a supervisor does not answer");
        }
        Ok(response)
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        json(self.read(path).await?).await
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T> {
        json(self.send(Method::POST, path, serde_json::to_vec(body)?).await?).await
    }

    pub async fn change(&self, path: &str, body: &impl Serialize) -> Result<Changed> {
        let response = self.send(Method::POST, path, serde_json::to_vec(body)?).await?;
        self.changed(response).await.map_err(|error| match error.is::<hyper::Error>() {
            true => error.context(HungUp::at(path)),
            false => error,
        })
    }

    /// The answer to a write.
    pub async fn changed(&self, response: Response<Incoming>) -> Result<Changed> {
        let changed: Changed = json(response).await?;
        changed.warnings.iter().for_each(|warning| (self.warn)(warning));
        Ok(changed)
    }

    pub async fn nodes(&self) -> Result<Vec<NodeView>> {
        let mut nodes: Vec<NodeView> = self.get("nodes").await?;
        // A node of release 1 gives no `format`, and each version as it was advertised.
        for node in nodes.iter_mut().filter(|node| node.format == 0) {
            let (release, format) = mesh_core::model::split_version(&node.version);
            (node.version, node.format) = (release.into(), format);
        }
        Ok(nodes)
    }

    /// For a request with a flag that an older node would ignore.
    pub async fn require_format(&self, format: u8) -> Result<()> {
        let nodes = self.nodes().await?;
        Ok(refuse_older_nodes(format, nodes.iter().map(|it| (&*it.name, it.format)))
            .map_err(Failure::from)?)
    }

    /// Calls `each` with every JSON line of a streamed answer.
    pub async fn lines<T: DeserializeOwned>(
        &self,
        path: &str,
        mut each: impl FnMut(T),
    ) -> Result<()> {
        let (mut body, mut buffer) = (self.read(path).await?.into_body(), Vec::new());
        while let Some(frame) = body.frame().await {
            buffer.extend(frame.context("the node hung up")?.into_data().unwrap_or_default());
            let whole = buffer.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
            serde_json::Deserializer::from_slice(&buffer[..whole])
                .into_iter()
                .try_for_each(|line| line.map(&mut each))?;
            buffer.drain(..whole);
        }
        Ok(())
    }
}

pub async fn bytes(response: Response<Incoming>) -> Result<Bytes> {
    Ok(response.into_body().collect().await.context("the node hung up")?.to_bytes())
}

pub async fn json<T: DeserializeOwned>(response: Response<Incoming>) -> Result<T> {
    serde_json::from_slice(&bytes(response).await?)
        .context("cannot read the node's answer; is it of another version?")
}
