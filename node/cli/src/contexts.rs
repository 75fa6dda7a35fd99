//! Contexts: the addresses and credentials of remote meshes, saved by name.

use std::{collections::BTreeMap, fs::File, io::ErrorKind, path::PathBuf};

use anyhow::{Context as _, Result};
use mesh_api::FailureKind;
use mesh_os::data_dir::{create_private, write_durably};
use mesh_transport::credential::Secret;
use serde::{Deserialize, Serialize};

use crate::{exit::invalid, remote::Host};

/// The node on this host.
pub const LOCAL: &str = "local";

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Contexts {
    pub current: Option<String>,
    pub contexts: BTreeMap<String, Context>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Context {
    pub host: String,
    pub access: Option<String>,
}

impl Context {
    pub fn parse(&self) -> Result<(Vec<Host>, Option<Secret>)> {
        let hosts = Host::parse_list(&self.host).map_err(invalid)?;
        if !needs_credential(&hosts) {
            return Ok((hosts, None));
        }
        // A missing or malformed credential exits like a rejected one.
        let refusal = |why| FailureKind::Refused.because(why);
        let access = self.access.as_ref().ok_or_else(|| {
            refusal(format!(
"{} needs a credential in MESHNODE_ACCESS; an admin can create one with `meshnode access create`",
self.host))
        })?;
        Ok((hosts, Some(access.parse().map_err(refusal)?)))
    }
}

pub fn needs_credential(hosts: &[Host]) -> bool {
    hosts.iter().any(|it| matches!(it, Host::Node(_)))
}

pub fn access_from_environment() -> Option<String> {
    std::env::var("MESHNODE_ACCESS").ok().filter(|it| !it.trim().is_empty())
}

fn directory() -> Option<PathBuf> {
    let given = std::env::var_os("XDG_CONFIG_HOME").filter(|it| !it.is_empty()).map(PathBuf::from);
    Some(given.or_else(|| Some(std::env::home_dir()?.join(".config")))?.join("meshnode"))
}

impl Contexts {
    pub fn load() -> Result<Self> {
        let Some(path) = directory().map(|it| it.join("contexts.json")) else {
            return Ok(Self::default());
        };
        // `sudo -u` may leave HOME pointing at a directory that this user cannot read.
        let is_absent =
            |kind| matches!(kind, ErrorKind::NotFound | ErrorKind::NotADirectory) || !path.exists();
        let read = match std::fs::read_to_string(&path) {
            Err(error) if is_absent(error.kind()) => return Ok(Self::default()),
            text => text
                .map_err(anyhow::Error::from)
                .and_then(|it| Ok(serde_json::from_str(it.trim_start_matches('\u{feff}'))?)),
        };
        read.with_context(|| {
            format!("cannot read the contexts in {}; fix or remove that file", path.display())
        })
    }

    pub fn get(&self, name: &str) -> Result<&Context> {
        self.contexts.get(name).ok_or_else(|| {
            invalid(format!("there is no context `{name}`; see `meshnode context ls`"))
        })
    }

    pub fn edit(change: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let directory = directory()
            .context("there is no home directory to keep contexts in; set XDG_CONFIG_HOME")?;
        let cannot = || format!("cannot write to {}", directory.display());
        let lock = create_private(&directory)
            .and_then(|()| File::open(&directory))
            .with_context(cannot)?;
        lock.lock().with_context(cannot)?;
        let mut all = Self::load()?;
        change(&mut all)?;
        write_durably(&directory.join("contexts.json"), &serde_json::to_vec_pretty(&all)?)
            .with_context(cannot)
    }
}
