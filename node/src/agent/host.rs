//! What all tasks on this node share.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use bollard::Docker;
use mesh_core::{
    catalog::{Catalog, state},
    ids::{NodeId, TaskId},
    model::Node,
};
use mesh_engine::{Engine, explain};
use mesh_keeper::engine::{
    flaws::{self, Flaw, has_security_option},
    images::Images,
};
use mesh_os::data_dir::DataDir;
use mesh_restic::Repository;
use mesh_wire::keeper::EngineAddress;
use nix::unistd::{User, geteuid};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::{executor::Executor, freezes::Freezes, pending_restore::PendingRestore};
use crate::{catalog::Replica, images::ImageLibrary, net::Net, traffic::Router};

const ENGINE_INFO_TTL: Duration = Duration::from_secs(60);

pub struct Dependencies {
    pub data: DataDir,
    pub net: Arc<Net>,
    pub replica: Arc<Replica>,
    pub router: Arc<Router>,
    pub images: Arc<ImageLibrary>,
}

pub struct Host {
    pub me: NodeId,
    /// Distinguishes this daemon from the node's earlier ones.
    pub instance: u32,
    pub data: DataDir,
    pub net: Arc<Net>,
    pub replica: Arc<Replica>,
    pub router: Arc<Router>,
    pub executor: Arc<dyn Executor>,
    pub engine: Engine,
    pub images: Images,
    pub library: Arc<ImageLibrary>,
    /// Notified when a container may have been left over.
    pub needs_cleanup: Notify,
    /// The one-off tasks that this daemon runs.
    pub one_offs: Mutex<BTreeSet<TaskId>>,
    /// Cancelled when the daemon is about to stop.
    pub stopping: CancellationToken,
    pub freezes: Freezes,
    pub pending_restore: PendingRestore,
    /// The daemon's own user.
    pub user: Option<User>,
    /// Pairs of an image and a program that was found in it.
    pub known_programs: Mutex<BTreeSet<(String, String)>>,
    engine_info: tokio::sync::Mutex<Option<(EngineInfo, Instant)>>,
}

/// Facts about the container engine that are slow to ask for.
#[derive(Clone)]
pub struct EngineInfo {
    pub address: EngineAddress,
    pub logs_to_json_files: bool,
    pub uses_selinux: bool,
    pub flaws: Vec<Flaw>,
}

impl Host {
    pub fn new(dependencies: Dependencies, executor: Arc<dyn Executor>) -> Self {
        let Dependencies { data, net, replica, router, images: library } = dependencies;
        Self {
            me: net.me,
            instance: rand::random(),
            images: Images::new(&data),
            pending_restore: PendingRestore::load(&data),
            data,
            net,
            replica,
            router,
            executor,
            engine: library.engine.clone(),
            library,
            needs_cleanup: Notify::new(),
            one_offs: Mutex::default(),
            stopping: CancellationToken::new(),
            freezes: Freezes::default(),
            user: User::from_uid(geteuid()).ok().flatten(),
            known_programs: Mutex::default(),
            engine_info: None.into(),
        }
    }

    /// This node's record in the catalog.
    pub fn node(&self) -> Option<Arc<Node>> {
        self.replica.catalog().nodes.get(&self.me).cloned()
    }

    /// Waits until this node's catalog is known to be current.
    pub async fn until_registered(&self) {
        let _ = self.replica.registered.subscribe().wait_for(|it| *it).await;
    }

    pub fn repository(&self, catalog: &Catalog) -> Result<Repository> {
        Ok(Repository::new(state::backup_target(catalog)?.clone(), self.data.restic_cache()))
    }

    pub async fn docker(&self) -> Result<Docker> {
        self.engine.connect().await.map_err(explain)
    }

    /// Cached for one wave of tasks only, because the engine may be upgraded.
    pub async fn engine_info(&self) -> Result<EngineInfo> {
        let mut cached = self.engine_info.lock().await;
        if let Some((known, _)) = cached.as_ref().filter(|(_, at)| at.elapsed() < ENGINE_INFO_TTL) {
            return Ok(known.clone());
        }
        let docker = self.docker().await?;
        let (info, version) = tokio::try_join!(docker.info(), docker.version()).map_err(explain)?;
        let info = EngineInfo {
            address: self.engine.as_agreed_by(&docker),
            logs_to_json_files: info.logging_driver.as_deref() == Some("json-file"),
            uses_selinux: has_security_option(&info, "selinux"),
            flaws: flaws::among(&self.engine, &info, &version, self.data.path()),
        };
        Ok(cached.insert((info, Instant::now())).0.clone())
    }
}
