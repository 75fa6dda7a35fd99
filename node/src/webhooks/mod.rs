//! The webhook sender. On the leader, it sends each webhook its alerts in order, independently.

pub mod heartbeat;
mod message;
pub mod resolution;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::Context;
use futures::{StreamExt, stream::FuturesUnordered};
use http::{StatusCode, Uri};
use mesh_core::{
    catalog::{Command, Webhook, WebhookCommand},
    ids::RequestId,
};
use mesh_os::clock;
pub use message::secret;
use message::{Format, Message};
use tokio::time::{sleep, timeout};

use crate::{
    catalog::{Replica, write_deadline},
    http_client,
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

#[derive(Debug, thiserror::Error)]
#[error("{why}")]
pub struct Undelivered {
    why: String,
    /// The receiver rejects this particular message, so retrying is useless.
    is_final: bool,
    retry_after: Duration,
}

/// The part of a webhook's URL that is not secret.
pub fn origin(url: &str) -> Option<String> {
    let uri: Uri = url.parse().ok()?;
    let (scheme, authority) = (uri.scheme_str()?, uri.authority()?);
    (["http", "https"].contains(&scheme) && !authority.as_str().contains('@'))
        .then(|| format!("{scheme}://{authority}"))
}

pub async fn send_trial(webhook: &Webhook) -> Result<(), Undelivered> {
    let (id, text) = (RequestId(rand::random()), "this is a test message".into());
    send(webhook, Message::new(id, clock::wall(), "test", text)).await
}

async fn send(webhook: &Webhook, message: Message<'_>) -> Result<(), Undelivered> {
    let client = http_client::Client::default();
    let post = async |format| client.send(message.request(webhook, format, clock::wall())?).await;
    let sending = async {
        match post(Format::Standard).await? {
            // Nothing in a URL says that it is Mattermost's.
            refusal if refusal.status() == StatusCode::BAD_REQUEST => {
                post(Format::Mattermost).await
            }
            response => Ok(response),
        }
    };
    let response =
        timeout(REQUEST_TIMEOUT, sending).await.context("the receiver does not answer").flatten();
    let response = response.map_err(|error| Undelivered {
        why: format!("{error:#}"),
        is_final: false,
        retry_after: Duration::ZERO,
    })?;
    match response.status() {
        status if status.is_success() => Ok(()),
        status => Err(Undelivered {
            why: format!("the receiver answered {status}"),
            is_final: matches!(
                status,
                StatusCode::BAD_REQUEST
                    | StatusCode::PAYLOAD_TOO_LARGE
                    | StatusCode::UNPROCESSABLE_ENTITY
            ),
            retry_after: http_client::retry_after(response.headers()).unwrap_or_default(),
        }),
    }
}

pub async fn keep_sending(replica: Arc<Replica>) {
    let (mut catalogs, mut busy, mut senders) =
        (replica.subscribe(), BTreeSet::new(), FuturesUnordered::new());
    loop {
        let catalog = replica.catalog();
        let due = catalog.webhooks.by_name.iter().filter(|(_, it)| !it.queue.is_empty());
        let due = Vec::from_iter(due.map(|(name, _)| name.clone()));
        // A node can become leader without any change to the catalog.
        let needs_timer = !due.is_empty();
        for name in
            due.into_iter().filter(|name| replica.leads_a_quorum() && busy.insert(name.clone()))
        {
            senders.push(empty_queue(&replica, name));
        }
        drop(catalog);
        tokio::select! {
            Some(name) = senders.next() => drop(busy.remove(&name)),
            Ok(()) = catalogs.changed() => {}
            () = sleep(FIRST_PAUSE), if needs_timer => {}
            else => return,
        }
    }
}

/// Sends until the queue is empty or this node no longer leads. Returns `name`.
async fn empty_queue(replica: &Replica, name: String) -> String {
    let mut pause = FIRST_PAUSE;
    while let Ok(catalog) = replica.fresh(write_deadline()).await
        && replica.leads_a_quorum()
        && let Some(webhook) = catalog.webhooks.by_name.get(&name)
        && let Some(alert) = webhook.queue.front()
    {
        let record =
            async |command| _ = replica.write(Command::Webhook(name.clone(), command)).await;
        match send(webhook, Message::from(&**alert)).await {
            Ok(()) => {
                record(WebhookCommand::Delivered(alert.id)).await;
                pause = FIRST_PAUSE;
            }
            Err(Undelivered { why, is_final: true, .. }) => {
                record(WebhookCommand::Failed(why, Some(alert.id))).await
            }
            Err(Undelivered { why, retry_after, .. }) => {
                if webhook.failure.as_ref() != Some(&why) {
                    record(WebhookCommand::Failed(why, None)).await;
                }
                let mut catalogs = replica.subscribe();
                let is_replaced = catalogs.wait_for(|it| {
                    it.catalog.webhooks.by_name.get(&name).is_none_or(|it| it.key != webhook.key)
                });
                let _ = timeout(pause.max(retry_after).min(LONGEST_PAUSE), is_replaced).await;
                pause = (pause * 2).min(LONGEST_PAUSE);
            }
        }
    }
    name
}
