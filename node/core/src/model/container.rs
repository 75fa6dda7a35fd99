//! What a container has that a process has not.

use std::{collections::BTreeMap, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Healthcheck, Image};
use crate::{codec::Since, words::words};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Container {
    pub image: Image,
    /// The image's own entrypoint is dropped, even if the template gives none.
    pub replaces_entrypoint: bool,
    /// How to run the image's own health check where the template has none; absent for not at all.
    pub image_check: Option<CheckTiming>,
    pub hostname: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub network_mode: NetworkMode,
    /// The keys that only the engine acts on, each with its part of the engine's JSON for creating
    /// a container. So a new key needs no new format.
    pub options: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Since::is_left_out_of_json")]
    pub sidecar: Since<2, Option<Sidecar>>,
}

/// How a container is tied to other services of its project, which are named without that.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Sidecar {
    /// Each task runs beside one of this service's, its *main task*, and ends with that.
    pub of: String,
    pub shares_network: bool,
    /// Each with whether it is read-only.
    pub volumes_from: Vec<(String, bool)>,
    /// What it shares includes the host's network or files. It is said here so that it counts as this
    /// template's privilege, and no task gets them without.
    pub reaches_host: bool,
}

words! {
    #[derive(Default)]
    NetworkMode {
        #[default]
        Networks = "bridge",
        Host = "host",
        None = "none",
    }
}

/// What a `healthcheck` says besides its `test`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CheckTiming {
    pub interval: Option<Duration>,
    pub timeout: Option<Duration>,
    pub retries: Option<u32>,
    pub start_period: Option<Duration>,
    pub start_interval: Option<Duration>,
}

impl CheckTiming {
    /// As in Docker, a zero leaves the value as it is.
    pub fn applied_to(&self, check: Healthcheck) -> Healthcheck {
        let or = |given: Option<Duration>, kept| {
            given.filter(|it| *it >= Duration::from_millis(1)).unwrap_or(kept)
        };
        Healthcheck {
            interval: or(self.interval, check.interval),
            timeout: or(self.timeout, check.timeout),
            retries: self.retries.filter(|it| *it > 0).unwrap_or(check.retries),
            start_period: or(self.start_period, check.start_period),
            start_interval: or(self.start_interval, check.start_interval),
            command: check.command,
        }
    }
}
