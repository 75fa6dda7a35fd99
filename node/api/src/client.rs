//! Calling a node's API, on its socket or over any other stream.

use std::{cell::Cell, error::Error, io::ErrorKind, path::PathBuf, pin::Pin};

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
pub use hyper::Method;
use hyper::{
    Request, Response, StatusCode,
    body::{Body, Incoming},
};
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
            "no meshnode is running at {socket}; start one with `meshnode start`, or pass its \
             socket as --socket"
        ),
        ErrorKind::PermissionDenied => {
            anyhow!(
                "the socket {socket} belongs to another user; run this as that user, or as root"
            )
        }
        _ => anyhow!("cannot connect to {socket}: {error}"),
    })
}

/// A write was sent, but the connection closed before the response was complete.
#[derive(Debug, thiserror::Error)]
pub enum HungUp {
    #[error("outcome unknown: the node hung up; the command is safe to repeat")]
    Repeatable,
    #[error(
        "outcome unknown: the node hung up, and the command may have taken effect; find out \
         before you repeat it"
    )]
    Unrepeatable,
}

impl HungUp {
    fn at(path: &str) -> Self {
        // Every other write states a desired state, so repeating it changes nothing.
        const NOT_IDEMPOTENT: [&str; 6] =
            ["exec/", "run/", "sessions/", "trigger/", "rollouts/restart/", "rollouts/resume/"];
        let has_id = path.split(['?', '&']).skip(1).any(|it| it.starts_with(REQUEST_ID));
        let is_idempotent = !NOT_IDEMPOTENT.iter().any(|it| path.starts_with(it));
        if has_id || is_idempotent { Self::Repeatable } else { Self::Unrepeatable }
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
        Self { connector: Box::new(connector), warn: |_| {}, has_warned_of_staleness: false.into() }
    }

    /// `warn` receives each write's warnings, and a warning for the first stale response.
    #[must_use]
    pub fn on_warning(self, warn: fn(&str)) -> Self {
        Self { warn, ..self }
    }

    /// Returns a successful response. The node's refusal becomes a [`Failure`] error.
    pub async fn send(
        &self,
        method: Method,
        path: &str,
        body: Vec<u8>,
    ) -> Result<Response<Incoming>> {
        let media_type = (!body.is_empty()).then_some("application/json");
        self.stream(method, path, media_type, Full::new(Bytes::from(body))).await
    }

    /// Like [`Self::send`], with a streamed body.
    pub async fn stream(
        &self,
        method: Method,
        path: &str,
        media_type: Option<&str>,
        body: impl Body<Data = Bytes, Error: Into<Box<dyn Error + Send + Sync>>> + Send + 'static,
    ) -> Result<Response<Incoming>> {
        let response = self.exchange(method, path, media_type, body).await?;
        if response.status().is_success() {
            return Ok(response);
        }
        let (status, body) = (response.status(), bytes(response).await?);
        let Ok(failure) = serde_json::from_slice::<Failure>(&body) else {
            bail!("the node answered {status}: {}", String::from_utf8_lossy(&body))
        };
        if failure.kind == FailureKind::NotFound && self.is_unknown_route(path).await {
            let why = "this node runs an older meshnode without this command; upgrade it first";
            bail!(FailureKind::Refused.because(why));
        }
        Err(failure.into())
    }

    /// Tells a missing route from a missing object: no route serves `OPTIONS`, so one that exists
    /// answers 405.
    async fn is_unknown_route(&self, path: &str) -> bool {
        let probe = self.exchange(Method::OPTIONS, path, None, Full::<Bytes>::default()).await;
        probe.is_ok_and(|it| it.status() == StatusCode::NOT_FOUND)
    }

    async fn exchange(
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
        match method {
            Method::GET => response.context("the node hung up"),
            _ => response.context(HungUp::at(path)),
        }
    }

    /// A read, with a warning if its answer may be stale.
    pub async fn read(&self, path: &str) -> Result<Response<Incoming>> {
        let response = self.send(Method::GET, path, Vec::new()).await?;
        if response.headers().contains_key(STALE_HEADER)
            && !self.has_warned_of_staleness.replace(true)
        {
            (self.warn)("this may be stale: a quorum or a supervisor did not respond");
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

    pub async fn delete(&self, path: &str) -> Result<Changed> {
        self.changed(self.send(Method::DELETE, path, Vec::new()).await?).await
    }

    /// Parses the response to a write, and reports its warnings.
    pub async fn changed(&self, response: Response<Incoming>) -> Result<Changed> {
        let changed: Changed = json(response).await?;
        changed.warnings.iter().for_each(|warning| (self.warn)(warning));
        Ok(changed)
    }

    /// For an option that a node of the previous version would ignore without a word.
    pub async fn require(&self, feature: mesh_core::codec::Feature) -> Result<()> {
        let nodes = self.nodes().await?;
        let formats = nodes.iter().map(|node| (&*node.name, node.format));
        Ok(mesh_core::catalog::refuse_older_nodes(feature.level(), formats)
            .map_err(Failure::from)?)
    }

    pub async fn nodes(&self) -> Result<Vec<NodeView>> {
        self.get("nodes").await
    }

    /// Calls `each` with every JSON line of a streamed answer.
    pub async fn lines<T: DeserializeOwned>(&self, path: &str, each: impl FnMut(T)) -> Result<()> {
        lines(self.read(path).await?, each).await
    }
}

pub async fn lines<T: DeserializeOwned>(
    response: Response<Incoming>,
    mut each: impl FnMut(T),
) -> Result<()> {
    let (mut body, mut buffer) = (response.into_body(), Vec::new());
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

pub async fn bytes(response: Response<Incoming>) -> Result<Bytes> {
    Ok(response.into_body().collect().await.context("the node hung up")?.to_bytes())
}

pub async fn json<T: DeserializeOwned>(response: Response<Incoming>) -> Result<T> {
    serde_json::from_slice(&bytes(response).await?)
        .context("cannot parse the node's response; the node may run a different version")
}

#[cfg(test)]
mod tests {
    use std::{
        io::{BufRead, BufReader, Write},
        os::unix::net::UnixListener,
    };

    use super::*;

    #[tokio::test]
    async fn a_missing_route_is_told_from_a_missing_object_by_status_alone() {
        let directory = tempfile::tempdir().unwrap();
        let listener = UnixListener::bind(directory.path().join("s")).unwrap();
        let node = std::thread::spawn(move || {
            for status in [404, 405, 404, 404] {
                let (mut stream, _) = listener.accept().unwrap();
                BufReader::new(&stream).lines().find(|it| it.as_ref().unwrap().is_empty());
                let body = r#"{"kind": "not-found", "error": "no"}"#;
                let head = format!("HTTP/1.1 {status} X\r\ncontent-length: {}", body.len());
                stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).unwrap();
            }
        });
        let client = Client::at(directory.path().join("s"));
        for kind in [FailureKind::NotFound, FailureKind::Refused] {
            let error = client.read("x").await.unwrap_err();
            assert_eq!(error.downcast::<Failure>().unwrap().kind, kind);
        }
        node.join().unwrap();
    }
}
