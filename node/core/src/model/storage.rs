//! The files and the data that a task is given.

use std::{collections::BTreeMap, ops::Deref};

use internment::ArcIntern;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Node;
use crate::{ids::SlotNo, words::words};

/// Per config or secret. Contents are embedded in the revision, which every node holds in memory.
pub const MAX_FILE_BYTES: usize = 500 << 10;

/// Interned: equal contents are held in memory once, however many revisions have them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct SharedBytes(ArcIntern<Vec<u8>>);

impl From<Vec<u8>> for SharedBytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self(ArcIntern::new(bytes))
    }
}

impl Deref for SharedBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

/// A config, a secret or a small mounted file, with its content.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct File {
    /// A path in the container, or for a process, relative to the task's directory.
    pub target: String,
    #[schemars(with = "Vec<u8>")]
    pub content: SharedBytes,
    /// The catalog fills in the content, from `secret set` or `config set`.
    pub stored: Option<(ContentKind, String)>,
    pub mode: u32,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub writable: bool,
    /// Swarm's templates in it are filled in for each task.
    pub is_template: bool,
}

words! {
    ContentKind {
        Secret = "secret",
        Config = "config",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Mount {
    pub source: MountSource,
    /// Like [`File::target`]. For a process it may also equal a bind mount's source path.
    pub target: String,
    pub read_only: bool,
    /// Every node sees the same data here.
    pub shared: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum MountSource {
    Volume(NamedVolume),
    Bind {
        path: String,
        propagation: Option<String>,
        /// SELinux's `z` or `Z`.
        relabel: Option<String>,
    },
    /// A small directory embedded in the revision. The files' targets are relative to it.
    Copy(Vec<File>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NamedVolume {
    /// It may hold [`Self::SLOT`], [`Self::REPLICA`], [`Self::NODE_ID`] and [`Self::NODE_NAME`].
    pub name: String,
    /// It must exist already.
    pub external: bool,
    pub driver: Option<String>,
    pub driver_options: BTreeMap<String, String>,
    pub labels: BTreeMap<String, String>,
    pub no_copy: bool,
    pub subpath: Option<String>,
}

impl NamedVolume {
    pub const SLOT: &str = "{{.Task.Slot}}";
    /// Nothing in the first slot, which so keeps its volume when replication is added or removed.
    /// `.2` in the second, and so on.
    pub const REPLICA: &str = "{{.Replica}}";
    pub const NODE_ID: &str = "{{.Node.ID}}";
    pub const NODE_NAME: &str = "{{.Node.Hostname}}";

    pub fn name_at(&self, slot: SlotNo, node: &Node) -> String {
        self.name_for(&slot.to_string(), &node.first_id().to_string(), node.name())
    }

    /// Its name in `slot`, with the placeholders for a node left in.
    pub fn name_in(&self, slot: SlotNo) -> String {
        self.with_slot(&slot.to_string())
    }

    pub fn name_for(&self, slot: &str, node_id: &str, node_name: &str) -> String {
        self.with_slot(slot).replace(Self::NODE_ID, node_id).replace(Self::NODE_NAME, node_name)
    }

    fn with_slot(&self, slot: &str) -> String {
        let suffix = if slot == "1" { String::new() } else { format!(".{slot}") };
        self.name.replace(Self::SLOT, slot).replace(Self::REPLICA, &suffix)
    }

    /// Whether each slot has its own, on whichever node it runs.
    pub fn is_per_slot(&self) -> bool {
        !self.is_fixed() && !self.name_in(1).contains("{{")
    }

    /// Whether the volume may be something other than a plain local directory.
    pub fn has_driver(&self) -> bool {
        !self.driver_options.is_empty() || self.driver.as_deref().is_some_and(|it| it != "local")
    }

    /// Whether the name is the same for every task.
    pub fn is_fixed(&self) -> bool {
        !self.name.contains("{{")
    }
}

pub fn check_volume_name(name: &str) -> Result<(), String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    if name.len() <= 255
        && name.chars().all(allowed)
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
    {
        return Ok(());
    }
    Err(format!(
        "{name:?} is not a valid volume name: use up to 255 letters, digits, `_`, `.` or `-`, and \
         start with a letter or digit"
    ))
}

/// Checks that `path` stays inside a task's directory.
pub fn check_inner_path(path: &str) -> Result<(), String> {
    if path.split('/').any(|part| ["", ".", ".."].contains(&part)) {
        return Err(format!("`{path}` is not a plain path inside the task's directory"));
    }
    Ok(())
}
