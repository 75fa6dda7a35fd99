//! The events and alerts that a supervisor's plan carries, and their wording.

use super::table::{Text, events};
use crate::{
    ids::{RevisionNo, ServiceName},
    model::{BindingState, RunResult},
    policy::{Action, ElectionCause, Hook},
    text,
    time::Timestamp,
};

events! {
    /// Each is about the plan's service, which is shown beside the message. A `failure` or a
    /// `problem` completes "the task …".
    PlanEvent {
        Service Removed => "removed";
        Service Autoscaled(from: u32, to: u32, reason: Text) =>
            "scaled from {from} to {to}: {reason}";
        Service RevisionDeleted(revision: RevisionNo, reason: Text) =>
            "deleted revision {revision}: {reason}";
        Service RebalancingStopped(slot: Text, problem: Text) =>
            "rebalancing stopped: the new {slot} {problem}";
        Service RunMissed(due: Timestamp) => "the run that was due at {due} was missed";
        Service RunsSkipped(from: Timestamp, running: u64) =>
            "runs that are due from {from} on are skipped until run {running} ends";

        Task TaskPlaced(task: Text, revision: RevisionNo) =>
            "placed {task} at revision {revision}";
        Task TaskCompleted(task: Text) => "{task} completed";
        Task TaskFailed(task: Text, revision: RevisionNo, failure: Text) =>
            "{task} (revision {revision}) {failure}";
        Task TaskRestarted(task: Text, revision: RevisionNo, failure: Text, failures: u32) =>
            "{task} (revision {revision}) {failure}, and is restarted; it has failed {}",
            text::count(*failures as usize, "time");
        Task TaskGaveUp(task: Text, failure: Text) =>
            "{task} {failure}, and will not be restarted";
        Task CrashLoop(task: Text, failures: u32, failure: Text) =>
            "{task} keeps failing, {failures} times so far; most recently it {failure}";
        Task TaskRescheduled(task: Text, reason: Text) =>
            "{task} was lost and will be rescheduled: {reason}";
        Task TaskAwaited(task: Text, reason: Text) =>
            "{task} was lost and waits for its node: {reason}";
        Task TaskFailsOver(task: Text, reason: Text) =>
            "{task} was lost and will fail over to its standby copy: {reason}";
        Task TaskBack(task: Text, action: Action, reason: Text) =>
            "{task} is back; {action}: {reason}";
        Task RunEnded(run: u64, result: RunResult, error: Text) => "run {run} {result}: {error}";

        Binding Bound(consumer: ServiceName) => "bound {consumer}";
        Binding Unbound(consumer: ServiceName) => "unbound {consumer}";
        Binding UnbindSkipped(consumer: ServiceName) =>
            "gave up unbinding {consumer}, because the removal is forced";
        Binding BindingFailed(step: BindingState, consumer: ServiceName, error: Text) =>
            "{step} {consumer} failed: {error}";

        Policy PolicyFailed(name: Text, hook: Hook, fallback: Action, error: Text) =>
            "policy {name} failed at {hook}, so the answer is {fallback}: {error}";

        Rollout RolledOut(revision: RevisionNo) => "rolled out revision {revision}";
        Rollout RolledBack(revision: RevisionNo) => "rolled back to revision {revision}";
        Rollout NextRunUses(revision: RevisionNo) => "the next run uses revision {revision}";
        Rollout Passed(revision: RevisionNo, reason: Text) =>
            "revision {revision} has passed its judge: {reason}";
        Rollout Paused(reason: Text) => "paused: {reason}";
        Rollout Retrying(slot: Text, reason: Text) => "retrying {slot}: {reason}";
        Rollout Continuing(reason: Text) => "continuing: {reason}";
        Rollout RollingBack(revision: RevisionNo, reason: Text) =>
            "rolling back to revision {revision}: {reason}";
        Rollout Aborted(reason: Text) => "aborted: {reason}";
        Rollout Unstable(revision: RevisionNo, reason: Text) =>
            "revision {revision} ended unstable: {reason}";

        Service Electing(primary: Text, cause: ElectionCause) =>
            "electing a primary, because {primary} {}", cause.explain();
        Service Elected(primary: Text, term: u64, previous: Text, cause: ElectionCause) =>
            "{primary} is the primary in term {term}, because {previous} {}", cause.explain();
        Service Reelected(primary: Text, term: u64) =>
            "{primary} is the primary again, in term {term}";
        Service HandoverFailed(to: Text) =>
            "electing a primary, because the handover to {to} did not finish";
        Rollout ApprovalNeeded(revision: RevisionNo, reason: Text) =>
            "revision {revision} needs `meshnode rollout approve`: {reason}";
        Service FellAsleep(reason: Text) => "sleeping: {reason}";
        Service Woke(reason: Text) => "waking up: {reason}";
        Task RequestsCut(task: Text, count: u32) =>
            "{task} was stopped with {} still open; `x-mesh.drain_timeout` sets how long it waits",
            text::count(*count as usize, "request");
    }
}
