//! What the agent needs of its host to run processes: keepers, commands and ports.

use std::{
    any::Any,
    collections::BTreeMap,
    io,
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use anyhow::Result;
use futures::{FutureExt, future::BoxFuture};
use mesh_core::{ids::TaskId, model::Protocol};
use mesh_gateway::sockets;
use mesh_keeper::{
    client::{Connection, Keepers},
    discovery::{self, KeeperProcess},
    freezer::{self, Plan},
    leftovers,
    session::{Session, stop::Stop},
    watchdog::Watchdog,
};
use mesh_os::{data_dir::DataDir, host_lock::HostLock};
use mesh_wire::{keeper::Workload, session::Invocation};

/// Keeps others from choosing a port, until it is dropped.
pub type PortLock = Box<dyn Any + Send + Sync>;

/// Dropping it thaws the tasks too, but does not wait for that.
pub struct Frozen {
    pub time_left: Duration,
    /// Gives how long they were frozen. An error means that they may have run before.
    pub thaw: BoxFuture<'static, Result<Duration>>,
}

pub trait Executor: Send + Sync {
    /// Every task that has a directory or a keeper, with the keeper if one was seen.
    fn tasks(&self) -> BTreeMap<TaskId, Option<KeeperProcess>>;

    fn spawn_keeper(&self, task: TaskId) -> BoxFuture<'_, Result<Connection>>;

    /// Fails only once there is certainly no keeper.
    fn reach_keeper(
        &self,
        task: TaskId,
        process: Option<KeeperProcess>,
    ) -> BoxFuture<'_, io::Result<Connection>>;

    /// Ends the processes of a task that no keeper holds.
    fn kill_leftovers(&self, task: TaskId) -> BoxFuture<'_, ()>;

    /// Starts a command beside a task.
    fn start_session<'a>(
        &'a self,
        workload: &'a Workload,
        invocation: Invocation,
    ) -> BoxFuture<'a, Result<Session>>;

    /// Starts a one-off task, which has no keeper.
    fn start_one_off<'a>(
        &'a self,
        workload: &'a Workload,
        invocation: Invocation,
        stop: Stop,
    ) -> BoxFuture<'a, Result<Session>>;

    fn start_watchdog(&self) -> Result<Watchdog>;

    /// Returns once no process of the tasks can write.
    fn freeze(&self, plan: Plan) -> BoxFuture<'_, Result<Frozen>>;

    /// Whether containers run as plain processes, with no Docker engine. Only the simulator's do.
    fn emulates_containers(&self) -> bool {
        false
    }

    /// `None` unless the port is free.
    fn reserve_port(&self, port: u16) -> Option<PortLock>;

    /// Whether the gateway could listen there.
    fn check_port(&self, address: SocketAddr, protocol: Protocol) -> BoxFuture<'_, io::Result<()>>;
}

pub struct LocalExecutor {
    data: DataDir,
    keepers: Keepers,
}

impl LocalExecutor {
    pub fn new(data: DataDir) -> Self {
        Self { keepers: Keepers::new(data.clone()), data }
    }
}

impl Executor for LocalExecutor {
    fn tasks(&self) -> BTreeMap<TaskId, Option<KeeperProcess>> {
        discovery::tasks(&self.data)
    }

    fn spawn_keeper(&self, task: TaskId) -> BoxFuture<'_, Result<Connection>> {
        self.keepers.spawn(task).boxed()
    }

    fn reach_keeper(
        &self,
        task: TaskId,
        process: Option<KeeperProcess>,
    ) -> BoxFuture<'_, io::Result<Connection>> {
        async move { Connection::reach(&self.data.task(task), process).await }.boxed()
    }

    fn kill_leftovers(&self, task: TaskId) -> BoxFuture<'_, ()> {
        tokio::task::spawn_blocking(move || leftovers::kill_all([task])).map(drop).boxed()
    }

    fn start_session<'a>(
        &'a self,
        workload: &'a Workload,
        invocation: Invocation,
    ) -> BoxFuture<'a, Result<Session>> {
        Session::start(workload, invocation).boxed()
    }

    fn start_one_off<'a>(
        &'a self,
        workload: &'a Workload,
        invocation: Invocation,
        stop: Stop,
    ) -> BoxFuture<'a, Result<Session>> {
        Session::of_one_off(workload, invocation, stop).boxed()
    }

    fn start_watchdog(&self) -> Result<Watchdog> {
        Watchdog::start(&self.data)
    }

    fn freeze(&self, plan: Plan) -> BoxFuture<'_, Result<Frozen>> {
        Box::pin(async move {
            let frozen = freezer::freeze(&self.data, plan).await?;
            Ok(Frozen { time_left: frozen.time_left, thaw: frozen.thaw().boxed() })
        })
    }

    fn reserve_port(&self, port: u16) -> Option<PortLock> {
        let lock = HostLock::try_take(&format!("port {port}")).ok()??;
        let address = SocketAddr::new(Ipv4Addr::UNSPECIFIED.into(), port);
        let is_free = |protocol| sockets::bind(address, protocol).is_ok();
        (is_free(Protocol::Tcp) && is_free(Protocol::Udp)).then(|| Box::new(lock) as _)
    }

    fn check_port(&self, address: SocketAddr, protocol: Protocol) -> BoxFuture<'_, io::Result<()>> {
        Box::pin(async move {
            // Take turns, or the nodes of one machine would see each other's test sockets.
            let _turn = HostLock::take("port check").await?;
            sockets::bind(address, protocol).map(drop)
        })
    }
}
