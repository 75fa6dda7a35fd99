//! The supervisors that the catalog has placed on this node: starting them, and waking them.

mod actor;
mod idleness;
mod requests;
mod signals;

use std::{
    collections::{BTreeSet, HashMap},
    hash::{DefaultHasher, Hasher},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use actix::{Actor, Addr};
use actor::{Inspect, Supervisor, Wake};
use futures::future::join_all;
use mesh_core::{
    catalog::Catalog,
    codec,
    ids::{Index, NodeId, ServiceId},
    model::Service,
    report::{Report, Reports},
    status::ServiceStatus,
};
use mesh_wire::peer;
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, timeout, timeout_at},
};

use crate::{catalog::Replica, net::Net, policy::PolicyLibrary};

/// How long a status request waits for a change before it answers anyway.
pub const LONG_POLL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Dependencies {
    pub net: Arc<Net>,
    pub replica: Arc<Replica>,
    pub policies: Arc<PolicyLibrary>,
}

/// A supervisor's reports and wake-ups. An agent may learn of a new supervisor before that
/// supervisor's node does, so an inbox can exist before its actor.
#[derive(Default)]
struct Inbox {
    reports: Mutex<Reports>,
    /// With its epoch.
    actor: Mutex<Option<(u64, Addr<Supervisor>)>>,
    /// Set while a wake-up is in the mailbox, so that wake-ups merge.
    is_woken: AtomicBool,
    /// Whether any change to the catalog may end what the supervisor waits for.
    follows_everything: AtomicBool,
    /// Set when a node has seen most of the service's requests fail.
    is_suspected: AtomicBool,
    /// Signals that the service's status may have changed.
    changed: watch::Sender<()>,
}

impl Inbox {
    fn wake(&self) {
        if let Some((_, actor)) = &*self.actor.lock()
            && !self.is_woken.swap(true, Ordering::AcqRel)
        {
            actor.do_send(Wake);
        }
    }

    async fn status(&self) -> Option<ServiceStatus> {
        let (_, actor) = self.actor.lock().clone()?;
        actor.send(Inspect).await.ok()?
    }
}

pub struct Supervisors {
    dependencies: Dependencies,
    inboxes: Mutex<HashMap<ServiceId, Arc<Inbox>>>,
    /// The catalog index up to which actors have been started.
    followed: watch::Sender<u64>,
}

impl Supervisors {
    /// Must be called on the actix thread that is to run the actors.
    pub fn start(dependencies: Dependencies) -> Arc<Self> {
        let (inboxes, followed) = Default::default();
        let supervisors = Arc::new(Self { dependencies, inboxes, followed });
        let this = supervisors.clone();
        actix::spawn(async move {
            let mut previous = Arc::<Catalog>::default();
            let follow = async |catalog: Arc<Catalog>| {
                this.follow(&previous, &catalog);
                previous = catalog;
            };
            this.dependencies.replica.follow(follow).await;
        });
        supervisors
    }

    fn follow(&self, previous: &Catalog, catalog: &Catalog) {
        let is_here = |service: &Service| service.supervisor.node == self.dependencies.net.me;
        let mut inboxes = self.inboxes.lock();
        inboxes.retain(|id, inbox| {
            let is_due = inbox.reports.lock().newest_stamp() > catalog.index;
            let stays = catalog.services.get(id).is_some_and(|it| is_here(it));
            if !stays
                || inbox.follows_everything.load(Ordering::Acquire)
                || !previous.nodes.ptr_eq(&catalog.nodes)
                || !Arc::ptr_eq(&previous.policies, &catalog.policies)
            {
                inbox.wake();
            }
            stays || is_due
        });
        let mut projects = BTreeSet::new();
        for (old, new) in catalog.services_changed_since(previous) {
            projects.extend(new.or(old).map(|it| &it.name.project));
            if let Some(service) = new.filter(|it| is_here(it)) {
                self.start_actor(service, inboxes.entry(service.id).or_default());
            }
            // Both ends of a binding plan on each other's record.
            let consumers = old.into_iter().chain(new).flat_map(|it| it.bindings.keys().copied());
            let providers = new.into_iter().flat_map(|it| catalog.providers_of(it.id));
            consumers
                .chain(providers.map(|(provider, _)| provider.id))
                .chain(new.map(|it| it.id))
                .filter_map(|id| inboxes.get(&id))
                .for_each(|inbox| inbox.wake());
        }
        // A service may stay awake for any other of its project.
        let neighbours = projects.into_iter().flat_map(|it| catalog.services_of(it));
        neighbours
            .filter(|it| it.settings.sleep_after.is_some() || it.target().sidecar().is_some())
            .filter_map(|it| inboxes.get(&it.id))
            .for_each(|inbox| inbox.wake());
        self.followed.send_replace(catalog.index);
    }

    /// Starts an actor for the service's current epoch, unless there is one.
    fn start_actor(&self, service: &Service, inbox: &Arc<Inbox>) {
        let (epoch, mut actor) = (service.supervisor.epoch, inbox.actor.lock());
        if actor.as_ref().is_none_or(|(running, _)| *running != epoch) {
            let successor =
                Supervisor::new(service, self.dependencies.clone(), inbox.clone()).start();
            if let Some((_, predecessor)) = actor.replace((epoch, successor)) {
                predecessor.do_send(Wake);
            }
        }
    }

    pub fn deliver(&self, node: NodeId, reports: Vec<Report>) {
        for report in reports {
            let inbox = self.inboxes.lock().entry(report.service).or_default().clone();
            inbox.reports.lock().receive(node, report);
            inbox.wake();
        }
    }

    pub fn suspect_requests(&self, services: &[ServiceId]) {
        let inboxes = self.inboxes.lock();
        for inbox in services.iter().filter_map(|it| inboxes.get(it)) {
            inbox.is_suspected.store(true, Ordering::Release);
            inbox.wake();
        }
    }

    /// `None` if the service's supervisor is not on this node.
    pub async fn inspect(&self, call: peer::Inspect) -> Option<ServiceStatus> {
        let deadline = Instant::now() + LONG_POLL;
        timeout_at(deadline, self.reach(call.index)).await.ok()?;
        let inbox = self.inboxes.lock().get(&call.service)?.clone();
        let mut changed = inbox.changed.subscribe();
        loop {
            let status = inbox.status().await?;
            if call.seen != Some(fingerprint(&status))
                || timeout_at(deadline, changed.changed()).await.is_err()
            {
                return Some(status);
            }
        }
    }

    pub async fn inspect_many(&self, call: peer::InspectMany) -> Vec<ServiceStatus> {
        if timeout(LONG_POLL, self.reach(call.index)).await.is_err() {
            return Vec::new();
        }
        let inboxes: Vec<_> =
            call.services.iter().filter_map(|id| self.inboxes.lock().get(id).cloned()).collect();
        join_all(inboxes.iter().map(|it| it.status())).await.into_iter().flatten().collect()
    }

    /// Waits until the actors have been started from the catalog at `index`.
    async fn reach(&self, index: Index) {
        let _ = self.followed.subscribe().wait_for(|followed| *followed >= index.max(1)).await;
    }
}

/// A hash of the status, for a client that waits for it to change.
pub fn fingerprint(status: &ServiceStatus) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(&codec::encode(status));
    hasher.finish()
}
