//! Webhooks, each with its queue of undelivered alerts.
//!
//! An alert is queued by the write that causes it, and leaves the queue once it has been delivered.
//! So whichever node leads sends it at least once.

use std::{collections::BTreeSet, sync::Arc};

use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use super::{Rejection, Subject};
use crate::{
    codec::Since,
    ids::{RequestId, ServiceName},
    model::{AlertKind, History, Message},
    time::Timestamp,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Webhooks {
    #[serde(deserialize_with = "crate::codec::collected")]
    pub by_name: OrdMap<String, Webhook>,
    /// When each ongoing problem last raised an alert.
    #[serde(deserialize_with = "crate::codec::collected")]
    pub(crate) told: OrdMap<(AlertKind, String), Timestamp>,
    pub(crate) raised: u64,
    pub unresolved: Since<3, UnresolvedAlerts>,
}

/// The latest alert of each subject and kind, until another has said that it is over.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct UnresolvedAlerts {
    #[serde(deserialize_with = "crate::codec::collected")]
    pub by_cause: OrdMap<AlertCause, Arc<Alert>>,
}

pub type AlertCause = (Subject, AlertKind);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Webhook {
    /// It may contain a token.
    pub url: String,
    pub key: Vec<u8>,
    pub kinds: BTreeSet<AlertKind>,
    pub queue: History<Arc<Alert>>,
    /// How many alerts it never got.
    pub dropped: u64,
    /// The error of the last attempt.
    pub failure: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Alert {
    pub id: RequestId,
    pub at: Timestamp,
    pub kind: AlertKind,
    pub service: Option<ServiceName>,
    pub message: Message,
    /// Set if this says that an earlier alert is over: its id, and when it was raised.
    pub resolves: Since<3, Option<(RequestId, Timestamp)>>,
}

impl Webhook {
    /// Removes an alert from the queue. Returns whether it was still there.
    pub(crate) fn take(&mut self, id: RequestId) -> bool {
        self.queue.iter().position(|it| it.id == id).map(|at| self.queue.remove(at)).is_some()
    }
}

pub fn no_webhook(name: &str) -> Rejection {
    Rejection::not_found("webhook", name, "webhook ls")
}
