//! The backup repository, through the `restic` program. Version 0.14 has all that is used here.
//!
//! Each backup is one restic snapshot, of a directory that is named after its volume. Its host is
//! the mesh's id, and its [tags](snapshot) say the rest.

mod process;
pub mod secrets;
mod snapshot;

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use mesh_core::{
    catalog::BackupTarget,
    ids::MeshId,
    model::{Backup, FileCount, Retention},
};
pub use process::{Error, version};
use process::{Event, IDLE_IO_BITS, Invocation, Result};
use serde::{Deserialize, de::DeserializeOwned};
use snapshot::Snapshot;
pub use snapshot::directory_of;
use tokio::time::{Instant, sleep};

/// How long restic may do nothing, for a call that a person waits for and for one that may be long.
const SHORT_STALL: Duration = Duration::from_secs(45);
const LONG_STALL: Duration = Duration::from_secs(900);
/// restic takes another host's lock for stale after 30 minutes, and a prune may hold one longer.
const LOCK_PATIENCE: Duration = Duration::from_secs(2 * 3600);
const LONGEST_LOCK_PAUSE: Duration = Duration::from_secs(60);

pub struct Repository {
    target: Arc<BackupTarget>,
    cache: PathBuf,
}

/// What a backup is doing.
pub enum Activity {
    /// This many bytes have been read.
    Uploading(u64),
    WaitingForLock,
}

impl Repository {
    pub fn new(target: Arc<BackupTarget>, cache: PathBuf) -> Self {
        Self { target, cache }
    }

    fn call(&self, arguments: &[&str]) -> Invocation<'_> {
        Invocation::new(&self.target, &self.cache, SHORT_STALL).with(arguments)
    }

    fn long_call(&self, arguments: &[&str]) -> Invocation<'_> {
        Invocation::new(&self.target, &self.cache, LONG_STALL).with(arguments)
    }

    /// Returns the repository's id. With `writes`, it also writes a lock there.
    pub async fn open(&self, writes: bool) -> Result<String> {
        #[derive(Deserialize)]
        struct Config {
            id: String,
        }
        let read = self.call(&["cat", "config"]).with((!writes).then_some("--no-lock"));
        match read.output().await {
            // Someone else's lock says nothing against this node's access.
            Err(Error::Locked) if writes => Box::pin(self.open(false)).await,
            output => parse::<Config>(&output?).map(|it| it.id),
        }
    }

    /// Like [`Self::open`], and says whether the repository had to be created.
    pub async fn open_or_create(&self) -> Result<(String, bool)> {
        match self.open(false).await {
            // restic refuses this if there is a repository after all.
            Err(Error::Missing(why)) => match self.call(&["init"]).output().await {
                Err(error) => {
                    return Err(Error::Missing(format!("{why}; nor can it be created: {error}")));
                }
                Ok(output) => output,
            },
            opened => return Ok((opened?, false)),
        };
        Ok((self.open(false).await?, true))
    }

    /// The backups of all meshes. It takes no lock, so it works on a full bucket too.
    pub async fn list(&self) -> Result<Vec<Backup>> {
        let listing = self.call(&["snapshots", "--json", "--no-lock", "--tag", snapshot::OWN_TAG]);
        let snapshots: Option<Vec<Snapshot>> = parse(&listing.output().await?)?;
        Ok(snapshots.into_iter().flatten().filter_map(Snapshot::into_backup).collect())
    }

    /// Stores the backup's [directory](directory_of) in `parent`. Returns the start of its id.
    pub async fn back_up(
        &self,
        backup: &Backup,
        parent: &Path,
        report: &(dyn Fn(Activity) + Sync),
    ) -> Result<String> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Line {
            bytes_done: u64,
            snapshot_id: Option<String>,
            total_files_processed: u64,
            total_bytes_processed: u64,
        }
        // Each mirror is new, so an earlier snapshot's times and inodes say nothing about it.
        let call = self.long_call(&["backup", "--json", "--force"]).with(snapshot::flags(backup));
        let call = call.with(["--", directory_of(backup)]).within(parent).at_low_priority();
        let (mut summary, mut locks) = (Line::default(), self.lock_waiter());
        let result = loop {
            let mut follow = |event: Event| {
                let Event::Line(line) = event else { return None };
                let line: Line = serde_json::from_slice(line).ok()?;
                if line.snapshot_id.is_some() {
                    summary = line;
                    return None;
                }
                report(Activity::Uploading(line.bytes_done));
                Some(line.bytes_done)
            };
            match call.run(&mut follow).await {
                Err(Error::Locked) => report(Activity::WaitingForLock),
                result => break result,
            }
            locks.wait().await?;
        };
        let Line { total_files_processed: files, total_bytes_processed: bytes, .. } = summary;
        let (stored, expected) = (FileCount { files, bytes }, backup.size);
        let Some(id) = summary.snapshot_id else { return result.and(Err(Error::Unreadable)) };
        let whole =
            || (stored == expected).then_some(()).ok_or(Error::Incomplete(stored, expected));
        if let Err(error) = result.and_then(|()| whole()) {
            // restic saves a snapshot even without the files that it could not read.
            let ids = [id].into();
            while matches!(self.forget(&ids, false).await, Err(Error::Locked))
                && locks.wait().await.is_ok()
            {}
            return Err(error);
        }
        Ok(id)
    }

    /// Creates the backup's [directory](directory_of) in `parent`. `report` gets the bytes written.
    pub async fn restore(
        &self,
        backup: &Backup,
        parent: &Path,
        is_verification: bool,
        report: &(dyn Fn(u64) + Sync),
    ) -> Result<()> {
        let mut call = self.long_call(&["restore", "--no-lock", "--target", ".", &backup.id]);
        if is_verification {
            // A new host has no cache to hide damage to the repository.
            call = call.with(["--no-cache"]).at_low_priority();
        }
        let mut follow = |event: Event| {
            let Event::Io { written, .. } = event else { return None };
            report(written);
            Some(written >> IDLE_IO_BITS)
        };
        call.within(parent).run(&mut follow).await
    }

    /// The ids of the backups of one series that `keep` does not select. The newest always stays.
    pub async fn expired(
        &self,
        mesh: MeshId,
        series: u64,
        keep: &Retention,
    ) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        struct Group {
            remove: Option<Vec<Snapshot>>,
        }
        let Retention { within, last, hourly, daily, weekly, monthly, yearly } = *keep;
        let counts = [last.max(1), hourly, daily, weekly, monthly, yearly];
        let rules =
            ["last", "hourly", "daily", "weekly", "monthly", "yearly"].into_iter().zip(counts);
        let hours = Some(within.as_secs().div_ceil(3600)).filter(|it| *it > 0);
        let call = self
            .call(&["forget", "--dry-run", "--no-lock", "--json", "--group-by", ""])
            .with(["--host", &mesh.to_string(), "--tag", &snapshot::series_tag(series)])
            .with(rules.map(|(rule, count)| format!("--keep-{rule}={count}")))
            .with(hours.map(|it| format!("--keep-within={it}h")));
        let output = call.at_low_priority().output().await?;
        // It prints nothing if the series has no snapshot.
        let groups: Vec<Group> =
            if output.trim_ascii().is_empty() { Vec::new() } else { parse(&output)? };
        Ok(groups.into_iter().flat_map(|it| it.remove).flatten().map(|it| it.id).collect())
    }

    /// With `prunes`, it also deletes the data that no snapshot needs. This needs the repository to
    /// itself, and does not wait for that.
    pub async fn forget(&self, ids: &BTreeSet<String>, prunes: bool) -> Result<()> {
        let call = self.long_call(&["forget"]).with(prunes.then_some("--prune")).with(ids);
        let call = call.at_low_priority();
        match call.output().await {
            Err(Error::Locked) => self.remove_stale_locks().await?,
            done => return done.map(drop),
        }
        call.output().await.map(drop)
    }

    async fn remove_stale_locks(&self) -> Result<()> {
        self.call(&["unlock"]).output().await.map(drop)
    }

    fn lock_waiter(&self) -> LockWaiter<'_> {
        LockWaiter {
            repository: self,
            pause: Duration::ZERO,
            until: Instant::now() + LOCK_PATIENCE,
        }
    }
}

struct LockWaiter<'a> {
    repository: &'a Repository,
    pause: Duration,
    until: Instant,
}

impl LockWaiter<'_> {
    async fn wait(&mut self) -> Result<()> {
        if Instant::now() > self.until {
            return Err(Error::Locked);
        }
        sleep(self.pause).await;
        self.pause = (self.pause * 2).clamp(Duration::from_secs(1), LONGEST_LOCK_PAUSE);
        self.repository.remove_stale_locks().await
    }
}

fn parse<T: DeserializeOwned>(output: &[u8]) -> Result<T> {
    serde_json::from_slice(output).or(Err(Error::Unreadable))
}

/// restic takes a lock for stale if it has this host's name and its process does not exist here. So
/// hosts that agree on the first value must agree on the second, which says where "here" is.
pub fn lock_identity() -> (String, String) {
    let read =
        |name| std::fs::read_to_string(format!("/proc/sys/kernel/{name}")).unwrap_or_default();
    let processes = std::fs::read_link("/proc/self/ns/pid").unwrap_or_default();
    (read("hostname").trim().into(), format!("{} {}", read("random/boot_id"), processes.display()))
}
