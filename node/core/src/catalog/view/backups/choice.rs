//! Choosing among the backups in a repository, which several meshes may share.

use std::collections::{BTreeMap, BTreeSet};

use super::{schedule::is_misdated, sources::Source};
use crate::{
    catalog::{Catalog, Rejection, Result, refuse, reject},
    ids::MeshId,
    model::{Backup, BackupSubject},
    time::Timestamp,
};

/// The backups of volumes by this mesh and by those that it was recovered from, newest first.
///
/// An ancestor may still be running, as after a drill. Its later backups of a volume stop counting
/// once this mesh has its own.
pub fn own_backups(catalog: &Catalog, mut all: Vec<Backup>, now: Timestamp) -> Vec<Backup> {
    all.retain(|it| it.mesh == catalog.mesh || catalog.ancestors.contains(&it.mesh));
    all.sort_by_key(|it| (!is_misdated(it.at, now), it.at));
    let mut taken_over = BTreeSet::new();
    all.retain(|it| {
        let Some(name) = it.volume() else { return false };
        if it.mesh == catalog.mesh {
            taken_over.insert(name.to_owned());
        }
        it.mesh == catalog.mesh || !taken_over.contains(name)
    });
    all.reverse();
    all
}

pub fn is_backup_of(catalog: &Catalog, backup: &Backup, source: &Source) -> bool {
    let BackupSubject::Volume { name, is_per_node, .. } = &backup.subject else { return false };
    let has_one_home = !is_per_node && !source.is_per_node;
    *name == source.name && (has_one_home || backup.node == catalog.node_name(source.node))
}

#[derive(Clone, Debug, Default)]
pub enum Wanted {
    #[default]
    Newest,
    /// The start of restic's id.
    Id(String),
    /// The newest that is no later.
    At(Timestamp),
}

/// `candidates` are the backups of volume `name`, newest first.
pub fn choose<'a>(name: &str, candidates: &[&'a Backup], wanted: &Wanted) -> Result<&'a Backup> {
    let listing = format!("`meshnode volume backups {name}` lists them");
    let is_wanted = |it: &&Backup| match wanted {
        Wanted::Newest => true,
        Wanted::Id(start) => !start.is_empty() && it.id.starts_with(start),
        Wanted::At(time) => it.at <= *time,
    };
    let mut matching = candidates.iter().copied().filter(is_wanted);
    match (matching.next(), wanted) {
        (Some(_), Wanted::Id(start)) if matching.next().is_some() => {
            reject!(Invalid, "several backups have an id that starts with {start}; {listing}")
        }
        (Some(backup), _) => Ok(backup),
        (None, Wanted::Newest) => reject!(NotFound, "volume {name} has no backup"),
        (None, Wanted::Id(id)) => reject!(NotFound, "volume {name} has no backup {id}; {listing}"),
        (None, Wanted::At(time)) => {
            reject!(NotFound, "volume {name} has no backup from {time} or earlier; {listing}")
        }
    }
}

/// Whether `backup` is of this very volume, and not of an earlier one of its name.
pub fn is_of_series(catalog: &Catalog, backup: &Backup, source: &Source) -> bool {
    catalog.backups.records.get(&source.key()).is_some_and(|it| it.series == backup.series)
}

/// Each of `set` that has a backup, with its newest. If the last round of backups broke off between
/// them, all get those of the round before, which are of one instant.
pub fn newest_together<'a>(
    catalog: &Catalog,
    backups: &'a [Backup],
    set: &'a [Source],
) -> Vec<(&'a Source, &'a Backup)> {
    let of = |source| backups.iter().filter(move |it| is_of_series(catalog, it, source));
    let newest = Vec::from_iter(set.iter().filter_map(|it| Some((it, of(it).next()?))));
    let Some(oldest) = newest.iter().map(|(_, it)| it.at).min() else { return newest };
    let at_oldest =
        newest.iter().map(|(it, _)| Some((*it, of(it).take(2).find(|it| it.at == oldest)?)));
    at_oldest.collect::<Option<_>>().unwrap_or(newest)
}

/// The backup of the catalog from which to rebuild a mesh. `wanted` is the start of a mesh's id.
pub fn catalog_to_restore<'a>(all: &'a [Backup], wanted: Option<&str>) -> Result<&'a Backup> {
    let mut meshes = BTreeMap::<MeshId, Vec<&Backup>>::new();
    for backup in all.iter().filter(|it| it.volume().is_none()) {
        meshes.entry(backup.mesh).or_default().push(backup);
    }
    let newest = meshes.values().filter_map(|it| it.iter().copied().max_by_key(|it| it.at));
    let mut newest = Vec::from_iter(newest);
    newest.sort_by_key(|it| std::cmp::Reverse(it.at));
    // Not even a mesh that was rebuilt from another is assumed: it may have been a drill.
    let is_meant = |it: &&Backup| it.mesh.to_string().starts_with(wanted.unwrap_or_default());
    let describe = |it: &&Backup| {
        let volumes = all.iter().filter(|other| other.mesh == it.mesh).filter_map(Backup::volume);
        let volumes = crate::text::list(BTreeSet::from_iter(volumes));
        let volumes = if volumes.is_empty() { "no volumes" } else { &volumes };
        let origin = match &it.subject {
            BackupSubject::Catalog { ancestors } => {
                ancestors.last().map(|it| format!("; rebuilt from {it}"))
            }
            BackupSubject::Volume { .. } => None,
        };
        format!(
            "\n  {}  backed up at {} by {}, with {volumes}{}",
            it.mesh,
            it.at,
            it.node,
            origin.unwrap_or_default()
        )
    };
    let list = String::from_iter(newest.iter().map(describe));
    match (&Vec::from_iter(newest.iter().copied().filter(is_meant))[..], wanted) {
        ([backup], _) => Ok(backup),
        _ if newest.is_empty() => refuse!("the repository has no backup of a mesh's catalog"),
        ([], Some(id)) => {
            Err(Rejection::Invalid(format!("the repository has no mesh {id}, but:{list}")))
        }
        _ => reject!(
            Invalid,
            "the repository holds several meshes; choose one with --restore-mesh ID:{list}"
        ),
    }
}
