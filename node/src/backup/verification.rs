//! Verifying a volume's newest backup: restoring it to a scratch volume, and running the file's
//! `verify` command on that.

use std::{collections::BTreeMap, path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use mesh_core::{
    agent::Assignment,
    catalog::{
        BackupCommand, Catalog,
        view::backups::{self, Source},
    },
    ids::{SlotNo, TaskId},
    model::{Backup, Mount, MountSource, NamedVolume, Service},
};
use mesh_os::clock;
use mesh_wire::backup::{JobReport, Progress};

use super::worker::{Reporter, Worker};
use crate::agent::{
    one_off,
    volumes::{Store, fetch},
};

const COMMAND_TIMEOUT: Duration = Duration::from_secs(3600);
/// Where the command finds the restored files.
const PATH_VARIABLE: &str = "MESH_VERIFY_PATH";

/// Records and reports the result. `set` are the sources that are mounted with `source`.
pub async fn verify(
    worker: &Worker,
    catalog: &Catalog,
    source: &Source,
    set: &[Source],
    report: &Reporter,
) {
    drop(worker.cleanup.lock().await);
    let (key, mut id) = (source.key(), String::new());
    let verifying = async {
        let all = backups::own_backups(
            catalog,
            worker.host.repository(catalog)?.list().await?,
            clock::wall(),
        );
        let backup = newest(catalog, &all, source, |_| true)
            .context("the repository has no backup of the volume")?;
        id.clone_from(&backup.id);
        let user = user_of(catalog, source).filter(|_| !source.policy.verify.is_empty());
        let in_engine = user
            .map_or(source.location.is_in_engine(), |(it, _)| it.target().container().is_some());
        let store = Store::open(&worker.host, in_engine).await?;
        let mut trial =
            Trial { worker, source, report, store, scratch: Vec::new(), restored: BTreeMap::new() };
        let trying = async {
            trial.restore(source, backup).await?;
            let Some((service, slot)) = user else { return Ok(()) };
            for other in
                set.iter().filter(|it| *it != source && it.users.contains(&(service.id, slot)))
            {
                if let Some(its) = newest(catalog, &all, other, |it| it.at <= backup.at) {
                    trial.restore(other, its).await?;
                }
            }
            trial.run_command(catalog, service, slot).await
        };
        let result = trying.await;
        trial.clean_up().await;
        result.map(|()| backup.clone())
    };
    let result: Result<Backup, String> = verifying.await.map_err(|it| format!("{it:#}"));
    let command =
        BackupCommand::Verified { key: key.clone(), backup: id, error: result.clone().err() };
    let recorded =
        worker.record(command).await.map_err(|it| format!("cannot record the result: {it:#}"));
    report(match result.and_then(|backup| recorded.map(|()| backup)) {
        Ok(backup) => JobReport::Done(key, backup, 0),
        Err(error) => JobReport::Failed(key, error),
    });
}

/// Only of this very volume: an earlier one of its name may have been another project's.
fn newest<'a>(
    catalog: &Catalog,
    all: &'a [Backup],
    source: &Source,
    holds: impl Fn(&Backup) -> bool,
) -> Option<&'a Backup> {
    all.iter().find(|it| backups::is_of_series(catalog, it, source) && holds(it))
}

/// The slot to run the command for. Its service must be one that was deployed with that command, or
/// a credential could run its own in any service that shares a volume with one of its own.
fn user_of<'a>(catalog: &'a Catalog, source: &Source) -> Option<(&'a Service, SlotNo)> {
    let users =
        source.users.iter().filter_map(|(id, slot)| Some((&**catalog.services.get(id)?, *slot)));
    let declares =
        |it: &Service| it.settings.backups.values().any(|it| it.verify == source.policy.verify);
    // One that writes to the volume is the likeliest to have the programs.
    users
        .filter(|(it, _)| declares(it))
        .min_by_key(|(it, _)| (!it.target().has_local_state(), it.is_scheduled(), &it.name))
}

struct Trial<'a> {
    worker: &'a Worker,
    source: &'a Source,
    report: &'a Reporter,
    store: Store,
    /// The names of all scratch volumes.
    scratch: Vec<String>,
    /// The scratch volume for each volume or host path that has been restored.
    restored: BTreeMap<String, String>,
}

impl Trial<'_> {
    fn progress(&self, progress: Progress) {
        (self.report)(JobReport::Progress(self.source.key(), progress));
    }

    fn new_scratch(&mut self) -> String {
        self.scratch.push_mut(self.store.scratch_name()).clone()
    }

    async fn restore(&mut self, source: &Source, backup: &Backup) -> Result<()> {
        let (parent, name) = (self.new_scratch(), self.new_scratch());
        let parent = self.store.find_or_make(&parent).await?;
        let report = |done| self.progress(Progress::of("restoring", done, backup.size.bytes));
        let root = fetch(&self.worker.host, backup, &parent, true, &report).await?;
        mesh_volume::exchange(&root, &self.store.find_or_make(&name).await?)?;
        self.restored.insert(source.location.key().clone(), name);
        Ok(())
    }

    async fn run_command(
        &mut self,
        catalog: &Catalog,
        service: &Service,
        slot: SlotNo,
    ) -> Result<()> {
        let host = &self.worker.host;
        let node = host.node().context("this node has been removed")?;
        let (template, mut mounts, mut place) =
            (service.template(service.current_revision()), Vec::new(), None);
        for mount in &template.mounts {
            let key = match &mount.source {
                MountSource::Volume(volume) => volume.name_at(slot, &node),
                MountSource::Bind { path, .. } => path.clone(),
                MountSource::Copy(_) => String::new(),
            };
            if key == *self.source.location.key() {
                place = Some(mount.target.clone());
            }
            // A process that is given a host path as it is has no mount to replace.
            let is_direct = template.container().is_none() && key == mount.target;
            mounts.extend((!is_direct).then(|| self.stand_in(mount, &key)));
        }
        let own = self.store.find(&self.restored[self.source.location.key()]).await?;
        let place = place.filter(|_| template.container().is_some());
        let place = place.or(own.map(|it| it.to_string_lossy().into())).unwrap_or_default();

        let (ids, command) = ((TaskId(rand::random()), slot), self.source.policy.verify.clone());
        let mut assignment = Assignment::of_verification(catalog, service, ids, command, mounts);
        Arc::make_mut(&mut assignment.template).environment.insert(PATH_VARIABLE.into(), place);
        self.progress(Progress::step("running the verify command"));
        let finished = one_off::run_offline(host, assignment, COMMAND_TIMEOUT).await;
        let Some(failure) = &finished.failure else { return Ok(()) };
        let output = finished.last_lines(|_| true);
        bail!("the verify command {failure}{}{output}", if output.is_empty() { "" } else { ": " })
    }

    /// The command must not be able to change any of the service's real data.
    fn stand_in(&mut self, mount: &Mount, key: &str) -> Mount {
        let name = match (&mount.source, self.restored.get(key)) {
            (_, Some(restored)) => restored.clone(),
            (MountSource::Copy(_), _) => return mount.clone(),
            _ if mount.read_only => return mount.clone(),
            (MountSource::Bind { path, .. }, _) if !Path::new(path).is_dir() => {
                return Mount { read_only: true, ..mount.clone() };
            }
            _ => self.new_scratch(),
        };
        let subpath = match &mount.source {
            MountSource::Volume(it) if self.restored.contains_key(key) => it.subpath.clone(),
            _ => None,
        };
        // The image's files must not pass for those of an empty backup.
        let no_copy = self.restored.contains_key(key);
        let source =
            MountSource::Volume(NamedVolume { name, subpath, no_copy, ..NamedVolume::default() });
        Mount { source, shared: false, ..mount.clone() }
    }

    async fn clean_up(self) {
        for name in &self.scratch {
            self.store.discard_named(name).await;
        }
    }
}
