//! How a command that waits for a service ends. It follows its own change, not a later command's.

use std::collections::BTreeSet;

use super::{ServiceState, ServiceStatus, TaskStatus};
use crate::{
    ids::{Index, TaskId},
    model::{RolloutState, RunResult},
};

const REMOVING: &str = "the service is being removed";
const TAKEN_OVER: &str = "a later rollout took over";

/// What a command waits for in one service.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Goal {
    Rollout(Index),
    /// A rollout that an earlier command began, which may be a rollback.
    EarlierRollout(Index),
    /// Every slot is healthy and in place.
    Settled,
    /// Settled, with this many replicas.
    Scaled(u32),
    /// Settled, and suspended (or with `false`, resumed).
    Suspended(bool),
    /// A slot has a new task. The index is that of the service's rollout at the time.
    Restarted(Index),
    Rebalanced,
    /// The run of a scheduled service that was asked for at this index.
    Run(Index),
    /// The switchover that was asked for at this index.
    Switchover(Index),
    Gone,
}

/// How the work that a command submitted has ended, in the order of their exit statuses.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ended {
    Done,
    RolledBack(String),
    Halted(String),
    Superseded(String),
}

/// Reads one service's statuses, in order, for the end of a goal.
pub struct Follower {
    goal: Goal,
    /// The rollout was last seen under way, with tasks of its revision.
    was_under_way: bool,
    /// The tasks that had ended by the first status.
    ended_before: Option<BTreeSet<TaskId>>,
}

impl Follower {
    pub fn new(goal: Goal) -> Self {
        Self { goal, was_under_way: false, ended_before: None }
    }

    /// None while the work continues, or if `status` may be stale.
    pub fn ended(&mut self, status: &ServiceStatus) -> Option<Ended> {
        match self.goal {
            _ if status.stale => None,
            Goal::Gone => None,
            Goal::Rollout(id) => self.rollout_ended(status, id),
            Goal::EarlierRollout(id) => match self.rollout_ended(status, id)? {
                Ended::RolledBack(_) => status.settling_ended(),
                ended => Some(ended),
            },
            _ if status.state == ServiceState::Removing => superseded(REMOVING),
            Goal::Run(request) => status.run_ended(request),
            Goal::Switchover(id) => status.switchover_ended(id),
            Goal::Scaled(count) if count != status.replicas => {
                superseded("the service was scaled again")
            }
            Goal::Suspended(true) if !status.is_suspended() => {
                superseded("the service was resumed")
            }
            Goal::Suspended(false) | Goal::Restarted(_) if status.is_suspended() => {
                superseded("the service was suspended")
            }
            // A rollout cancels the restart of a slot.
            Goal::Restarted(id) if id != status.rollout.id || status.is_rolling_out() => {
                superseded("a rollout took over")
            }
            Goal::Rebalanced => self.rebalancing_ended(status),
            Goal::Settled | Goal::Scaled(_) | Goal::Suspended(_) | Goal::Restarted(_) => {
                status.settling_ended()
            }
        }
    }

    /// A rollout that is left with no slots has nothing more to do, but has not done what was
    /// asked.
    fn rollout_ended(&mut self, status: &ServiceStatus, id: Index) -> Option<Ended> {
        let is_own = status.rollout.id == id && status.schedule.is_none();
        let is_stopped = status.is_suspended() || status.replicas == 0 && !status.global;
        if is_own && !is_stopped {
            self.was_under_way = status.is_rolling_out()
                && status.tasks.iter().any(|it| it.revision == status.rollout.revision);
        }
        match status.rollout_ended(id)? {
            Ended::Done if is_own && is_stopped && self.was_under_way => {
                let how = if status.is_suspended() { "suspended" } else { "scaled to 0" };
                superseded(&format!("the service was {how} before its rollout had ended"))
            }
            ended => Some(ended),
        }
    }

    fn rebalancing_ended(&mut self, status: &ServiceStatus) -> Option<Ended> {
        let ended_now = || status.ended_tasks.iter().map(|it| it.id).collect();
        let ended_before = self.ended_before.get_or_insert_with(ended_now);
        if status.is_rolling_out() || status.rollout.state == RolloutState::Paused {
            return match status.rollout.blocked {
                true => Some(status.halted()),
                false => status.stuck.clone().map(Ended::Halted),
            };
        }
        // Rebalancing stops at the first new task that fails, and its slot keeps the one it had.
        let was_to_replace = |new: &TaskStatus, kept: &TaskStatus| {
            (kept.slot, kept.revision) == (new.slot, new.revision)
                && kept.created_at < new.created_at
        };
        let failure = status.ended_tasks.iter().find_map(|it| {
            let error = it.error.as_ref().filter(|_| !ended_before.contains(&it.id))?;
            let was_replacement = status.tasks.iter().any(|kept| was_to_replace(it, kept));
            was_replacement
                .then(|| format!("rebalancing stopped: the new {}.{} {error}", it.service, it.slot))
        });
        match status.settling_ended()? {
            Ended::Done => Some(failure.map_or(Ended::Done, Ended::Halted)),
            ended => Some(ended),
        }
    }
}

impl ServiceStatus {
    fn is_suspended(&self) -> bool {
        self.state == ServiceState::Suspended
    }

    fn is_rolling_out(&self) -> bool {
        ended(self.rollout.state, None).is_none()
    }

    fn halted(&self) -> Ended {
        Ended::Halted(format!("waiting for {}", self.waiting_for.join("; ")))
    }

    /// How rollout `id` has ended, or None while it continues.
    pub fn rollout_ended(&self, id: Index) -> Option<Ended> {
        let rollout = &self.rollout;
        if rollout.id != id {
            // A status from before the rollout began says nothing of it.
            let past = self.past_rollouts.iter().find(|past| past.id == id);
            let ended = past.and_then(|past| ended(past.state, past.reason.as_deref()));
            return ended.or_else(|| superseded(TAKEN_OVER)).filter(|_| rollout.id > id);
        }
        match ended(rollout.state, rollout.reason.as_deref()) {
            Some(Ended::Done) if rollout.finished => self.settling_ended(),
            Some(_) if *self.is_replacing && self.stuck.is_none() => None,
            Some(ended) if rollout.finished || rollout.state == RolloutState::Paused => Some(ended),
            _ if self.state == ServiceState::Removing => superseded(REMOVING),
            _ if rollout.blocked => Some(self.halted()),
            _ => None,
        }
    }

    /// How the run that was triggered at `request` has ended, or None while it continues.
    pub fn run_ended(&self, request: Index) -> Option<Ended> {
        let Some(schedule) = &*self.schedule else {
            return superseded("the schedule was removed");
        };
        let Some(run) = schedule.runs.iter().find(|it| it.request == Some(request)) else {
            // A run that is still wanted begins as soon as nothing holds it back.
            let is_free = self.settled && schedule.runs.iter().all(|it| it.ended_at.is_some());
            if schedule.next.is_none() || is_free && self.rollout.state.is_failure() {
                return Some(Ended::Halted(format!(
                    "the run cannot start: the service is {}, and its rollout is {}",
                    self.state, self.rollout.state
                )));
            }
            let is_gone = schedule.runs.iter().any(|it| it.request > Some(request))
                || is_free && self.rollout.state == RolloutState::Completed;
            let is_held =
                is_free && (self.rollout.state == RolloutState::Paused || self.rollout.blocked);
            return match is_gone {
                true => superseded("the run was dropped by `suspend`, or is no longer kept"),
                false => is_held.then(|| self.halted()),
            };
        };
        let error = run.error.as_deref().unwrap_or_default();
        let why = || format!("run {} {}: {error}", run.number, run.result);
        match run.result {
            RunResult::Running => None,
            RunResult::Succeeded => Some(Ended::Done),
            RunResult::Failed => Some(Ended::Halted(why())),
            RunResult::Stopped => Some(Ended::Superseded(why())),
        }
    }

    fn switchover_ended(&self, id: Index) -> Option<Ended> {
        let Some(replication) = &*self.replication else {
            return superseded("replication was removed");
        };
        match replication.switchover.as_ref().filter(|it| it.id >= id)? {
            later if later.id > id => superseded("a later switchover took over"),
            own => own.finished.then(|| own.error.clone().map_or(Ended::Done, Ended::Halted)),
        }
    }

    /// How scaling or rescheduling has ended, or None while it continues.
    pub fn settling_ended(&self) -> Option<Ended> {
        match &self.stuck {
            _ if self.state == ServiceState::Removing => superseded(REMOVING),
            _ if self.settled => Some(Ended::Done),
            stuck => stuck.clone().map(Ended::Halted),
        }
    }
}

fn ended(state: RolloutState, reason: Option<&str>) -> Option<Ended> {
    let reason = reason.unwrap_or_default();
    match state {
        RolloutState::Deploying | RolloutState::Updating | RolloutState::RollingBack => None,
        RolloutState::Completed => Some(Ended::Done),
        RolloutState::RolledBack => Some(Ended::RolledBack(reason.into())),
        RolloutState::Superseded => superseded(TAKEN_OVER),
        halted => Some(Ended::Halted(format!("{halted}: {reason}"))),
    }
}

fn superseded(why: &str) -> Option<Ended> {
    Some(Ended::Superseded(why.into()))
}
