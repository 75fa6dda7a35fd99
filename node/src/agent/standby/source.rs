//! The home's end of the rounds. It keeps one snapshot of each set, which all its standbys read.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::Write,
    path::PathBuf,
    pin::pin,
    sync::Arc,
    time::{Duration, SystemTime},
};

use actix::Addr;
use anyhow::{Context, Result, anyhow, bail, ensure};
use mesh_core::{
    catalog::{Catalog, Location, StandbySet, StandbyStage, view::backups},
    codec,
    ids::StandbyId,
    time::Timestamp,
};
use mesh_keeper::session::{Ends, Session};
use mesh_os::{
    clock,
    data_dir::{create_private, delete_unused, write_durably},
};
use mesh_volume::Sender;
use mesh_wire::{
    peer::OpenStandby,
    session::Output,
    standby::{Header, Moment, Request, Version},
};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, RwLock, RwLockReadGuard, Semaphore},
    task::spawn_blocking,
    time::{sleep, timeout},
};

use crate::{
    agent::{
        actor::{AgentActor, query},
        host::Host,
        volumes::{self, Snapshot, Store, TooSlow, rounds},
    },
    catalog::write_deadline,
};

/// Half of a node's sessions, so that `exec` still has some.
const MAX_SESSIONS: usize = 128;
/// After a freeze the tasks run this many times as long, so they are frozen under 2% of the time.
const REST_FACTOR: u32 = 50;
/// How long a round waits for this node's catalog and agent to catch up with the standby's catalog.
const CATCH_UP_TIME: Duration = Duration::from_secs(5);
/// How long a move lets another standby's round go on.
const MOVE_WAITS_FOR: Duration = Duration::from_secs(1);
const POLL_PAUSE: Duration = Duration::from_millis(50);

pub struct Sources {
    host: Arc<Host>,
    agent: Addr<AgentActor>,
    sessions: Arc<Semaphore>,
    by_set: Mutex<BTreeMap<StandbyId, Arc<Source>>>,
}

struct Source {
    host: Arc<Host>,
    agent: Addr<AgentActor>,
    id: StandbyId,
    /// A round holds it for reading, so that nothing changes the snapshot meanwhile.
    kept: RwLock<Option<Kept>>,
    /// Interrupts those rounds. The tasks may be stopped while a move waits for the lock.
    move_waits: Notify,
    history: Mutex<History>,
}

struct Kept {
    snapshot: Snapshot,
    /// Nothing of meshnode's has changed its files since.
    finished_at: SystemTime,
    term: u64,
    /// `None` unless this node was still the home after the snapshot was taken.
    version: Option<Version>,
    /// The last version, if the files have not changed since.
    unchanged_since: Option<Version>,
}

#[derive(Default)]
struct History {
    last: Option<(Moment, Version)>,
    /// On the monotonic clock.
    rest_until: Timestamp,
    failure: Option<String>,
}

impl Sources {
    pub fn new(host: Arc<Host>, agent: Addr<AgentActor>) -> Self {
        let sessions = Arc::new(Semaphore::new(MAX_SESSIONS));
        Self { host, agent, sessions, by_set: Mutex::default() }
    }

    pub fn open(&self, OpenStandby { set: id, term }: OpenStandby) -> Result<Session> {
        let permit = self.sessions.clone().try_acquire_owned();
        let permit = permit.map_err(|_| anyhow!("the home already feeds {MAX_SESSIONS} copies"))?;
        let new = || {
            let (host, agent) = (self.host.clone(), self.agent.clone());
            let (kept, move_waits, history) = Default::default();
            Arc::new(Source { host, agent, id, kept, move_waits, history })
        };
        let source = self.by_set.lock().entry(id).or_insert_with(new).clone();
        Ok(rounds::serve(async move |ends| {
            let _permit = permit;
            source.feed(term, ends).await
        }))
    }

    /// Deletes the snapshots that no standby will ask for again.
    pub fn follow(&self, catalog: &Catalog) {
        self.by_set.lock().retain(|id, source| {
            let is_in_use = Arc::strong_count(source) > 1;
            let (set, source) = (catalog.standbys.get(id), source.clone());
            if set.is_none_or(|it| it.home != self.host.me || it.stage != StandbyStage::Active) {
                actix::spawn(async move { discard(source.kept.write().await.take()).await });
            }
            // A standby may know of the set first, and have a session already.
            set.is_some() || is_in_use
        });
        let wanted = catalog.standbys.keys().map(|id| version_file(&self.host, *id)).collect();
        delete_unused(&self.host.data.snapshot_versions(), &wanted);
    }

    /// Whether the last attempt at a snapshot of the set failed.
    pub fn is_failing(&self, id: StandbyId) -> bool {
        self.by_set.lock().get(&id).is_some_and(|it| it.history.lock().failure.is_some())
    }

    /// The instant and the version of the last snapshot that was taken of the set.
    pub fn last_snapshot(&self, id: StandbyId) -> Option<(Moment, Version)> {
        self.by_set.lock().get(&id)?.history.lock().last
    }
}

fn version_file(host: &Host, id: StandbyId) -> PathBuf {
    host.data.snapshot_versions().join(id.to_string())
}

async fn discard(kept: Option<Kept>) {
    if let Some(kept) = kept {
        kept.snapshot.discard().await;
    }
}

/// What one standby has been sent.
enum Sent {
    Nothing {
        signature: File,
    },
    /// `version` is `None` after a fill.
    Files {
        sender: Box<Sender>,
        root: PathBuf,
        version: Option<Version>,
    },
}

impl Source {
    async fn feed(&self, term: u64, mut ends: Ends) -> Result<()> {
        let scratch = self.host.data.path();
        let mut sent = Sent::Nothing { signature: tempfile::tempfile_in(scratch)? };
        while let Some(request) = rounds::next_request(&mut ends).await? {
            let (asked_at, is_fill) = (clock::monotonic(), matches!(request, Request::Fill));
            let max_age = match (request, &mut sent) {
                (Request::Signature(part), Sent::Nothing { signature }) => {
                    signature.write_all(&part)?;
                    continue;
                }
                (Request::Signature(_), _) => bail!("the signature came after a round"),
                (Request::Fill, _) => Some(Duration::MAX),
                (Request::Round { max_age }, _) => Some(max_age),
                (Request::UrgentRound, _) => None,
            };
            // The session outlasts a failed snapshot, since a new one would need a new signature.
            let (kept, version) = match self.snapshot(term, max_age).await {
                Ok(found) => found,
                Err(error) => {
                    reply(&ends, Err(format!("{error:#}"))).await?;
                    continue;
                }
            };
            let (now, root) = (clock::monotonic(), kept.snapshot.parent_of(0));
            let has_changes =
                !matches!(sent, Sent::Files { version: Some(it), .. } if it == version);
            let header = Header {
                version,
                has_changes,
                age: now.since(kept.snapshot.at.monotonic),
                took: now.since(asked_at),
                next_in: self.history.lock().rest_until.since(now),
            };
            let (reading, move_waits) = ((!is_fill).then_some(kept), self.move_waits.notified());
            reply(&ends, Ok(header)).await?;
            if has_changes {
                let sender = match sent {
                    Sent::Nothing { signature } => Sender::resuming(&root, scratch, signature)?,
                    Sent::Files { sender, root: before, .. } if before == root => *sender,
                    Sent::Files { mut sender, .. } => sender.switch_to(&root).map(|()| *sender)?,
                };
                let sending =
                    rounds::send(sender, false, reading.as_ref().map(|it| it.finished_at), &ends);
                let sender = tokio::select! {
                    sender = sending => sender?,
                    () = move_waits, if !is_fill => bail!("a move has interrupted the round"),
                };
                sent = Sent::Files {
                    sender: sender.into(),
                    root,
                    version: (!is_fill).then_some(version),
                };
            }
        }
        Ok(())
    }

    /// Without `max_age` it is a new one, however recently the tasks were frozen.
    async fn snapshot(
        &self,
        term: u64,
        max_age: Option<Duration>,
    ) -> Result<(RwLockReadGuard<'_, Kept>, Version)> {
        let mut locking = pin!(self.kept.write());
        let mut kept = loop {
            match timeout(MOVE_WAITS_FOR, &mut locking).await {
                Ok(kept) => break kept,
                Err(_) if max_age.is_none() => self.move_waits.notify_waiters(),
                Err(_) => {}
            }
        };
        let (now, is_resting) = (clock::monotonic(), |now| now < self.history.lock().rest_until);
        let is_recent = |it: &Kept| {
            let age = now.since(it.snapshot.at.monotonic);
            it.term == term
                && it.version.is_some()
                && max_age.is_some_and(|it| age < it || is_resting(now))
        };
        if !kept.as_ref().is_some_and(is_recent) {
            let failure = self.history.lock().failure.clone();
            if let Some(failure) = failure.filter(|_| max_age.is_some() && is_resting(now)) {
                bail!(failure);
            }
            let renewed = self.renew(&mut kept, term).await;
            self.history.lock().failure = renewed.as_ref().err().map(|it| format!("{it:#}"));
            renewed?;
        }
        let version = kept.as_ref().and_then(|it| it.version);
        RwLockReadGuard::try_map(kept.downgrade(), Option::as_ref)
            .ok()
            .zip(version)
            .context("the snapshot has been discarded")
    }

    async fn renew(&self, kept: &mut Option<Kept>, term: u64) -> Result<()> {
        let (catalog, set) = self.until_fenced(term).await?;
        let sources = Vec::from_iter(set.volumes.iter().cloned().zip(set.locations()));
        self.check_volumes(&set, &sources).await?;
        let own =
            backups::sources(&catalog).into_iter().filter(|it| set.volumes.contains(&it.name));
        let timeout = own.map(|it| it.policy).max_by_key(|it| it.freeze_timeout);
        let timeout = timeout.unwrap_or_default().freeze_timeout;
        let taken = self.take(kept.take(), term, &sources, timeout).await;
        let frozen_for = match &taken {
            Ok(it) => it.snapshot.frozen_for,
            Err(error) => error.downcast_ref().map_or(Duration::ZERO, |TooSlow(it)| *it),
        };
        self.history.lock().rest_until = clock::monotonic() + frozen_for * REST_FACTOR;
        let kept = kept.insert(taken?);

        // A home that has been replaced must not pass its files off as current.
        self.own_set(&*self.host.replica.fresh(write_deadline()).await?, term)?;
        let version = match kept.unchanged_since {
            Some(version) => version,
            None => self.next_version().await?,
        };
        (kept.version, kept.unchanged_since) = (Some(version), Some(version));
        self.history.lock().last = Some((kept.snapshot.at, version));
        Ok(())
    }

    /// Renews `old` if that is of the same volumes.
    async fn take(
        &self,
        mut old: Option<Kept>,
        term: u64,
        sources: &[(String, Location)],
        timeout: Duration,
    ) -> Result<Kept> {
        let renewing = async {
            let Some(old) = old.as_mut().filter(|it| it.term == term) else { return Ok(None) };
            match old.snapshot.has_same_volumes().await? {
                true => old.snapshot.renew(&self.host, timeout).await.map(Some),
                false => Ok(None),
            }
        };
        match (renewing.await, old) {
            (Ok(Some(has_changed)), Some(old)) => {
                let unchanged_since = old.unchanged_since.filter(|_| !has_changed);
                return Ok(Kept {
                    finished_at: SystemTime::now(),
                    version: None,
                    unchanged_since,
                    ..old
                });
            }
            (renewed, old) => {
                discard(old).await;
                renewed?;
            }
        }
        let snapshot = Snapshot::take(&self.host, sources, timeout, Arc::new(|_, _| true)).await?;
        // The new home's first task creates those, with the owner that it needs.
        for name in snapshot.absent() {
            let _ = fs::remove_dir(snapshot.parent_of(0).join(name));
        }
        Ok(Kept {
            snapshot,
            finished_at: SystemTime::now(),
            term,
            version: None,
            unchanged_since: None,
        })
    }

    fn own_set(&self, catalog: &Catalog, term: u64) -> Result<Arc<StandbySet>> {
        let own = (self.host.me, term, StandbyStage::Active);
        let set = catalog.standbys.get(&self.id).filter(|it| (it.home, it.term, it.stage) == own);
        set.cloned().context("the volume is no longer on this node")
    }

    /// No copy may exist before every task that writes to the volumes has a lease.
    async fn until_fenced(&self, term: u64) -> Result<(Arc<Catalog>, Arc<StandbySet>)> {
        let waiting = async {
            let catalog = self.host.until(|it| self.own_set(it, term).is_ok()).await;
            let (set, node) = self.own_set(&catalog, term).ok().zip(self.host.node())?;
            let writers = backups::writers(&catalog, &node, &Vec::from_iter(set.locations()));
            let (tasks, index) = (Vec::from_iter(writers.iter().map(|it| it.task)), catalog.index);
            loop {
                let tasks = tasks.clone();
                if query(&self.agent, move |it| it.are_fenced(&tasks, index)).await.ok()? {
                    break Some((catalog.clone(), set));
                }
                sleep(POLL_PAUSE).await;
            }
        };
        let found = timeout(CATCH_UP_TIME, waiting).await.ok().flatten();
        found.context("the home's tasks have no lease yet")
    }

    /// A standby copy may be all that is left of a volume, so it is never renewed from a wrong one.
    async fn check_volumes(&self, set: &StandbySet, sources: &[(String, Location)]) -> Result<()> {
        let store = Store::open(&self.host, set.in_engine).await?;
        for (name, location) in sources {
            ensure!(
                !volumes::is_left_behind(&self.host, location),
                "the copy of volume {name} on its home is out of date"
            );
            if store.has_vanished(name).await? {
                // What takes its place starts a new series, so the standbys keep what they have.
                let _ = fs::remove_file(version_file(&self.host, self.id));
                bail!(
                    "volume {name} has been deleted from its home; to use the standby copy, stop \
                     meshnode there, and run `meshnode volume failover {name}`"
                );
            }
        }
        Ok(())
    }

    async fn next_version(&self) -> Result<Version> {
        let (host, path) = (self.host.clone(), version_file(&self.host, self.id));
        spawn_blocking(move || {
            let stored = fs::read(&path).ok().and_then(|it| codec::decode::<Version>(&it).ok());
            let (series, last) = stored.map_or((rand::random(), 0), |it| (it.series, it.number));
            let version = Version { home: host.me, series, number: last + 1 };
            create_private(&host.data.snapshot_versions())?;
            write_durably(&path, &codec::encode(&version))?;
            Ok(version)
        })
        .await?
    }
}

async fn reply(ends: &Ends, header: Result<Header, String>) -> Result<()> {
    let sent = ends.output.send(Output::Stdout(codec::encode(&header).into())).await;
    sent.ok().context(rounds::CALLER_GONE)
}
