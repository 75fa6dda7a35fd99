//! Questions for policies, and their answers.

mod define;
mod hooks;

use std::collections::BTreeMap;

pub use hooks::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{ids::Digest, time::Timestamp};

/// The name of the policy that answers when no other is chosen.
pub const BUILT_IN: &str = "builtin";
/// Settings are in every question, and so in every recorded decision.
pub const MAX_SETTINGS_BYTES: usize = 16 << 10;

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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    pub action: Action,
    pub reason: String,
    /// For `advance`.
    #[serde(default)]
    pub slots: u32,
    /// For `wait` and `hold`.
    #[serde(default)]
    pub seconds: f64,
}

impl Answer {
    pub fn new(action: Action, reason: impl Into<String>) -> Self {
        Self { action, reason: reason.into(), slots: 0, seconds: 0.0 }
    }

    pub fn check(&self, hook: Hook) -> Result<(), String> {
        match self.action {
            action if !hook.actions().contains(&action) => Err(format!(
                "`{action}` is no answer to {hook}, which takes {}",
                crate::text::list(hook.actions())
            )),
            Action::Advance if self.slots == 0 => {
                Err("`advance` needs `slots` of 1 or more".into())
            }
            Action::Wait | Action::Hold if !(self.seconds > 0.0 && self.seconds.is_finite()) => {
                Err(format!("`{}` needs `seconds` above 0", self.action))
            }
            _ => Ok(()),
        }
    }

    /// How long to wait or hold. The floor keeps a policy from spinning the catalog, and the
    /// ceiling has it asked again at least daily.
    pub fn delay(&self) -> std::time::Duration {
        std::time::Duration::try_from_secs_f64(self.seconds.clamp(0.05, 86_400.0))
            .unwrap_or_default()
    }

    /// The JSON form, with only the fields that its action uses.
    pub fn to_json(&self) -> serde_json::Value {
        let mut json = serde_json::json!({"action": self.action, "reason": self.reason});
        match self.action {
            Action::Advance => json["slots"] = self.slots.into(),
            Action::Wait | Action::Hold => json["seconds"] = self.seconds.into(),
            _ => {}
        }
        json
    }
}

/// A question and its answer, as recorded.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Decision {
    pub at: Timestamp,
    pub hook: Hook,
    pub policy: String,
    pub digest: Option<Digest>,
    /// As JSON, just as the policy saw it.
    pub question: String,
    pub answer: Answer,
    /// Why the policy gave no answer, in which case `answer` is the fallback.
    pub error: Option<String>,
    /// What the policy printed.
    pub output: String,
    /// The promise that kept the answer from being followed.
    pub overruled: Option<String>,
}

/// Drops the oldest decisions of one write until their record cannot keep it from being committed.
pub(crate) fn keep_recordable<T>(entries: &mut Vec<T>, decision: fn(&T) -> &Decision) {
    const BYTES_PER_WRITE: usize = 512 << 10;
    let mut size = 0;
    let fits = |entry: &&T| {
        size += crate::codec::size_of(decision(entry));
        size <= BYTES_PER_WRITE
    };
    let kept = entries.iter().rev().take_while(fits).count();
    entries.drain(..entries.len() - kept);
}

impl Decision {
    /// The event for a policy that gave no answer.
    pub fn failure_notice(&self) -> Option<String> {
        let Self { policy, hook, answer, .. } = self;
        let error = self.error.as_ref()?;
        Some(format!(
            "policy {policy} failed at {hook}, so the answer is {}: {error}",
            answer.action
        ))
    }
}
