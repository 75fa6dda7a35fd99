//! The progress of a service towards one revision.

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

/// For a node that does not say that it has taken the traffic off a revision.
const WITHDRAWAL_TIMEOUT: Duration = Duration::from_secs(3);

/// All that a successor needs to carry on is here, or in the agents' reports.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rollout {
    /// The index of the command that began it.
    pub id: Index,
    /// The revision that the command asked for.
    pub submitted: RevisionNo,
    /// Where it is heading: `submitted`, until it is rolled back.
    pub target: RevisionNo,
    pub course: Course,
    pub phase: Phase,
    /// Why it is paused, was aborted or was rolled back.
    pub reason: Option<String>,
    pub started_at: Timestamp,
    /// It has yet to pass its dependencies.
    pub gated: bool,
    pub steps: Steps,
    pub failed: BTreeSet<SlotNo>,
    pub failed_before_rollback: u32,
    /// The latest few, for people to read.
    pub incidents: History<Incident>,
    /// How far a first deployment has come, for those that depend on it.
    pub reached: Milestone,
    /// When it was given up, so that dependents can tell whether that concerns them.
    pub given_up_at: Option<Index>,
    /// `cleanup` has been asked since it ended.
    pub cleaned: bool,
    /// Who gave the command.
    pub actor: Since<2, Option<String>>,
    pub judgement: Since<2, Judgement>,
    /// When its last task had been replaced, if it is watched from then on.
    pub replaced_at: Since<2, Option<Timestamp>>,
    /// How often `on-failure` has had each slot tried again.
    pub retries: Since<2, BTreeMap<SlotNo, u32>>,
    /// `on-failure` has said that its failures do not keep it from being stable.
    pub is_accepted: Since<2, bool>,
    /// The revisions that `judge` did not pass in earlier rollouts, and that still had tasks.
    pub withdrawn: Since<2, BTreeSet<RevisionNo>>,
    /// It is part of an atomic release that may yet be taken back.
    pub is_provisional: Since<2, bool>,
    /// It goes back to before the service's first release, and so to no task.
    pub runs_nothing: Since<2, bool>,
}

/// What `judge` has made of a rollout.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Judgement {
    #[default]
    Unasked,
    Waiting {
        share: Option<f64>,
    },
    Passed,
    /// It is being rolled back. No task moves before every node has taken the traffic off, or `deadline`.
    Withdrawing {
        deadline: Timestamp,
    },
    Withdrawn,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Course {
    /// A first deployment, with nothing to protect.
    Initial,
    Update,
    /// Turned around by `on-failure`.
    Rollback,
    /// A rollback that an operator asked for.
    Undo,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    Running,
    Paused,
    Aborted,
    Cancelled,
    Superseded,
    /// It went through, with more failures than `max_failure_ratio` allows.
    Unstable,
    Completed,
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Milestone {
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

/// What is remembered of an earlier rollout, for a command that still waits on it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PastRollout {
    pub id: Index,
    pub revision: RevisionNo,
    pub state: RolloutState,
    pub reason: Option<String>,
}

impl Rollout {
    pub fn new(id: Index, revision: RevisionNo, course: Course, now: Timestamp) -> Self {
        Self {
            id,
            submitted: revision,
            target: revision,
            course,
            phase: Phase::Running,
            reason: None,
            started_at: now,
            gated: false,
            steps: Steps::default(),
            failed: BTreeSet::new(),
            failed_before_rollback: 0,
            incidents: History::default(),
            reached: Milestone::Nothing,
            given_up_at: None,
            cleaned: false,
            actor: Since::default(),
            judgement: Since::default(),
            replaced_at: Since::default(),
            retries: Since::default(),
            is_accepted: Since::default(),
            withdrawn: Since::default(),
            is_provisional: Since::default(),
            runs_nothing: Since::default(),
        }
    }

    pub fn is_active(&self) -> bool {
        matches!(self.phase, Phase::Running | Phase::Paused)
    }

    /// Whether it visited every slot, whatever came of that.
    pub fn went_through(&self) -> bool {
        matches!(self.phase, Phase::Completed | Phase::Unstable)
    }

    /// Whether this rollout created `task`, and is still heading for its revision.
    pub fn owns(&self, task: &Task) -> bool {
        task.rollout == Some(self.id) && task.revision == self.target
    }

    pub fn is_withdrawing(&self) -> bool {
        matches!(*self.judgement, Judgement::Withdrawing { .. })
    }

    pub fn goes_back(&self) -> bool {
        matches!(self.course, Course::Rollback | Course::Undo)
    }

    /// Whether it was rolled back, or ended short of its goal for any reason but a later rollout.
    pub fn has_failed(&self) -> bool {
        self.state().is_failure() || self.course == Course::Rollback
    }

    /// `is_judged` if the traffic is to leave the submitted revision first.
    pub fn turn_back(
        &mut self,
        revision: RevisionNo,
        reason: String,
        is_judged: bool,
        index: Index,
        now: Timestamp,
    ) {
        if is_judged {
            *self.judgement = Judgement::Withdrawing { deadline: now + WITHDRAWAL_TIMEOUT };
        }
        (self.retries, self.is_accepted) = Default::default();
        self.failed_before_rollback = std::mem::take(&mut self.failed).len() as u32;
        (self.target, self.course, self.phase) = (revision, Course::Rollback, Phase::Running);
        (self.reason, self.given_up_at) = (Some(reason), Some(index));
        (self.steps, self.cleaned) = Default::default();
    }

    pub fn give_up(&mut self, phase: Phase, reason: String, index: Index) {
        self.phase = phase;
        self.reason = Some(reason);
        self.given_up_at = Some(index);
        self.steps.batch.clear();
    }

    pub fn summary(&self) -> PastRollout {
        PastRollout {
            id: self.id,
            revision: self.submitted,
            state: self.state(),
            reason: self.reason.clone(),
        }
    }

    pub fn state(&self) -> RolloutState {
        match (self.phase, self.course) {
            (Phase::Running, Course::Initial) => RolloutState::Deploying,
            (Phase::Running, Course::Update) => RolloutState::Updating,
            (Phase::Running, Course::Rollback | Course::Undo) => RolloutState::RollingBack,
            (Phase::Completed, Course::Rollback) => RolloutState::RolledBack,
            (Phase::Aborted | Phase::Unstable, Course::Rollback | Course::Undo) => {
                RolloutState::RollbackFailed
            }
            (Phase::Paused, _) => RolloutState::Paused,
            (Phase::Aborted, _) => RolloutState::Aborted,
            (Phase::Cancelled, _) => RolloutState::Cancelled,
            (Phase::Superseded, _) => RolloutState::Superseded,
            (Phase::Unstable, _) => RolloutState::Unstable,
            (Phase::Completed, _) => RolloutState::Completed,
        }
    }
}
