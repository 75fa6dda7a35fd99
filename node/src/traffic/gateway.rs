//! Keeping this node's gateway running, of this build, and on the latest routes.

use std::{
    collections::BTreeMap,
    io,
    os::unix::net::UnixStream,
    sync::{Arc, LazyLock},
    time::Duration,
};

use anyhow::Result;
use mesh_core::{
    catalog::KeyPair,
    ids::{Index, MeshId, ServiceId},
    signals::Counts,
};
use mesh_gateway::control::Connection;
use mesh_os::{data_dir::DataDir, this_program};
use mesh_wire::gateway::{Request, Status, Table};
use tokio::{
    sync::Mutex,
    time::{sleep, timeout},
};

const PING_INTERVAL: Duration = Duration::from_secs(2);
/// Keeps one that cannot start from being started without pause.
const RESTART_PAUSE: Duration = Duration::from_millis(50);
static PROGRAM: LazyLock<String> = LazyLock::new(this_program::identity);

#[derive(Clone)]
pub struct Wanted {
    pub version: (MeshId, Index),
    /// Until a quorum has confirmed it, the catalog may be behind that of the last daemon.
    pub is_confirmed: bool,
    pub table: Arc<Table>,
    pub certificates: Arc<BTreeMap<String, Arc<KeyPair>>>,
}

pub struct Gateway(Mutex<State>);

struct State {
    data: DataDir,
    wanted: Option<Wanted>,
    connection: Option<Connection>,
    /// What the other end of `connection` has been sent.
    sent: Option<Wanted>,
    /// The latest, so that each fault is logged once.
    blocked: BTreeMap<String, String>,
    failure: Option<String>,
}

impl Gateway {
    /// `found` leads to the gateway that outlived the last daemon.
    pub fn start(data: DataDir, found: io::Result<UnixStream>) -> Arc<Self> {
        let connection = found.and_then(Connection::over).ok();
        let state = State {
            data,
            wanted: None,
            connection,
            sent: None,
            blocked: BTreeMap::new(),
            failure: None,
        };
        let gateway = Arc::new(Self(Mutex::new(state)));
        tokio::spawn(gateway.clone().supervise());
        gateway
    }

    /// Once this returns, no new connection or request goes against `wanted`.
    pub async fn follow(&self, wanted: Wanted) {
        let mut state = self.0.lock().await;
        state.wanted = Some(wanted);
        state.reconcile(None).await;
    }

    /// All zeros if there is none.
    pub async fn report(self: &Arc<Self>) -> Status {
        self.ask(Request::Report).await
    }

    pub async fn counts(self: &Arc<Self>, service: ServiceId) -> Option<Counts> {
        self.ask(Request::Count(service)).await.counts
    }

    async fn ask(self: &Arc<Self>, question: Request) -> Status {
        // In a task of its own, as a call that is given up halfway would spoil the connection.
        let this = self.clone();
        let asking =
            tokio::spawn(async move { this.0.lock().await.reconcile(Some(question)).await });
        asking.await.unwrap_or_default()
    }

    pub async fn stop(&self) {
        let mut state = self.0.lock().await;
        state.wanted = None;
        if let Some(connection) = state.connection.take() {
            connection.stop().await;
        }
    }

    async fn supervise(self: Arc<Self>) {
        loop {
            let ended = self.0.lock().await.connection.as_ref().map(Connection::until_ended);
            match ended {
                Some(ended) => drop(timeout(PING_INTERVAL, ended).await),
                None => sleep(PING_INTERVAL).await,
            }
            self.0.lock().await.reconcile(Some(Request::Ping)).await;
            sleep(RESTART_PAUSE).await;
        }
    }
}

impl State {
    /// Brings the gateway up to date, starting one if need be, and then asks it `question`.
    async fn reconcile(&mut self, question: Option<Request>) -> Status {
        let Some(wanted) = self.wanted.clone() else { return Status::default() };
        let mut result = self.bring_to(&wanted, question.as_ref()).await;
        if let Err(error) = &result {
            if !wanted.table.is_empty() && self.connection.is_some() {
                tracing::warn!("starting another gateway, as {error:#}");
            }
            self.connection = None;
            result = self.bring_to(&wanted, question.as_ref()).await;
        }
        let failure = result.as_ref().err().map(|error| format!("{error:#}"));
        if let Some(why) = &failure {
            self.connection = None;
            if failure != self.failure {
                tracing::error!("cannot start the gateway, so this node's ports are closed: {why}");
            }
        }
        self.failure = failure;
        let Ok(Some(status)) = result else { return Status::default() };
        for (address, why) in
            status.blocked.iter().filter(|(it, _)| !self.blocked.contains_key(*it))
        {
            tracing::warn!("cannot listen on {address} for now: {why}");
        }
        self.blocked.clone_from(&status.blocked);
        status
    }

    /// Gives the last reply, if there was a call.
    async fn bring_to(
        &mut self,
        wanted: &Wanted,
        question: Option<&Request>,
    ) -> Result<Option<Status>> {
        // It stays open until its successor has the sockets, or it would think that no daemon wants it.
        let mut _outgoing = None;
        if let Some(connection) = &mut self.connection {
            let greeting = connection.greeting().await?;
            let (mesh, index) = greeting.follows;
            if !wanted.is_confirmed && mesh == wanted.version.0 && index > wanted.version.1 {
                return connection.call(&Request::Ping).await.map(Some);
            }
            if greeting.program != *PROGRAM {
                if wanted.table.is_empty() {
                    connection.call(&Request::Retire).await?;
                }
                _outgoing = self.connection.take();
            }
        }
        let connection = match &mut self.connection {
            Some(connection) => connection,
            None if wanted.table.is_empty() => return Ok(None),
            None => {
                self.sent = None;
                self.connection.insert(Connection::spawn(&self.data)?)
            }
        };
        let (sent, mut status) = (self.sent.take(), None);
        if sent.as_ref().is_none_or(|it| it.certificates != wanted.certificates) {
            connection.call(&Request::Certify(wanted.certificates.clone())).await?;
        }
        if sent.is_none_or(|it| !Arc::ptr_eq(&it.table, &wanted.table) && it.table != wanted.table)
        {
            status = Some(
                connection.call(&Request::Follow(wanted.version, wanted.table.clone())).await?,
            );
        }
        self.sent = Some(wanted.clone());
        match question {
            Some(question) => connection.call(question).await.map(Some),
            None => Ok(status),
        }
    }
}
