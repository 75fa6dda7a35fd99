//! `context`: meshes elsewhere, by name.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{ErrorKind, IsTerminal, Read, stdin},
    path::PathBuf,
};

use anyhow::{Context as _, Result};
use mesh_api::FailureKind;
use mesh_core::ids::check_name;
use mesh_os::data_dir::{create_private, write_durably};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::output::{self, say, show, table};
use crate::{credential::Secret, remote::Host};

/// The node on this host.
pub const LOCAL: &str = "local";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Save --host under a name, with the credential from MESHNODE_ACCESS or standard input
    Add { name: String },
    /// Choose the one that commands go to; `local` is this host's node
    Use { name: String },
    /// List them
    Ls,
    /// Forget one. Its credential is not revoked
    Rm { name: String },
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Contexts {
    pub current: Option<String>,
    contexts: BTreeMap<String, Context>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Context {
    pub host: String,
    pub access: Option<String>,
}

fn invalid(why: impl Into<String>) -> anyhow::Error {
    FailureKind::Invalid.because(why).into()
}

impl Context {
    pub fn parse(&self) -> Result<(Vec<Host>, Option<Secret>)> {
        let hosts = Host::parse_list(&self.host).map_err(invalid)?;
        if !needs_credential(&hosts) {
            return Ok((hosts, None));
        }
        // As a refusal, like any other credential that opens nothing.
        let refusal = |why| FailureKind::Refused.because(why);
        let access = self.access.as_ref().ok_or_else(|| {
            refusal(format!("{} takes a credential in MESHNODE_ACCESS; an admin makes one with `meshnode access create`", self.host))
        })?;
        Ok((hosts, Some(access.parse().map_err(refusal)?)))
    }
}

fn needs_credential(hosts: &[Host]) -> bool {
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
        // As under `sudo -u`, which may leave another user's home in place.
        let is_absent =
            |kind| matches!(kind, ErrorKind::NotFound | ErrorKind::NotADirectory) || !path.exists();
        let read = match std::fs::read_to_string(&path) {
            Err(error) if is_absent(error.kind()) => return Ok(Self::default()),
            text => text
                .map_err(anyhow::Error::from)
                .and_then(|it| Ok(serde_json::from_str(it.trim_start_matches('\u{feff}'))?)),
        };
        read.with_context(|| {
            format!("cannot read the contexts in {}; mend or remove that file", path.display())
        })
    }

    pub fn get(&self, name: &str) -> Result<&Context> {
        self.contexts.get(name).ok_or_else(|| {
            invalid(format!(
                "there is no context `{name}`; `meshnode context ls` lists those there are"
            ))
        })
    }

    fn edit(change: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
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

pub fn run(command: Command, host: Option<String>) -> Result<()> {
    match command {
        Command::Add { name } => {
            add(name, host.ok_or_else(|| invalid("give the mesh's address with --host"))?)
        }
        Command::Use { name } => Contexts::edit(|all| {
            all.current =
                (name != LOCAL).then(|| all.get(&name).map(|_| name.clone())).transpose()?;
            Ok(())
        }),
        Command::Rm { name } => Contexts::edit(|all| {
            all.get(&name)?;
            all.contexts.remove(&name);
            if all.current.take_if(|it| *it == name).is_some() {
                output::note("commands now go to this host's node");
            }
            Ok(())
        }),
        Command::Ls => {
            let all = Contexts::load()?;
            let is_current = |name: &String| all.current.as_ref() == Some(name);
            let listed = all.contexts.iter().map(
                |(name, it)| json!({"name": name, "host": it.host, "current": is_current(name)}),
            );
            let rows = all.contexts.iter().map(|(name, it)| {
                [name.clone(), it.host.clone(), if is_current(name) { "yes" } else { "" }.into()]
            });
            show(&Vec::from_iter(listed), |_| table(["NAME", "HOST", "CURRENT"], rows));
            Ok(())
        }
    }
}

fn add(name: String, host: String) -> Result<()> {
    check_name("context", &name).map_err(invalid)?;
    if name == LOCAL {
        return Err(invalid("`local` stands for this host's node; choose another name"));
    }
    let access = match needs_credential(&Host::parse_list(&host).map_err(invalid)?) {
        true => Some(
            access_from_environment()
                .map_or_else(read_credential, Ok)?
                .parse::<Secret>()
                .map_err(invalid)?,
        ),
        false => None,
    };
    Contexts::edit(|all| {
        all.contexts
            .insert(name.clone(), Context { host, access: access.map(|it| it.to_string()) });
        Ok(())
    })?;
    say(format_args!(
        "saved; choose it with `meshnode context use {name}`, or for one command with --context {name}"
    ));
    Ok(())
}

fn read_credential() -> Result<String> {
    if stdin().is_terminal() {
        output::note("Paste the credential, and press Enter:");
        return Ok(console::Term::stderr().read_secure_line()?);
    }
    std::io::read_to_string(stdin().take(4096)).context("cannot read the credential")
}
