//! What all tasks on this node share.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use bollard::Docker;
use mesh_core::{
    agent::Lease,
    catalog::{Catalog, state},
    ids::{NodeId, TaskId},
    model::Node,
};
use mesh_engine::{Engine, explain};
use mesh_keeper::engine::{
    flaws::{self, Flaw, has_security_option},
    images::Images,
};
use mesh_os::{clock, data_dir::DataDir};
use mesh_restic::Repository;
use mesh_wire::{keeper::EngineAddress, peer};
use nix::unistd::{User, geteuid};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::{executor::Executor, freezes::Freezes, pending_restore::PendingRestore};
use crate::{catalog::Replica, images::ImageLibrary, net::Net, traffic::Router};

const ENGINE_INFO_TTL: Duration = Duration::from_secs(60);
const LEASE_TIMEOUT: Duration = Duration::from_secs(1);
const LEASE_RETRY: Duration = Duration::from_millis(200);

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
    /// Those of them that no watchdog would kill.
    pub one_offs_without_lease: Mutex<BTreeSet<TaskId>>,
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
    pub fn new(dependencies: Dependencies, executor: Arc<dyn Executor>) -> Result<Self> {
        let Dependencies { data, net, replica, router, images: library } = dependencies;
        Ok(Self {
            me: net.me,
            instance: rand::random(),
            images: Images::new(&data),
            pending_restore: PendingRestore::load(&data)?,
            data,
            net,
            replica,
            router,
            executor,
            engine: library.engine.clone(),
            library,
            needs_cleanup: Notify::new(),
            one_offs: Mutex::default(),
            one_offs_without_lease: Mutex::default(),
            stopping: CancellationToken::new(),
            freezes: Freezes::default(),
            user: User::from_uid(geteuid()).ok().flatten(),
            known_programs: Mutex::default(),
            engine_info: None.into(),
        })
    }

    /// This node's record in the catalog.
    pub fn node(&self) -> Option<Arc<Node>> {
        self.replica.catalog().nodes.get(&self.me).cloned()
    }

    /// Waits until this node's catalog is known to be current.
    pub async fn until_registered(&self) {
        let _ = self.replica.registered.subscribe().wait_for(|it| *it).await;
    }

    /// Returns the first catalog for which `holds`, or the last one if the daemon is stopping.
    pub async fn until(&self, holds: impl Fn(&Catalog) -> bool) -> Arc<Catalog> {
        let mut catalogs = self.replica.subscribe();
        let found = catalogs.wait_for(|it| holds(&it.catalog)).await.map(|it| it.catalog.clone());
        found.unwrap_or_else(|_| self.replica.catalog())
    }

    /// Waits while a restore or a failover is about to replace a volume's or a host path's files.
    pub async fn until_in_place(&self, key: &str) {
        self.pending_restore.until_settled(|it| it == key).await;
        self.until(|it| !it.standbys.is_installing(key, self.me)).await;
    }

    /// Asks the leader once. Also returns how long to wait before asking again.
    pub async fn ask_for_lease(&self) -> (Option<Lease>, Duration) {
        let (asked_at, timeout) =
            (clock::monotonic(), self.net.allowing_for_distance(LEASE_TIMEOUT));
        let deadline = tokio::time::Instant::now() + timeout;
        match self.replica.ask_leader(|| peer::Lease {}, deadline).await {
            // Renew often, so that most of the lease is left for an election or a restart.
            Ok(Some((index, length))) => {
                (Some(Lease { index, until: asked_at + length }), length / 10)
            }
            _ => (None, LEASE_RETRY),
        }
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
