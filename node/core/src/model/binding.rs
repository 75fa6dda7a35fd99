//! One service's declared use of another. The provider's record holds it.

use std::{collections::BTreeMap, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    ids::{BindingId, ServiceName},
    time::Timestamp,
    words::words,
};

words! {
    /// The state of the provider that a consumer's rollout waits for.
    Condition {
        Bound = "bound",
        Started = "service_started",
        Healthy = "service_healthy",
        Completed = "service_completed_successfully",
    }
}

/// The commands that a provider runs, in a healthy task, when a consumer is added or removed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct BindCommands {
    pub bind: Option<Vec<String>>,
    pub unbind: Option<Vec<String>>,
    pub timeout: Duration,
}

impl Default for BindCommands {
    fn default() -> Self {
        Self { bind: None, unbind: None, timeout: Duration::from_secs(60) }
    }
}

words! {
    BindingState {
        /// No command has run for it.
        Declared = "declared",
        /// Recorded before `bind` runs, so that `unbind` follows even if the result is lost.
        Binding = "binding",
        Bound = "bound",
        Unbinding = "unbinding",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Binding {
    pub id: BindingId,
    pub consumer: ServiceName,
    pub state: BindingState,
    /// `bind`'s output. It is secret.
    pub environment: BTreeMap<String, String>,
    /// `on-delete` chose to unbind, although the consumer keeps running.
    pub severed: bool,
    /// The last failure of the `bind` or `unbind` command that is due.
    pub setback: Option<Setback>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Setback {
    pub attempts: u32,
    pub error: String,
    pub retry_at: Timestamp,
}

impl Binding {
    pub fn new(id: BindingId, consumer: ServiceName) -> Self {
        Self {
            id,
            consumer,
            state: BindingState::Declared,
            environment: BTreeMap::new(),
            severed: false,
            setback: None,
        }
    }

    /// Whether a command may have run for it, so that there is something to undo.
    pub fn has_effect(&self) -> bool {
        self.state != BindingState::Declared
    }

    pub fn attempts(&self) -> u32 {
        self.setback.as_ref().map_or(0, |setback| setback.attempts)
    }
}
