//! The backup target, and how each volume's backups are going.
//!
//! The repository itself is the list of backups, since it has to outlive the catalog. The records
//! here are for schedules and alerts.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    path::Path,
    sync::Arc,
};

use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use super::{Catalog, Rejection, Result, volumes::may_be_equal};
use crate::{
    ids::{Index, NodeId},
    model::{Backup, History, MountSource, Template},
    time::Timestamp,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Backups {
    pub target: Option<Arc<BackupTarget>>,
    /// restic's id of the repository that the records are about. It outlasts `backup-target rm`.
    pub repository: String,
    #[serde(deserialize_with = "crate::codec::collected")]
    pub records: OrdMap<BackupKey, Arc<BackupRecord>>,
    /// When the repository's unused data was last deleted.
    pub pruned_at: Timestamp,
    /// The last restore that finished on each node, which swaps the files only after that.
    pub restored: BTreeMap<NodeId, Index>,
    /// In a mesh that was rebuilt from its repository: the volumes and host paths that have not
    /// been restored yet, each with its lost node. A restored host path stays here with its new
    /// node until a task is placed there, as nothing else says where it is.
    pub awaited: Arc<BTreeSet<(String, NodeId)>>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct BackupTarget {
    /// It may contain a password.
    pub url: String,
    pub password: String,
    /// The storage's variables.
    pub environment: BTreeMap<String, String>,
    pub schedule: String,
}

impl fmt::Debug for BackupTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("BackupTarget(..)")
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum BackupKey {
    Catalog,
    /// A volume with one home, wherever that is.
    Volume(String),
    /// One node's own volume, or a host path.
    OnNode(String, NodeId),
}

impl BackupKey {
    pub fn name(&self) -> Option<&str> {
        match self {
            Self::Catalog => None,
            Self::Volume(name) | Self::OnNode(name, _) => Some(name),
        }
    }

    pub fn describe(&self, catalog: &Catalog) -> String {
        match self {
            Self::Catalog => "the catalog".into(),
            Self::Volume(name) => format!("volume {name}"),
            Self::OnNode(name, node) => format!("volume {name} on {}", catalog.node_name(*node)),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BackupRecord {
    /// The [series](Backup::series) of its backups.
    pub series: u64,
    /// Its schedule counts from here until it has a backup.
    pub since: Timestamp,
    pub last: Option<Backup>,
    /// The index of the catalog when the last backup was recorded.
    pub last_index: Index,
    /// How long its tasks were frozen for the last backup, in milliseconds.
    pub frozen_millis: u64,
    /// Set while the latest attempt has failed.
    pub failure: Option<BackupFailure>,
    /// The alert for a missing backup has been raised.
    pub is_overdue: bool,
    pub verifications: History<Verification>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BackupFailure {
    pub at: Timestamp,
    pub error: String,
    /// How many attempts in a row have failed.
    pub count: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verification {
    /// Empty if the repository could not be listed.
    pub backup: String,
    pub at: Timestamp,
    pub error: Option<String>,
}

/// Where a node keeps some local data.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Location {
    Volume { name: String, in_engine: bool },
    HostPath(String),
}

impl Location {
    /// The volume's name, or the path. No volume's name starts with `/`.
    pub fn key(&self) -> &String {
        match self {
            Self::Volume { name: key, .. } | Self::HostPath(key) => key,
        }
    }

    pub fn is_in_engine(&self) -> bool {
        matches!(self, Self::Volume { in_engine: true, .. })
    }
}

/// What makes a [move](super::VolumeMove) a restore: its data comes from the repository.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Restore {
    pub items: Vec<RestoreItem>,
    /// The node that has the data now, if it is another than the destination.
    pub replacing: Option<NodeId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RestoreItem {
    pub backup: Backup,
    pub destination: Location,
    /// No node may have this volume yet.
    pub is_new: bool,
    /// The name or path under which the replaced files are kept.
    pub set_aside_as: String,
}

pub fn backup_target(catalog: &Catalog) -> Result<&Arc<BackupTarget>> {
    catalog.backups.target.as_ref().ok_or_else(|| {
        let advice = "set one with `meshnode backup-target set URL --password-file FILE`";
        Rejection::Refused(format!("the mesh has no backup target; {advice}"))
    })
}

/// The nodes whose volume or host path `key` is awaited. `key` may have placeholders for a node. No
/// task starts without that data, whatever its `reschedule` says, until that is restored or
/// discarded.
pub fn awaited_on<'a>(catalog: &'a Catalog, key: &'a str) -> impl Iterator<Item = NodeId> + 'a {
    let is_known =
        |it: &NodeId| catalog.nodes.contains_key(it) || catalog.former_nodes.contains_key(it);
    let awaited = catalog.backups.awaited.iter().filter(move |(it, _)| may_be_equal(it, key));
    awaited.map(|(_, node)| *node).filter(is_known)
}

pub fn awaits_restore(catalog: &Catalog, key: &str) -> bool {
    awaited_on(catalog, key).next().is_some()
}

/// Whether some data of `node` is awaited.
pub fn is_awaited(catalog: &Catalog, node: NodeId) -> bool {
    catalog.backups.awaited.iter().any(|(_, it)| *it == node)
}

/// Whether `template` mounts the host path `path` or a part of it, or can write to it from above.
pub fn mounts_host_path(template: &Template, path: &str) -> bool {
    template.mounts.iter().filter(|it| !it.shared).any(|mount| match &mount.source {
        MountSource::Bind { path: source, .. } => {
            Path::new(source).starts_with(path)
                || !mount.read_only && Path::new(path).starts_with(source)
        }
        _ => false,
    })
}
