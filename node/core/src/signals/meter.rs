//! What one gateway has counted of one service's tasks.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use super::counts::{Attempt, Traffic};
use crate::{
    ids::{RevisionNo, TaskId},
    time::Timestamp,
};

/// A task's counts are dropped after this long without a request.
const IDLE: Duration = Duration::from_secs(60);
const REVISIONS: usize = 8;
/// A revision's recent requests are two batches of at least this many, and this long. With more, an
/// outage that has just begun would be lost among them.
const BATCH: (u64, Duration) = (250, Duration::from_secs(1));

#[derive(Default)]
pub struct Meter {
    /// Each with the time of its last request.
    tasks: BTreeMap<TaskId, (TaskCounts, Timestamp)>,
    revisions: BTreeMap<RevisionNo, Recent>,
    swept_at: Timestamp,
}

#[derive(Default)]
struct Recent {
    previous: Traffic,
    current: Traffic,
    current_since: Timestamp,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counts {
    pub tasks: BTreeMap<TaskId, TaskCounts>,
    /// Each revision's last few hundred requests, however long ago those were.
    pub recent: BTreeMap<RevisionNo, Traffic>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskCounts {
    pub revision: RevisionNo,
    /// By the gateway's clock. It tells counts that began anew from those that went on.
    pub since: Timestamp,
    pub traffic: Traffic,
}

impl Meter {
    pub fn record(&mut self, task: TaskId, revision: RevisionNo, attempt: Attempt, now: Timestamp) {
        if now.since(self.swept_at) > IDLE {
            self.sweep(now);
        }
        let first = || (TaskCounts { revision, since: now, traffic: Traffic::default() }, now);
        let (counts, last) = self.tasks.entry(task).or_insert_with(first);
        counts.traffic.record(attempt);
        *last = now;
        let recent = self.revisions.entry(revision).or_default();
        if recent.current.requests == 0
            || recent.current.requests >= BATCH.0 && now.since(recent.current_since) >= BATCH.1
        {
            (recent.previous, recent.current_since) = (std::mem::take(&mut recent.current), now);
        }
        recent.current.record(attempt);
    }

    fn sweep(&mut self, now: Timestamp) {
        self.swept_at = now;
        self.tasks.retain(|_, (_, last)| now.since(*last) < IDLE);
        let mut by_age: Vec<_> =
            self.revisions.iter().map(|(number, it)| (it.current_since, *number)).collect();
        by_age.sort_unstable();
        by_age
            .iter()
            .rev()
            .skip(REVISIONS)
            .for_each(|(_, number)| _ = self.revisions.remove(number));
    }

    pub fn counts(&self) -> Counts {
        Counts {
            tasks: self.tasks.iter().map(|(task, (counts, _))| (*task, counts.clone())).collect(),
            recent: self
                .revisions
                .iter()
                .map(|(number, it)| (*number, Traffic::sum([&it.previous, &it.current])))
                .collect(),
        }
    }
}
