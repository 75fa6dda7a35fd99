//! Getting a task ready to start, which also shows whether it could.

mod account;
mod container;
mod ports;
mod process;
mod recipe;
mod sidecar;
mod volumes;
mod wiring;

use std::{
    collections::BTreeMap,
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, anyhow, bail};
use mesh_compose::swarm_template::Facts;
use mesh_core::{
    agent::{Assignment, Findings},
    model::{Container, File, MountSource, Node},
};
use mesh_engine::{RETRY_PAUSE, Unreachable};
use mesh_wire::keeper::Launch;
use tokio::sync::watch;

use super::{executor::PortLock, host::Host, image};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub struct Prepared {
    pub launch: Launch,
    pub findings: Findings,
    /// Locks on the ports that were chosen for the task.
    pub locks: Vec<PortLock>,
}

impl Prepared {
    /// Checks the size, because a keeper gets the launch and the template in one message.
    pub fn within_bounds(self) -> Result<Self> {
        const MAX_BYTES: usize = mesh_wire::MAX_MESSAGE_BYTES / 2;
        if mesh_core::codec::size_of(&self.launch) > MAX_BYTES {
            bail!("the task's command, hooks and environment exceed {} MiB", MAX_BYTES >> 20);
        }
        Ok(self)
    }
}

/// The directory that a task owns. A process starts there by default.
pub fn home(task_dir: &Path) -> PathBuf {
    task_dir.join("home")
}

/// A path that this user cannot read may still be readable by the engine.
pub fn is_missing(path: &str) -> bool {
    Path::new(path).try_exists().is_ok_and(|exists| !exists)
}

/// Safe to cancel. Only a one-off task can have a terminal. `progress` completes "the task is …".
pub async fn prepare(
    host: Arc<Host>,
    assignment: Assignment,
    has_terminal: bool,
    progress: watch::Sender<String>,
) -> Result<Prepared> {
    let node = host.node().context("this node is not a member of the mesh")?;
    let own = home(&host.data.task(assignment.task));
    let assignment = recipe::with_files(assignment, &own);
    let task = Arc::new(Preparation { host, assignment, has_terminal, node, progress });
    let (ports, template) = (&task.host.router.task_ports, &task.assignment.template);
    let mut prepared = match template.container() {
        Some(container) if !task.host.executor.emulates_containers() => {
            prepare_container(&task, container).await?
        }
        _ => prepare_process(&task).await?,
    };
    prepared.locks.push(Box::new(ports.close(template, prepared.findings.endpoint.as_ref())));
    ports.until_applied().await;
    Ok(prepared)
}

async fn prepare_process(task: &Arc<Preparation>) -> Result<Prepared> {
    if task.host.replica.catalog().providers_of(task.assignment.service).next().is_some() {
        // The task's relays must be listening before it starts.
        task.host.router.settle().await;
    }
    volumes::check(task).await?;
    let shared = task.clone();
    let prepared = tokio::task::spawn_blocking(move || process::prepare(&shared)).await??;
    volumes::mark_in_use(task).await.map(|()| prepared)
}

async fn prepare_container(task: &Arc<Preparation>, container: &Container) -> Result<Prepared> {
    loop {
        let preparing = async {
            volumes::check(task).await?;
            let with_mounts = sidecar::with_borrowed_mounts(task).await?;
            let prepared = container::prepare(&with_mounts, container).await?;
            volumes::mark_in_use(task).await.map(|()| prepared)
        };
        // An unreachable engine is not the task's fault, so it uses up none of its restarts.
        match preparing.await {
            Err(error) if error.is::<Unreachable>() => {
                task.progress.send_replace("waiting for its node's container engine".into());
                tokio::time::sleep(RETRY_PAUSE).await;
            }
            prepared => return prepared,
        }
    }
}

/// The inputs of every step.
#[derive(Clone)]
struct Preparation {
    host: Arc<Host>,
    assignment: Assignment,
    has_terminal: bool,
    node: Arc<Node>,
    progress: watch::Sender<String>,
}

impl Preparation {
    fn image_user(&self) -> image::User<'_> {
        let Assignment { service, revision, login, .. } = &self.assignment;
        let (host, login, progress) = (&*self.host, login.as_ref(), &self.progress);
        image::User { host, service: *service, revision: *revision, login, progress }
    }

    fn facts(&self) -> Facts<'_> {
        let Assignment { task, service, name, slot, labels, .. } = &self.assignment;
        Facts {
            service: name,
            service_id: service.to_string(),
            labels,
            slot: slot.to_string(),
            task_id: task.to_string(),
            node_id: self.node.id.to_string(),
            node_name: self.node.name(),
        }
    }

    fn environment(&self) -> BTreeMap<String, String> {
        let (Assignment { task, name, slot, revision, template, bound, .. }, facts) =
            (&self.assignment, self.facts());
        let identity = [
            ("MESH_PROJECT", name.project.clone()),
            ("MESH_SERVICE", name.name.clone()),
            ("MESH_SLOT", slot.to_string()),
            ("MESH_TASK", task.to_string()),
            ("MESH_NODE", self.node.name().into()),
            ("MESH_REVISION", revision.to_string()),
        ];
        let declared = template
            .environment
            .iter()
            .map(|(name, value)| (name.clone(), facts.expand(value).into()));
        declared
            .chain(bound.clone())
            .chain(identity.map(|(name, value)| (name.into(), value)))
            .collect()
    }

    fn check_bind_sources(&self) -> Result<()> {
        for mount in &self.assignment.template.mounts {
            if let MountSource::Bind { path, .. } = &mount.source
                && is_missing(path)
            {
                bail!("the mount source {path} does not exist on this node");
            }
        }
        Ok(())
    }

    /// Calls `populate` unless it has succeeded before. After its first run a task controls its
    /// home, and may have planted symlinks there.
    fn once(&self, populate: impl FnOnce() -> Result<()>) -> Result<()> {
        let template = &self.assignment.template;
        let marker = self.host.data.task(self.assignment.task).join("furnished");
        if template.files.is_empty() && template.mounts.is_empty() || marker.exists() {
            return Ok(());
        }
        populate()?;
        Ok(fs::write(marker, "")?)
    }

    fn write_file(&self, path: &Path, file: &File, mode: u32) -> Result<()> {
        let rendered = file.is_template.then(|| {
            self.facts().render_file(file, &self.assignment.template.files, self.environment())
        });
        let rendered = rendered
            .transpose()
            .map_err(|why| anyhow!("cannot render the template {}: {why}", file.target))?;
        let _ = fs::remove_file(path);
        fs::write(path, rendered.as_ref().map_or(&file.content[..], String::as_bytes))
            .and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)))
            .with_context(|| format!("cannot write {}", file.target))
    }
}
