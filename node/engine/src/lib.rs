//! Connecting to a container engine, through the Docker Engine API.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use bollard::{
    ClientVersion, Docker,
    errors::Error,
    query_parameters::{RemoveImageOptions, TagImageOptions},
};
use mesh_wire::keeper::EngineAddress;

const DEFAULT_HOST: &str = "unix:///var/run/docker.sock";
const REQUEST_TIMEOUT_SECONDS: u64 = 120;
pub const RETRY_PAUSE: Duration = Duration::from_millis(250);

/// An engine's address. Each use makes a new connection, so the engine may be down or restart.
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
                "cannot use the container engine at {host}; give --docker-host as unix://PATH or \
                 tcp://HOST:PORT"
            );
        }
        Ok(Self(EngineAddress { host, version: None }))
    }

    pub fn host(&self) -> &str {
        &self.0.host
    }

    /// The engine's address, with the API version that `docker` negotiated.
    pub fn as_agreed_by(&self, docker: &Docker) -> EngineAddress {
        let ClientVersion { major_version, minor_version } = docker.client_version();
        EngineAddress { host: self.0.host.clone(), version: Some((major_version, minor_version)) }
    }

    pub async fn connect(&self) -> Result<Docker, Error> {
        let Some((major_version, minor_version)) = self.0.version else {
            return self.negotiate().await;
        };
        let connect = if self.0.host.starts_with("unix://") {
            Docker::connect_with_unix
        } else {
            Docker::connect_with_http
        };
        let version = ClientVersion { major_version, minor_version };
        connect(&self.0.host, REQUEST_TIMEOUT_SECONDS, &version).map(correct_requests)
    }

    /// Negotiates the API version again. An upgraded engine may refuse the earlier one.
    pub async fn negotiate(&self) -> Result<Docker, Error> {
        Docker::connect_with_host(&self.0.host)?.negotiate_version().await.map(correct_requests)
    }

    /// Waits until the engine answers.
    pub async fn reach(&self) -> Docker {
        loop {
            let attempt = async {
                let docker = self.connect().await?;
                match docker.ping().await {
                    Err(error) if is_bad_request(&error) => self.negotiate().await,
                    answer => answer.map(|_| docker),
                }
            };
            match attempt.await {
                Ok(docker) => return docker,
                Err(_) => tokio::time::sleep(RETRY_PAUSE).await,
            }
        }
    }

    /// Fails unless the engine answers within `limit`.
    pub async fn ping(&self, limit: Duration) -> Result<()> {
        let host = self.host();
        let ping = async { Docker::connect_with_host(host)?.ping().await };
        match tokio::time::timeout(limit, ping).await {
            Ok(answer) => answer.map(drop).map_err(explain).context(host.to_owned()),
            Err(_) => bail!("{host} does not answer"),
        }
    }
}

/// bollard 0.21 drops the API's version from each path, and writes a login in the standard base64,
/// which the engine reads as the URL-safe kind.
fn correct_requests(docker: Docker) -> Docker {
    let version = docker.client_version();
    docker.with_request_modifier(move |mut request| {
        let mut uri = request.uri().clone().into_parts();
        let path = uri.path_and_query.as_ref().map(|path| format!("/v{version}{path}"));
        uri.path_and_query = path.and_then(|path| path.parse().ok());
        if let Ok(uri) = uri.try_into() {
            *request.uri_mut() = uri;
        }
        if let Some(login) = request.headers_mut().get_mut("x-registry-auth")
            && let Ok(safe) =
                login.to_str().unwrap_or_default().replace('+', "-").replace('/', "_").parse()
        {
            *login = safe;
        }
        request
    })
}

/// This includes an engine's refusal of an API version that it no longer supports.
pub fn is_bad_request(error: &Error) -> bool {
    matches!(error, Error::DockerResponseServerError { status_code: 400, .. })
}

/// The engine could not be reached, so the request may or may not have taken effect.
#[derive(Debug, thiserror::Error)]
#[error("the container engine does not answer")]
pub struct Unreachable(#[source] Error);

/// The engine's own error message, or [`Unreachable`].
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

/// `None` if the engine answers 404.
pub fn found<T>(answer: Result<T, Error>) -> Result<Option<T>> {
    match answer {
        Err(Error::DockerResponseServerError { status_code: 404, .. }) => Ok(None),
        answer => answer.map(Some).map_err(explain),
    }
}

/// Adds a tag to an image.
pub async fn tag(docker: &Docker, image: &str, name: &str) -> Result<()> {
    // The engine takes a tag from the end of `repo`.
    let options = TagImageOptions { repo: Some(name.into()), tag: None };
    docker.tag_image(image, Some(options)).await.map_err(explain)
}

/// Removes a tag. Removing the last one deletes the image, unless a container uses it.
pub async fn untag(docker: &Docker, name: &str) -> Result<()> {
    found(docker.remove_image(name, None::<RemoveImageOptions>, None).await).map(drop)
}
