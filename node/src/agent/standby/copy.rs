//! The standby's end of the rounds: one copy on disk, and its session with the home.

use std::{fs::File, io::Read, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use mesh_core::{
    catalog::StandbySet,
    codec,
    ids::{NodeId, StandbyId},
};
use mesh_volume::{Sender, StandbyCopy};
use mesh_wire::{
    peer::OpenStandby,
    standby::{CopyStatus, Header, Moment, Record, Request, Version},
};
use parking_lot::Mutex;
use tokio::{sync::MutexGuard, task::spawn_blocking};

use crate::agent::{
    host::Host,
    remote_session::{RemoteSession, unless_silent},
    volumes::{Store, now, rounds},
};

#[derive(Debug, thiserror::Error)]
#[error("the home's data is older than the standby copy")]
pub struct HomeWentBack;

#[derive(Debug, thiserror::Error)]
#[error("the copy cannot be opened")]
pub struct Damaged;

pub struct Copy {
    pub host: Arc<Host>,
    pub id: StandbyId,
    in_engine: bool,
    /// Blocking work holds this lock to its end, even if its caller has been cancelled.
    files: Arc<tokio::sync::Mutex<Option<StandbyCopy>>>,
    /// Held by whoever uses the copy. It is empty during a round, so one that fails or is cancelled
    /// leaves no session behind that would take the copy to have its changes.
    link: tokio::sync::Mutex<Option<Link>>,
    state: Arc<Mutex<State>>,
}

pub struct Link {
    session: RemoteSession,
    home: NodeId,
    term: u64,
    /// What the home takes this copy to be.
    record: Option<Record>,
}

#[derive(Default)]
struct State {
    record: Option<Record>,
    problem: Option<String>,
    image_problem: Option<String>,
    round: Option<(u64, Duration)>,
}

/// The sole use of a copy.
pub struct Open<'a> {
    copy: &'a Copy,
    link: MutexGuard<'a, Option<Link>>,
    pub store: Store,
    pub record: Option<Record>,
    pub is_withdrawn: bool,
}

fn name_prefix(host: &Host) -> String {
    // With the node's id, because the nodes of `meshnode dev` share an engine.
    format!("meshnode-standby-{}-", host.me)
}

/// The sets of which this node has a copy in one of its stores.
pub async fn on_disk(host: &Arc<Host>, in_engine: bool) -> Result<Vec<StandbyId>> {
    let (names, prefix) = (Store::open(host, in_engine).await?.names().await?, name_prefix(host));
    Ok(names.iter().filter_map(|it| it.strip_prefix(&prefix)?.parse().ok()).collect())
}

impl Copy {
    pub fn new(host: Arc<Host>, id: StandbyId, in_engine: bool) -> Self {
        let (files, link, state) = Default::default();
        Self { host, id, in_engine, files, link, state }
    }

    /// Of the volume that holds the copy.
    pub fn name(&self) -> String {
        format!("{}{}", name_prefix(&self.host), self.id)
    }

    /// `None` unless the copy is whole, and of the volumes that `set` has now.
    pub fn age(&self, set: &StandbySet) -> Option<Duration> {
        self.state.lock().record.filter(|it| it.term == set.term).map(|it| it.age_at(&now()))
    }

    pub fn status(&self, set: &StandbySet) -> CopyStatus {
        let (age, state) = (self.age(set), self.state.lock());
        CopyStatus {
            set: self.id,
            age,
            is_filling: age.is_none() && state.problem.is_none(),
            problem: state.problem.clone().or(state.image_problem.clone()),
            round: state.round,
        }
    }

    /// Returns whether that is news.
    pub fn set_problem(&self, problem: Option<String>) -> bool {
        std::mem::replace(&mut self.state.lock().problem, problem.clone()) != problem
    }

    pub fn set_image_problem(&self, problem: Option<String>) {
        self.state.lock().image_problem = problem;
    }

    /// Looks at the disk afresh, since the copy may have been deleted, or a round cut short.
    pub async fn open(&self) -> Result<Open<'_>> {
        let (link, store) =
            (self.link.lock().await, Store::open(&self.host, self.in_engine).await?);
        let mut files = self.files.clone().lock_owned().await;
        let root = store.find_or_make(&self.name()).await?;
        let open = move || {
            *files = None;
            let files = files.insert(StandbyCopy::open(&root).context(Damaged)?);
            anyhow::Ok((files.record(), files.is_withdrawn()))
        };
        let opened = spawn_blocking(open).await?;
        self.state.lock().record = opened.as_ref().ok().and_then(|(record, _)| *record);
        let (record, is_withdrawn) = opened?;
        Ok(Open { copy: self, link, store, record, is_withdrawn })
    }

    /// Makes the copy count as incomplete, and then deletes it if `deletes`.
    pub async fn give_up(&self, deletes: bool) -> Result<()> {
        let (mut link, name) = (self.link.lock().await, self.name());
        let store = Store::open(&self.host, self.in_engine).await?;
        let mut files = self.files.clone().lock_owned().await;
        (*link, *files, self.state.lock().record) = (None, None, None);
        // A task of its own, so that no round can begin while files are still being deleted.
        let giving_up = tokio::spawn(async move {
            let _files = files;
            let Some(root) = store.find(&name).await? else { return Ok(()) };
            spawn_blocking(move || StandbyCopy::give_up(&root)).await??;
            if deletes { store.remove(&name).await } else { Ok(()) }
        });
        giving_up.await?
    }

    /// Makes one round. Returns how long the home will have no newer snapshot.
    pub async fn renew(
        &self,
        set: &StandbySet,
        request: Request,
        count: &dyn Fn(u64),
    ) -> Result<Duration> {
        let mut open = self.open().await?;
        ensure!(!open.is_withdrawn, "the copy is being set aside");
        let expected = (set.home, set.term, open.record);
        let link = open.link.take().filter(|it| (it.home, it.term, it.record) == expected);
        let renewing = async {
            let link = match link {
                Some(link) => link,
                None => open.connect(set).await?,
            };
            let mut outcome = Ok(Duration::ZERO);
            for request in
                open.record.is_none().then_some(Request::Fill).into_iter().chain([request])
            {
                outcome = open.round(&link, &request, count).await?;
                if outcome.is_err() {
                    break;
                }
            }
            Ok((link, outcome))
        };
        let (link, outcome) = unless_silent(&self.host.net, set.home, renewing).await?;
        *open.link = Some(Link { record: open.record, ..link });
        outcome.map_err(|why| anyhow!(why))
    }
}

impl Open<'_> {
    pub async fn with_files<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut StandbyCopy) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (mut files, state) =
            (self.copy.files.clone().lock_owned().await, self.copy.state.clone());
        spawn_blocking(move || {
            let files = files.as_mut().context("the copy is not open")?;
            let result = work(files);
            state.lock().record = files.record();
            result
        })
        .await?
    }

    /// `age` is the most that it can have at `received`.
    pub async fn commit(
        &mut self,
        term: u64,
        version: Version,
        age: Duration,
        received: Moment,
    ) -> Result<()> {
        let catalog = self.copy.host.replica.catalog();
        let record =
            Record { mesh: catalog.mesh, index: catalog.index, term, version, age, received };
        self.with_files(move |it| it.commit(record)).await?;
        self.record = Some(record);
        Ok(())
    }

    /// Tells the home which files are here, so that it sends only what differs.
    async fn connect(&self, set: &StandbySet) -> Result<Link> {
        let (host, call) = (&self.copy.host, OpenStandby { set: set.id, term: set.term });
        let session = RemoteSession::open(&host.net, set.home, call).await?;
        let mut signature = self.with_files(|it| Sender::signature(&it.files(), it.root())).await?;
        loop {
            let part;
            (signature, part) = spawn_blocking(move || next_part(signature)).await??;
            if part.is_empty() {
                return Ok(Link { session, home: set.home, term: set.term, record: self.record });
            }
            session.write(&codec::encode(&Request::Signature(part.into()))).await?;
        }
    }

    /// The inner error is the home's reason for having no snapshot, after which `link` still works.
    async fn round(
        &mut self,
        link: &Link,
        request: &Request,
        count: &dyn Fn(u64),
    ) -> Result<Result<Duration, String>> {
        let asked_at = now();
        link.session.write(&codec::encode(request)).await?;
        let reply = link.session.read().await?.context("the home has ended the session")?;
        let Header { version, has_changes, age, took, next_in } = match codec::decode(&reply)? {
            Ok(header) => header,
            Err(why) => return Ok(Err(why)),
        };
        ensure!(
            !self.record.is_some_and(|it| version.has_gone_back_from(&it.version)),
            HomeWentBack
        );
        let mut bytes = reply.len() as u64;
        if has_changes {
            let write = async |changes, size| {
                bytes += size;
                count(size);
                self.with_files(|it| it.receive(changes)).await?;
                // A first copy can take hours, and an earlier failure must not hide its progress.
                if self.record.is_none() {
                    self.copy.set_problem(None);
                }
                Ok(())
            };
            rounds::receive(&link.session, write).await?;
        }
        if !matches!(request, Request::Fill) {
            // The home cannot have replied before this, so the age is never too low.
            let replied_at =
                Moment { wall: asked_at.wall + took, monotonic: asked_at.monotonic + took };
            self.commit(link.term, version, age, replied_at).await?;
            self.copy.state.lock().round = Some((bytes, now().monotonic.since(asked_at.monotonic)));
        }
        Ok(Ok(next_in))
    }
}

fn next_part(file: File) -> std::io::Result<(File, Vec<u8>)> {
    let mut part = Vec::new();
    (&file).take(rounds::CHUNK_BYTES as u64).read_to_end(&mut part)?;
    Ok((file, part))
}
