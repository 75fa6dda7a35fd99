//! `fact`.

use std::time::Duration;

use anyhow::Result;
use mesh_api::{
    FactView, SetFact,
    client::{Client, Method, escape},
};
use mesh_core::time::millis;

use crate::{
    flags,
    output::{Column, or_dash, show_table},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Set a fact, and have the policies that are waiting asked again
    Set {
        key: String,
        #[arg(allow_negative_numbers = true)]
        value: String,
        /// Set it for this project only
        #[arg(short, long)]
        project: Option<String>,
        /// Remove it after this long, such as 2h
        #[arg(long, value_name = "DURATION", value_parser = flags::duration)]
        expires: Option<Duration>,
    },
    /// List facts
    Ls {
        /// List only those that this project's policies get
        #[arg(short, long)]
        project: Option<String>,
    },
    /// Remove a fact
    Rm {
        key: String,
        /// Remove this project's fact, and not the mesh's
        #[arg(short, long)]
        project: Option<String>,
    },
}

pub async fn run(client: &Client, command: Command) -> Result<()> {
    match command {
        Command::Set { key, value, project, expires } => {
            let request = SetFact { value, project, expires_in_ms: expires.map(millis) };
            client.change(&format!("facts/{}", escape(&key)), &request).await.map(drop)
        }
        Command::Ls { project } => {
            let columns: [Column<FactView>; _] = [
                ("KEY", |it| it.name.clone()),
                ("VALUE", |it| it.value.clone()),
                ("PROJECT", |it| or_dash(it.project.as_ref())),
                ("EXPIRES", |it| or_dash(it.expires_at)),
                ("SET", |it| it.set_at.to_string()),
                ("BY", |it| or_dash(it.actor.as_ref())),
            ];
            let mut facts: Vec<FactView> = client.get("facts").await?;
            facts.retain(|it| project.is_none() || it.project.is_none() || it.project == project);
            show_table(&facts, columns);
            Ok(())
        }
        Command::Rm { key, project } => {
            let scope = project.map(|it| format!("?project={}", escape(&it))).unwrap_or_default();
            let path = format!("facts/{}{scope}", escape(&key));
            client.send(Method::DELETE, &path, Vec::new()).await.map(drop)
        }
    }
}
