//! Request and response bodies. Their doc comments become the OpenAPI descriptions.

use std::collections::{BTreeMap, BTreeSet};

use mesh_core::{
    catalog::{MoveState, Submission},
    health::Health,
    ids::{Digest, Index, NodeId, RevisionNo, ServiceId, ServiceName, SlotNo, TaskId},
    model::{
        AccessRole, AlertKind, Constraint, Difference, Grant, Image, Login, ReleaseNo,
        RolloutState, Run, ServiceSpec, StoredImage, TaskState,
    },
    policy::Hook,
    status::{Comparison, ServiceState},
    time::Timestamp,
};
use mesh_wire::log::Stream;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{backups::VolumeBackupView, json::json, standbys::StandbyView};

/// Set on a read that could not be confirmed with a quorum or a supervisor.
pub const STALE_HEADER: &str = "mesh-stale";
/// Set on a service's status. Pass it back as `?after=` to wait briefly for a change.
pub const VERSION_HEADER: &str = "mesh-version";
/// The query parameter that makes a write take effect once, however often it is repeated.
pub const REQUEST_ID: &str = "request-id";

/// On a piece of an `exec`'s output: `stdout` or `stderr`.
pub const STREAM_HEADER: &str = "mesh-stream";
/// On the last answer to an `exec`: the command's exit status.
pub const EXIT_HEADER: &str = "mesh-exit";

json! {
    /// Asks what the mesh needs for the image of a container service.
    ImageQuestion {
        service: ServiceName,
        image: Image,
        constraints: Vec<Constraint>,
        login: Option<Login>,
        /// The caller builds the image, so the mesh does not look for it.
        is_built: bool,
    }
    ImageNeeds {
        /// The architectures of the nodes that may run the service, such as `amd64`.
        architectures: BTreeSet<String>,
        /// No node or registry has an image of this name, so the caller should upload it.
        is_lacking: bool,
        /// The service's current images that the mesh has in full, by architecture.
        stored: BTreeMap<String, StoredImage>,
    }
    BlobState {
        /// Set if some node has the complete blob.
        size: Option<u64>,
        /// Otherwise, the offset from which to resume the upload to this node.
        received: u64,
    }
    NodeView {
        name: String,
        id: NodeId,
        state: String,
        voter: bool,
        leader: bool,
        version: String,
        /// The highest format level that the node supports.
        format: u8,
        address: String,
        availability: String,
        /// Also while its availability is `drained`.
        #[serde(default)]
        rebooting: bool,
        labels: BTreeMap<String, String>,
        tasks: u32,
        /// Whether the node's container engine responds.
        engine: bool,
        /// Tasks from before a recovery, which the mesh does not know.
        unknown_tasks: BTreeMap<TaskId, String>,
        /// The node that the same host has since rejoined as.
        successor: Option<NodeId>,
        #[serde(default)]
        health: Health,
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
        /// The image, or a process's command.
        runs: String,
        /// When a scheduled service runs next.
        next_tick: Option<Timestamp>,
        /// The latest run that has ended.
        last_run: Option<Run>,
        /// The service or its rollout cannot make progress without intervention.
        stuck: bool,
        /// A replicated service takes no writes, although it is deployed and should be running.
        #[serde(default)]
        lacks_primary: bool,
        /// It is replicated, and a replica could take over now.
        #[serde(default)]
        protected: bool,
        /// The `approval` policy's reason, while that holds the rollout.
        #[serde(default)]
        awaited_approval: Option<String>,
        #[serde(default)]
        maintenance: bool,
        #[serde(default)]
        health: Health,
        /// When its project is removed, unless it is deployed again.
        #[serde(default)]
        expires_at: Option<Timestamp>,
    }
    RevisionView {
        revision: RevisionNo,
        stable: bool,
        current: bool,
        slots: u32,
        created_at: Timestamp,
        /// What differs from `compared_with`.
        changes: Vec<String>,
        /// The revision that ran before this one.
        compared_with: Option<RevisionNo>,
        /// Who created the revision. Recorded once the mesh uses format 2.
        actor: Option<String>,
        /// The image, or a process's command.
        runs: String,
        /// `rollout undo` returns to this revision by default.
        undo_target: bool,
        /// Returning to this revision would rerun a job that has completed.
        runs_again: bool,
    }
    ReleaseView {
        release: ReleaseNo,
        /// `under-way`, `completed`, `failed`, `superseded` or `rolled-back`.
        state: String,
        at: Option<Timestamp>,
        /// As `USER@NODE` or `credential:NAME`. It is recorded once the mesh uses format 2.
        actor: Option<String>,
        message: String,
        /// For an undo, the release that was restored.
        restores: Option<ReleaseNo>,
        atomic: bool,
        failure: Option<String>,
        /// The services whose revision changed.
        services: Vec<ReleasedService>,
    }
    ReleasedService {
        service: String,
        from: Option<RevisionNo>,
        to: Option<RevisionNo>,
        /// The image, or a process's command, while the revision is kept.
        runs: Option<String>,
    }
    UndoRelease {
        /// By default, the last successful release before the latest.
        to: Option<ReleaseNo>,
        #[serde(default)]
        current_secrets: bool,
        #[serde(default)]
        message: String,
    }
    Why {
        #[serde(default)]
        health: Health,
        /// A few of the failed tasks, starting with those that are down.
        problems: Vec<Problem>,
        /// Problems with the service's routes and certificates.
        ingress: Vec<String>,
        /// Data that ties tasks to nodes without appearing in the file, and advice on lost data.
        #[serde(default)]
        data: Vec<String>,
        /// Failed and overdue backups of the service's volumes.
        #[serde(default)]
        backups: Vec<String>,
        waiting_for: Option<String>,
        decisions: Vec<DecisionView>,
        /// How each shadow policy compared, over `decisions`.
        shadows: Vec<ShadowSummary>,
        /// The reason for the `scale` policy's last answer.
        scaling: Option<String>,
        /// The revisions of the latest rollout side by side, if that was judged.
        #[serde(default)]
        comparison: Option<Comparison>,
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
        /// The latest failure.
        failure: mesh_core::model::Failure,
    }
    DecisionView {
        at: Timestamp,
        hook: Hook,
        policy: String,
        digest: Option<Digest>,
        /// The revision that the question was about.
        revision: Option<RevisionNo>,
        question: serde_json::Value,
        answer: serde_json::Value,
        error: Option<String>,
        output: String,
        overruled: Option<String>,
        shadow: Option<ShadowView>,
        /// What the question of a `judge` decision says of the two revisions.
        #[serde(default)]
        comparison: Option<Comparison>,
        /// What each policy answered. Empty if the only one was not required, and did not abstain.
        #[serde(default)]
        answers: Vec<OpinionView>,
    }
    OpinionView {
        policy: String,
        digest: Option<Digest>,
        required: bool,
        /// What its question had in place of the decision's `context.settings` and `context.memo`.
        settings: String,
        memo: Option<String>,
        answer: serde_json::Value,
        error: Option<String>,
        output: String,
        won: bool,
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
        project: String,
        service: String,
        /// In an access log, the slot, task and revision are 0, and `node` is the gateway's.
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
        /// If one service fails, roll back all of them.
        #[serde(default)]
        atomic: bool,
        /// Create a volume that no node is known to have, even if some node did not answer.
        #[serde(default)]
        create_volumes: bool,
        /// In a dry run, show commands and environment values, unless they look like secrets.
        #[serde(default)]
        show_env: bool,
        /// Remove the project this long after its last deploy. 0 ends its expiry.
        #[serde(default)]
        expires_in_seconds: Option<u32>,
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
        /// Refuse if any unnamed service other than these would be affected.
        confirmed: Option<Vec<String>>,
    }
    /// What a write did, or would do.
    #[derive(Default)]
    Changed {
        services: Vec<Submission>,
        /// In the order of removal.
        removed: Vec<Removed>,
        unbound: Vec<Unbound>,
        warnings: Vec<String>,
        /// Set by a dry run.
        differences: Vec<Difference>,
        /// The release that a deploy created, or that an undo restored.
        release: Option<ReleaseNo>,
        /// The write's index in the catalog. If the write started a move, this is the move's id.
        index: Option<Index>,
        /// The project's own volumes: those that its removal leaves, or that were deleted.
        #[serde(default)]
        volumes: Vec<String>,
        /// Other volumes that a removed project has used. Only `volume rm` deletes those.
        #[serde(default)]
        other_volumes: Vec<String>,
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
        /// The module came with a Compose file, and `name` is its path in that file.
        from_file: bool,
        default_for: Vec<Hook>,
        used_by: Vec<String>,
        /// How the mesh uses it, for each hook in `default_for`.
        #[serde(default)]
        defaults: Vec<DefaultView>,
        /// The module that `policy undo` puts back.
        #[serde(default)]
        previous_digest: Option<Digest>,
    }
    DefaultView {
        hook: Hook,
        required: bool,
        /// Empty for all.
        projects: std::collections::BTreeSet<String>,
        settings: serde_json::Value,
    }
    FactView {
        name: String,
        /// Absent for a fact of the whole mesh.
        project: Option<String>,
        value: String,
        expires_at: Option<Timestamp>,
        set_at: Timestamp,
        actor: Option<String>,
    }
    SetFact {
        value: String,
        /// Absent for a fact of the whole mesh.
        #[serde(default)]
        project: Option<String>,
        /// Absent for a fact that stays until it is removed.
        #[serde(default)]
        expires_in_ms: Option<u64>,
    }
    DefaultPolicy {
        hook: Hook,
        name: String,
        #[serde(default)]
        settings: serde_json::Map<String, serde_json::Value>,
        /// Set a shadow policy, which is asked too but never followed.
        #[serde(default)]
        shadow: bool,
        /// It is asked whatever a service chooses.
        #[serde(default)]
        required: bool,
        /// Keep the hook's other defaults, which are otherwise replaced.
        #[serde(default)]
        add: bool,
        /// Empty for all.
        #[serde(default)]
        projects: std::collections::BTreeSet<String>,
        /// Remove it from the hook's defaults.
        #[serde(default)]
        remove: bool,
    }
    /// A secret or a config, without its content.
    ContentView {
        name: String,
        updated_at: Timestamp,
        used_by: Vec<String>,
        /// The services that still use an earlier version.
        behind: Vec<String>,
    }
    VolumeView {
        name: String,
        nodes: Vec<String>,
        /// Nodes with a copy of the volume that no task uses.
        unused_copies: Vec<String>,
        used_by: Vec<String>,
        moving_to: Option<String>,
        /// The node with the current copy is lost, or has been removed.
        #[serde(default)]
        lost: bool,
        #[serde(default)]
        restoring: bool,
        /// Set for a host path that is backed up.
        path: Option<String>,
        /// On disk, as measured recently. If its node does not say, the size of its last backup.
        bytes: Option<u64>,
        last_backup_at: Option<Timestamp>,
        #[serde(default)]
        backup: VolumeBackupView,
        /// Data that was set aside under another name. Its nodes are among `unused_copies`.
        #[serde(default)]
        set_aside: Vec<SetAsideView>,
        #[serde(default)]
        standbys: Vec<StandbyView>,
        /// Why too few standby copies are recent enough.
        standbys_behind: Option<String>,
    }
    SetAsideView {
        /// It can be exported, mounted or deleted under this name.
        name: String,
        node: String,
    }
    MoveView {
        id: Index,
        /// The volumes that move together.
        volumes: Vec<String>,
        from: String,
        to: String,
        state: MoveState,
        /// The size, as measured before the move.
        bytes: u64,
        /// Set while data is being copied. Changed files are sent again, so it may exceed `bytes`.
        bytes_sent: Option<u64>,
        waiting_for: Option<String>,
        error: Option<String>,
        /// The destination was a standby, and the source has become one.
        #[serde(default)]
        swapped_with_standby: bool,
    }
    UseVolume {
        node: String,
        /// Start without any data.
        #[serde(default)]
        empty: bool,
        /// Required when the copy replaces one that has been in use.
        #[serde(default)]
        accept_data_loss: bool,
    }
    MoveVolume {
        node: String,
    }
    AddHost {
        /// The host whose rules it gets.
        like: String,
    }

    BeginMaintenance {
        /// The addresses and networks that still reach the service.
        #[serde(default)]
        allow: Vec<String>,
    }

    /// One rule of the ingress, or one added host.
    #[derive(Default)]
    IngressView {
        /// `*` for any.
        host: String,
        path: String,
        project: String,
        service: String,
        /// A description of the rule.
        rule: String,
        /// `auto`, `own` or `off`.
        tls: String,
        issuer: Option<String>,
        expires_at: Option<Timestamp>,
                problem: Option<String>,
        #[serde(default)]
        certificate: CertificateState,
        /// For an added host, the host whose rules it has.
        #[serde(default)]
        like: Option<String>,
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
        /// The scheme and the host of the URL. The rest may be secret.
        origin: String,
        events: Vec<AlertKind>,
        queued: u32,
        /// How many alerts were dropped without being delivered.
        dropped: u64,
        /// Why the last attempt failed.
        failure: Option<String>,
    }
    SetWebhook {
        url: String,
        /// All events if empty.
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
        /// Shown only once: the mesh does not store it.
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
        /// The id of the mesh. A 0.2 node leaves it out, and also ignores `request-id`.
        mesh: Option<String>,
    }
    Token {
        token: String,
    }
    Opened {
        /// The session's path after `/v1/sessions/`.
        session: String,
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum CertificateState {
    /// The host has none, and is to get none.
    #[default]
    None,
    /// The name of an added host does not lead to the mesh yet.
    WaitingForDns,
    Ordering,
    Failed,
    /// If it cannot be renewed, `problem` says so.
    Valid,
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
    /// The services that are affected although the request did not name them.
    pub fn bystanders(&self) -> Vec<String> {
        let cascaded = self.removed.iter().filter(|it| it.cascaded).map(|it| it.service.clone());
        cascaded.chain(self.unbound.iter().map(|it| it.consumer.clone())).collect()
    }
}
