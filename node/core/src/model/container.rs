//! The parts of a template that apply only to containers.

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
    /// Timing for the image's own health check, used if the template has none. `None` disables it.
    pub image_check: Option<CheckTiming>,
    pub hostname: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub network_mode: NetworkMode,
    /// The Compose keys that only the engine acts on, each with its part of the engine's JSON for
    /// creating a container. A new key therefore needs no new format level.
    pub options: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Since::is_left_out_of_json")]
    pub sidecar: Since<2, Option<Sidecar>>,
}

/// How a container is tied to other services of its project, named without the project prefix.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Sidecar {
    /// Each task runs beside a task of this service, its *main task*, and ends when that does.
    pub of: String,
    pub shares_network: bool,
    /// Service names, each with a read-only flag.
    pub volumes_from: Vec<(String, bool)>,
    /// The shared network or volumes include the host's. Recording that here makes it count as a
    /// privilege of this template, so no task gets host access without it.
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

/// The fields of a `healthcheck` other than `test`.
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
