//! The heartbeat. A mesh without a quorum can send no alert, so an outside monitor notices instead.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::future::join_all;
use mesh_core::{
    catalog::{Catalog, Command, Webhook, WebhookCommand},
    ids::RequestId,
    model::AlertKind,
};
use mesh_os::clock;
use tokio::time::{Instant, sleep};

use super::{message::Message, send};
use crate::catalog::{Replica, write_deadline};

const INTERVAL: Duration = Duration::from_secs(60);
const TICK: Duration = Duration::from_secs(1);

fn monitors(catalog: &Catalog) -> impl Iterator<Item = (&String, &Webhook)> {
    catalog.webhooks.by_name.iter().filter(|(_, it)| it.kinds.contains(&AlertKind::Heartbeat))
}

/// A new leader sends one at once, so an election adds little to the interval.
pub async fn keep_sending(replica: Arc<Replica>) {
    // By each webhook's key, which is new when it is added again.
    let (mut catalogs, mut sent_at) = (replica.subscribe(), BTreeMap::<Vec<u8>, Instant>::new());
    while catalogs.wait_for(|it| monitors(&it.catalog).next().is_some()).await.is_ok()
        && replica.until_leading().await
    {
        sent_at.retain(|_, at| at.elapsed() < INTERVAL);
        // Only a leader that a quorum has just confirmed may say that all is well.
        if monitors(&replica.catalog()).any(|(_, it)| !sent_at.contains_key(&it.key))
            && let Ok(catalog) = replica.fresh(write_deadline()).await
            && replica.leads_a_quorum()
        {
            let due =
                Vec::from_iter(monitors(&catalog).filter(|(_, it)| !sent_at.contains_key(&it.key)));
            sent_at.extend(due.iter().map(|(_, it)| (it.key.clone(), Instant::now())));
            join_all(Vec::from_iter(due.into_iter().map(|(name, it)| beat(&replica, name, it))))
                .await;
        }
        sleep(TICK).await;
    }
}

/// It is never queued or repeated, since a late one would be false.
async fn beat(replica: &Replica, name: &str, webhook: &Webhook) {
    let (id, text) = (RequestId(rand::random()), "the mesh has a quorum".into());
    let kind = AlertKind::Heartbeat.word();
    let sent = send(webhook, Message::new(id, clock::wall(), kind, text)).await;
    let news = match (sent, &webhook.failure) {
        (Ok(()), Some(_)) => WebhookCommand::Delivered(id),
        (Err(error), None) => WebhookCommand::Failed(error.why, None),
        _ => return,
    };
    let _ = replica.write(Command::Webhook(name.into(), news)).await;
}
