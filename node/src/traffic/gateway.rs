//! Keeping this node's gateway running, on this build and the latest routes.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, LazyLock},
    time::Duration,
};

use anyhow::Result;
use mesh_core::{
    catalog::KeyPair,
    ids::{Index, MeshId, ServiceId, TaskId},
    model::Protocol,
    routes::{Listener, RouteChanges},
    signals::{Activity, Counts, OpenRequests, RouteQuery},
};
use mesh_os::this_program;
use mesh_wire::gateway::{Request, Status, Table};
use tokio::{
    sync::Mutex,
    time::{sleep, timeout},
};

use super::{
    failure::LastError,
    launcher::{Control, Launcher},
};

const PING_INTERVAL: Duration = Duration::from_secs(2);
/// Prevents a tight restart loop when the gateway cannot start.
const RESTART_PAUSE: Duration = Duration::from_millis(50);
static PROGRAM: LazyLock<String> = LazyLock::new(this_program::identity);

#[derive(Clone, Copy)]
pub struct Version {
    pub catalog: (MeshId, Index),
    /// Until a quorum has confirmed it, the catalog may be behind that of the last daemon.
    pub is_confirmed: bool,
}

/// By host.
type Certificates = Arc<BTreeMap<String, Arc<KeyPair>>>;

pub struct Gateway(Mutex<State>);

struct State {
    launcher: Arc<dyn Launcher>,
    /// `None` while no gateway is wanted.
    version: Option<Version>,
    table: Arc<Table>,
    certificates: Certificates,
    connection: Option<Box<dyn Control>>,
    /// What the other end of `connection` has yet to be sent.
    unsent: Unsent,
    /// `None` until it has been sent any.
    sent_certificates: Option<Certificates>,
    /// The addresses last reported as blocked, so that each is logged once.
    blocked: BTreeMap<String, String>,
    failure: LastError,
    /// The listeners of the last table that clash with the daemon's own ports.
    withheld: BTreeSet<Listener>,
}

enum Unsent {
    Nothing,
    Changes(RouteChanges),
    Table,
}

impl Gateway {
    pub fn start(launcher: Arc<dyn Launcher>) -> Arc<Self> {
        let state = State {
            connection: launcher.adopt(),
            launcher,
            version: None,
            table: Arc::default(),
            certificates: Arc::default(),
            unsent: Unsent::Table,
            sent_certificates: None,
            blocked: BTreeMap::new(),
            failure: LastError::default(),
            withheld: BTreeSet::new(),
        };
        let gateway = Arc::new(Self(Mutex::new(state)));
        tokio::spawn(gateway.clone().supervise());
        gateway
    }

    /// Once this returns, every new connection and request follows `table`.
    pub async fn follow(&self, version: Version, mut table: Table, certificates: Certificates) {
        let mut state = self.0.lock().await;
        state.withhold_daemon_ports(&mut table);
        if *state.table != table {
            (state.table, state.unsent) = (Arc::new(table), Unsent::Table);
        }

        (state.version, state.certificates) = (Some(version), certificates);
        state.reconcile(None).await;
    }

    /// Like [`Self::follow`], for a table that differs from the last by `changes`.
    pub async fn follow_changes(&self, version: Version, mut changes: RouteChanges) {
        let mut state = self.0.lock().await;
        changes.listeners.retain(|it, _| !state.withheld.contains(it));
        if changes != RouteChanges::default() {
            Arc::make_mut(&mut state.table).apply(&changes);
            state.unsent = match state.unsent {
                Unsent::Nothing => Unsent::Changes(changes),
                _ => Unsent::Table,
            };
        }
        state.version = Some(version);
        state.reconcile(None).await;
    }

    /// Whether a gateway runs, or none is needed.
    pub async fn is_serving(&self) -> bool {
        let state = self.0.lock().await;
        state.connection.is_some() || state.version.is_some() && state.table.is_empty()
    }

    /// Returns all zeros if there is no gateway.
    pub async fn report(self: &Arc<Self>) -> Status {
        self.ask(Request::Report).await
    }

    pub async fn counts(self: &Arc<Self>, service: ServiceId) -> Option<Counts> {
        self.ask(Request::Count(service)).await.counts
    }

    pub async fn take_activity(self: &Arc<Self>) -> BTreeMap<ServiceId, Activity> {
        self.ask(Request::TakeActivity(())).await.activity.0
    }

    pub async fn idle_for(self: &Arc<Self>, service: ServiceId) -> Option<Duration> {
        self.ask(Request::ReadIdleness(service)).await.idle_for.0
    }

    pub async fn open_requests(self: &Arc<Self>, task: TaskId) -> OpenRequests {
        self.ask(Request::ReadOpenRequests(task)).await.open_requests.0
    }

    /// Also begins the replays that `query` orders.
    pub async fn signals(
        self: &Arc<Self>,
        service: ServiceId,
        query: Option<RouteQuery>,
    ) -> Status {
        self.ask(query.map_or(Request::Count(service), |it| Request::CountRoutes(service, it)))
            .await
    }

    async fn ask(self: &Arc<Self>, question: Request) -> Status {
        // Spawned, because a call that is cancelled halfway would corrupt the connection.
        let this = self.clone();
        let asking =
            tokio::spawn(async move { this.0.lock().await.reconcile(Some(question)).await });
        asking.await.unwrap_or_default()
    }

    pub async fn stop(&self) {
        let mut state = self.0.lock().await;
        state.version = None;
        if let Some(connection) = state.connection.take() {
            connection.stop().await;
        }
    }

    async fn supervise(self: Arc<Self>) {
        loop {
            let ended = self.0.lock().await.connection.as_ref().map(|it| it.until_ended());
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
    /// The gateway would get such a port when the daemon stops, and then no daemon could start.
    fn withhold_daemon_ports(&mut self, table: &mut Table) {
        let addresses = self.launcher.daemon_addresses();
        let is_daemons = |listener: &Listener| {
            let only = listener.ip.filter(|it| !it.is_unspecified());
            listener.protocol == Protocol::Tcp
                && addresses.iter().any(|own| {
                    own.port() == listener.port
                        && (own.ip().is_unspecified() || only.is_none_or(|it| it == own.ip()))
                })
        };
        let ingress = [&mut table.ingress.http, &mut table.ingress.https];
        let ingress = ingress.into_iter().filter_map(|it| it.take_if(|it| is_daemons(it)));
        let published = table.ports.extract_if(.., |it, _| is_daemons(it)).map(|(it, _)| it);
        let withheld: BTreeSet<_> = ingress.chain(published).collect();
        for Listener { port, .. } in withheld.difference(&self.withheld) {
            tracing::warn!(
                "port {port} is not published on this node, because meshnode itself listens on \
                 it; publish another port"
            );
        }
        self.withheld = withheld;
    }

    /// Brings the gateway up to date, starting one if need be, and then asks it `question`.
    async fn reconcile(&mut self, question: Option<Request>) -> Status {
        let Some(version) = self.version else { return Status::default() };
        let mut result = self.bring_to(version, question.as_ref()).await;
        if let Err(error) = &result {
            if !self.table.is_empty() && self.connection.is_some() {
                tracing::warn!("starting another gateway, because {error:#}");
            }
            self.connection = None;
            result = self.bring_to(version, question.as_ref()).await;
        }
        let (status, error) = result.map_or_else(|error| (None, Some(error)), |it| (it, None));
        self.connection.take_if(|_| error.is_some());
        if let Some(why) = self.failure.replace(error) {
            tracing::error!("cannot start the gateway, so this node's ports are closed: {why}");
        }
        let Some(status) = status else { return Status::default() };
        for (address, why) in
            status.blocked.iter().filter(|(it, _)| !self.blocked.contains_key(*it))
        {
            tracing::warn!("cannot listen on {address} for now: {why}");
        }
        self.blocked.clone_from(&status.blocked);
        status
    }

    /// Returns the last reply, if there was a call.
    async fn bring_to(
        &mut self,
        version: Version,
        question: Option<&Request>,
    ) -> Result<Option<Status>> {
        // Stay connected until the successor has the sockets, or the old gateway seems abandoned.
        let mut _outgoing = None;
        if let Some(connection) = &mut self.connection {
            let greeting = connection.greeting().await?;
            let (mesh, index) = greeting.follows;
            if !version.is_confirmed && mesh == version.catalog.0 && index > version.catalog.1 {
                return connection.call(&Request::Ping).await.map(Some);
            }
            if greeting.program != *PROGRAM {
                if self.table.is_empty() {
                    connection.call(&Request::Retire).await?;
                }
                _outgoing = self.connection.take();
            }
        }
        let connection = match &mut self.connection {
            Some(connection) => connection,
            None if self.table.is_empty() => return Ok(None),
            None => {
                (self.unsent, self.sent_certificates) = (Unsent::Table, None);
                self.connection.insert(self.launcher.spawn()?)
            }
        };
        let sent = self.sent_certificates.replace(self.certificates.clone());
        if let Some(request) = certificate_update(sent.as_ref(), &self.certificates) {
            connection.call(&request).await?;
        }
        let request = match std::mem::replace(&mut self.unsent, Unsent::Nothing) {
            Unsent::Nothing => None,
            Unsent::Changes(changes) => Some(Request::Change(version.catalog, changes.into())),
            Unsent::Table => Some(Request::Follow(version.catalog, self.table.clone())),
        };
        let mut status = None;
        for request in request.iter().chain(question) {
            status = Some(connection.call(request).await?);
        }
        Ok(status)
    }
}

/// With thousands of hosts, sending them all for each new one would take megabytes.
fn certificate_update(sent: Option<&Certificates>, wanted: &Certificates) -> Option<Request> {
    let Some(sent) = sent else { return Some(Request::Certify(wanted.clone())) };
    if Arc::ptr_eq(sent, wanted) {
        return None;
    }
    let is_same = |a: &Arc<KeyPair>, b| Arc::ptr_eq(a, b) || a == b;
    let new =
        wanted.iter().filter(|(host, it)| !sent.get(*host).is_some_and(|old| is_same(old, it)));
    let gone = sent.keys().filter(|host| !wanted.contains_key(*host));
    let mut changes = BTreeMap::from_iter(gone.map(|host| (host.clone(), None)));
    changes.extend(new.map(|(host, it)| (host.clone(), Some(it.clone()))));
    (!changes.is_empty()).then_some(Request::ChangeCertificates(changes))
}
