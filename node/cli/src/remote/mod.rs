//! The connection to a remote mesh. All requests share one, to whichever node responds.

mod connection;
mod host;
pub mod relay;

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::Duration,
};

use anyhow::{Result, anyhow};
use connection::Connection;
pub use host::{Host, SshHost};
use mesh_api::{
    Failure, FailureKind,
    client::{Connecting, Connector},
};
use mesh_transport::credential::Secret;
use tokio::{runtime::Handle, sync::Mutex};

/// How long a node may be silent before the next one is tried.
const SILENCE: Duration = Duration::from_secs(5);
/// The same with no other node to try, where a slow link is the likelier cause.
const SILENCE_OF_ONLY_NODE: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Remote(Rc<State>);

struct State {
    hosts: Vec<Host>,
    secret: Option<Secret>,
    /// A thread of its own keeps the connection alive while the command waits for a prompt or a
    /// pager.
    runtime: Handle,
    connection: RefCell<Option<Connection>>,
    dialling: Mutex<()>,
    next_host: Cell<usize>,
}

impl Remote {
    pub fn new(hosts: Vec<Host>, secret: Option<Secret>) -> Result<Self> {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let state = State {
            hosts,
            secret,
            runtime: runtime.handle().clone(),
            connection: RefCell::default(),
            dialling: Mutex::default(),
            next_host: Cell::new(0),
        };
        std::mem::forget(runtime);
        Ok(Self(Rc::new(state)))
    }

    /// A node that hangs up gives no reason. Reconnect to learn whether the credential was revoked.
    pub async fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        let connection = self.0.connection.borrow().clone();
        let Some(connection) =
            connection.filter(|_| self.0.secret.is_some() && !error.is::<Failure>())
        else {
            return error;
        };
        if tokio::time::timeout(SILENCE, connection.ping()).await != Ok(false) {
            return error;
        }
        self.0.dial().await.err().filter(|it| it.is::<Failure>()).unwrap_or(error)
    }
}

impl Connector for Remote {
    fn connect(&self) -> Connecting<'_> {
        Box::pin(async move {
            let _turn = self.0.dialling.lock().await;
            let known = self.0.connection.borrow().clone();
            if let Some(known) = known
                && let Some(stream) = known.open().await
            {
                return Ok(Box::new(stream) as _);
            }
            let connection = self.0.dial().await?;
            self.0.connection.replace(Some(connection.clone()));
            Ok(Box::new(connection.open().await.ok_or_else(|| anyhow!("the node hung up"))?) as _)
        })
    }
}

impl State {
    /// Tries each host once, ending with the one that was last in use.
    async fn dial(&self) -> Result<Connection> {
        let silence = if self.hosts.len() > 1 { SILENCE } else { SILENCE_OF_ONLY_NODE };
        let (mut failures, mut is_refused) = (Vec::new(), false);
        for _ in 0..self.hosts.len() {
            let host =
                &self.hosts[self.next_host.replace((self.next_host.get() + 1) % self.hosts.len())];
            match self.runtime.spawn(host.clone().dial(self.secret.clone(), silence)).await? {
                Ok(connection) => return Ok(connection),
                Err(error) => {
                    is_refused |= error.is::<Failure>();
                    failures.push(format!("{host}: {error:#}"));
                }
            }
        }
        let failures = failures.join("; ");
        Err(match is_refused {
            true => FailureKind::Refused.because(failures).into(),
            false => anyhow!("cannot reach the mesh ({failures})"),
        })
    }
}
