//! Snapshots: copies of local data as it was at one instant, which is what a power cut would leave.
//!
//! A mirror is brought up to date in rounds while the tasks run. Then they are frozen for one more
//! round, which touches only this host's disks. Data that nothing is writing needs no freeze.

use std::{
    collections::{BTreeMap, btree_map::Entry},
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
};
use mesh_engine::found;
use mesh_keeper::{
    engine::containers,
    freezer::{FreezeError, Plan},
};
use mesh_os::clock;
use mesh_volume::{Findings, Mirror, Stopped};
use mesh_wire::{standby::Moment, volume::Space};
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
    pub at: Moment,
    pub frozen_for: Duration,
    /// One for each kind of store that is used, by `in_engine`. It has a directory for each
    /// location, with the name that was given for that.
    staged: BTreeMap<bool, (Store, Staged)>,
    /// Each with the inode of its directory, if it had one.
    locations: Vec<(Location, Option<u64>)>,
    copier: Copier,
}

pub fn now() -> Moment {
    Moment { wall: clock::wall(), monotonic: clock::monotonic() }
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
        let (frozen_for, staged, locations, parts) = Default::default();
        let copier = Copier { parts, total: 0, watcher, has_changed: false };
        let mut snapshot = Self { at: now(), frozen_for, staged, locations, copier };
        let taking = async {
            snapshot.prepare(host, sources).await?;
            snapshot.renew(host, timeout).await
        };
        match taking.await {
            Ok(_) => Ok(snapshot),
            Err(error) => {
                snapshot.discard().await;
                Err(error)
            }
        }
    }

    /// Makes it a snapshot of now, and returns whether anything has changed. After an error it can
    /// only be discarded. Do not cancel this.
    pub async fn renew(&mut self, host: &Host, timeout: Duration) -> Result<bool> {
        let locations = Vec::from_iter(self.locations.iter().map(|(it, _)| it.clone()));
        (self.at, self.frozen_for) = self.copier.run(host, &locations, timeout).await?;
        let is_same = |it: &Part| fs::metadata(&it.original).is_ok_and(|now| now.ino() == it.inode);
        ensure!(
            self.copier.parts.iter().all(is_same),
            "the volume was replaced during its snapshot; try again"
        );
        Ok(std::mem::take(&mut self.copier.has_changed))
    }

    /// False if a volume has been created or replaced since, which a renewal would not see.
    pub async fn has_same_volumes(&self) -> Result<bool> {
        for (location, inode) in &self.locations {
            let path = self.staged[&location.is_in_engine()].0.locate(location).await?;
            if path.map(|it| it.metadata()).transpose()?.map(|it| it.ino()) != *inode {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The volumes that did not exist. Their directories in the snapshot are empty.
    pub fn absent(&self) -> impl Iterator<Item = &String> {
        self.locations.iter().filter(|(_, inode)| inode.is_none()).map(|(it, _)| it.key())
    }

    /// The directory that holds the copy of the `index`th source.
    pub fn parent_of(&self, index: usize) -> PathBuf {
        self.staged[&self.locations[index].0.is_in_engine()].1.path.clone()
    }

    pub async fn discard(self) {
        for (store, staged) in self.staged.values() {
            store.discard(staged).await;
        }
    }

    /// Makes empty mirrors, and checks that there is room to fill them.
    async fn prepare(&mut self, host: &Arc<Host>, sources: &[(String, Location)]) -> Result<()> {
        let mut needed = BTreeMap::<u64, Space>::new();
        for (name, location) in sources {
            host.until_in_place(location.key()).await;
            let (store, staged) = match self.staged.entry(location.is_in_engine()) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => {
                    let store = Store::open(host, *entry.key()).await?;
                    let staged = store.stage().await?;
                    entry.insert((store, staged))
                }
            };
            let (original, root) = (store.locate(location).await?, staged.path.join(name));
            fs::create_dir(&root).context("cannot create the snapshot's directory")?;
            let inode = original.as_ref().map(fs::metadata).transpose()?.map(|it| it.ino());
            self.locations.push((location.clone(), inode));
            let Some((original, inode)) = original.zip(inode) else { continue };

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
            self.copier.total += size.bytes;
            self.copier.parts.push(Part { inode, original, mirror });
        }
        Ok(())
    }
}

struct Copier {
    parts: Vec<Part>,
    total: u64,
    watcher: Watcher,
    /// The mirrors are no longer as the last snapshot left them.
    has_changed: bool,
}

impl Copier {
    /// Returns the snapshot's instant, and how long tasks were frozen.
    async fn run(
        &mut self,
        host: &Host,
        locations: &[Location],
        timeout: Duration,
    ) -> Result<(Moment, Duration)> {
        let (mut frozen_for, mut spoiled_by) = (Duration::ZERO, String::new());
        for _ in 0..ATTEMPTS {
            if let Some(at) = self.catch_up().await? {
                return Ok((at, frozen_for));
            }
            let (plan, _turn) = plan_freeze(host, locations, timeout).await?;
            let frozen = match plan {
                Some(plan) => {
                    Some(host.executor.freeze(plan).await.map_err(|it| explain(it, timeout))?)
                }
                None => None,
            };
            let (at, since) = (now(), SystemTime::now());
            let time_left =
                frozen.as_ref().map_or(Duration::from_secs(u32::MAX.into()), |it| it.time_left);
            let findings = self.round(Some(Instant::now() + time_left)).await;
            if let Some(frozen) = frozen {
                frozen_for += frozen.thaw.await.map_err(|it| explain(it, timeout))?;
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
    /// show, if nothing was writing, or nothing has been written since the last snapshot.
    async fn catch_up(&mut self) -> Result<Option<Moment>> {
        let mut before = Duration::MAX;
        for _ in 0..MAX_ROUNDS {
            let (began, at) = (Instant::now(), now());
            if self.round(None).await?.iter().all(|it| !it.is_in_use) || !self.has_changed {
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
        findings.inspect(|all| self.has_changed |= all.iter().any(|it| it.has_changes))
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
