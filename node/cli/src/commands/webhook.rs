//! `webhook`.

use anyhow::Result;
use mesh_api::{
    SetWebhook, WebhookSecret, WebhookView,
    client::{Client, Method, escape},
};
use mesh_core::{model::AlertKind, text};

use crate::output::{self, Column, say, show, show_table};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Add or replace a webhook, and print the secret that signs its messages
    Add {
        name: String,
        url: String,
        /// The alerts to send: service-down, service-degraded, requests-failing, crash-loop,
        /// out-of-memory, unschedulable, schedule-blocked, job-failed, rollback, rollout-failed,
        /// approval-needed, node-lost, node-degraded, disk-full, quorum-lost, certificate-failed,
        /// backup-failed, standby-behind or failover [default: all]. Or heartbeat, for a monitor
        /// that expects a message every minute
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
            let path = format!("webhooks/{}", escape(&name));
            let added: WebhookSecret = client.post(&path, &SetWebhook { url, events }).await?;
            added.warnings.iter().for_each(output::warn);
            show(&added, |it| say(&it.secret));
        }
        Command::Ls => {
            let columns: [Column<WebhookView>; _] = [
                ("NAME", |it| it.name.clone()),
                ("DESTINATION", |it| it.origin.clone()),
                ("ALERTS", |it| describe(&it.events)),
                ("QUEUED", |it| it.queued.to_string()),
                ("DROPPED", |it| it.dropped.to_string()),
                ("FAILURE", |it| it.failure.clone().unwrap_or_default()),
            ];
            show_table(&client.get::<Vec<_>>("webhooks").await?, columns);
        }
        Command::Test { name } => {
            let path = format!("webhooks/{}/test", escape(&name));
            client.send(Method::POST, &path, Vec::new()).await?;
            say(format_args!("webhook {name} accepted the test message"));
        }
        Command::Rm { name } => {
            client.send(Method::DELETE, &format!("webhooks/{}", escape(&name)), Vec::new()).await?;
            say(format_args!("removed webhook {name}"));
        }
    }
    Ok(())
}

fn describe(kinds: &[AlertKind]) -> String {
    let mut alerts = AlertKind::WORDS.iter().filter(|(_, it)| *it != AlertKind::Heartbeat);
    match (alerts.all(|(_, it)| kinds.contains(it)), kinds.contains(&AlertKind::Heartbeat)) {
        (true, false) => "all".into(),
        _ => text::list(kinds),
    }
}
