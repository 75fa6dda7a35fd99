//! A host's gateway, which only holds the table that it was last sent. It outlives the daemon.

use std::{collections::BTreeSet, io, sync::Arc};

use futures::{
    FutureExt,
    future::{BoxFuture, pending, ready},
};
use mesh_core::ids::{Index, MeshId, TaskId};
use mesh_os::this_program;
use mesh_wire::gateway::{Greeting, Request, Status, Table};
use parking_lot::Mutex;

use super::network::Interface;
use crate::traffic::launcher::{Control, Launcher};

#[derive(Clone)]
pub struct Gateway {
    interface: Interface,
    running: Arc<Mutex<Option<Running>>>,
}

#[derive(Default)]
struct Running {
    follows: (MeshId, Index),
    table: Table,
}

struct Connection {
    gateway: Gateway,
    greeting: Greeting,
}

impl Gateway {
    pub fn new(interface: Interface) -> Self {
        Self { interface, running: Arc::default() }
    }

    pub fn kill(&self) {
        *self.running.lock() = None;
        self.interface.set_gateway_ports(std::iter::empty());
    }

    /// Those that a published port leads to.
    pub fn tasks(&self) -> BTreeSet<TaskId> {
        let running = self.running.lock();
        let ports = running.iter().flat_map(|it| &it.table.ports).filter(|(it, _)| !it.is_relay());
        ports.flat_map(|(_, backends)| &backends.tasks).map(|it| it.id).collect()
    }

    fn answer(&self, request: &Request) -> anyhow::Result<Status> {
        let mut running = self.running.lock();
        let Some(Running { follows, table }) = &mut *running else { anyhow::bail!("it has ended") };
        match request {
            Request::Follow(version, new) => (*follows, *table) = (*version, Table::clone(new)),
            Request::Change(version, changes) => {
                *follows = *version;
                table.apply(changes);
            }
            _ => return Ok(Status::default()),
        }
        self.interface.set_gateway_ports(table.ports.keys().map(|it| it.port));
        Ok(Status::default())
    }
}

impl Launcher for Gateway {
    fn adopt(&self) -> Option<Box<dyn Control>> {
        let greeting = Greeting {
            program: this_program::identity(),
            follows: self.running.lock().as_ref()?.follows,
        };
        Some(Box::new(Connection { gateway: self.clone(), greeting }))
    }

    fn spawn(&self) -> io::Result<Box<dyn Control>> {
        *self.running.lock() = Some(Running::default());
        Ok(self.adopt().unwrap())
    }
}

impl Control for Connection {
    fn greeting(&mut self) -> BoxFuture<'_, anyhow::Result<&Greeting>> {
        ready(Ok(&self.greeting)).boxed()
    }

    fn call<'a>(&'a mut self, request: &'a Request) -> BoxFuture<'a, anyhow::Result<Status>> {
        ready(self.gateway.answer(request)).boxed()
    }

    fn until_ended(&self) -> BoxFuture<'static, ()> {
        pending().boxed()
    }

    fn stop(self: Box<Self>) -> BoxFuture<'static, ()> {
        self.gateway.kill();
        ready(()).boxed()
    }
}
