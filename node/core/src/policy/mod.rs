//! Questions for policies, and their answers.

mod caution;
mod decision;
mod hooks;
mod questions;

use std::collections::BTreeMap;

pub use caution::most_cautious;
pub use decision::*;
pub use hooks::*;
pub use questions::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    codec::{self, Feature},
    ids::Digest,
};

/// The name of the policy that answers when no other is chosen.
pub const BUILT_IN: &str = "builtin";
/// Settings are in every question, and so in every recorded decision.
pub const MAX_SETTINGS_BYTES: usize = 16 << 10;
/// For a service, and again for the mesh.
pub const MAX_POLICIES_PER_HOOK: usize = 8;
/// The key in `context.extra` that marks the question of [`Topic::Start`].
pub const BEFORE_START: &str = "before_start";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PolicyChoice {
    pub module: Module,
    /// A JSON object, passed to the policy unread.
    pub settings: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Module {
    /// One from `policy add`, or one that ships with meshnode.
    Named(String),
    /// One that a Compose file brought along.
    File { name: String, digest: Digest },
}

impl PolicyChoice {
    pub fn is_named(&self, name: &str) -> bool {
        matches!(&self.module, Module::Named(it) if it == name)
    }
}

impl Module {
    pub fn name(&self) -> &str {
        match self {
            Self::Named(name) | Self::File { name, .. } => name,
        }
    }
}

pub fn labels(map: &BTreeMap<String, String>) -> Vec<Label> {
    map.iter().map(|(key, value)| Label { key: key.clone(), value: value.clone() }).collect()
}

impl Hook {
    /// Whether a policy of the first contract can have this hook.
    pub fn is_of_first_contract(&self) -> bool {
        codec::format_of(self) < Feature::MoreHooks.level()
    }
}
