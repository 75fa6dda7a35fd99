//! What a daemon needs from its host. The simulator provides its own implementation.

use std::{io, path::PathBuf, sync::Arc};

use actix::Arbiter;
use anyhow::Result;
use mesh_core::model::Resources;
use mesh_os::data_dir::DataDir;
use mesh_wire::peer::Load;
use procfs::Current;
use tokio::runtime::{Builder, Handle};

use crate::{
    agent::executor::{Executor, LocalExecutor},
    catalog::{store::Store, store_key::StoreKeys},
    net::{Network, Tcp},
    traffic::launcher::{Launcher, ProcessLauncher},
};

pub trait Platform: Send + Sync {
    fn open_store(&self, keys: StoreKeys) -> Result<Store>;

    fn network(&self) -> Arc<dyn Network>;

    fn capacity(&self) -> Resources;

    fn load(&self) -> Option<Load>;

    /// Where the API is served.
    fn socket(&self) -> PathBuf;

    /// Must be called on the agent's thread.
    fn executor(&self) -> Arc<dyn Executor>;

    fn gateway_launcher(&self) -> Arc<dyn Launcher>;

    /// Creates a runtime with its own thread.
    fn runtime(&self, name: &str) -> io::Result<Handle>;

    /// Calls `start` on a new thread, on which actors can run.
    fn spawn_actors(&self, start: Box<dyn FnOnce() + Send>);
}

pub struct Linux {
    data: DataDir,
    socket: PathBuf,
    pub(super) launcher: Arc<ProcessLauncher>,
}

impl Linux {
    pub fn new(data: DataDir, socket: PathBuf) -> Self {
        Self { launcher: Arc::new(ProcessLauncher::new(data.clone())), data, socket }
    }
}

impl Platform for Linux {
    fn open_store(&self, keys: StoreKeys) -> Result<Store> {
        Store::open(&self.data.store(), keys)
    }

    fn network(&self) -> Arc<dyn Network> {
        Arc::new(Tcp)
    }

    fn capacity(&self) -> Resources {
        let cpus = std::thread::available_parallelism().map_or(1, usize::from) as u64;
        let memory = nix::sys::sysinfo::sysinfo().map_or(0, |info| info.ram_total());
        Resources { millicpus: cpus * 1000, memory }
    }

    fn load(&self) -> Option<Load> {
        let hundredths = (f64::from(procfs::LoadAverage::current().ok()?.one) * 100.0).round();
        let available_memory_bytes = procfs::Meminfo::current().ok()?.mem_available?;
        Some(Load { load_average: hundredths / 100.0, available_memory_bytes })
    }

    fn socket(&self) -> PathBuf {
        self.socket.clone()
    }

    fn executor(&self) -> Arc<dyn Executor> {
        Arc::new(LocalExecutor::new(self.data.clone()))
    }

    fn gateway_launcher(&self) -> Arc<dyn Launcher> {
        self.launcher.clone()
    }

    fn runtime(&self, name: &str) -> io::Result<Handle> {
        let runtime =
            Builder::new_multi_thread().worker_threads(1).thread_name(name).enable_all().build()?;
        // It lasts as long as the process. Dropping it would wait for a policy or a disk.
        Ok(Box::leak(Box::new(runtime)).handle().clone())
    }

    fn spawn_actors(&self, start: Box<dyn FnOnce() + Send>) {
        Arbiter::new().spawn_fn(start);
    }
}
