//! `webhook`.

use anyhow::Result;
use mesh_api::{
    SetWebhook, WebhookSecret, WebhookView,
    client::{Client, Method, escape},
};
use mesh_core::{model::AlertKind, text};

use crate::output::{self, say, show, table};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Add or replace a webhook, and print the secret that signs its messages
    Add {
        name: String,
        url: String,
        /// The alerts to send: rollback, rollout-failed, node-lost, crash-loop, job-failed or
        /// certificate-failed [default: all]
        #[arg(long = "on", value_name = "KIND", value_delimiter = ',')]
        events: Vec<AlertKind>,
    },
    /// List webhooks, with their undelivered messages
    Ls,
    /// Send a test message, and report the result
    Test { name: String },
    /// Remove a webhook
    Rm { name: String },
}

pub async fn run(client: &Client, command: Command) -> Result<()> {
    match command {
        Command::Add { name, url, events } => {
            let added: WebhookSecret = client
                .post(&format!("webhooks/{}", escape(&name)), &SetWebhook { url, events })
                .await?;
            added.warnings.iter().for_each(output::warn);
            show(&added, |it| say(&it.secret));
        }
        Command::Ls => {
            let row = |it: &WebhookView| {
                [
                    it.name.clone(),
                    it.origin.clone(),
                    text::list(&it.events),
                    it.queued.to_string(),
                    it.dropped.to_string(),
                    it.failure.clone().unwrap_or_default(),
                ]
            };
            let all: Vec<WebhookView> = client.get("webhooks").await?;
            show(&all, |all| {
                table(
                    ["NAME", "DESTINATION", "ALERTS", "QUEUED", "DROPPED", "FAILURE"],
                    all.iter().map(row),
                )
            });
        }
        Command::Test { name } => {
            client
                .send(Method::POST, &format!("webhooks/{}/test", escape(&name)), Vec::new())
                .await?;
            say(format_args!("webhook {name} accepted the test message"));
        }
        Command::Rm { name } => {
            client.send(Method::DELETE, &format!("webhooks/{}", escape(&name)), Vec::new()).await?;
            say(format_args!("removed webhook {name}"));
        }
    }
    Ok(())
}
