//! From a request to restore, to the commands that begin it.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    choice::{Wanted, choose, is_backup_of, is_of_series, newest_together},
    sources::{Source, sets, sources, sources_named},
};
use crate::{
    catalog::{
        Catalog, Location, MoveCommand, Rejection, Restore, RestoreItem, Result, refuse, state,
        view::{data::set_aside_name, previews::expiring_volumes},
    },
    ids::NodeId,
    model::{Backup, BackupSubject, Node, Scale, Service, check_volume_name},
    text,
    time::Timestamp,
};

/// Plans restores from `backups`, which are the [mesh's own](super::own_backups).
pub struct RestorePlanner<'a> {
    catalog: &'a Catalog,
    backups: &'a [Backup],
    sources: Vec<Source>,
    /// The node that the caller has chosen.
    node: Option<NodeId>,
    now: Timestamp,
}

/// What `volume restore --lost` does.
#[derive(Default)]
pub struct LostPlan {
    pub commands: Vec<MoveCommand>,
    /// The data of global services that has no node to go to, and is not to be waited for.
    pub abandoned: BTreeSet<(String, NodeId)>,
    /// Data that tasks go on waiting for, each with the reason.
    pub problems: Vec<String>,
    pub warnings: Vec<String>,
}

impl<'a> RestorePlanner<'a> {
    pub fn new(
        catalog: &'a Catalog,
        backups: &'a [Backup],
        node: Option<&str>,
        now: Timestamp,
    ) -> Result<Self> {
        let node = node.map(|it| catalog.find_running_node(it)).transpose()?.map(|it| it.id);
        Ok(Self { catalog, backups, sources: sources(catalog), node, now })
    }

    /// Restores volume `name`, or with `new_name` a copy of it. Returns warnings too.
    pub fn one(
        &self,
        name: &str,
        wanted: &Wanted,
        new_name: Option<&str>,
    ) -> Result<(MoveCommand, Vec<String>)> {
        let source = self.source_named(name, wanted)?;
        let candidates = Vec::from_iter(self.backups.iter().filter(|it| match (source, wanted) {
            (Some(source), Wanted::Newest | Wanted::At(_)) => {
                is_backup_of(self.catalog, it, source)
            }
            _ => it.volume() == Some(name),
        }));
        if source.is_none() && state::replicated_slot(self.catalog, name).is_some() {
            sources_named(self.catalog, &self.sources, name)?;
        }
        if source.is_none() && candidates.is_empty() {
            self.catalog.volume(name)?;
        }
        let backup = choose(name, &candidates, wanted)?;
        if let Some(name) = new_name.filter(|it| expiring_volumes(self.catalog).contains(it)) {
            return Ok((self.to_preview(name, backup)?, Vec::new()));
        }
        let (None, Some(source)) = (new_name, source) else {
            return Ok((self.to_new_volume(new_name.unwrap_or(name), source, backup)?, Vec::new()));
        };
        if is_of_engine(backup) != source.location.is_in_engine() {
            refuse!(
                "backup {} is of an earlier volume {name}, for another kind of task; restore it \
                 under a new name with --as",
                backup.short_id()
            );
        }
        let to = self.destination_of(source)?;
        let replacing = Some(source.node).filter(|it| *it != to && !self.stays(source));
        let items = vec![self.item(backup, self.location_on(source, to), false)];
        let command = MoveCommand::BeginRestore { restore: Restore { items, replacing }, to };
        Ok((command, self.warnings(source, backup, replacing)))
    }

    fn warnings(&self, source: &Source, backup: &Backup, replacing: Option<NodeId>) -> Vec<String> {
        let (catalog, name, at) = (self.catalog, &source.name, backup.at);
        let has_instant = |other: &Source| {
            self.backups.iter().any(|it| it.at == at && is_backup_of(catalog, it, other))
        };
        let set = self.set_of(source);
        let others =
            text::list(set.iter().filter(|it| *it != source && has_instant(it)).map(|it| &it.name));
        let warnings = [
            (!others.is_empty()).then(|| {
                format!(
                    "the tasks of {name} also mount {others}; for all to show the same instant, \
                     restore each with --at {at}"
                )
            }),
            (!is_of_series(catalog, backup, source)).then(|| {
                let id = backup.short_id();
                format!("backup {id} may be of an earlier volume that had the name {name}")
            }),
            replacing.filter(|it| !catalog.is_out_of_reach(*it)).map(|it| {
                let node = catalog.node_name(it);
                format!("the current files of {name} stay on {node}, as an unused copy")
            }),
        ];
        warnings.into_iter().flatten().collect()
    }

    /// Where the tasks of `source` would look for it on `node`, which its name may depend on.
    fn location_on(&self, source: &Source, node: NodeId) -> Location {
        let (Location::Volume { name, in_engine }, Some(node)) =
            (&source.location, self.catalog.nodes.get(&node))
        else {
            return source.location.clone();
        };
        let renamed =
            source.users.iter().filter(|_| node.id != source.node).find_map(|(service, slot)| {
                let mut volumes = self.catalog.services.get(service)?.target().local_volumes();
                Some(
                    volumes
                        .find(|it| state::may_be_equal(&it.name_in(*slot), name))?
                        .name_at(*slot, node),
                )
            });
        Location::Volume { name: renamed.unwrap_or(name.clone()), in_engine: *in_engine }
    }

    /// `None` for a volume that has been removed.
    fn source_named(&self, name: &str, wanted: &Wanted) -> Result<Option<&Source>> {
        let named = Vec::from_iter(self.sources.iter().filter(|it| it.name == name));
        let chosen = named.iter().find(|it| Some(it.node) == self.node);
        match (&named[..], chosen, wanted) {
            (_, Some(source), _) | ([source], ..) => Ok(Some(source)),
            ([], ..) => Ok(None),
            ([first, ..], None, Wanted::Id(_)) if self.node.is_some() => Ok(Some(first)),
            _ => refuse!(
                "{} each have their own volume {name}; choose one with --node, or for another \
                 node add --from too",
                text::list(named.iter().map(|it| self.catalog.node_name(it.node)))
            ),
        }
    }

    /// Whether `source` goes on being used, though one of its backups is restored on another node.
    fn stays(&self, source: &Source) -> bool {
        source.is_per_node && !self.catalog.is_out_of_reach(source.node)
    }

    fn set_of(&self, source: &Source) -> Vec<Source> {
        sets(self.sources.clone()).into_iter().find(|it| it.contains(source)).unwrap_or_default()
    }

    fn destination_of(&self, source: &Source) -> Result<NodeId> {
        if self.catalog.is_out_of_reach(source.node) {
            return self.place(&self.set_of(source), &[]);
        }
        let to = self.node.unwrap_or(source.node);
        if to != source.node && !source.is_per_node {
            let is_alone = matches!(source.location, Location::Volume { .. })
                && state::plan_move(self.catalog, source.location.key(), to)?.volumes.len() == 1;
            if !is_alone {
                refuse!(
                    "the tasks of {} have other data on {}; leave --node out, or add --as",
                    source.name,
                    self.catalog.node_name(source.node)
                );
            }
        }
        Ok(to)
    }

    /// A project that expires may have been deployed already, and then its volume is replaced.
    fn to_preview(&self, name: &str, backup: &Backup) -> Result<MoveCommand> {
        let [Source { location, node, .. }] =
            &sources_named(self.catalog, &self.sources, name)?[..]
        else {
            refuse!("several nodes have their own volume {name}; choose another name");
        };
        let items = vec![self.item(backup, location.clone(), false)];
        Ok(MoveCommand::BeginRestore { restore: Restore { items, replacing: None }, to: *node })
    }

    fn to_new_volume(
        &self,
        name: &str,
        of: Option<&Source>,
        backup: &Backup,
    ) -> Result<MoveCommand> {
        check_volume_name(name).map_err(Rejection::Invalid)?;
        if self.sources.iter().any(|it| it.name == name) {
            refuse!("volume {name} exists already; choose another name");
        }
        // A service that mounts it decides its kind.
        let user = state::volume_users(self.catalog).remove(name).into_iter().flatten().next();
        let of_path = of.filter(|it| matches!(it.location, Location::HostPath(_)));
        let user = user.map(|it| &**it).or(of_path.and_then(|it| self.users(it).next()));
        let in_engine = user.map_or(is_of_engine(backup), |it| it.target().container().is_some());
        let suitable = self.catalog.nodes.values().filter(|it| it.is_available());
        let suitable = suitable.filter(|it| it.has_engine || !in_engine);
        let rank =
            |it: &&Arc<Node>| (of.is_none_or(|of| of.node != it.id), it.name() != backup.node);
        let Some(to) = self.node.or(suitable.min_by_key(rank).map(|it| it.id)) else {
            refuse!("no node that is up can hold volume {name}");
        };
        let destination = Location::Volume { name: name.into(), in_engine };
        let restore =
            Restore { items: vec![self.item(backup, destination, true)], replacing: None };
        Ok(MoveCommand::BeginRestore { restore, to })
    }

    /// Restores everything that is on a lost node.
    pub fn lost(&self) -> LostPlan {
        let (mut plan, mut placed) = (LostPlan::default(), Vec::new());
        let is_due = |source: &&Source| {
            let mut restores = self.under_way().filter(|(it, _)| it.replacing == Some(source.node));
            self.catalog.is_out_of_reach(source.node)
                && !restores.any(|(it, _)| {
                    it.items.iter().any(|it| it.backup.volume() == Some(&source.name))
                })
        };
        for set in sets(self.sources.iter().filter(is_due).cloned()) {
            let (from, chosen) = (set[0].node, newest_together(self.catalog, self.backups, &set));
            let names = text::list(set.iter().map(|it| &it.name));
            let subject = format!("{names} of {}", self.catalog.node_name(from));
            let placement = self.place(&set, &placed);
            if self.is_global(&set) && (placement.is_err() || chosen.is_empty()) {
                let awaited = set.iter().map(|it| (it.location.key().clone(), from));
                let awaited =
                    Vec::from_iter(awaited.filter(|it| self.catalog.backups.awaited.contains(it)));
                let why = placement.err().map_or("there is no backup".into(), |it| it.to_string());
                plan.warnings.extend(
                    (!awaited.is_empty()).then(|| format!("{subject} is not restored: {why}")),
                );
                plan.abandoned.extend(awaited);
                continue;
            }
            let missing = set.iter().filter(|it| chosen.iter().all(|(source, _)| source != it));
            plan.problems.extend(missing.map(|it| self.describe_missing(it)));
            let to = match placement {
                _ if chosen.is_empty() => continue,
                Ok(to) => to,
                Err(why) => {
                    plan.problems.push(format!("cannot restore {subject}: {why}"));
                    continue;
                }
            };
            plan.problems.extend(self.unprotected_paths(&set));
            plan.warnings.extend(self.describe_instants(&chosen));
            let items = chosen
                .iter()
                .map(|(it, backup)| self.item(backup, self.location_on(it, to), false));
            let restore = Restore { items: items.collect(), replacing: Some(from) };
            placed.extend(restore.items.iter().map(|it| (it.destination.key().clone(), to)));
            plan.commands.push(MoveCommand::BeginRestore { restore, to });
        }
        plan
    }

    /// The restores in progress, each with its destination.
    fn under_way(&self) -> impl Iterator<Item = (&'a Restore, NodeId)> + use<'a> {
        let moves = self.catalog.moves.iter().filter(|it| it.is_under_way());
        moves.filter_map(|it| Some((it.restore.as_ref()?, it.to)))
    }

    fn describe_missing(&self, source: &Source) -> String {
        let name = &source.name;
        match self.backups.iter().any(|it| is_backup_of(self.catalog, it, source)) {
            true => format!(
                "cannot restore {name}: its backups may be of an earlier volume of that name; to \
                 use one, run `meshnode volume restore {name}`"
            ),
            false => format!(
                "cannot restore {name}: there is no backup; to start without its data, run \
                 `meshnode volume use {name} NODE --empty`"
            ),
        }
    }

    /// Says so if `chosen` are not all the newest, and of one instant.
    fn describe_instants(&self, chosen: &[(&Source, &Backup)]) -> Option<String> {
        let names = text::list(chosen.iter().map(|(it, _)| &it.name));
        let times = BTreeSet::from_iter(chosen.iter().map(|(_, it)| it.at));
        let has_newer = |(source, backup): &(&Source, &Backup)| {
            self.backups.iter().find(|it| is_of_series(self.catalog, it, source)) != Some(backup)
        };
        match Vec::from_iter(times)[..] {
            [at] => chosen.iter().any(has_newer).then(|| {
                format!("{names} go back to {at}, the last instant of which all have a backup")
            }),
            ref several => Some(format!(
                "{names} are mounted together, but their newest backups are of different times: {}",
                text::list(several)
            )),
        }
    }

    fn users(&self, source: &Source) -> impl Iterator<Item = &'a Service> {
        source.users.iter().filter_map(|(id, _)| self.catalog.services.get(id)).map(|it| &**it)
    }

    fn is_global(&self, set: &[Source]) -> bool {
        set.iter().flat_map(|it| self.users(it)).any(|it| it.scale == Scale::Global)
    }

    fn unprotected_paths(&self, set: &[Source]) -> BTreeSet<String> {
        let (id, lost) = (set[0].node, self.catalog.node_name(set[0].node));
        let services =
            set.iter().flat_map(|it| self.users(it)).filter(|it| it.scale != Scale::Global);
        let paths = services.flat_map(|it| it.target().data_paths().map(move |path| (it, path)));
        let unprotected = paths.filter(|(_, path)| set.iter().all(|it| it.location.key() != *path));
        let describe = |(service, path): (&Service, _)| {
            format!(
                "{} also keeps data in {path} on {lost}, which has no backup; to start without it, \
                 run `meshnode node rm --force {id} --discard-volumes` after this restore",
                service.name
            )
        };
        unprotected.map(describe).collect()
    }

    /// A node for `set`, which is on a lost one. `placed` are the restores that are planned so far.
    fn place(&self, set: &[Source], placed: &[(String, NodeId)]) -> Result<NodeId> {
        let catalog = self.catalog;
        let lost = set.first().map(|it| catalog.node_name(it.node)).unwrap_or_default();
        let users = Vec::from_iter(set.iter().flat_map(|it| self.users(it)).map(|it| it.target()));
        let has_namesake = |node: NodeId| {
            let held = self.sources.iter().map(|it| (it.location.key(), it.node));
            let arriving = self
                .under_way()
                .flat_map(|(it, to)| it.items.iter().map(move |it| (it.destination.key(), to)));
            let all = held.chain(arriving).chain(placed.iter().map(|(key, node)| (key, *node)));
            let mut keys = all.filter(|(_, at)| *at == node).map(|(key, _)| key);
            keys.any(|key| set.iter().any(|it| self.location_on(it, node).key() == key))
        };
        let needs_engine = set.iter().any(|it| it.location.is_in_engine())
            || users.iter().any(|it| it.container().is_some());
        let suits = |node: &Node| {
            let mut constraints = users.iter().flat_map(|it| &it.placement.constraints);
            let mut images = users.iter().filter_map(|it| it.container()).map(|it| &it.image);
            node.is_available()
                && constraints.all(|it| it.admits(node))
                && images.all(|it| it.runs_on(&node.profile.arch))
                && (node.name() == lost || !self.is_global(set))
        };
        // Volumes of these services may have been restored already, or be on their way.
        let companions = users.iter().flat_map(|it| it.local_volumes()).filter(|it| it.is_fixed());
        let homes = BTreeSet::from_iter(companions.filter_map(|it| {
            let arriving = state::move_of(catalog, &it.name).map(|it| it.to);
            arriving.or(catalog.volumes.0.get(&it.name)?.home)
        }));
        let load = |node: NodeId| {
            let held = self.sources.iter().map(|it| it.node);
            held.chain(placed.iter().map(|(_, it)| *it)).filter(|it| *it == node).count()
        };
        let able = catalog.nodes.values().filter(|it| it.has_engine || !needs_engine);
        let able = able.filter(|it| !has_namesake(it.id));
        let able = able.filter(|it| self.node.map_or_else(|| suits(it), |chosen| chosen == it.id));
        match able.min_by_key(|it| (!homes.contains(&it.id), it.name() != lost, load(it.id))) {
            Some(node) => Ok(node.id),
            None if self.is_global(set) => refuse!(
                "a global service's data goes only to a node named {lost} that has none of its own"
            ),
            None => refuse!(
                "no node can take it; one must be up, meet the service's constraints, have \
                 {}no data of that name in use",
                if needs_engine { "a container engine, and have " } else { "" }
            ),
        }
    }

    fn item(&self, backup: &Backup, destination: Location, is_new: bool) -> RestoreItem {
        let set_aside_as = set_aside_name(destination.key(), "replaced", self.now);
        RestoreItem { backup: backup.clone(), destination, is_new, set_aside_as }
    }
}

/// Whether the backup is of a container engine's volume.
fn is_of_engine(backup: &Backup) -> bool {
    matches!(backup.subject, BackupSubject::Volume { in_engine: true, .. })
}

/// For a catalog that comes from a repository with `backups`: the data that no task may go without.
pub fn awaited_after_rebuild(catalog: &Catalog, backups: &[Backup]) -> BTreeSet<(String, NodeId)> {
    let has_backup = |source: &Source| backups.iter().any(|it| is_backup_of(catalog, it, source));
    let backed_up = sources(catalog).into_iter().filter(has_backup);
    backed_up.map(|it| (it.location.key().clone(), it.node)).collect()
}
