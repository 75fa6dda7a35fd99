//! Webhooks, each with the alerts that it has yet to take.
//!
//! An alert is queued by the write that causes it, and leaves the queue once it has been delivered. So
//! whichever node leads sends it at least once.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use super::{Rejection, Write};
use crate::{
    ids::{RequestId, ServiceName, check_name, mix},
    model::{AlertKind, Course, EventKind, History, Phase, Service},
    text,
    time::Timestamp,
};

const MAX_WEBHOOKS: usize = 16;
const MAX_URL_BYTES: usize = 2048;
/// Beyond this, the oldest is dropped.
const MAX_QUEUED: usize = 256;
const MESSAGE_BYTES: usize = 1024;
/// A crash loop or a failing certificate is told of once in this time.
const REPEAT_AFTER: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Webhooks {
    #[serde(deserialize_with = "crate::codec::collected")]
    pub by_name: OrdMap<String, Webhook>,
    /// When each lasting trouble was last told of.
    #[serde(deserialize_with = "crate::codec::collected")]
    told: OrdMap<(AlertKind, String), Timestamp>,
    raised: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Webhook {
    /// It may well hold a token.
    pub url: String,
    pub key: Vec<u8>,
    pub kinds: BTreeSet<AlertKind>,
    pub queue: History<Arc<Alert>>,
    /// How many alerts it never got.
    pub dropped: u64,
    /// Of the last attempt.
    pub failure: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Alert {
    pub id: RequestId,
    pub at: Timestamp,
    pub kind: AlertKind,
    pub service: Option<ServiceName>,
    pub message: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum WebhookCommand {
    Set {
        url: String,
        key: Vec<u8>,
        kinds: BTreeSet<AlertKind>,
    },
    Remove,
    Delivered(RequestId),
    /// With an alert's id, that one is given up.
    Failed(String, Option<RequestId>),
}

impl Write {
    pub(super) fn change_webhook(
        &mut self,
        name: &str,
        command: &WebhookCommand,
    ) -> Result<(), Rejection> {
        let all = &mut self.catalog.webhooks.by_name;
        if let WebhookCommand::Set { url, .. } = command {
            check_name("webhook", name).map_err(Rejection::Invalid)?;
            if url.len() > MAX_URL_BYTES || !all.contains_key(name) && all.len() >= MAX_WEBHOOKS {
                return Err(Rejection::Refused(format!(
                    "the mesh takes up to {MAX_WEBHOOKS} webhooks, each with a URL of up to {MAX_URL_BYTES} bytes"
                )));
            }
            all.entry(name.into()).or_default();
        }
        let webhook = all.get_mut(name).ok_or_else(|| no_webhook(name))?;
        let news = match command {
            WebhookCommand::Set { url, key, kinds } => {
                (webhook.url, webhook.key, webhook.kinds, webhook.failure) =
                    (url.clone(), key.clone(), kinds.clone(), None);
                Some("was set".into())
            }
            WebhookCommand::Remove => all.remove(name).map(|_| "was removed".into()),
            WebhookCommand::Delivered(id) => {
                webhook.take(*id);
                webhook.failure.take().map(|_| "works again".into())
            }
            WebhookCommand::Failed(why, given_up) => {
                webhook.dropped += u64::from(given_up.is_some_and(|id| webhook.take(id)));
                webhook
                    .failure
                    .replace(text::clip(why, MESSAGE_BYTES))
                    .is_none()
                    .then(|| format!("fails: {why}"))
            }
        };
        news.into_iter().for_each(|news: String| {
            self.event(EventKind::Mesh, None, format!("webhook {name} {news}"))
        });
        Ok(())
    }

    pub(super) fn alert(&mut self, kind: AlertKind, service: Option<&ServiceName>, message: &str) {
        let webhooks = &mut *self.catalog.webhooks;
        let names = webhooks
            .by_name
            .iter()
            .filter(|(_, it)| it.kinds.contains(&kind))
            .map(|(name, _)| name.clone());
        let names: Vec<_> = names.collect();
        webhooks.raised += u64::from(!names.is_empty());
        let id = RequestId(mix(&[self.request.0, webhooks.raised]));
        let alert = Arc::new(Alert {
            id,
            at: self.now,
            kind,
            service: service.cloned(),
            message: text::clip(message, MESSAGE_BYTES),
        });
        for name in names {
            let webhook = &mut webhooks.by_name[&name];
            webhook.queue.push_back(alert.clone());
            if webhook.queue.len() > MAX_QUEUED {
                webhook.queue.pop_front();
                webhook.dropped += 1;
            }
        }
    }

    /// For a trouble of `subject` that goes on.
    pub(super) fn alert_once(
        &mut self,
        kind: AlertKind,
        subject: &str,
        service: Option<&ServiceName>,
        message: &str,
    ) {
        let (webhooks, now) = (&mut *self.catalog.webhooks, self.now);
        let is_recent = |at: &Timestamp| now.since(*at) < REPEAT_AFTER;
        let key = (kind, subject.to_owned());
        if webhooks.by_name.values().any(|it| it.kinds.contains(&kind))
            && !webhooks.told.get(&key).is_some_and(is_recent)
        {
            webhooks.told = webhooks
                .told
                .clone()
                .into_iter()
                .filter(|(_, at)| is_recent(at))
                .chain([(key, now)])
                .collect();
            self.alert(kind, service, message);
        }
    }

    pub(super) fn alert_of_rollout(&mut self, old: &Service, new: &Service) {
        let (was, is) = (&old.rollout, &new.rollout);
        let reason = is.reason.as_deref().unwrap_or_default();
        if is.course == Course::Rollback && was.course != Course::Rollback {
            self.alert(
                AlertKind::Rollback,
                Some(&new.name),
                &format!("revision {} is rolled back: {reason}", is.submitted),
            );
        } else if was.is_active() && matches!(is.phase, Phase::Aborted | Phase::Unstable) {
            self.alert(
                AlertKind::RolloutFailed,
                Some(&new.name),
                &format!("the rollout of revision {} ended as {}: {reason}", is.target, is.state()),
            );
        }
    }
}

impl Webhook {
    /// Whether it was still queued.
    fn take(&mut self, id: RequestId) -> bool {
        self.queue.iter().position(|it| it.id == id).map(|at| self.queue.remove(at)).is_some()
    }
}

pub fn no_webhook(name: &str) -> Rejection {
    Rejection::NotFound(format!(
        "there is no webhook `{name}`; `meshnode webhook ls` lists those there are"
    ))
}
