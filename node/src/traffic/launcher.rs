//! Finding or starting this node's gateway, and talking to it.

use std::{io, net::SocketAddr, os::unix::net::UnixStream};

use anyhow::Result;
use futures::{FutureExt, future::BoxFuture};
use mesh_gateway::control::{self, Connection};
use mesh_os::data_dir::DataDir;
use mesh_wire::gateway::{Greeting, Request, Status};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use parking_lot::Mutex;
use procfs::{
    net::TcpState,
    process::{FDTarget, Process},
};

/// Each method must be called on the runtime that will run the connection.
pub trait Launcher: Send + Sync {
    /// The gateway that outlived the last daemon.
    fn adopt(&self) -> Option<Box<dyn Control>>;

    /// Starts a gateway, which takes over from any running one when it gets its first table.
    fn spawn(&self) -> io::Result<Box<dyn Control>>;

    /// One more connection to the running gateway, for a call that waits.
    fn connect(&self) -> Option<Box<dyn Control>> {
        None
    }

    /// Where the daemon itself listens, over TCP.
    fn daemon_addresses(&self) -> Vec<SocketAddr> {
        Vec::new()
    }
}

pub trait Control: Send {
    fn greeting(&mut self) -> BoxFuture<'_, Result<&Greeting>>;

    fn call<'a>(&'a mut self, request: &'a Request) -> BoxFuture<'a, Result<Status>>;

    fn until_ended(&self) -> BoxFuture<'static, ()>;

    fn stop(self: Box<Self>) -> BoxFuture<'static, ()>;
}

pub struct ProcessLauncher {
    data: DataDir,
    found: Mutex<Option<UnixStream>>,
    daemon_addresses: Mutex<Vec<SocketAddr>>,
}

impl ProcessLauncher {
    /// Connects at once to a gateway that is running.
    pub fn new(data: DataDir) -> Self {
        let found = Mutex::new(control::connect(&data).ok());
        Self { found, data, daemon_addresses: Mutex::default() }
    }

    /// Must be called before the routes are followed.
    pub fn keep_gateway_off(&self, addresses: impl IntoIterator<Item = SocketAddr>) {
        self.daemon_addresses.lock().extend(addresses);
    }
}

impl Launcher for ProcessLauncher {
    fn adopt(&self) -> Option<Box<dyn Control>> {
        Some(Box::new(Connection::over(self.found.lock().take()?).ok()?))
    }

    fn spawn(&self) -> io::Result<Box<dyn Control>> {
        Ok(Box::new(Connection::spawn(&self.data)?))
    }

    fn connect(&self) -> Option<Box<dyn Control>> {
        Some(Box::new(control::connect(&self.data).and_then(Connection::over).ok()?))
    }

    fn daemon_addresses(&self) -> Vec<SocketAddr> {
        self.daemon_addresses.lock().clone()
    }
}

impl Control for Connection {
    fn greeting(&mut self) -> BoxFuture<'_, Result<&Greeting>> {
        Connection::greeting(self).boxed()
    }

    fn call<'a>(&'a mut self, request: &'a Request) -> BoxFuture<'a, Result<Status>> {
        Connection::call(self, request).boxed()
    }

    fn until_ended(&self) -> BoxFuture<'static, ()> {
        Connection::until_ended(self).boxed()
    }

    fn stop(self: Box<Self>) -> BoxFuture<'static, ()> {
        Connection::stop(*self).boxed()
    }
}

/// Stops the node's gateway if it holds a port that the daemon needs, and returns whether it did. A
/// 0.2 gateway takes a published port when the daemon stops, and the daemon may also have been
/// given another `--listen`.
pub async fn take_port_from_gateway(data: &DataDir, address: SocketAddr) -> bool {
    let Ok(stream) = control::connect(data) else { return false };
    let pid = getsockopt(&stream, PeerCredentials).map(|it| it.pid());
    if !pid.is_ok_and(|pid| listens_on(pid, address.port()).unwrap_or(false)) {
        return false;
    }
    tracing::warn!("restarting the gateway, which holds port {} for a service", address.port());
    control::stop(Ok(stream), std::time::Duration::ZERO).await;
    true
}

fn listens_on(pid: i32, port: u16) -> procfs::ProcResult<bool> {
    let process = Process::new(pid)?;
    let mut sockets = process.tcp()?;
    sockets.extend(process.tcp6().unwrap_or_default());
    sockets.retain(|it| it.state == TcpState::Listen && it.local_address.port() == port);
    let is_one = |inode| sockets.iter().any(|it| it.inode == inode);
    Ok(process.fd()?.flatten().any(|it| matches!(it.target, FDTarget::Socket(it) if is_one(it))))
}
