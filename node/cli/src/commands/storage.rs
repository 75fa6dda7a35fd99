//! `secret` and `config`.

use std::{io::Read, path::PathBuf};

use anyhow::Result;
use mesh_api::{
    ContentView,
    client::{Client, Method, escape},
};
use mesh_core::model::{ContentKind, MAX_FILE_BYTES};

use crate::{
    exit::Exit,
    output::{Column, say, show, show_table},
    wait::{WaitOptions, Waiter, Watch},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Store a value, and update the services that use it
    Set {
        name: String,
        /// The file to read the value from [default: standard input]
        file: Option<PathBuf>,
        /// Show which services would be updated, without changing anything
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        wait: WaitOptions,
    },
    /// List the names, without their values
    Ls,
    /// Remove values that no service uses
    Rm {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}

pub async fn run(client: &Client, kind: ContentKind, command: Command) -> Result<Exit> {
    match command {
        Command::Set { name, file, dry_run, wait } => {
            let file = file.filter(|path| path.as_os_str() != "-");
            let bytes = match file {
                Some(path) => mesh_compose::read_bytes(&path, MAX_FILE_BYTES as u64)?,
                None => read_input()?,
            };
            let mut waiter = Waiter::new(&wait)?;
            let path =
                format!("{kind}s/{}{}", escape(&name), if dry_run { "/dry-run" } else { "" });
            let changed = client.changed(client.send(Method::POST, &path, bytes).await?).await?;
            let (store, updating) =
                if dry_run { ("would store", "would update") } else { ("stored", "updating") };
            show(&changed, |_| say(format_args!("{store} {kind} {name}")));
            for it in &changed.services {
                say(format_args!("{}: {updating} to revision {}", it.name, it.revision));
            }
            waiter.detach |= dry_run;
            return waiter.wait(client, changed.services.iter().map(Watch::rollout)).await;
        }
        Command::Ls => {
            let columns: [Column<ContentView>; _] = [
                ("NAME", |it| it.name.clone()),
                ("UPDATED", |it| it.updated_at.to_string()),
                ("USED BY", |it| it.used_by.join(", ")),
                ("OUTDATED IN", |it| it.behind.join(", ")),
            ];
            show_table(&client.get::<Vec<_>>(&format!("{kind}s")).await?, columns);
        }
        Command::Rm { names } => {
            for name in names {
                let path = format!("{kind}s/{}", escape(&name));
                client.send(Method::DELETE, &path, Vec::new()).await?;
                say(format_args!("removed {kind} {name}"));
            }
        }
    }
    Ok(Exit::Done)
}

/// Reads at most one byte over the limit, so that the node can reject a value that is too large.
fn read_input() -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    std::io::stdin().take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes).map(|_| bytes)
}
