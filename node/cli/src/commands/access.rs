//! `access`.

use std::time::Duration;

use anyhow::Result;
use mesh_api::{
    AccessView, CreateAccess, CreatedAccess,
    client::{Client, Method, escape},
};
use mesh_core::{
    model::{AccessRole, Grant},
    text::list,
};

use crate::{
    flags,
    output::{self, Column, or_dash, say, show, show_table},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Create a credential and print it. It cannot be shown again
    Create {
        name: String,
        /// read, deploy or admin
        #[arg(long)]
        role: AccessRole,
        /// Limit the credential to this project, or to a pattern such as 'pr-*' [default: all]
        #[arg(short, long = "project", value_name = "PROJECT", value_delimiter = ',')]
        projects: Vec<String>,
        /// Also allow processes, host-mounts or privileges. Each amounts to root on the hosts
        #[arg(long, value_name = "WHAT", value_delimiter = ',')]
        allow: Vec<Grant>,
        /// Expire after this long, such as 90d [default: never]
        #[arg(long, value_name = "T", value_parser = flags::duration)]
        expires: Option<Duration>,
    },
    /// List credentials
    Ls,
    /// Revoke a credential, and close its connections
    Rm { name: String },
}

pub async fn run(client: &Client, command: Command) -> Result<()> {
    match command {
        Command::Create { name, role, projects, allow, expires } => {
            let request = CreateAccess {
                role,
                projects: projects.into_iter().collect(),
                allow: allow.into_iter().collect(),
                expires_in_seconds: expires.map(|it| it.as_secs_f64().ceil() as u32),
            };
            let created: CreatedAccess =
                client.post(&format!("access/{}", escape(&name)), &request).await?;
            created.warnings.iter().for_each(output::warn);
            show(&created, |it| say(&it.credential));
        }
        Command::Ls => ls(client).await?,
        Command::Rm { name } => {
            client.send(Method::DELETE, &format!("access/{}", escape(&name)), Vec::new()).await?;
            say(format_args!("revoked credential {name}"));
        }
    }
    Ok(())
}

async fn ls(client: &Client) -> Result<()> {
    let columns: [Column<AccessView>; _] = [
        ("NAME", |it| it.name.clone()),
        ("ROLE", |it| it.role.to_string()),
        ("PROJECTS", |it| if it.projects.is_empty() { "(all)".into() } else { list(&it.projects) }),
        ("CREATED", |it| it.created_at.to_string()),
        ("EXPIRES", |it| if it.expired { "expired".into() } else { or_dash(it.expires_at) }),
        ("ALLOWED", |it| list(&it.allow)),
    ];
    client.get("access").await.map(|all: Vec<_>| show_table(&all, columns))
}
