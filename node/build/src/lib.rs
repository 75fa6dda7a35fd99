//! Has the caller's engine build an image: through Docker's own command where that has BuildKit, and
//! else through the engine's API.

mod api;
mod command;
mod context;
mod dockerfile;
mod ignore;
mod job;

use std::{path::Path, process::Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use bollard::Docker;
use command::Tool;
pub use dockerfile::images_used_by;
pub use job::Job;
use mesh_compose::Build;
use mesh_core::model::{image_architecture, platform_architecture};
use mesh_engine::{Engine, explain, tag, untag};

pub struct Builder {
    docker: Docker,
    tool: Option<Tool>,
    /// The engine's own.
    pub architecture: String,
}

/// The engine that the `docker` command would use.
pub async fn callers_engine() -> Result<Docker> {
    let has_variable = std::env::var_os("DOCKER_HOST").is_some_and(|it| !it.is_empty());
    let of_context = match has_variable {
        true => None,
        false => {
            docker_says(&["context", "inspect", "--format", "{{.Endpoints.docker.Host}}"]).await
        }
    };
    let engine = Engine::find(of_context.as_deref()).map_err(|_| {
        anyhow!(
            "it must be at unix://PATH or tcp://HOST:PORT; see DOCKER_HOST, and `docker context`"
        )
    })?;
    engine.connect().await.map_err(explain).with_context(|| engine.host().to_owned())
}

/// Nothing if the command fails, or is not installed.
async fn docker_says(arguments: &[&str]) -> Option<String> {
    let mut command = tokio::process::Command::new("docker");
    let output =
        command.args(arguments).stdin(Stdio::null()).kill_on_drop(true).output().await.ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().into())
}

impl Builder {
    pub async fn on(docker: Docker) -> Result<Self> {
        let architecture = docker.version().await.map_err(explain)?.arch.unwrap_or_default();
        let tool = match docker_says(&["buildx", "version"]).await {
            Some(_) => Some(Tool::Buildx),
            None => docker_says(&["--version"]).await.and_then(|it| Tool::built_into(&it)),
        };
        Ok(Self { docker, tool, architecture: image_architecture(&architecture).into() })
    }

    /// Returns the image's id. `say` is given each line of the builder's.
    pub async fn build(&self, job: &Job<'_>, say: &dyn Fn(&str)) -> Result<String> {
        let context = &job.build.context;
        ensure!(
            Build::is_url(context) || Path::new(context).is_dir(),
            "its context, {context}, is not a directory"
        );
        // Another build may be giving its image the same name at this moment.
        let own = format!("meshnode.invalid/build:{:x}", rand::random::<u64>());
        let wanted = platform_architecture(job.platform).unwrap_or_default();
        let platform =
            Some(job.platform).filter(|it| *it != format!("linux/{}", self.architecture));
        match self.tool {
            Some(tool) => tool.build(job, platform, &own, say).await?,
            None => api::build(&self.docker, job.build, platform, &own, say).await?,
        }
        let naming = async {
            let image = self.docker.inspect_image(&own).await.map_err(explain)?;
            let made = image.architecture.unwrap_or_default();
            ensure!(
                image_architecture(&made) == wanted,
                "the builder made an image for {made}; see its base image, and any `FROM --platform`"
            );
            for name in job.build.tags.iter().map(String::as_str).chain([job.name]) {
                tag(&self.docker, &own, name)
                    .await
                    .with_context(|| format!("cannot name it {name}"))?;
            }
            image.id.context("the engine gave no id")
        };
        let id = naming.await;
        untag(&self.docker, &own).await.and(id)
    }
}
