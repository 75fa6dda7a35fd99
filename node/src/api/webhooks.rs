//! Webhooks.

use axum::{Json, extract::Path, response::Response};
use mesh_api::{Changed, FailureKind, SetWebhook, WebhookSecret, WebhookView};
use mesh_core::{
    catalog::{Catalog, Command, WebhookCommand, state::no_webhook},
    codec::{self, Feature},
    model::{AccessRole::Admin, AlertKind},
};

use super::{
    Reply,
    caller::Acting,
    openapi::{Body, Route},
    view::Reader,
};
use crate::webhooks;

pub fn routes() -> Vec<Route> {
    vec![
        Route::new(Admin, "GET webhooks", list, "List the webhooks").lists::<WebhookView>(),
        Route::new(
            Admin,
            "POST webhooks/{name}",
            set,
            "Add or replace a webhook, with a new secret",
        )
        .takes(Body::json::<SetWebhook>())
        .gives(Body::json::<WebhookSecret>()),
        Route::new(Admin, "DELETE webhooks/{name}", remove, "Remove a webhook and its queue")
            .changes(),
        Route::new(Admin, "POST webhooks/{name}/test", test, "Send a test message from this node"),
    ]
}

async fn list(reader: Reader) -> Response {
    let view = reader.view().await;
    let all = view.catalog.webhooks.by_name.iter().map(|(name, it)| WebhookView {
        name: name.clone(),
        origin: webhooks::origin(&it.url).unwrap_or_default(),
        events: it.kinds.iter().copied().collect(),
        queued: it.queue.len() as u32,
        dropped: it.dropped,
        failure: it.failure.clone(),
    });
    view.reply(Vec::from_iter(all))
}

async fn set(
    Acting(admission): Acting,
    Path(name): Path<String>,
    Json(SetWebhook { url, events }): Json<SetWebhook>,
) -> Reply<Json<WebhookSecret>> {
    let url = url.trim().to_owned();
    webhooks::origin(&url).ok_or_else(|| {
        FailureKind::Invalid
            .because("the URL must start with https:// or http://, and have no user or password")
    })?;
    let key = rand::random::<[u8; 32]>().to_vec();
    let secret = webhooks::secret(&key);
    let set = |catalog: &Catalog| {
        // Asking for all must not raise the mesh's format. A feature's first use adds its kinds.
        let has_all = catalog.has(Feature::Backups);
        let is_known = |it: &AlertKind| has_all || codec::format_of(it) < Feature::Backups.level();
        let all = AlertKind::WORDS.iter().map(|(_, it)| *it).filter(is_known);
        // A chat would get a message every minute.
        let all = all.filter(|it| *it != AlertKind::Heartbeat);
        let kinds = if events.is_empty() { all.collect() } else { events.into_iter().collect() };
        Ok(Command::Webhook(name, WebhookCommand::Set { url, key, kinds }))
    };
    let Changed { warnings, .. } = admission.write(set).await?;
    Ok(Json(WebhookSecret { secret, warnings }))
}

async fn remove(Acting(admission): Acting, Path(name): Path<String>) -> Reply<Json<Changed>> {
    admission.write(|_| Ok(Command::Webhook(name, WebhookCommand::Remove))).await.map(Json)
}

async fn test(reader: Reader, Path(name): Path<String>) -> Reply<()> {
    let catalog = reader.view().await.catalog;
    let webhook = catalog.webhooks.by_name.get(&name).ok_or_else(|| no_webhook(&name))?;
    webhooks::send_trial(webhook).await.map_err(|why| {
        FailureKind::Internal.because(format!("webhook {name} did not accept the message: {why}"))
    })
}
