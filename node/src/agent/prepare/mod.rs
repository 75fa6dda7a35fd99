//! Getting a task ready to start, which also shows whether it could.

mod account;
mod container;
mod image;
mod ports;
mod process;
mod sidecar;
mod volumes;
mod wiring;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    fs::Permissions,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Instant,
};

use anyhow::{Context, Result, anyhow, bail};
use mesh_compose::swarm_template::Facts;
use mesh_core::{
    agent::{Assignment, Findings},
    ids::{NodeId, TaskId},
    model::{File, MountSource, Node},
};
use mesh_keeper::engine::{Engine, RETRY_PAUSE, Unreachable, images::Images};
use mesh_os::data_dir::DataDir;
use mesh_wire::keeper::Launch;
use nix::unistd::{User, geteuid};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::executor::{Executor, PortLock};
use crate::{catalog::Replica, images::ImageLibrary, traffic::Router};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// What every task on a node starts from.
pub struct Host {
    pub me: NodeId,
    /// Tells this daemon from the node's earlier ones.
    pub instance: u32,
    pub data: DataDir,
    pub replica: Arc<Replica>,
    pub router: Arc<Router>,
    pub executor: Arc<dyn Executor>,
    pub engine: Engine,
    pub images: Images,
    library: Arc<ImageLibrary>,
    /// A container may have been left over.
    pub needs_cleanup: Notify,
    /// Those that this daemon runs.
    pub one_offs: Mutex<BTreeSet<TaskId>>,
    path: String,
    user: Option<User>,
    /// The images and programs for which a container was seen to have the program.
    known_programs: Mutex<BTreeSet<(String, String)>>,
    engine_info: tokio::sync::Mutex<Option<(container::EngineInfo, Instant)>>,
}

pub struct Prepared {
    pub launch: Launch,
    pub findings: Findings,
    /// On the ports that were chosen for it.
    pub locks: Vec<PortLock>,
}

impl Prepared {
    /// A keeper is sent the launch and the template in one message.
    pub fn within_bounds(self) -> Result<Self> {
        const MAX_BYTES: usize = mesh_wire::MAX_MESSAGE_BYTES / 2;
        if mesh_core::codec::size_of(&self.launch) > MAX_BYTES {
            bail!("its command, hooks and environment come to more than {} MiB", MAX_BYTES >> 20);
        }
        Ok(self)
    }
}

/// The directory that a task owns. A process starts there by default.
pub fn home(task_dir: &Path) -> PathBuf {
    task_dir.join("home")
}

/// A path that is closed to this user may yet be open to the engine.
pub fn is_missing(path: &str) -> bool {
    Path::new(path).try_exists().is_ok_and(|exists| !exists)
}

impl Host {
    pub fn new(
        me: NodeId,
        data: DataDir,
        replica: Arc<Replica>,
        router: Arc<Router>,
        library: Arc<ImageLibrary>,
        executor: Arc<dyn Executor>,
    ) -> Self {
        Self {
            me,
            instance: rand::random(),
            images: Images::new(&data),
            needs_cleanup: Notify::new(),
            one_offs: Mutex::default(),
            data,
            replica,
            router,
            executor,
            engine: library.engine.clone(),
            library,
            path: std::env::var("PATH").unwrap_or_else(|_| DEFAULT_PATH.into()),
            user: User::from_uid(geteuid()).ok().flatten(),
            known_programs: Mutex::default(),
            engine_info: None.into(),
        }
    }

    /// Safe to cancel. Only a one-off task can have a terminal. `progress` completes "the task is …".
    pub async fn prepare(
        self: Arc<Self>,
        assignment: Assignment,
        has_terminal: bool,
        progress: watch::Sender<String>,
    ) -> Result<Prepared> {
        let (ports, template) = (self.router.task_ports.clone(), assignment.template.clone());
        let mut prepared = self.prepare_workload(assignment, has_terminal, progress).await?;
        prepared.locks.push(Box::new(ports.close(&template, prepared.findings.endpoint.as_ref())));
        ports.until_applied().await;
        Ok(prepared)
    }

    async fn prepare_workload(
        self: Arc<Self>,
        assignment: Assignment,
        has_terminal: bool,
        progress: watch::Sender<String>,
    ) -> Result<Prepared> {
        let node = self
            .replica
            .catalog()
            .nodes
            .get(&self.me)
            .cloned()
            .context("this node is no member")?;
        let task = Arc::new(Preparation { host: self, assignment, has_terminal, node });
        let needs_engine = !task.host.executor.emulates_containers();
        let Some(container) = task.assignment.template.container().filter(|_| needs_engine) else {
            if task.host.replica.catalog().providers_of(task.assignment.service).next().is_some() {
                // Its relays must be listening before it starts.
                task.host.router.settle().await;
            }
            task.check_volumes(&progress).await?;
            let process = task.clone();
            let prepared = tokio::task::spawn_blocking(move || process.process()).await??;
            return task.note_volumes().await.map(|()| prepared);
        };
        loop {
            let preparing = async {
                task.check_volumes(&progress).await?;
                let prepared = task
                    .with_borrowed_mounts(&progress)
                    .await?
                    .container(container, &progress)
                    .await?;
                task.note_volumes().await.map(|()| prepared)
            };
            // An engine that is away is no fault of the task's, and uses up none of its restarts.
            match preparing.await {
                Err(error) if error.is::<Unreachable>() => {
                    progress.send_replace("waiting for its node's container engine".into());
                    tokio::time::sleep(RETRY_PAUSE).await;
                }
                prepared => return prepared,
            }
        }
    }
}

/// One task on this node.
struct Preparation {
    host: Arc<Host>,
    assignment: Assignment,
    has_terminal: bool,
    node: Arc<Node>,
}

impl Preparation {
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
                bail!("{path}, which it mounts, does not exist on this node");
            }
        }
        Ok(())
    }

    /// Calls `furnish` unless it has succeeded before: after a task's first run its home is its
    /// own, and it may have planted links there.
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
        let rendered =
            rendered.transpose().map_err(|why| anyhow!("cannot fill in {}: {why}", file.target))?;
        let _ = fs::remove_file(path);
        fs::write(path, rendered.as_ref().map_or(&file.content[..], String::as_bytes))
            .and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)))
            .with_context(|| format!("cannot write {}", file.target))
    }
}
