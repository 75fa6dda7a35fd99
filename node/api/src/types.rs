//! What is asked and answered.

use std::collections::{BTreeMap, BTreeSet};

use mesh_core::{
    catalog::{MoveState, Submission},
    ids::{Digest, Index, NodeId, RevisionNo, ServiceId, ServiceName, SlotNo, TaskId},
    model::{
        AccessRole, AlertKind, Constraint, Difference, Grant, Image, Login, ReleaseNo,
        RolloutState, Run, ServiceSpec, StoredImage, TaskState,
    },
    policy::Hook,
    status::ServiceState,
    time::Timestamp,
};
use mesh_wire::log::Stream;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Set on a read that could not be confirmed with a quorum or a supervisor.
pub const STALE_HEADER: &str = "mesh-stale";
/// On a service's status. Given back as `?after=`, the answer waits a moment for a change.
pub const VERSION_HEADER: &str = "mesh-version";
/// The query parameter of a write that is to take effect once, however often it is repeated.
pub const REQUEST_ID: &str = "request-id";

/// On a piece of an `exec`'s output: `stdout` or `stderr`.
pub const STREAM_HEADER: &str = "mesh-stream";
/// On the last answer to an `exec`: the command's exit status.
pub const EXIT_HEADER: &str = "mesh-exit";

macro_rules! json {
    ($($(#[$doc:meta])* $name:ident { $($(#[$attribute:meta])* $field:ident: $type:ty,)+ })+) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
        pub struct $name {
            $($(#[$attribute])* pub $field: $type,)+
        }
    )+};
}

json! {
    /// A container service, as far as its image goes.
    ImageQuestion {
        service: ServiceName,
        image: Image,
        constraints: Vec<Constraint>,
        login: Option<Login>,
        /// The caller builds it, so nobody need look for it elsewhere.
        is_built: bool,
    }
    ImageNeeds {
        /// Of the nodes that may run it, as `amd64`.
        architectures: BTreeSet<String>,
        /// Neither a node nor a registry has it by its name, so the caller should send it.
        is_lacking: bool,
        /// What the service runs now, by architecture, where the mesh has all of that.
        stored: BTreeMap<String, StoredImage>,
    }
    BlobState {
        /// If some node has it whole.
        size: Option<u64>,
        /// Otherwise, the offset from which this node wants it.
        received: u64,
    }
    NodeView {
        name: String,
        id: NodeId,
        state: String,
        voter: bool,
        leader: bool,
        version: String,
        /// The highest format level that it supports.
        #[serde(default)]
        format: u8,
        address: String,
        availability: String,
        labels: BTreeMap<String, String>,
        tasks: u32,
        /// It has a container engine that answers.
        engine: bool,
        /// Tasks from before a recovery, which the mesh does not know.
        unknown_tasks: BTreeMap<TaskId, String>,
        /// The node that its host has joined as since.
        successor: Option<NodeId>,
    }
    ServiceView {
        project: String,
        name: String,
        id: ServiceId,
        state: ServiceState,
        revision: RevisionNo,
        replicas: u32,
        healthy: u32,
        rollout: RolloutState,
        /// Such as `*:8080->80/tcp`.
        ports: Vec<String>,
        /// Its image, or a process's command.
        #[serde(default)]
        runs: String,
        /// Of a scheduled service.
        next_tick: Option<Timestamp>,
        /// The latest that has ended.
        last_run: Option<Run>,
        /// It will not settle, or its rollout will not go on, without help.
        #[serde(default)]
        stuck: bool,
    }
    RevisionView {
        revision: RevisionNo,
        stable: bool,
        current: bool,
        slots: u32,
        created_at: Timestamp,
        /// What differs from `compared_with`.
        changes: Vec<String>,
        /// The revision that ran before it.
        compared_with: Option<RevisionNo>,
        /// Who made it. It is recorded once the mesh uses format 2.
        actor: Option<String>,
        /// Its image, or a process's command.
        #[serde(default)]
        runs: String,
        /// `rollout undo` goes here unless it is told.
        #[serde(default)]
        undo_target: bool,
        /// Going to it would repeat work that has been completed.
        #[serde(default)]
        runs_again: bool,
    }
    ReleaseView {
        release: ReleaseNo,
        /// `under-way`, `completed`, `failed` or `rolled-back`.
        state: String,
        at: Option<Timestamp>,
        /// As `USER@NODE` or `credential:NAME`. It is recorded once the mesh uses format 2.
        actor: Option<String>,
        message: String,
        /// The release that it went back to, if it is an undo.
        restores: Option<ReleaseNo>,
        atomic: bool,
        failure: Option<String>,
        /// Those that it gave another revision.
        services: Vec<ReleasedService>,
    }
    ReleasedService {
        service: String,
        from: Option<RevisionNo>,
        to: Option<RevisionNo>,
        /// Its image, or a process's command, while the revision is kept.
        runs: Option<String>,
    }
    UndoRelease {
        /// By default, the last good one before the latest.
        to: Option<ReleaseNo>,
        #[serde(default)]
        current_secrets: bool,
        #[serde(default)]
        message: String,
    }
Why {
        /// A few of the tasks that have failed, those that are down first.
        #[serde(default)]
        problems: Vec<Problem>,
        /// What is wrong with its routes and their certificates.
        #[serde(default)]
        ingress: Vec<String>,
        /// What ties its tasks to their nodes that its file does not show, and what to do about lost data.
        #[serde(default)]
        data: Vec<String>,
        waiting_for: Option<String>,
        decisions: Vec<DecisionView>,
        /// Over `decisions`.
        #[serde(default)]
        shadows: Vec<ShadowSummary>,
        /// Why its `scale` policy last answered as it did.
        scaling: Option<String>,
    }
    ShadowSummary {
        hook: Hook,
        policy: String,
        asked: u32,
        disagreed: u32,
    }
    ShadowView {
        policy: String,
        answer: Option<serde_json::Value>,
        error: Option<String>,
        output: String,
        disagrees: bool,
    }
    Problem {
        slot: SlotNo,
        task: TaskId,
        node: String,
        revision: RevisionNo,
        state: TaskState,
        restarts: u32,
        /// The latest.
        failure: mesh_core::model::Failure,
    }
    DecisionView {
        at: Timestamp,
        hook: Hook,
        policy: String,
        digest: Option<Digest>,
        /// The one that the question was about.
        revision: Option<RevisionNo>,
        question: serde_json::Value,
        answer: serde_json::Value,
        error: Option<String>,
        output: String,
        overruled: Option<String>,
        shadow: Option<ShadowView>,
    }
    EventView {
        number: u64,
        at: Timestamp,
        kind: String,
        project: Option<String>,
        service: Option<String>,
        message: String,
        /// Whose command caused it, as `USER@NODE` or `credential:NAME`.
        actor: Option<String>,
    }
    LogLine {
        at: Timestamp,
        #[serde(default)]
        project: String,
        service: String,
        /// In an access log it is 0, as are the task and the revision, and `node` is the gateway's.
        slot: SlotNo,
        task: TaskId,
        node: String,
        revision: RevisionNo,
        stream: Stream,
        text: String,
    }
    Deploy {
        services: Vec<ServiceSpec>,
        /// A project whose other services are to be removed in the same write.
        prune: Option<String>,
        #[serde(default)]
        dry_run: bool,
        /// For the release's history.
        #[serde(default)]
        message: String,
        /// If one service fails, all go back.
        #[serde(default)]
        atomic: bool,
        /// Make a volume that no node is known to have, even if some node did not answer.
        #[serde(default)]
        create_volumes: bool,
        /// Have a dry run show environment values and commands, but for values that look like secrets.
        #[serde(default)]
        show_env: bool,
    }
    Remove {
        #[serde(default)]
        services: Vec<String>,
        project: Option<String>,
        #[serde(default)]
        cascade: bool,
        #[serde(default)]
        force: bool,
        #[serde(default)]
        dry_run: bool,
        /// Refuse if any service but these would be touched.
        confirmed: Option<Vec<String>>,
    }
    /// What a write did, or would do.
    #[derive(Default)]
    Changed {
        services: Vec<Submission>,
        /// In the order in which they go.
        removed: Vec<Removed>,
        unbound: Vec<Unbound>,
        warnings: Vec<String>,
        /// Of a dry run.
        #[serde(default)]
        differences: Vec<Difference>,
        /// The release that a deploy made, or that an undo went back to.
        release: Option<ReleaseNo>,
        /// Of the write in the catalog. It is the id of a move that the write began.
        index: Option<Index>,
    }
    Removed {
        id: ServiceId,
        service: String,
        cascaded: bool,
    }
    Unbound {
        consumer: String,
        provider: String,
    }
    PolicyView {
        name: String,
        digest: Option<Digest>,
        hooks: Vec<Hook>,
        shipped: bool,
        /// A Compose file brought it along, and `name` is the path that it gave.
        #[serde(default)]
        from_file: bool,
        default_for: Vec<Hook>,
        used_by: Vec<String>,
    }
    DefaultPolicy {
        hook: Hook,
        name: String,
        #[serde(default)]
        settings: serde_json::Map<String, serde_json::Value>,
        /// It is asked too, and not followed.
        #[serde(default)]
        shadow: bool,
    }
    /// A secret or a config, without its content.
    ContentView {
        name: String,
        updated_at: Timestamp,
        used_by: Vec<String>,
        /// The services that still have an earlier content.
        #[serde(default)]
        behind: Vec<String>,
    }
    VolumeView {
        name: String,
        nodes: Vec<String>,
        /// Nodes that have a volume of this name, which no task is placed with.
        unused_copies: Vec<String>,
        used_by: Vec<String>,
        moving_to: Option<String>,
        /// The node with the copy that counts is lost, or has been removed.
        #[serde(default)]
        lost: bool,
    }
    MoveView {
        id: Index,
        /// All that move together.
        volumes: Vec<String>,
        from: String,
        to: String,
        state: MoveState,
        /// As measured beforehand.
        bytes: u64,
        /// While it is under way and its turn has come. What changes is sent again, so it may pass `bytes`.
        bytes_sent: Option<u64>,
        waiting_for: Option<String>,
        error: Option<String>,
    }
    UseVolume {
        node: String,
        /// Start without any data.
        #[serde(default)]
        empty: bool,
        /// Needed where it takes the place of a copy that has been in use.
        #[serde(default)]
        accept_data_loss: bool,
    }
    MoveVolume {
        node: String,
    }
/// One rule of the ingress.
    IngressView {
        /// `*` for any.
        host: String,
        path: String,
        project: String,
        service: String,
        /// What it does, in words.
        rule: String,
        /// `auto`, `own` or `off`.
        tls: String,
        issuer: Option<String>,
        expires_at: Option<Timestamp>,
        problem: Option<String>,
    }
    /// One finding of `doctor`.
    Check {
        /// Such as `disk`, or `link to NODE`.
        subject: String,
        status: CheckStatus,
        message: String,
        remedy: Option<String>,
    }
    WebhookView {
        name: String,
        /// The scheme and the host of its URL. The rest may be secret.
        origin: String,
        events: Vec<AlertKind>,
        queued: u32,
        /// How many alerts it never got.
        dropped: u64,
        /// Of the last attempt.
        failure: Option<String>,
    }
    SetWebhook {
        url: String,
        /// All of them if empty.
        #[serde(default)]
        events: Vec<AlertKind>,
    }
    WebhookSecret {
        secret: String,
        warnings: Vec<String>,
    }
CreateAccess {
        role: AccessRole,
        /// Every project if empty.
        #[serde(default)]
        projects: BTreeSet<String>,
        #[serde(default)]
        allow: BTreeSet<Grant>,
        expires_in_seconds: Option<u32>,
    }

    CreatedAccess {
        /// The mesh does not keep it.
        credential: String,
        warnings: Vec<String>,
    }

    AccessView {
        name: String,
        role: AccessRole,
        /// Every project if empty.
        projects: BTreeSet<String>,
        allow: BTreeSet<Grant>,
        created_at: Timestamp,
        expires_at: Option<Timestamp>,
        expired: bool,
    }

    CallerView {
        /// As `USER@NODE` or `credential:NAME`.
        actor: String,
        role: AccessRole,
        /// Every project if empty.
        projects: BTreeSet<String>,
        /// The id of the mesh. A node that gives none takes no `request-id` either.
        mesh: Option<String>,
    }
    Token {
        token: String,
    }
    Opened {
        /// The rest of its route, after `/v1/sessions/`.
        session: String,
        #[serde(default)]
        warnings: Vec<String>,
    }
    StoredModule {
        digest: Digest,
        hooks: Vec<Hook>,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum CheckStatus {
    Ok,
    /// Some services will not work, or not well.
    Warning,
    Problem,
}

impl Check {
    pub fn warning(subject: &str, message: impl Into<String>, remedy: &str) -> Self {
        Self { status: CheckStatus::Warning, ..Self::problem(subject, message, remedy) }
    }

    pub fn problem(subject: &str, message: impl Into<String>, remedy: &str) -> Self {
        let (subject, message) = (subject.into(), message.into());
        Self { subject, status: CheckStatus::Problem, message, remedy: Some(remedy.into()) }
    }
}

impl Changed {
    /// The services that it touches and that were not named.
    pub fn bystanders(&self) -> Vec<String> {
        let cascaded = self.removed.iter().filter(|it| it.cascaded).map(|it| it.service.clone());
        cascaded.chain(self.unbound.iter().map(|it| it.consumer.clone())).collect()
    }
}
