//! `context`.

use std::io::{IsTerminal, Read, stdin};

use anyhow::{Context as _, Result};
use mesh_core::ids::check_name;
use mesh_transport::credential::Secret;

use crate::{
    contexts::{Context, Contexts, LOCAL, access_from_environment, needs_credential},
    exit::invalid,
    output::{self, Column, say, show_table},
    remote::Host,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Save --host under a name, with the credential from MESHNODE_ACCESS or standard input
    Add { name: String },
    /// Choose the context that commands use; `local` is this host's node
    Use { name: String },
    /// List contexts
    Ls,
    /// Remove a context. Its credential is not revoked
    Rm { name: String },
}

#[derive(serde::Serialize)]
struct Listed {
    name: String,
    host: String,
    current: bool,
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
            let listed = all.contexts.into_iter().map(|(name, Context { host, .. })| Listed {
                current: all.current.as_ref() == Some(&name),
                name,
                host,
            });
            let columns: [Column<Listed>; _] = [
                ("NAME", |it| it.name.clone()),
                ("HOST", |it| it.host.clone()),
                ("CURRENT", |it| if it.current { "yes" } else { "" }.into()),
            ];
            show_table(&Vec::from_iter(listed), columns);
            Ok(())
        }
    }
}

fn add(name: String, host: String) -> Result<()> {
    check_name("context", &name).map_err(invalid)?;
    if name == LOCAL {
        return Err(invalid("`local` is reserved for this host's node; choose another name"));
    }
    let mut access = None;
    if needs_credential(&Host::parse_list(&host).map_err(invalid)?) {
        let given = access_from_environment().map_or_else(read_credential, Ok)?;
        access = Some(given.parse::<Secret>().map_err(invalid)?.to_string());
    }
    Contexts::edit(|all| {
        all.contexts.insert(name.clone(), Context { host, access });
        Ok(())
    })?;
    say(format_args!(
        "saved context {name}; switch to it with `meshnode context use {name}`, or pass --context \
         {name}"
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
