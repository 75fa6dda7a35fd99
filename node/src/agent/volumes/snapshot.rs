//! Snapshots: copies of local data as it was at one instant, which is what a power cut would leave.
//!
//! A mirror is brought up to date in rounds while the tasks run. Then they are frozen for one more
//! round, which touches only this host's disks. Data that nothing is writing needs no freeze.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, bail, ensure};
use mesh_core::{
    catalog::{
        Location,
        view::backups::{self, Writer},
    },
    text,
    time::Timestamp,
};
use mesh_engine::found;
use mesh_keeper::{
    engine::containers,
    freezer::{self, FreezeError, Plan},
};
use mesh_os::clock;
use mesh_volume::{Findings, Mirror, Stopped};
use mesh_wire::volume::Space;
use tokio::task::spawn_blocking;

use super::store::{Staged, Store};
use crate::agent::{freezes::Turn, host::Host};

/// After a round this short, the frozen one will be short enough too.
const SHORT_ROUND: Duration = Duration::from_millis(50);
const MAX_ROUNDS: usize = 5;
/// A task that starts just after the freeze spoils one attempt, and is frozen in the next.
const ATTEMPTS: usize = 3;

/// Gets the bytes copied and their total, and says whether to go on.
pub type Watcher = Arc<dyn Fn(u64, u64) -> bool + Send + Sync>;

#[derive(Debug, thiserror::Error)]
#[error(
    "the snapshot did not finish within the {} that its tasks may be frozen, so they were thawed \
     and it was discarded. Raise `x-mesh.freeze_timeout` on the volume, choose a quieter time, \
     suspend its services, or put it on a file system with reflinks, such as XFS or btrfs",
    text::duration(*.0)
)]
pub struct TooSlow(pub Duration);

pub struct Snapshot {
    pub at: Timestamp,
    pub frozen_for: Duration,
    /// Each has one directory, with the name that was given for its location.
    staged: Vec<(Store, Staged)>,
}

/// One location on its way into a snapshot.
struct Part {
    original: PathBuf,
    inode: u64,
    mirror: Mirror,
}

impl Snapshot {
    /// `timeout` is how long the tasks may be frozen. Do not cancel this: have `watcher` stop it.
    pub async fn take(
        host: &Arc<Host>,
        sources: &[(String, Location)],
        timeout: Duration,
        watcher: Watcher,
    ) -> Result<Self> {
        let mut snapshot =
            Self { at: clock::wall(), frozen_for: Duration::ZERO, staged: Vec::new() };
        let taking = async {
            let (parts, total) = snapshot.prepare(host, sources).await?;
            let locations = Vec::from_iter(sources.iter().map(|(_, it)| it.clone()));
            let mut copier = Copier { parts, total, watcher };
            (snapshot.at, snapshot.frozen_for) = copier.run(host, &locations, timeout).await?;
            copier.parts.iter().try_for_each(|it| {
                let is_same = fs::metadata(&it.original).is_ok_and(|now| now.ino() == it.inode);
                is_same
                    .then_some(())
                    .context("the volume was replaced during its snapshot; try again")
            })
        };
        match taking.await {
            Ok(()) => Ok(snapshot),
            Err(error) => {
                snapshot.discard().await;
                Err(error)
            }
        }
    }

    /// The directory that holds the copy of the `index`th source.
    pub fn parent_of(&self, index: usize) -> PathBuf {
        self.staged[index].1.path.clone()
    }

    pub async fn discard(self) {
        for (store, staged) in &self.staged {
            store.discard(staged).await;
        }
    }

    /// Makes empty mirrors, and checks that there is room to fill them. Returns their total size.
    async fn prepare(
        &mut self,
        host: &Arc<Host>,
        sources: &[(String, Location)],
    ) -> Result<(Vec<Part>, u64)> {
        let (mut parts, mut total, mut needed) = (Vec::new(), 0, BTreeMap::<u64, Space>::new());
        for (name, location) in sources {
            host.pending_restore.until_settled(|key| key == location.key()).await;
            let store = Store::open(host, location.is_in_engine()).await?;
            let (original, staged) = (store.locate(location).await?, store.stage().await?);
            let root = staged.path.join(name);
            self.staged.push((store, staged));
            fs::create_dir(&root).context("cannot create the snapshot's directory")?;
            let Some(original) = original else { continue };

            let measured = original.clone();
            let size = spawn_blocking(move || mesh_volume::measure(&measured)).await??.space;
            let mirror = Mirror::new(&original, &root, host.data.path())?;
            let (own, sum) =
                (mirror.space_for(size), needed.entry(root.metadata()?.dev()).or_default());
            (sum.bytes, sum.files) = (sum.bytes + own.bytes, sum.files + own.files);
            let spare = mesh_volume::spare_space(&root)?;
            ensure!(
                sum.bytes <= spare.bytes && sum.files <= spare.files,
                "there is no room for a snapshot of {name}: it needs {} for {}, and the disk of {} \
                 can spare {}. No task was frozen; free some space there",
                text::bytes(sum.bytes),
                text::count(sum.files as usize, "file"),
                original.display(),
                text::bytes(spare.bytes)
            );
            total += size.bytes;
            parts.push(Part { inode: original.metadata()?.ino(), original, mirror });
        }
        Ok((parts, total))
    }
}

struct Copier {
    parts: Vec<Part>,
    total: u64,
    watcher: Watcher,
}

impl Copier {
    /// Returns the snapshot's instant, and how long tasks were frozen.
    async fn run(
        &mut self,
        host: &Host,
        locations: &[Location],
        timeout: Duration,
    ) -> Result<(Timestamp, Duration)> {
        let (mut frozen_for, mut spoiled_by) = (Duration::ZERO, String::new());
        for _ in 0..ATTEMPTS {
            if let Some(at) = self.catch_up().await? {
                return Ok((at, frozen_for));
            }
            let (plan, _turn) = plan_freeze(host, locations, timeout).await?;
            let frozen = match plan {
                Some(plan) => Some(
                    freezer::freeze(&host.data, plan).await.map_err(|it| explain(it, timeout))?,
                ),
                None => None,
            };
            let (at, since) = (clock::wall(), SystemTime::now());
            let time_left =
                frozen.as_ref().map_or(Duration::from_secs(u32::MAX.into()), |it| it.time_left);
            let findings = self.round(Some(Instant::now() + time_left)).await;
            if let Some(frozen) = frozen {
                frozen_for += frozen.thaw().await.map_err(|it| explain(it, timeout))?;
            }
            let findings = findings.map_err(|it| explain(it, timeout))?;
            let mut changes = findings.into_iter().filter_map(|it| it.latest_change);
            match changes.find(|(time, _)| *time >= since) {
                Some((_, path)) => spoiled_by = path,
                None => return Ok((at, frozen_for)),
            }
        }
        bail!(
            "{spoiled_by} keeps changing while the volume's tasks are frozen, so a program outside \
             the mesh is writing to it; stop that program, and try again"
        )
    }

    /// Copies while each round is much shorter than the last. Returns the instant that the mirrors
    /// show, if nothing was writing.
    async fn catch_up(&mut self) -> Result<Option<Timestamp>> {
        let mut before = Duration::MAX;
        for _ in 0..MAX_ROUNDS {
            let (began, at) = (Instant::now(), clock::wall());
            if self.round(None).await?.iter().all(|it| !it.is_in_use) {
                return Ok(Some(at));
            }
            let took = began.elapsed();
            if took < SHORT_ROUND || took > std::mem::replace(&mut before, took) / 2 {
                break;
            }
        }
        Ok(None)
    }

    async fn round(&mut self, deadline: Option<Instant>) -> Result<Vec<Findings>> {
        let (mut parts, watcher, total) =
            (std::mem::take(&mut self.parts), self.watcher.clone(), self.total);
        let copy = move || {
            let mut before = 0;
            let each = |part: &mut Part| {
                let start = before;
                part.mirror.round(deadline, &mut |copied| {
                    before = start + copied;
                    watcher(before, total)
                })
            };
            let findings: Result<Vec<_>> = parts.iter_mut().map(each).collect();
            (parts, findings)
        };
        let findings;
        (self.parts, findings) = spawn_blocking(copy).await?;
        findings
    }
}

/// `None` if no task has any of `locations`.
async fn plan_freeze<'a>(
    host: &'a Host,
    locations: &[Location],
    timeout: Duration,
) -> Result<(Option<Plan>, Turn<'a>)> {
    let (catalog, node) =
        (host.replica.catalog(), host.node().context("this node has been removed")?);
    let writers = backups::writers(&catalog, &node, locations);
    let mut plan = Plan { id: rand::random(), timeout, ..Plan::default() };
    for Writer { service, task, slot, template } in &writers {
        if template.container().is_none() {
            plan.processes.push(*task);
            continue;
        }
        let name = containers::name_of(&service.name, *slot, *task);
        let container = found(host.docker().await?.inspect_container(&name, None).await)?;
        plan.containers.extend(container.and_then(|it| it.id));
    }
    let turn = host.freezes.begin(Vec::from_iter(writers.iter().map(|it| it.task))).await;
    Ok(((!writers.is_empty()).then_some(plan), turn))
}

fn explain(error: anyhow::Error, timeout: Duration) -> anyhow::Error {
    let is_late = error.is::<Stopped>() || matches!(error.downcast_ref(), Some(FreezeError::Late));
    if is_late { TooSlow(timeout).into() } else { error }
}
