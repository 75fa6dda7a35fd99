//! The questions. They serialise to the JSON form of the records in `wit/`, which documents each
//! field.

use serde::{Deserialize, Serialize};

use crate::{
    ids::{RevisionNo, SlotNo},
    words::words,
};

/// A field missing from a hand-written question takes its default.
macro_rules! records {
    ($($name:ident { $($field:ident: $type:ty,)+ })+) => {$(
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct $name {
            $(pub $field: $type,)+
        }
    )+};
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
        memo: Option<String>,
        rollout: RolloutFacts,
        signals: Option<SignalFacts>,
        extra: String,
    }
    RevisionFacts {
        number: RevisionNo,
        stable: bool,
        image: Option<String>,
        labels: Option<Vec<Label>>,
        changes: Vec<String>,
    }
    Sibling {
        service: String,
        revision: RevisionNo,
        state: String,
        one_shot: bool,
        ran: bool,
        failed: u32,
    }
    RolloutFacts {
        revision: RevisionFacts,
        previous: Option<RevisionFacts>,
        trigger: Trigger,
        actor: Option<String>,
        release: Vec<Sibling>,
    }
    Bucket {
        up_to_ms: f64,
        count: u64,
    }
    TrafficFacts {
        requests: u64,
        errors: u64,
        latency: Vec<Bucket>,
    }
    Signal {
        name: String,
        sum: f64,
        tasks: u32,
    }
    Reading {
        revision: RevisionNo,
        slot: Option<SlotNo>,
        tasks: u32,
        healthy: u32,
        restarts: u32,
        traffic: Option<TrafficFacts>,
        signals: Vec<Signal>,
    }
    SignalFacts {
        seconds: f64,
        revisions: Vec<Reading>,
        tasks: Vec<Reading>,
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
        output: String,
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
        details: RevisionFacts,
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
    StandbyCopyFacts {
        node: String,
        loss_ms: u64,
    }
    StandbyFacts {
        copies: Vec<StandbyCopyFacts>,
        max_loss_ms: Option<u64>,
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
    Side {
        tasks: u32,
        healthy: u32,
        failures: u32,
        traffic: Option<TrafficFacts>,
    }
    PeriodFacts {
        seconds: f64,
        new: TrafficFacts,
        stable: TrafficFacts,
    }
    JudgeQuestion {
        context: Context,
        revision: RevisionNo,
        stable_revision: Option<RevisionNo>,
        new: Side,
        stable: Side,
        periods: Vec<PeriodFacts>,
        baseline: Option<TrafficFacts>,
        share: Option<f64>,
        passed: bool,
        watch_left_ms: Option<u64>,
        silent_nodes: u32,
    }
    SlotFacts {
        slot: SlotNo,
        node: Option<String>,
    }
    ResourceFacts {
        millicpus: u64,
        memory_bytes: u64,
    }
    Candidate {
        name: String,
        labels: Vec<Label>,
        tasks: u32,
        service_tasks: u32,
        capacity: ResourceFacts,
        reserved: ResourceFacts,
        room: u32,
    }
    PlacementQuestion {
        context: Context,
        revision: RevisionNo,
        slots: Vec<SlotFacts>,
        reservation: ResourceFacts,
        candidates: Vec<Candidate>,
    }
    ScaleQuestion {
        context: Context,
        replicas: u32,
        healthy: u32,
        min: u32,
        max: u32,
        rolling_out: bool,
        signals: Vec<Signal>,
    }
    ServiceFacts {
        replicas: Option<u32>,
        max_replicas: Option<u32>,
        policies: Vec<Label>,
        labels: Vec<Label>,
        image: Option<String>,
        program: Option<String>,
        user: Option<String>,
        environment: Vec<String>,
        secrets: Vec<String>,
        privileges: Vec<String>,
        host_mounts: Vec<String>,
        ports: Vec<String>,
        hosts: Vec<String>,
        millicpus_limit: Option<u64>,
        memory_limit: Option<u64>,
        has_healthcheck: bool,
    }
    AdmitQuestion {
        context: Context,
        command: CommandKind,
        actor: String,
        dry_run: bool,
        before: Option<ServiceFacts>,
        after: Option<ServiceFacts>,
        changes: Vec<String>,
    }
    Nominee {
        slot: SlotNo,
        node: NodeFacts,
        zone: Option<String>,
        tasks: u32,
        draining: bool,
        revision: RevisionNo,
        term: u64,
        offset: Option<u64>,
    }
    ElectQuestion {
        context: Context,
        cause: ElectionCause,
        previous: SlotNo,
        previous_zone: Option<String>,
        without_primary_ms: u64,
        candidates: Vec<Nominee>,
    }
}

words! {
    #[derive(Default)]
    ElectionCause {
        #[default]
        Lost = "lost",
        Unhealthy = "unhealthy",
        Restarted = "restarted",
        Switchover = "switchover",
        Drain = "drain",
        Update = "update",
        Scale = "scale",
    }
}

impl ElectionCause {
    /// Completes "the primary …".
    pub fn explain(self) -> &'static str {
        match self {
            Self::Lost => "has gone down with its node",
            Self::Unhealthy => "has stopped working",
            Self::Restarted => "may have restarted with older data",
            Self::Switchover => "was asked to hand over",
            Self::Drain => "has to leave its node",
            Self::Update => "is to be replaced",
            Self::Scale => "is to be removed",
        }
    }
}

words! {
    #[derive(Default)]
    Trigger {
        #[default]
        Deploy = "deploy",
        Restart = "restart",
        Secret = "secret",
        Config = "config",
        Undo = "undo",
        Rollback = "rollback",
    }
}

words! {
    #[derive(Default)]
    CommandKind {
        #[default]
        Deploy = "deploy",
        Scale = "scale",
        Undo = "undo",
        Restart = "restart",
        Remove = "remove",
        SetContent = "set-content",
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
