//! Request and response bodies for backups and restores.

use std::collections::BTreeMap;

use mesh_core::{
    catalog::{MoveState, Submission},
    ids::Index,
    time::Timestamp,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::json::json;

json! {
    SetBackupTarget {
        /// A restic repository.
        url: String,
        password: String,
        /// The storage's variables, such as `AWS_ACCESS_KEY_ID`.
        #[serde(default)]
        environment: BTreeMap<String, String>,
        /// A cron expression. By default, 03:00 in the mesh's time zone.
        schedule: Option<String>,
    }
    BackupTargetSet {
        target: Option<BackupTargetView>,
        /// The repository did not exist before.
        created: bool,
        warnings: Vec<String>,
    }
    BackupTargetView {
        /// Without any password that it contains.
        url: String,
        schedule: String,
        /// The names of the storage's variables.
        variables: Vec<String>,
        /// The mesh's id, which is the host of its snapshots in restic.
        mesh: String,
        next_backup_at: Option<Timestamp>,
        catalog_backup_at: Option<Timestamp>,
        /// With the backups of the catalog.
        problems: Vec<String>,
    }
    BackupView {
        /// Empty for the catalog.
        volume: String,
        /// restic's id of the snapshot. A backup that has just been taken may have only its start.
        id: String,
        /// The instant that it shows.
        at: Timestamp,
        /// The total length of its files, before compression and deduplication.
        bytes: u64,
        files: u64,
        node: String,
        verified_at: Option<Timestamp>,
    }
    #[derive(Default)]
    VolumeBackupView {
        /// False with `x-mesh.backup: false`.
        enabled: bool,
        /// Without a backup target, nothing is backed up.
        has_target: bool,
        next_at: Option<Timestamp>,
        /// When one of its backups last passed verification.
        verified_at: Option<Timestamp>,
        problems: Vec<String>,
    }
    BackUp {
        #[serde(default)]
        volumes: Vec<String>,
        #[serde(default)]
        all: bool,
        /// Accept a volume that has no files, though its last backup had some.
        #[serde(default)]
        allow_empty: bool,
    }
    /// It has one of `step`, `backup` and `error`. The last two end a volume's lines.
    #[derive(Default)]
    BackupLine {
        /// Absent for the catalog.
        volume: Option<String>,
        node: String,
        step: Option<String>,
        /// The step's bytes. Both are zero if it has no measure.
        done: u64,
        total: u64,
        backup: Option<BackupView>,
        /// How long the volume's tasks were frozen.
        frozen_ms: u64,
        error: Option<String>,
    }
    RestoreVolume {
        /// The start of a backup's id. By default, the newest is restored.
        from: Option<String>,
        /// Restore the newest backup that is no later than this.
        at: Option<Timestamp>,
        /// Create this volume, and leave the original alone.
        #[serde(rename = "as")]
        new_name: Option<String>,
        node: Option<String>,
    }
    RestoreLost {
        node: Option<String>,
    }
    #[derive(Default)]
    Restoring {
        /// The ids of the restores to wait for.
        restores: Vec<Index>,
        services: Vec<Submission>,
        warnings: Vec<String>,
        /// Lost data that is not being restored.
        problems: Vec<String>,
    }
    RestoreView {
        id: Index,
        volumes: Vec<RestoredView>,
        node: String,
        state: MoveState,
        bytes: u64,
        bytes_fetched: u64,
        waiting_for: Option<String>,
        error: Option<String>,
    }
    RestoredView {
        /// A volume's name, or a host path.
        destination: String,
        backup: BackupView,
        /// Where the replaced files are kept, if there were any.
        set_aside_as: Option<String>,
    }
}
