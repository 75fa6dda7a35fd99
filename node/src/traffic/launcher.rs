//! Finding or starting this node's gateway, and talking to it.

use std::{io, os::unix::net::UnixStream};

use anyhow::Result;
use futures::{FutureExt, future::BoxFuture};
use mesh_gateway::control::{self, Connection};
use mesh_os::data_dir::DataDir;
use mesh_wire::gateway::{Greeting, Request, Status};
use parking_lot::Mutex;

/// Each method must be called on the runtime that is to carry the connection.
pub trait Launcher: Send + Sync {
    /// The gateway that outlived the last daemon.
    fn adopt(&self) -> Option<Box<dyn Control>>;

    /// A new one. It takes over from any other with its first table.
    fn spawn(&self) -> io::Result<Box<dyn Control>>;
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
}

impl ProcessLauncher {
    /// Connects at once to a gateway that is running.
    pub fn new(data: DataDir) -> Self {
        Self { found: Mutex::new(control::connect(&data).ok()), data }
    }
}

impl Launcher for ProcessLauncher {
    fn adopt(&self) -> Option<Box<dyn Control>> {
        Some(Box::new(Connection::over(self.found.lock().take()?).ok()?))
    }

    fn spawn(&self) -> io::Result<Box<dyn Control>> {
        Ok(Box::new(Connection::spawn(&self.data)?))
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
