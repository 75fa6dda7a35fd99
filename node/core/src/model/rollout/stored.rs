//! The layout in which rollouts are stored and sent. It is frozen, like every released type.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Cleanup, Gate, History, Incident, Judgement, Milestone, Phase, Stage, Steps};
use crate::{
    codec::Since,
    ids::{Index, RevisionNo, SlotNo},
    time::Timestamp,
};

#[derive(Serialize, Deserialize)]
pub struct Rollout {
    id: Index,
    submitted: RevisionNo,
    target: RevisionNo,
    course: Course,
    phase: Phase,
    reason: Option<String>,
    started_at: Timestamp,
    gated: bool,
    steps: Steps,
    failed: BTreeSet<SlotNo>,
    failed_before_rollback: u32,
    incidents: History<Incident>,
    reached: Milestone,
    given_up_at: Option<Index>,
    cleaned: bool,
    actor: Since<2, Option<String>>,
    judgement: Since<2, Judgement>,
    replaced_at: Since<2, Option<Timestamp>>,
    retries: Since<2, BTreeMap<SlotNo, u32>>,
    is_accepted: Since<2, bool>,
    withdrawn: Since<2, BTreeSet<RevisionNo>>,
    is_provisional: Since<2, bool>,
    runs_nothing: Since<2, bool>,
    is_promoted: Since<3, bool>,
    reason_before_pause: Since<3, Option<String>>,
    approvals: Since<3, Vec<String>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Course {
    Initial,
    Update,
    Rollback,
    Undo,
}

/// The stored fields that say a rollout's course and stage. They have more combinations than those.
#[derive(Clone, Debug, PartialEq)]
pub struct Flags {
    course: Course,
    failed_before_rollback: u32,
    runs_nothing: bool,
    phase: Phase,
    reason: Option<String>,
    gated: bool,
    cleaned: bool,
}

impl Flags {
    fn of(it: &super::Rollout) -> Self {
        Self {
            course: match it.course {
                super::Course::Initial => Course::Initial,
                super::Course::Update => Course::Update,
                super::Course::Rollback { .. } => Course::Rollback,
                super::Course::Undo { .. } => Course::Undo,
            },
            failed_before_rollback: it.failed_before_rollback(),
            runs_nothing: it.runs_nothing(),
            phase: it.phase(),
            reason: it.reason().map(String::from),
            gated: it.is_gated(),
            cleaned: it.is_finished(),
        }
    }

    fn course(&self) -> super::Course {
        let (failed_slots, runs_nothing) = (self.failed_before_rollback, self.runs_nothing);
        match self.course {
            Course::Initial => super::Course::Initial,
            Course::Update => super::Course::Update,
            Course::Rollback => super::Course::Rollback { failed_slots, runs_nothing },
            Course::Undo => super::Course::Undo { runs_nothing },
        }
    }

    fn stage(&self) -> Stage {
        let gate = if self.gated { Gate::Closed } else { Gate::Open };
        let cleanup = if self.cleaned { Cleanup::Done } else { Cleanup::Due };
        let reason = self.reason.clone().unwrap_or_default();
        match self.phase {
            Phase::Running => Stage::Running { gate, reason: self.reason.clone() },
            Phase::Paused => Stage::Paused { gate, reason },
            Phase::Aborted => Stage::Aborted { gate, reason, cleanup },
            Phase::Cancelled | Phase::Superseded => Stage::Cancelled { gate, reason, cleanup },
            Phase::Unstable => Stage::Unstable { reason, cleanup },
            Phase::Completed => Stage::Completed { reason: self.reason.clone(), cleanup },
        }
    }
}

impl From<super::Rollout> for Rollout {
    fn from(mut it: super::Rollout) -> Self {
        let read = it.irregular.take();
        let read = read.filter(|read| read.course() == it.course && read.stage() == it.stage);
        let flags = read.map_or_else(|| Flags::of(&it), |read| *read);
        Self {
            course: flags.course,
            failed_before_rollback: flags.failed_before_rollback,
            runs_nothing: Since(flags.runs_nothing),
            phase: flags.phase,
            reason: flags.reason,
            gated: flags.gated,
            cleaned: flags.cleaned,
            id: it.id,
            submitted: it.submitted,
            target: it.target,
            started_at: it.started_at,
            steps: it.steps,
            failed: it.failed,
            incidents: it.incidents,
            reached: it.reached,
            given_up_at: it.given_up_at,
            actor: Since(it.actor),
            judgement: Since(it.judgement),
            replaced_at: Since(it.replaced_at),
            retries: Since(it.retries),
            is_accepted: Since(it.is_accepted),
            withdrawn: Since(it.withdrawn),
            is_provisional: Since(it.is_provisional),
            is_promoted: Since(it.is_promoted),
            reason_before_pause: Since(it.reason_before_pause),
            approvals: Since(it.approvals),
        }
    }
}

impl From<Rollout> for super::Rollout {
    fn from(it: Rollout) -> Self {
        let Rollout { course, failed_before_rollback, phase, reason, gated, cleaned, .. } = it;
        let runs_nothing = it.runs_nothing.0;
        let flags =
            Flags { course, failed_before_rollback, runs_nothing, phase, reason, gated, cleaned };
        let rollout = Self {
            course: flags.course(),
            stage: flags.stage(),
            irregular: None,
            id: it.id,
            submitted: it.submitted,
            target: it.target,
            started_at: it.started_at,
            steps: it.steps,
            failed: it.failed,
            incidents: it.incidents,
            reached: it.reached,
            given_up_at: it.given_up_at,
            actor: it.actor.0,
            judgement: it.judgement.0,
            replaced_at: it.replaced_at.0,
            retries: it.retries.0,
            is_accepted: it.is_accepted.0,
            withdrawn: it.withdrawn.0,
            is_provisional: it.is_provisional.0,
            is_promoted: it.is_promoted.0,
            reason_before_pause: it.reason_before_pause.0,
            approvals: it.approvals.0,
        };
        Self { irregular: (flags != Flags::of(&rollout)).then(|| flags.into()), ..rollout }
    }
}
