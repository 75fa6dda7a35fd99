//! Bringing one run of a replicated task to its duty, with one recipe command at a time.
//!
//! Every run starts fenced, and keeps nothing from the run before. So a fence outlasts a restart,
//! and a task leads or follows only on the word of a current catalog.

use std::time::Duration;

use super::duty::{Duty, Next, Order};
use crate::{
    model::{CopyState, Position, RecipeStep, Stage},
    time::Timestamp,
};

/// The position is read often just after a change, and less and less often from then on.
const SHORTEST_GAP: Duration = Duration::from_millis(10);
const LONGEST_GAP: Duration = Duration::from_secs(2);
/// The replicas are the only ones to see a primary stop whose daemon has already gone.
const GAP_WHILE_AWAY: Duration = Duration::from_millis(150);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const MAX_FAILURES: u32 = 3;
/// How long a replica keeps its readers while it is not keeping up. A failover takes less.
const LAG_GRACE: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Replicator {
    /// `None` until it has been read, and after a command has failed.
    pub position: Option<Position>,
    /// The sequence number for which a command last succeeded.
    pub done: Option<u64>,
    /// The command that is running, and the sequence number that it is for.
    running: Option<(RecipeStep, u64)>,
    /// The sequence number as last seen, and when that or the copy's state last changed.
    sequence: u64,
    changed_at: Timestamp,
    finished_at: Timestamp,
    /// The latest command, so that only a repeated one has to wait.
    last: Option<(RecipeStep, u64)>,
    failures: u32,
    /// When it was last seen to be a replica that keeps up, or had no primary to keep up with.
    kept_up_at: Option<Timestamp>,
}

pub(super) enum Due {
    Now(Next),
    At(Timestamp),
    /// A command is running.
    Later,
}

impl Replicator {
    /// Unless it `may_act`, only the position is read.
    pub fn poll(&mut self, duty: &Duty, may_act: bool, now: Timestamp) -> Due {
        let sequence = duty.replication.sequence;
        if std::mem::replace(&mut self.sequence, sequence) != sequence {
            self.changed_at = now;
        }
        if self.running.is_some() {
            return Due::Later;
        }
        let next = self.position.filter(|_| may_act);
        let next = next.map(|it| duty.next(&it, self.done == Some(sequence)));
        let Next::Run(step) = next.unwrap_or(Next::Run(RecipeStep::Position)) else {
            return Due::Now(Next::SetAside);
        };
        let longest = if duty.is_primary_away { GAP_WHILE_AWAY } else { LONGEST_GAP };
        let gap = match step {
            _ if self.failures > 0 && self.position.is_none() => RETRY_PAUSE,
            RecipeStep::Position => self.gap(longest),
            _ if self.last == Some((step, sequence)) => self.gap(longest),
            _ => Duration::ZERO,
        };
        if now < self.finished_at + gap {
            return Due::At(self.finished_at + gap);
        }
        (self.running, self.last) = (Some((step, sequence)), Some((step, sequence)));
        Due::Now(Next::Run(step))
    }

    fn gap(&self, longest: Duration) -> Duration {
        (self.finished_at.since(self.changed_at) / 4).clamp(SHORTEST_GAP, longest)
    }

    /// Takes the position that was read after a command. Returns whether to restart the task.
    pub fn record(&mut self, position: Option<Position>, duty: &Duty, now: Timestamp) -> bool {
        let Some((step, sequence)) = self.running.take() else { return false };
        if position.map(|it| it.state) != self.position.map(|it| it.state) {
            self.changed_at = now;
        }
        // After a failed command the position is read by itself, which proves nothing about it.
        let is_only_read = step == RecipeStep::Position && self.done.is_none();
        match position {
            None => (self.done, self.failures) = (None, self.failures + 1),
            Some(_) if is_only_read => {}
            Some(_) if step == RecipeStep::Position => self.failures = 0,
            Some(_) => (self.done, self.failures) = (Some(sequence), 0),
        }
        (self.position, self.finished_at) = (position, now);
        match (position.map(|it| it.state), duty.order()) {
            (Some(CopyState::Following), _) => self.kept_up_at = Some(now),
            (Some(CopyState::Primary | CopyState::Empty | CopyState::Copying), _) => {
                self.kept_up_at = None;
            }
            (_, Order::Fence) => self.kept_up_at = self.kept_up_at.map(|_| now),
            _ => {}
        }
        self.failures >= MAX_FAILURES
    }

    /// Whether the task is to get connections. `None` while that is not known.
    pub fn is_serving(&self, duty: &Duty, now: Timestamp) -> Option<bool> {
        let must_lead = duty.is_primary && matches!(duty.replication.stage, Stage::Serving { .. });
        let is_serving = match self.position?.state {
            CopyState::Primary => duty.is_primary,
            _ if must_lead => false,
            _ => self.kept_up_at.is_some_and(|at| now < at + LAG_GRACE),
        };
        // A database may work although its recipe has refused it, as for a setting that is unsafe.
        (!is_serving || self.done.is_some()).then_some(is_serving)
    }
}
