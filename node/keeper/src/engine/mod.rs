//! The node's container engine, through the Docker Engine API.

pub mod bridges;
pub mod containers;
pub mod images;
pub(crate) mod pidfd;
pub mod request;
pub mod volumes;

use std::{collections::HashMap, time::Duration};

use anyhow::{Result, bail};
use bollard::{ClientVersion, Docker, errors::Error};
use mesh_core::ids::NodeId;
use mesh_wire::keeper::EngineAddress;

const DEFAULT_HOST: &str = "unix:///var/run/docker.sock";
const REQUEST_TIMEOUT_SECONDS: u64 = 120;
pub const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// On all that a node makes in its engine, with the node's id.
const OWNER_LABEL: &str = "meshnode.node";

/// Where an engine is. It need not be there: each use connects anew, so restarts need no care.
#[derive(Clone, Debug)]
pub struct Engine(EngineAddress);

impl Engine {
    pub fn at(address: &EngineAddress) -> Self {
        Self(address.clone())
    }

    /// From `--docker-host`, or `DOCKER_HOST`, or at the usual socket.
    pub fn find(given: Option<&str>) -> Result<Self> {
        let from_variable = std::env::var("DOCKER_HOST").ok().filter(|it| !it.is_empty());
        let host = given.or(from_variable.as_deref()).unwrap_or(DEFAULT_HOST);
        let host = if host.starts_with('/') { format!("unix://{host}") } else { host.into() };
        if !host.starts_with("unix://") && !host.starts_with("tcp://") {
            bail!(
                "cannot use the engine at {host}; give --docker-host as unix://PATH or tcp://HOST:PORT"
            );
        }
        Ok(Self(EngineAddress { host, version: None }))
    }

    /// Its address, with the version that `docker` has agreed with it.
    pub fn as_agreed_by(&self, docker: &Docker) -> EngineAddress {
        let ClientVersion { major_version, minor_version } = docker.client_version();
        EngineAddress { host: self.0.host.clone(), version: Some((major_version, minor_version)) }
    }

    pub async fn connect(&self) -> Result<Docker, Error> {
        let Some((major_version, minor_version)) = self.0.version else {
            return Docker::connect_with_host(&self.0.host)?.negotiate_version().await;
        };
        let connect = if self.0.host.starts_with("unix://") {
            Docker::connect_with_unix
        } else {
            Docker::connect_with_http
        };
        connect(
            &self.0.host,
            REQUEST_TIMEOUT_SECONDS,
            &ClientVersion { major_version, minor_version },
        )
    }

    /// Waits until it answers.
    pub async fn reach(&self) -> Docker {
        loop {
            match self.connect().await {
                Ok(docker) if docker.ping().await.is_ok() => return docker,
                _ => tokio::time::sleep(RETRY_PAUSE).await,
            }
        }
    }

    /// Why it does not answer within `limit`, if it does not.
    pub async fn ping(&self, limit: Duration) -> Result<(), String> {
        let ping = async { Docker::connect_with_host(&self.0.host)?.ping().await };
        match tokio::time::timeout(limit, ping).await {
            Ok(answer) => {
                answer.map(drop).map_err(|error| format!("{}: {:#}", self.0.host, explain(error)))
            }
            Err(_) => Err(format!("{} does not answer", self.0.host)),
        }
    }
}

/// The engine could not be asked, which says nothing of the request.
#[derive(Debug, thiserror::Error)]
#[error("the container engine does not answer")]
pub struct Unreachable(#[source] Error);

/// The engine's own words, or [`Unreachable`].
pub fn explain(error: Error) -> anyhow::Error {
    match error {
        Error::DockerResponseServerError { message, .. } => {
            anyhow::Error::msg(message.trim().to_owned())
        }
        Error::DockerStreamError { error } => anyhow::Error::msg(error),
        Error::IOError { .. }
        | Error::HyperResponseError { .. }
        | Error::HyperLegacyError { .. }
        | Error::RequestTimeoutError
        | Error::SocketNotFoundError(_) => Unreachable(error).into(),
        other => other.into(),
    }
}

/// Nothing if the engine says that there is no such thing.
pub fn found<T>(answer: Result<T, Error>) -> Result<Option<T>> {
    match answer {
        Err(Error::DockerResponseServerError { status_code: 404, .. }) => Ok(None),
        answer => answer.map(Some).map_err(explain),
    }
}

/// The filter for a listing of what `node` has made.
fn made_by(node: NodeId) -> Option<HashMap<String, Vec<String>>> {
    Some([("label".into(), vec![format!("{OWNER_LABEL}={node}")])].into())
}
