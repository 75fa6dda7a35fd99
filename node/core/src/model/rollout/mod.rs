//! The progress of a service towards one revision.

mod stored;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Failure, History, Task};
use crate::{
    codec::Since,
    ids::{Index, RevisionNo, SlotNo, TaskId},
    time::Timestamp,
    words::words,
};

/// How long a rollback waits for a node to confirm that it has taken the traffic off a revision.
const WITHDRAWAL_TIMEOUT: Duration = Duration::from_secs(3);

/// With the agents' reports, this is all that a new supervisor needs to continue.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "stored::Rollout", into = "stored::Rollout")]
pub struct Rollout {
    /// The index of the command that began it.
    pub id: Index,
    /// Who gave that command.
    pub actor: Option<String>,
    pub started_at: Timestamp,
    /// The revision that the command asked for.
    pub submitted: RevisionNo,
    /// The revision that slots are brought to: `submitted`, until that is rolled back.
    pub target: RevisionNo,
    pub course: Course,
    stage: Stage,
    /// Set if it was read with flags that `course` and `stage` cannot say exactly. Until those
    /// change it is written back as it was read, so that all versions agree on the catalog's bytes.
    irregular: Option<Box<stored::Flags>>,
    pub steps: Steps,
    pub judgement: Judgement,
    /// When its last task was replaced, if an `x-mesh.watch` period began then.
    pub replaced_at: Option<Timestamp>,
    pub failed: BTreeSet<SlotNo>,
    /// Whether `on-failure` accepted the failures, so that the revision can still become stable.
    pub is_accepted: bool,
    /// How often `on-failure` has retried each slot.
    pub retries: BTreeMap<SlotNo, u32>,
    /// The latest few failures, for people to read.
    pub incidents: History<Incident>,
    /// How far a first deploy has come, for the services that depend on it.
    pub reached: Milestone,
    /// When it last failed, so that dependents can tell whether that concerns them.
    pub given_up_at: Option<Index>,
    /// The revisions that `judge` did not pass in earlier rollouts, and that still had tasks.
    pub withdrawn: BTreeSet<RevisionNo>,
    /// Whether it is part of an atomic release that may still be rolled back.
    pub is_provisional: bool,
    /// A person has passed it, so its judge can no longer make it wait.
    pub is_promoted: bool,
    /// Who has approved it, in order.
    pub approvals: Vec<String>,
    /// The reason that it had when it was paused, such as that of a rollback.
    reason_before_pause: Option<String>,
}

/// Why the rollout heads for its target. With `runs_nothing`, it goes back to before the service's
/// first release, and so stops every task.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Course {
    /// A first deploy, with no old tasks to protect.
    #[default]
    Initial,
    Update,
    /// A policy or an atomic release turned it back, after `failed_slots` had failed.
    Rollback {
        failed_slots: u32,
        runs_nothing: bool,
    },
    /// A rollback that an operator asked for.
    Undo {
        runs_nothing: bool,
    },
}

/// Only `Rollout`'s methods change it. An optional `reason` is that of an earlier failure, which
/// turned the rollout back or left it unstable.
#[derive(Clone, Debug, PartialEq)]
enum Stage {
    Running { gate: Gate, reason: Option<String> },
    Paused { gate: Gate, reason: String },
    Aborted { gate: Gate, reason: String, cleanup: Cleanup },
    Cancelled { gate: Gate, reason: String, cleanup: Cleanup },
    Unstable { reason: String, cleanup: Cleanup },
    Completed { reason: Option<String>, cleanup: Cleanup },
}

impl Default for Stage {
    fn default() -> Self {
        Self::Running { gate: Gate::Open, reason: None }
    }
}

/// It is closed until the rollout's dependencies are ready.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gate {
    Closed,
    Open,
}

/// Whether the `cleanup` policy has been asked about the old revisions.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cleanup {
    Due,
    Done,
}

/// The name of a rollout's stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    Running,
    Paused,
    Aborted,
    Cancelled,
    /// No rollout has this phase. It keeps the stored numbers of the variants after it.
    Superseded,
    /// It visited every slot, with more failures than `max_failure_ratio` allows.
    Unstable,
    Completed,
}

/// The `judge` policy's verdict so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Judgement {
    #[default]
    Unasked,
    Waiting {
        share: Option<f64>,
    },
    Passed,
    /// A rollback stops no task until every node has taken the traffic off, or until `deadline`.
    Withdrawing {
        deadline: Timestamp,
    },
    Withdrawn,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Steps {
    pub taken: u32,
    /// The slots of the step in progress.
    pub batch: BTreeSet<SlotNo>,
    pub last_finished_at: Option<Timestamp>,
    pub hold_until: Option<Timestamp>,
    /// An operator has resumed the rollout since its last step.
    pub resumed: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Milestone {
    #[default]
    Nothing,
    Started,
    Healthy,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Incident {
    /// Counts the rollout's incidents, so that a client can print each once.
    pub number: u32,
    pub task: TaskId,
    pub slot: SlotNo,
    pub revision: RevisionNo,
    pub node: Option<String>,
    pub failure: Failure,
}

words! {
    /// A rollout's course and phase, as users see them.
    RolloutState {
        Deploying = "deploying",
        Updating = "updating",
        RollingBack = "rolling-back",
        Paused = "paused",
        Aborted = "aborted",
        Cancelled = "cancelled",
        Superseded = "superseded",
        Unstable = "unstable",
        Completed = "completed",
        RolledBack = "rolled-back",
        RollbackFailed = "rollback-failed",
    }
}

impl RolloutState {
    pub fn is_failure(self) -> bool {
        matches!(
            self,
            Self::Aborted
                | Self::Cancelled
                | Self::Unstable
                | Self::RolledBack
                | Self::RollbackFailed
        )
    }
}

/// What is remembered of an earlier rollout.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PastRollout {
    pub id: Index,
    pub revision: RevisionNo,
    pub state: RolloutState,
    pub reason: Option<String>,
    #[serde(default)]
    pub origin: Since<3, Option<RolloutOrigin>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RolloutOrigin {
    pub started_at: Timestamp,
    pub actor: Option<String>,
    /// `rollout undo` began it.
    pub undo: bool,
}

impl Rollout {
    pub fn new(id: Index, target: RevisionNo, course: Course, started_at: Timestamp) -> Self {
        Self { id, started_at, submitted: target, target, course, ..Self::default() }
    }

    pub fn phase(&self) -> Phase {
        match self.stage {
            Stage::Running { .. } => Phase::Running,
            Stage::Paused { .. } => Phase::Paused,
            Stage::Aborted { .. } => Phase::Aborted,
            Stage::Cancelled { .. } => Phase::Cancelled,
            Stage::Unstable { .. } => Phase::Unstable,
            Stage::Completed { .. } => Phase::Completed,
        }
    }

    pub fn state(&self) -> RolloutState {
        match self.stage {
            Stage::Running { .. } if self.goes_back() => RolloutState::RollingBack,
            Stage::Running { .. } if self.course == Course::Initial => RolloutState::Deploying,
            Stage::Running { .. } => RolloutState::Updating,
            Stage::Paused { .. } => RolloutState::Paused,
            Stage::Aborted { .. } | Stage::Unstable { .. } if self.goes_back() => {
                RolloutState::RollbackFailed
            }
            Stage::Aborted { .. } => RolloutState::Aborted,
            Stage::Cancelled { .. } => RolloutState::Cancelled,
            Stage::Unstable { .. } => RolloutState::Unstable,
            Stage::Completed { .. } if self.is_rollback() => RolloutState::RolledBack,
            Stage::Completed { .. } => RolloutState::Completed,
        }
    }

    /// Why it is paused, has failed or was rolled back.
    pub fn reason(&self) -> Option<&str> {
        match &self.stage {
            Stage::Running { reason, .. } | Stage::Completed { reason, .. } => reason.as_deref(),
            Stage::Paused { reason, .. }
            | Stage::Aborted { reason, .. }
            | Stage::Cancelled { reason, .. }
            | Stage::Unstable { reason, .. } => Some(reason),
        }
    }

    /// With the reason that a pause has interrupted.
    pub fn full_reason(&self) -> Option<String> {
        match (&self.stage, &self.reason_before_pause) {
            (Stage::Paused { reason, .. }, Some(earlier)) => {
                Some(format!("{reason}, after this failure: {earlier}"))
            }
            _ => self.reason().map(String::from),
        }
    }

    pub fn summary(&self) -> PastRollout {
        let (reason, origin) = (self.full_reason(), Since(None));
        PastRollout { id: self.id, revision: self.submitted, state: self.state(), reason, origin }
    }

    pub fn origin(&self) -> RolloutOrigin {
        RolloutOrigin {
            started_at: self.started_at,
            actor: self.actor.clone(),
            undo: self.is_undo(),
        }
    }

    pub fn is_active(&self) -> bool {
        matches!(self.stage, Stage::Running { .. } | Stage::Paused { .. })
    }

    /// Whether it visited every slot, successfully or not.
    pub fn went_through(&self) -> bool {
        matches!(self.stage, Stage::Completed { .. } | Stage::Unstable { .. })
    }

    /// Whether it waits for its dependencies, or ended while it did.
    pub fn is_gated(&self) -> bool {
        self.gate() == Gate::Closed
    }

    fn gate(&self) -> Gate {
        match self.stage {
            Stage::Running { gate, .. }
            | Stage::Paused { gate, .. }
            | Stage::Aborted { gate, .. }
            | Stage::Cancelled { gate, .. } => gate,
            Stage::Unstable { .. } | Stage::Completed { .. } => Gate::Open,
        }
    }

    /// Whether it has ended, and the old revisions have been cleaned up since.
    pub fn is_finished(&self) -> bool {
        self.cleanup() == Cleanup::Done
    }

    fn cleanup(&self) -> Cleanup {
        match self.stage {
            Stage::Running { .. } | Stage::Paused { .. } => Cleanup::Due,
            Stage::Aborted { cleanup, .. }
            | Stage::Cancelled { cleanup, .. }
            | Stage::Unstable { cleanup, .. }
            | Stage::Completed { cleanup, .. } => cleanup,
        }
    }

    /// Whether it was turned back. An operator's undo was not.
    pub fn is_rollback(&self) -> bool {
        matches!(self.course, Course::Rollback { .. })
    }

    pub fn is_undo(&self) -> bool {
        matches!(self.course, Course::Undo { .. })
    }

    pub fn goes_back(&self) -> bool {
        self.is_rollback() || self.is_undo()
    }

    pub fn runs_nothing(&self) -> bool {
        use Course::{Rollback, Undo};
        matches!(self.course, Rollback { runs_nothing: true, .. } | Undo { runs_nothing: true })
    }

    pub fn failed_before_rollback(&self) -> u32 {
        if let Course::Rollback { failed_slots, .. } = self.course { failed_slots } else { 0 }
    }

    /// Whether it was rolled back, or ended short of its goal for any reason but a later rollout.
    pub fn has_failed(&self) -> bool {
        self.state().is_failure() || self.is_rollback()
    }

    /// Whether this rollout created `task`, and is still heading for its revision.
    pub fn owns(&self, task: &Task) -> bool {
        task.rollout == Some(self.id) && task.revision == self.target
    }

    pub fn is_withdrawing(&self) -> bool {
        matches!(self.judgement, Judgement::Withdrawing { .. })
    }

    /// Does nothing to a rollout that has ended.
    pub fn set_gate(&mut self, to: Gate) {
        if let Stage::Running { gate, .. } | Stage::Paused { gate, .. } = &mut self.stage {
            *gate = to;
        }
    }

    /// Does nothing to a rollout that is active.
    pub fn set_cleanup(&mut self, to: Cleanup) {
        if let Stage::Aborted { cleanup, .. }
        | Stage::Cancelled { cleanup, .. }
        | Stage::Unstable { cleanup, .. }
        | Stage::Completed { cleanup, .. } = &mut self.stage
        {
            *cleanup = to;
        }
    }

    /// `keeps_reason` needs `Feature::RolloutControl`.
    pub fn pause(&mut self, reason: String, keeps_reason: bool) {
        if let Stage::Running { reason: earlier, .. } = &self.stage {
            self.reason_before_pause = earlier.clone().filter(|_| keeps_reason);
        }
        self.stage = Stage::Paused { gate: self.gate(), reason };
    }

    /// Ends a pause or a hold.
    pub fn resume(&mut self) {
        if let Stage::Paused { gate, .. } = self.stage {
            self.stage = Stage::Running { gate, reason: self.reason_before_pause.take() };
        }
        (self.steps.resumed, self.steps.hold_until) = (true, None);
    }

    pub fn complete(&mut self) {
        let reason = self.reason().map(String::from);
        self.stage = Stage::Completed { reason, cleanup: Cleanup::Due };
    }

    /// For a rollout that went through, and has slots to visit again.
    pub fn reopen(&mut self) {
        self.stage = Stage::Running { gate: Gate::Open, reason: self.reason().map(String::from) };
    }

    pub fn abort(&mut self, reason: String, at: Index) {
        self.give_up(Stage::Aborted { gate: self.gate(), reason, cleanup: Cleanup::Due }, at);
    }

    pub fn cancel(&mut self, reason: String, at: Index) {
        self.give_up(Stage::Cancelled { gate: self.gate(), reason, cleanup: self.cleanup() }, at);
    }

    pub fn end_unstable(&mut self, reason: String, at: Index) {
        self.give_up(Stage::Unstable { reason, cleanup: Cleanup::Due }, at);
    }

    fn give_up(&mut self, stage: Stage, at: Index) {
        (self.stage, self.given_up_at) = (stage, Some(at));
        self.steps.batch.clear();
    }

    /// Rolls back to a revision, or with `None` to no tasks at all. If `is_judged`, the traffic
    /// leaves the submitted revision first.
    pub fn turn_back(
        &mut self,
        to: Option<RevisionNo>,
        reason: String,
        is_judged: bool,
        at: Index,
        now: Timestamp,
    ) {
        if is_judged {
            self.judgement = Judgement::Withdrawing { deadline: now + WITHDRAWAL_TIMEOUT };
        }
        // A rollback that is redirected still reports the failures that began it.
        let failed_slots = match self.course {
            Course::Rollback { failed_slots, .. } => failed_slots,
            _ => self.failed.len() as u32,
        };
        self.course = Course::Rollback { failed_slots, runs_nothing: to.is_none() };
        self.stage = Stage::Running { gate: self.gate(), reason: Some(reason) };
        (self.target, self.given_up_at) = (to.unwrap_or(self.target), Some(at));
        (self.steps, self.failed, self.retries, self.is_accepted) = Default::default();
    }
}
