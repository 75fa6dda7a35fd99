//! `access`.

use std::time::Duration;

use anyhow::Result;
use mesh_api::{
    AccessView, CreateAccess, CreatedAccess,
    client::{Client, Method, escape},
};
use mesh_core::{
    model::{AccessRole, Grant},
    text,
};

use crate::{
    flags,
    output::{self, say, show, table},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Create a credential and print it. It cannot be shown again
    Create {
        name: String,
        /// read, deploy or admin
        #[arg(long)]
        role: AccessRole,
        /// Limit the credential to this project [default: all]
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
        Command::Ls => {
            let row = |it: &AccessView| {
                let projects =
                    if it.projects.is_empty() { "(all)".into() } else { text::list(&it.projects) };
                let expires =
                    if it.expired { "expired".into() } else { output::or_dash(it.expires_at) };
                [
                    it.name.clone(),
                    it.role.to_string(),
                    projects,
                    it.created_at.to_string(),
                    expires,
                    text::list(&it.allow),
                ]
            };
            let all: Vec<AccessView> = client.get("access").await?;
            show(&all, |all| {
                table(
                    ["NAME", "ROLE", "PROJECTS", "CREATED", "EXPIRES", "ALLOWED"],
                    all.iter().map(row),
                )
            });
        }
        Command::Rm { name } => {
            client.send(Method::DELETE, &format!("access/{}", escape(&name)), Vec::new()).await?;
            say(format_args!("revoked credential {name}"));
        }
    }
    Ok(())
}
