//! Changing webhooks, and queueing alerts for them.

use std::{sync::Arc, time::Duration};

use super::Write;
use crate::{
    catalog::{Alert, AlertCause, Rejection, Result, Subject, WebhookCommand, refuse, state},
    codec::{Feature, Since},
    ids::{RequestId, ServiceName, check_name, mix},
    model::{AlertKind, CatalogEvent, Message, Phase, Service},
    text,
    time::Timestamp,
};

const MAX_WEBHOOKS: usize = 16;
const MAX_URL_BYTES: usize = 2048;
/// Beyond this many, the oldest alert is dropped.
const MAX_QUEUED: usize = 256;
/// An alert beyond this many is sent, but not followed by its end.
const MAX_UNRESOLVED: usize = 4096;
const FAILURE_BYTES: usize = 1024;
/// A crash loop or a failing certificate raises at most one alert in this time.
const REPEAT_AFTER: Duration = Duration::from_secs(3600);

pub fn change(write: &mut Write, name: &str, command: &WebhookCommand) -> Result<()> {
    let all = &mut write.catalog.webhooks.by_name;
    if let WebhookCommand::Set { url, .. } = command {
        check_name("webhook", name).map_err(Rejection::Invalid)?;
        if url.len() > MAX_URL_BYTES || !all.contains_key(name) && all.len() >= MAX_WEBHOOKS {
            refuse!(
                "the mesh can have up to {MAX_WEBHOOKS} webhooks, each with a URL of up to \
                 {MAX_URL_BYTES} bytes"
            );
        }
        all.entry(name.into()).or_default();
    }
    let webhook = all.get_mut(name).ok_or_else(|| state::no_webhook(name))?;
    let event = match command {
        WebhookCommand::Set { url, key, kinds } => {
            (webhook.url, webhook.key, webhook.kinds, webhook.failure) =
                (url.clone(), key.clone(), kinds.clone(), None);
            Some(CatalogEvent::WebhookSet(name.into()))
        }
        WebhookCommand::Remove => {
            all.remove(name).map(|_| CatalogEvent::WebhookRemoved(name.into()))
        }
        WebhookCommand::Delivered(id) => {
            webhook.take(*id);
            webhook.failure.take().map(|_| CatalogEvent::WebhookRecovered(name.into()))
        }
        WebhookCommand::Failed(why, given_up) => {
            webhook.dropped += u64::from(given_up.is_some_and(|id| webhook.take(id)));
            let is_first = webhook.failure.replace(text::clip(why, FAILURE_BYTES)).is_none();
            is_first.then(|| CatalogEvent::WebhookFailing(name.into(), why.into()))
        }
    };
    if let Some(event) = event {
        write.event(None, event);
    }
    Ok(())
}

pub fn alert(
    write: &mut Write,
    cause: AlertCause,
    about: Option<&ServiceName>,
    event: CatalogEvent,
) {
    raise(write, cause, about, write.message(event));
}

pub fn raise(write: &mut Write, cause: AlertCause, about: Option<&ServiceName>, message: Message) {
    let (id, at, service) = (RequestId::default(), write.now, about.cloned());
    let alert = Alert { id, at, kind: cause.1, service, message, resolves: Since(None) };
    let Some(alert) = enqueue(write, alert).filter(|_| write.catalog.has(Feature::Health)) else {
        return;
    };
    let unresolved = &mut write.catalog.webhooks.unresolved.by_cause;
    if unresolved.len() < MAX_UNRESOLVED {
        unresolved.insert(cause, alert);
    }
}

/// Tells the subscribers of alert `id` that it is over, unless it has been raised again since.
pub fn resolve(write: &mut Write, cause: &AlertCause, id: RequestId) {
    let unresolved = &mut write.catalog.webhooks.unresolved.by_cause;
    let Some(alert) = unresolved.get(cause).filter(|it| it.id == id).cloned() else { return };
    unresolved.remove(cause);
    match &cause.0 {
        Subject::Service(service) => clear_alert(write, cause.1, &service.to_string()),
        Subject::Certificate(host) => clear_alert(write, cause.1, host),
        _ => {}
    }
    let resolves = Since(Some((id, alert.at)));
    enqueue(write, Alert { at: write.now, resolves, ..Alert::clone(&alert) });
}

/// Gives `alert` its id. Returns `None` if no webhook wants it.
fn enqueue(write: &mut Write, alert: Alert) -> Option<Arc<Alert>> {
    let webhooks = &mut *write.catalog.webhooks;
    let subscribed = webhooks.by_name.iter().filter(|(_, it)| it.kinds.contains(&alert.kind));
    let names: Vec<_> = subscribed.map(|(name, _)| name.clone()).collect();
    webhooks.raised += u64::from(!names.is_empty());
    let alert =
        Arc::new(Alert { id: RequestId(mix(&[write.request.0, webhooks.raised])), ..alert });
    for name in &names {
        let webhook = &mut webhooks.by_name[name];
        webhook.queue.push_back(alert.clone());
        if webhook.queue.len() > MAX_QUEUED {
            // A lost node's many services must not push out the alert that names their cause.
            let mut earlier = webhook.queue.iter().take(MAX_QUEUED);
            let oldest =
                earlier.position(|it| it.kind == AlertKind::ServiceDown && it.resolves.is_none());
            webhook.queue.remove(oldest.unwrap_or(0));
            webhook.dropped += 1;
        }
    }
    (!names.is_empty()).then_some(alert)
}

/// For an ongoing problem: alerts at most once in [`REPEAT_AFTER`] for each kind and `name`.
pub fn alert_once(
    write: &mut Write,
    cause: AlertCause,
    name: &str,
    about: Option<&ServiceName>,
    message: Message,
) {
    let (webhooks, now, kind) = (&mut *write.catalog.webhooks, write.now, cause.1);
    let is_recent = |at: &Timestamp| now.since(*at) < REPEAT_AFTER;
    let key = (kind, name.to_owned());
    if webhooks.by_name.values().any(|it| it.kinds.contains(&kind))
        && !webhooks.told.get(&key).is_some_and(is_recent)
    {
        let recent = webhooks.told.clone().into_iter().filter(|(_, at)| is_recent(at));
        webhooks.told = recent.chain([(key, now)]).collect();
        raise(write, cause, about, message);
    }
}

/// The problem of `subject` has ended, so the next one alerts at once.
pub fn clear_alert(write: &mut Write, kind: AlertKind, subject: &str) {
    write.catalog.webhooks.told.remove(&(kind, subject.to_owned()));
}

/// A webhook that was added for all of level 2's alerts gets `kind` too.
pub fn extend_full_subscriptions(write: &mut Write, kind: AlertKind) {
    let all = &mut write.catalog.webhooks.by_name;
    let kinds = || AlertKind::WORDS.iter().map(|(_, it)| it);
    let earlier = || kinds().filter(|it| **it <= AlertKind::CertificateFailed);
    let full = all.iter().filter(|(_, webhook)| earlier().all(|it| webhook.kinds.contains(it)));
    for name in Vec::from_iter(full.map(|(name, _)| name.clone())) {
        all[&name].kinds.insert(kind);
    }
}

pub fn alert_of_rollout(write: &mut Write, old: &Service, new: &Service) {
    let (was, is) = (&old.rollout, &new.rollout);
    let reason = is.reason().unwrap_or_default();
    if is.is_rollback() && !was.is_rollback() {
        let event = CatalogEvent::RolledBack(is.submitted, reason.into());
        alert(write, (Subject::Service(new.id), AlertKind::Rollback), Some(&new.name), event);
    } else if was.is_active() && matches!(is.phase(), Phase::Aborted | Phase::Unstable) {
        let event = CatalogEvent::RolloutFailed(is.target, is.state(), reason.into());
        alert(write, (Subject::Service(new.id), AlertKind::RolloutFailed), Some(&new.name), event);
    }
}
