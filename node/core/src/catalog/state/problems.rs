//! The problems that have lasted long enough to raise an alert.
//!
//! Only a problem's start and end are recorded, so that the next supervisor or daemon neither
//! repeats its alert nor forgets to end it.

use std::{collections::BTreeMap, sync::Arc};

use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use super::BackupKey;
use crate::{
    ids::{NodeId, ServiceId, StandbyId},
    model::AlertKind,
    time::Timestamp,
};

/// What a problem or an alert is about.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Subject {
    Service(ServiceId),
    Node(NodeId),
    Project(String),
    Certificate(String),
    Backups(BackupKey),
    Standbys(StandbyId),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Problems(
    #[serde(deserialize_with = "crate::codec::collected")]
    pub(crate)  OrdMap<Subject, Arc<RecordedProblems>>,
);

pub type RecordedProblems = BTreeMap<AlertKind, RecordedProblem>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RecordedProblem {
    pub since: Timestamp,
    /// As it was then.
    pub message: String,
}

impl Problems {
    pub fn of(&self, subject: &Subject) -> &RecordedProblems {
        static NONE: RecordedProblems = BTreeMap::new();
        self.0.get(subject).map_or(&NONE, |it| it)
    }
}
