//! Builds an image with the local container engine: through the `docker` command if that has
//! BuildKit, and otherwise through the engine's API.

mod api;
mod command;
mod context;
mod dockerfile;
mod ignore;
mod request;

use std::{path::Path, process::Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use bollard::Docker;
use command::Tool;
pub use dockerfile::images_used_by;
use mesh_compose::Build;
use mesh_core::model::{image_architecture, platform_architecture};
use mesh_engine::{Engine, explain, tag, untag};
pub use request::Request;

pub struct Builder {
    docker: Docker,
    tool: Option<Tool>,
    /// The engine's native architecture.
    pub architecture: String,
}

/// The engine that the `docker` command would use.
pub async fn local_engine() -> Result<Docker> {
    let has_variable = std::env::var_os("DOCKER_HOST").is_some_and(|it| !it.is_empty());
    let from_context = match has_variable {
        true => None,
        false => {
            docker_output(&["context", "inspect", "--format", "{{.Endpoints.docker.Host}}"]).await
        }
    };
    let engine = Engine::find(from_context.as_deref()).map_err(|_| {
        anyhow!(
            "the engine's address must be unix://PATH or tcp://HOST:PORT; check DOCKER_HOST and \
             `docker context`"
        )
    })?;
    engine.connect().await.map_err(explain).with_context(|| engine.host().to_owned())
}

/// `None` if `docker` fails or is not installed.
async fn docker_output(arguments: &[&str]) -> Option<String> {
    let mut command = tokio::process::Command::new("docker");
    let output =
        command.args(arguments).stdin(Stdio::null()).kill_on_drop(true).output().await.ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().into())
}

impl Builder {
    pub async fn on(docker: Docker) -> Result<Self> {
        let architecture = docker.version().await.map_err(explain)?.arch.unwrap_or_default();
        let tool = match docker_output(&["buildx", "version"]).await {
            Some(_) => Some(Tool::Buildx),
            None => docker_output(&["--version"]).await.and_then(|it| Tool::built_into(&it)),
        };
        Ok(Self { docker, tool, architecture: image_architecture(&architecture).into() })
    }

    /// Returns the image's id. `log` receives each line of the builder's output.
    pub async fn build(&self, request: &Request<'_>, log: &dyn Fn(&str)) -> Result<String> {
        let context = &request.build.context;
        ensure!(
            Build::is_url(context) || Path::new(context).is_dir(),
            "the build context {context} is not a directory"
        );
        // A unique name, because a concurrent build may be using the final one.
        let scratch = format!("meshnode.invalid/build:{:x}", rand::random::<u64>());
        let wanted = platform_architecture(request.platform).unwrap_or_default();
        let platform =
            Some(request.platform).filter(|it| *it != format!("linux/{}", self.architecture));
        match self.tool {
            Some(tool) => tool.build(request, platform, &scratch, log).await?,
            None => api::build(&self.docker, request.build, platform, &scratch, log).await?,
        }
        let naming = async {
            let image = self.docker.inspect_image(&scratch).await.map_err(explain)?;
            let made = image.architecture.unwrap_or_default();
            ensure!(
                image_architecture(&made) == wanted,
                "the image was built for {made}; check its base image and any `FROM --platform`"
            );
            for name in request.build.tags.iter().map(String::as_str).chain([request.name]) {
                tag(&self.docker, &scratch, name)
                    .await
                    .with_context(|| format!("cannot tag the image as {name}"))?;
            }
            image.id.context("the engine returned no image ID")
        };
        let id = naming.await;
        untag(&self.docker, &scratch).await.and(id)
    }
}
