//! What a container has that a process has not.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    time::Duration,
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Healthcheck;
use crate::words::words;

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

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Image {
    /// As the file has it.
    pub name: String,
    pub platform: Option<String>,
    pub pull: PullPolicy,
    pub pin: ImagePin,
}

words! {
    #[derive(Default)]
    PullPolicy {
        /// What the registry has, if it answers.
        #[default]
        Always = "always",
        /// What the nodes have, if any has it.
        Missing = "missing",
        Never = "never",
    }
}

/// The bytes that an image's name stood for when it was deployed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ImagePin {
    #[default]
    Unknown,
    Digest(String),
    /// The ids that it had on the nodes, each of which may have built its own.
    Local(BTreeSet<String>),
}

impl Image {
    /// Its name without a tag or a digest.
    pub fn repository(&self) -> &str {
        let name = self.name.split('@').next().unwrap_or_default();
        name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).map_or(name, |(name, _)| name)
    }

    pub fn registry(&self) -> &str {
        let is_host = |first: &&str| first.contains(['.', ':']) || *first == "localhost";
        self.name.split_once('/').map(|(first, _)| first).filter(is_host).unwrap_or("docker.io")
    }

    /// What to ask an engine for. It always has a tag or a digest: without, a pull takes every tag.
    pub fn reference(&self) -> String {
        match &self.pin {
            ImagePin::Digest(digest) => format!("{}@{digest}", self.repository()),
            _ if self.name == self.repository() => format!("{}:latest", self.name),
            _ => self.name.clone(),
        }
    }

    /// A registry that does not answer today, or is not to be asked again, is no reason for an update.
    pub fn keep_pin_of(&mut self, old: &Self) {
        let is_no_news = match (&self.pin, &old.pin) {
            (ImagePin::Unknown, _) => true,
            (ImagePin::Local(_), ImagePin::Digest(_)) => self.pull == PullPolicy::Always,
            (ImagePin::Digest(_), ImagePin::Digest(_)) => self.pull == PullPolicy::Missing,
            _ => false,
        };
        if is_no_news && self.name == old.name {
            self.pin = old.pin.clone();
        }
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

/// What `docker login` stored for a registry.
#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Login {
    Password { user: String, password: String },
    Token(String),
}

impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Login(..)")
    }
}
