//! What a file says about backing up a volume, and what is known of one backup.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Schedule;
use crate::{ids::MeshId, text, time::Timestamp};

/// In the mesh's time zone.
pub const DEFAULT_BACKUP_SCHEDULE: &str = "0 3 * * *";
const DEFAULT_FREEZE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_FREEZE_TIMEOUT: Duration = Duration::from_secs(600);

/// The `backup` and `freeze_timeout` under a volume's `x-mesh`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct BackupPolicy {
    pub enabled: bool,
    /// Overrides the backup target's schedule.
    pub schedule: Option<String>,
    pub keep: Retention,
    /// A command that checks a restored copy.
    pub verify: Vec<String>,
    /// The volume may have no files, though it had some at its last backup.
    pub allow_empty: bool,
    /// How long a snapshot may freeze the volume's tasks. It applies to exports too.
    pub freeze_timeout: Duration,
}

impl Default for BackupPolicy {
    fn default() -> Self {
        Self {
            enabled: true,
            schedule: None,
            keep: Retention::STANDARD,
            verify: Vec::new(),
            allow_empty: false,
            freeze_timeout: DEFAULT_FREEZE_TIMEOUT,
        }
    }
}

impl BackupPolicy {
    pub fn check(&self) -> Result<(), String> {
        if self.freeze_timeout.is_zero() || self.freeze_timeout > MAX_FREEZE_TIMEOUT {
            let limit = text::duration(MAX_FREEZE_TIMEOUT);
            return Err(format!("`freeze_timeout` must be above zero, and at most {limit}"));
        }
        if !self.keep.within.as_millis().is_multiple_of(3_600_000) {
            return Err(
                "`within` must be whole hours, such as 48h or 180d; `m` means minutes".into()
            );
        }
        if self.keep == Retention::default() {
            return Err("`keep` would keep no backup; set a count, such as `daily: 7`".into());
        }
        self.schedule.as_deref().map_or(Ok(()), |it| Schedule::new(it).check())
    }
}

/// Which backups to keep, as in `restic forget`. A backup stays if any rule selects it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Retention {
    /// Every backup this close to the newest.
    pub within: Duration,
    pub last: u32,
    pub hourly: u32,
    pub daily: u32,
    pub weekly: u32,
    pub monthly: u32,
    pub yearly: u32,
}

impl Retention {
    pub const STANDARD: Self = Self {
        within: Duration::from_secs(48 * 3600),
        last: 0,
        hourly: 0,
        daily: 7,
        weekly: 4,
        monthly: 6,
        yearly: 0,
    };
}

/// The regular files of a tree, and the sum of their lengths.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FileCount {
    pub files: u64,
    pub bytes: u64,
}

impl std::fmt::Display for FileCount {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} in {}", text::bytes(self.bytes), text::count(self.files as usize, "file"))
    }
}

/// One snapshot in the restic repository.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Backup {
    /// restic's id of the snapshot. Right after a backup, only its start may be known.
    pub id: String,
    pub mesh: MeshId,
    /// The instant that it shows.
    pub at: Timestamp,
    /// The name of the node that took it.
    pub node: String,
    /// Tells a volume from an earlier one of the same name.
    pub series: u64,
    pub size: FileCount,
    pub subject: BackupSubject,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum BackupSubject {
    /// The catalog, with its policy modules and images. `ancestors` are the meshes that this one
    /// was recovered from.
    Catalog { ancestors: Vec<MeshId> },
    Volume {
        name: String,
        in_engine: bool,
        /// Other nodes have data of their own under this name.
        is_per_node: bool,
    },
}

impl Backup {
    pub fn volume(&self) -> Option<&str> {
        match &self.subject {
            BackupSubject::Volume { name, .. } => Some(name),
            BackupSubject::Catalog { .. } => None,
        }
    }

    /// As restic prints it.
    pub fn short_id(&self) -> &str {
        self.id.get(..8).unwrap_or(&self.id)
    }
}
