//! The table of hooks, with their questions and answers.
//!
//! The questions serialise to the JSON form of the records in `wit/`, which documents each field.

use serde::{Deserialize, Serialize};

use super::define::{hooks, records};
use crate::{
    ids::{RevisionNo, SlotNo, TaskId},
    words::words,
};

// Each with its question, its answers, and the answer that holds if the policy fails.
hooks! {
    OnFailure = "on-failure", FailureQuestion -> [Abort, Rollback, Continue] else Some(Abort);
    Cleanup = "cleanup", CleanupQuestion -> [Delete, Preserve] else Some(Preserve);
    OnDelete = "on-delete", DeleteQuestion -> [Refuse, Unbind, Cascade] else Some(Refuse);
    OnNodeLost = "on-node-lost", NodeLostQuestion -> [Reschedule, Wait, Stay] else None;
    OnDuplicate = "on-duplicate", DuplicateQuestion -> [KeepOriginal, KeepReplacement, KeepBoth] else None;
    Pace = "pace", PaceQuestion -> [Advance, Hold, Pause] else Some(Pause);
}

words! {
    /// Every hook's answers. [`Hook::actions`] says which belong to which.
    Action {
        Abort = "abort",
        Rollback = "rollback",
        Continue = "continue",
        Delete = "delete",
        Preserve = "preserve",
        Refuse = "refuse",
        Unbind = "unbind",
        Cascade = "cascade",
        Reschedule = "reschedule",
        Wait = "wait",
        Stay = "stay",
        KeepOriginal = "keep-original",
        KeepReplacement = "keep-replacement",
        KeepBoth = "keep-both",
        Advance = "advance",
        Hold = "hold",
        Pause = "pause",
    }
}

/// What a supervisor's question is about, with the facts that must still hold for its answer to apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    Failure { task: TaskId, failed: usize, rolling_back: bool },
    Pace { rolling_back: bool, failed: usize },
    Cleanup(RevisionNo),
    Loss(TaskId),
    Duplicate { task: TaskId, healthy: [bool; 2] },
}

records! {
    Label {
        key: String,
        value: String,
    }
    Context {
        project: String,
        service: String,
        labels: Vec<Label>,
        settings: String,
        now_ms: u64,
        utc_offset_seconds: i32,
    }
    NodeFacts {
        name: String,
        labels: Vec<Label>,
    }
    RevisionHealth {
        revision: RevisionNo,
        stable: bool,
        tasks: u32,
        healthy: u32,
    }
    PastFailure {
        slot: SlotNo,
        node: Option<String>,
        cause: Cause,
    }
    FailureQuestion {
        context: Context,
        failed: u32,
        total: u32,
        slot: SlotNo,
        revision: RevisionNo,
        cause: Cause,
        message: String,
        exit_status: Option<i32>,
        node: Option<NodeFacts>,
        revisions: Vec<RevisionHealth>,
        earlier_failures: Vec<PastFailure>,
        stable_revision: Option<RevisionNo>,
        rolling_back: bool,
        started_at_ms: u64,
        failure_action: FailureAction,
        max_failure_ratio: f64,
    }
    CleanupQuestion {
        context: Context,
        revision: RevisionNo,
        stable: bool,
        created_at_ms: u64,
        newer: u32,
        current_revision: RevisionNo,
        keep: Option<u32>,
    }
    Consumer {
        project: String,
        service: String,
        labels: Vec<Label>,
        slots: u32,
    }
    DeleteQuestion {
        context: Context,
        consumer: Consumer,
        depth: u32,
        cascade_requested: bool,
        on_delete: DeleteAction,
    }
    NodeLostQuestion {
        context: Context,
        slot: SlotNo,
        revision: RevisionNo,
        node: NodeFacts,
        lost_for_ms: u64,
        lost_nodes: u32,
        total_nodes: u32,
        healthy: u32,
        total: u32,
        has_local_state: bool,
        singleton: bool,
        reschedule: Reschedule,
    }
    Twin {
        node: Option<NodeFacts>,
        revision: RevisionNo,
        healthy: bool,
        restarts: u32,
        created_at_ms: u64,
    }
    DuplicateQuestion {
        context: Context,
        slot: SlotNo,
        original: Twin,
        replacement: Twin,
        has_local_state: bool,
        on_duplicate: DuplicateAction,
    }
    PaceQuestion {
        context: Context,
        revision: RevisionNo,
        total: u32,
        updated: u32,
        remaining: u32,
        remaining_unhealthy: u32,
        failed: u32,
        healthy: u32,
        steps_taken: u32,
        since_last_step_ms: Option<u64>,
        resumed: bool,
        rolling_back: bool,
        start_first: bool,
        started_at_ms: u64,
        parallelism: u32,
        delay_ms: u64,
    }
}

words! {
    #[derive(Default)]
    FailureAction {
        #[default]
        Abort = "abort",
        Rollback = "rollback",
        Continue = "continue",
    }
}

words! {
    #[derive(Default)]
    Reschedule {
        #[default]
        Auto = "auto",
        Always = "always",
        Never = "never",
    }
}

words! {
    #[derive(Default)]
    DuplicateAction {
        KeepOriginal = "keep-original",
        #[default]
        KeepReplacement = "keep-replacement",
        KeepBoth = "keep-both",
    }
}

words! {
    #[derive(Default)]
    DeleteAction {
        #[default]
        Refuse = "refuse",
        Unbind = "unbind",
        Cascade = "cascade",
    }
}

words! {
    #[derive(Default)]
    Cause {
        #[default]
        Exited = "exited",
        Unhealthy = "unhealthy",
        StartTimeout = "start-timeout",
        CannotStart = "cannot-start",
        Unschedulable = "unschedulable",
    }
}
