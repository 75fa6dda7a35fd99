//! What can be asked of the catalog.
//!
//! Commands are stored in the log, so a released variant keeps its position and its meaning.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use imbl::{OrdMap, ordmap::DiffItem};
use serde::{Deserialize, Serialize, Serializer};

use super::{
    Account, Authority, BackupKey, BackupTarget, DnsState, FactKey, Issued, Lifetime, MeshPolicy,
    OfferedCopy, OrderFault, Outage, PolicyModule, Restore, Subject, Subnet, VolumeCopy,
};
use crate::{
    codec::{self, Feature, Since},
    ids::{
        Digest, Index, NodeId, RequestId, RevisionNo, ServiceId, ServiceName, SlotNo, StandbyId,
        TaskId,
    },
    model::{
        AlertKind, Backup, Binding, ContentKind, Credential, Destinations, EndedTask, EventKind,
        IngressSetting, JobState, Maintenance, Message, OneOff, Profile, ReleaseNo, Replication,
        Rollout, ServiceSpec, Shutdown, Sleep, Task,
    },
    policy::{Decision, Hook, PolicyChoice},
    time::Timestamp,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Proposal {
    pub request: RequestId,
    /// The proposer's clock. Applying a command never reads a clock.
    pub at: Timestamp,
    pub command: Command,
    /// Who gave the command, as `USER@NODE` or `credential:NAME`.
    pub actor: Since<2, Option<String>>,
    pub options: Since<2, Options>,
    /// The credential that the command came with. None if it came through the local socket.
    pub credential: Since<2, Option<Digest>>,
    /// The level of the features that it [needs](Self::needing). This takes no bytes: it raises the
    /// level at which the proposal is encoded, which is how a leader of any version learns of it.
    #[serde(skip_deserializing, serialize_with = "require_level")]
    pub min_format: u8,
}

/// Flags that were added to commands after level 1.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Options {
    /// An undo or a restart takes each external secret as it is now.
    pub takes_current_secrets: bool,
    /// The message of the release that a deploy or a project's undo creates.
    pub message: String,
    /// If one service of a deploy fails, all are rolled back.
    pub is_atomic: bool,
    /// The rollout that a command to one service is meant for.
    pub expected: Since<3, Option<ExpectedRollout>>,
    /// For the project that a deploy is of.
    pub lifetime: Since<3, Option<Lifetime>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ExpectedRollout {
    pub id: Index,
    /// A rollout keeps its id when it turns into a rollback, but not its target.
    pub target: Option<RevisionNo>,
}

impl Proposal {
    pub fn new(request: RequestId, at: Timestamp, command: Command) -> Self {
        Self {
            request,
            at,
            command,
            actor: Since(None),
            options: Since::default(),
            credential: Since(None),
            min_format: 0,
        }
    }

    /// Unlike [`codec::decode`], this keeps the level that the proposer asked for.
    pub fn decode(bytes: &[u8]) -> Result<Self, codec::DecodeError> {
        codec::decode(bytes).map(|proposal| Self { min_format: bytes[0], ..proposal })
    }

    /// States that the command needs `feature`, where its bytes do not show that. The mesh's format
    /// is then raised to the feature's level, or the command is refused.
    #[must_use]
    pub fn needing(self, feature: Feature) -> Self {
        Self { min_format: self.min_format.max(feature.level()), ..self }
    }

    #[must_use]
    pub fn with(self, options: Options) -> Self {
        Self { options: Since(options), ..self }
    }
}

fn require_level<S: Serializer>(level: &u8, to: S) -> Result<S::Ok, S::Error> {
    codec::require(*level)?;
    to.serialize_unit()
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Command {
    Node(NodeId, NodeCommand),
    Deploy {
        services: Vec<ServiceSpec>,
        prune: Option<RemovalOrder>,
    },
    Service(ServiceId, ServiceCommand),
    Scale(Vec<(ServiceId, u32)>),
    Remove(RemovalOrder),
    Plan(Box<Plan>),
    /// Decisions that led to no change, such as a refused removal.
    Record(Vec<(ServiceId, Decision)>),
    StopTask(TaskId),
    AddPolicy {
        name: String,
        module: PolicyModule,
    },
    RemovePolicy(String),
    DefaultPolicy {
        hook: Hook,
        name: String,
        settings: String,
    },
    Set(Setting),
    RotateToken(String),
    RaiseFormat(#[serde(serialize_with = "super::state::at_own_level")] u8),
    /// Stores a secret or a config, and updates the services that use it.
    SetContent {
        kind: ContentKind,
        name: String,
        bytes: Vec<u8>,
    },
    RemoveContent {
        kind: ContentKind,
        name: String,
    },
    /// Forgets a volume whose data has been deleted.
    ForgetVolume(String),
    /// Volumes that were found where the catalog did not know of them.
    RecordCopies {
        #[serde(serialize_with = "codec::needs::<2, _, _>")]
        copies: Vec<VolumeCopy>,
        /// The node whose removal they are recorded for.
        leaving: Option<NodeId>,
    },
    /// As `RaiseFormat`, but ignores the version of `leaving`, which is dead and is removed next.
    RaiseFormatWithout {
        #[serde(serialize_with = "codec::needs::<2, _, _>")]
        format: u8,
        leaving: NodeId,
    },
    Certificate(#[serde(serialize_with = "codec::needs::<2, _, _>")] CertificateCommand),
    /// The mesh's shadow for a hook, or none.
    DefaultShadow(#[serde(serialize_with = "codec::needs::<2, _, _>")] Hook, Option<PolicyChoice>),
    /// Suspends services, or with `false` resumes them.
    Suspend(#[serde(serialize_with = "codec::needs::<2, _, _>")] BTreeSet<ServiceId>, bool),
    UndoRelease {
        #[serde(serialize_with = "codec::needs::<2, _, _>")]
        project: String,
        to: Option<ReleaseNo>,
    },
    /// Runs a scheduled service now.
    Trigger(#[serde(serialize_with = "codec::needs::<2, _, _>")] ServiceId),
    BeginOneOff {
        #[serde(serialize_with = "codec::needs::<2, _, _>")]
        service: ServiceId,
        task: TaskId,
        one_off: OneOff,
    },
    EndOneOff {
        #[serde(serialize_with = "codec::needs::<2, _, _>")]
        service: ServiceId,
        task: TaskId,
        /// Completes "the task …".
        ending: String,
    },
    Webhook(#[serde(serialize_with = "codec::needs::<2, _, _>")] String, WebhookCommand),
    Move(#[serde(serialize_with = "codec::needs::<2, _, _>")] MoveCommand),
    /// The node's unused copy of a volume has been deleted.
    ForgetCopy(#[serde(serialize_with = "codec::needs::<2, _, _>")] String, NodeId),
    AddCredential(#[serde(serialize_with = "codec::needs::<2, _, _>")] Digest, Credential),
    RemoveCredential(#[serde(serialize_with = "codec::needs::<2, _, _>")] String),
    Data(#[serde(serialize_with = "codec::needs::<3, _, _>")] DataCommand),
    Backup(#[serde(serialize_with = "codec::needs::<3, _, _>")] BackupCommand),
    Standby(#[serde(serialize_with = "codec::needs::<3, _, _>")] StandbyId, StandbyCommand),
    Policy(#[serde(serialize_with = "codec::needs::<3, _, _>")] PolicyCommand),
    Ingress(#[serde(serialize_with = "codec::needs::<3, _, _>")] IngressCommand),
    Expiry(#[serde(serialize_with = "codec::needs::<3, _, _>")] String, ExpiryCommand),
    Health(#[serde(serialize_with = "codec::needs::<3, _, _>")] HealthCommand),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum HealthCommand {
    /// All the lasting problems of a service, from its supervisor of `epoch`.
    OfService { service: ServiceId, epoch: u64, problems: BTreeMap<AlertKind, String> },
    /// All the lasting problems that a node has found on its host.
    OfNode { node: NodeId, problems: BTreeMap<AlertKind, String> },
    /// From the leader: the causes of these alerts have ended.
    Resolve(Vec<(Subject, AlertKind, RequestId)>),
    /// From the leader: the mesh has just been without a quorum for this long.
    Outage { leader: NodeId, length: Duration },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum PolicyCommand {
    /// With `keeps_others` it joins the hook's defaults, and otherwise replaces them all.
    SetDefault {
        hook: Hook,
        policy: MeshPolicy,
        keeps_others: bool,
    },
    RemoveDefault {
        hook: Hook,
        name: String,
    },
    /// Swaps a name's module with the one that it replaced.
    Undo(String),
    SetFact {
        key: FactKey,
        value: String,
        expires_at: Option<Timestamp>,
        authority: Authority,
    },
    RemoveFact(FactKey),
    /// For a service that does not exist, and so has no decisions.
    RecordDenial {
        service: ServiceName,
        policy: String,
        reason: String,
    },
}

impl Command {
    /// Whether giving it twice does the work twice: another run, another restart, or a step past
    /// the next pause. The other commands are idempotent.
    pub fn repeats_its_work(&self) -> bool {
        use ServiceCommand::{Restart, RestartSlot, Resume, Switchover};
        matches!(
            self,
            Self::Trigger(_)
                | Self::Service(_, Restart | RestartSlot(_) | Resume | Switchover { to: None, .. })
        )
    }

    /// Whether it can add user-supplied data. All other growth is bounded by the histories' limits.
    pub fn stores_data(&self) -> bool {
        matches!(
            self,
            Self::Deploy { .. }
                | Self::SetContent { .. }
                | Self::UndoRelease { .. }
                | Self::Service(_, ServiceCommand::Restart | ServiceCommand::Undo { .. })
        )
    }

    pub fn affects_ingress(&self) -> bool {
        matches!(
            self,
            Self::Deploy { .. }
                | Self::Service(_, ServiceCommand::Undo { .. })
                | Self::UndoRelease { .. }
                | Self::Set(Setting::Ingress(_) | Setting::EncryptTraffic(_))
                | Self::SetContent { .. }
                | Self::Ingress(_)
        )
    }

    /// Whether it records that a node has joined or restarted.
    pub fn is_join(&self) -> bool {
        matches!(self, Self::Node(_, NodeCommand::Admit { .. } | NodeCommand::Register(_)))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum NodeCommand {
    /// `token` is the digest of the join token that the node proved, which may have been rotated
    /// since.
    Admit {
        profile: Profile,
        token: Digest,
    },
    /// Its daemon has started.
    Register(Profile),
    /// Its daemon is stopping cleanly.
    Leave {
        generation: u64,
    },
    // What the leader has observed. `seen` is the node's `changed_at`, so a late report does
    // nothing.
    Lose {
        seen: Index,
    },
    Fence {
        seen: Index,
    },
    Return {
        seen: Index,
    },
    Drain(bool),
    Label(BTreeMap<String, Option<String>>),
    Remove {
        force: bool,
    },
    /// The last step of a removal.
    Forget,
    Strays(BTreeMap<TaskId, String>),
    /// Whether its container engine answers.
    Engine(bool),
    /// This node is the same host as `former`, and gets that node's labels, volumes and tasks.
    TakeOver {
        #[serde(serialize_with = "codec::needs::<2, _, _>")]
        former: NodeId,
    },
    /// As `Drain(true)`, with the nodes that its tasks should go to.
    DrainTo(#[serde(serialize_with = "codec::needs::<3, _, _>")] Arc<Destinations>),
    /// It is about to reboot its host. This is refused while another node is shutting down.
    Reboot(#[serde(serialize_with = "codec::needs::<3, _, _>")] Shutdown),
    CancelReboot(#[serde(serialize_with = "codec::needs::<3, _, _>")] ()),
    /// Its host has begun to shut down.
    ShutDown {
        #[serde(serialize_with = "codec::needs::<3, _, _>")]
        generation: u64,
    },
    /// Records who has sent it a new binary.
    Upgrade(#[serde(serialize_with = "codec::needs::<3, _, _>")] ()),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ServiceCommand {
    Pause,
    Resume,
    Cancel,
    Restart,
    Undo {
        to: Option<RevisionNo>,
    },
    Rebalance,
    RestartSlot(#[serde(serialize_with = "codec::needs::<2, _, _>")] SlotNo),
    Switchover {
        #[serde(serialize_with = "codec::needs::<3, _, _>")]
        to: Option<SlotNo>,
        force: bool,
    },
    Promote(#[serde(serialize_with = "codec::needs::<3, _, _>")] ()),
    Approve(#[serde(serialize_with = "codec::needs::<3, _, _>")] ()),
}

/// A whole cascade, decided beforehand.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RemovalOrder {
    pub named: BTreeSet<ServiceId>,
    pub cascaded: BTreeSet<ServiceId>,
    /// Provider and consumer of each binding that goes while its consumer stays.
    pub severed: BTreeSet<(ServiceId, ServiceId)>,
    pub force: bool,
    pub decisions: Vec<(ServiceId, Decision)>,
}

/// The entries of a map to set, or to remove.
pub type Edits<K, V> = Vec<(K, Option<V>)>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub service: ServiceId,
    pub epoch: u64,
    pub version: Index,
    pub changes: Changes,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Changes {
    pub tasks: Edits<TaskId, Task>,
    pub slots: Edits<SlotNo, RevisionNo>,
    pub homes: Edits<SlotNo, NodeId>,
    pub bindings: Edits<ServiceId, Binding>,
    pub rollout: Option<Rollout>,
    pub rebalanced: bool,
    pub stable: Option<RevisionNo>,
    pub ran_to_completion: Vec<RevisionNo>,
    pub deleted_revisions: Vec<RevisionNo>,
    pub ended: Vec<EndedTask>,
    pub decisions: Vec<Decision>,
    pub events: Vec<(EventKind, Message)>,
    /// The removal is complete, so the service's record is deleted.
    pub removed: bool,
    pub replicas: Since<2, Option<u32>>,
    /// The slots whose replacement is done, or is no longer needed.
    pub replaced: Since<2, Vec<SlotNo>>,
    pub job: Since<2, Option<JobState>>,
    /// One of each kind at most.
    pub alerts: Since<2, BTreeMap<AlertKind, Message>>,
    /// The paths that each revision's image was reported to declare.
    pub image_volumes: Since<3, BTreeMap<RevisionNo, BTreeSet<String>>>,
    /// The new record, or `Some(None)` to drop it.
    pub replication: Since<3, Option<Option<Arc<Replication>>>>,
    pub sleep: Since<3, Option<Sleep>>,
}

pub fn edits<K: Ord + Clone, V: Clone + PartialEq>(
    old: &OrdMap<K, V>,
    new: &OrdMap<K, V>,
) -> Edits<K, V> {
    let edit = |change: DiffItem<K, V>| match change {
        DiffItem::Add(key, value) | DiffItem::Update { new: (key, value), .. } => {
            (key.clone(), Some(value.clone()))
        }
        DiffItem::Remove(key, _) => (key.clone(), None),
    };
    old.diff(new).map(edit).collect()
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum MoveCommand {
    Begin {
        name: String,
        to: NodeId,
        bytes: u64,
    },
    Switch(Index),
    Finish(Index),
    Abort(Index, String),
    /// `Switch` and `Abort` apply to a restore too.
    BeginRestore {
        #[serde(serialize_with = "codec::needs::<3, _, _>")]
        restore: Restore,
        to: NodeId,
    },
    /// `kept` are the destinations that had files.
    FinishRestore {
        #[serde(serialize_with = "codec::needs::<3, _, _>")]
        id: Index,
        kept: BTreeSet<String>,
    },
}

impl From<MoveCommand> for Command {
    fn from(command: MoveCommand) -> Self {
        Self::Move(command)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum BackupCommand {
    /// `repository` is restic's id for it.
    SetTarget {
        target: BackupTarget,
        repository: String,
    },
    RemoveTarget,
    /// Starts and ends the records of what is to be backed up.
    Track {
        add: Vec<BackupKey>,
        remove: Vec<BackupKey>,
    },
    Succeeded {
        key: BackupKey,
        backup: Backup,
        frozen_millis: u64,
    },
    Failed {
        key: BackupKey,
        error: String,
    },
    /// `newest` is the time of the last backup, so that a late report does nothing.
    Overdue {
        key: BackupKey,
        newest: Option<Timestamp>,
    },
    Verified {
        key: BackupKey,
        backup: String,
        error: Option<String>,
    },
    Pruned,
    /// Tasks may start without these volumes and host paths, which belonged to lost nodes.
    StopAwaiting(BTreeSet<(String, NodeId)>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum StandbyCommand {
    /// From the home: makes or changes the set. Other sets with any of these volumes end.
    Assign { home: NodeId, volumes: BTreeSet<String>, nodes: BTreeSet<NodeId> },
    /// From the home: no file asks for the copies any more.
    End { home: NodeId },
    /// From the home, when the copies fall behind or catch up.
    Report { home: NodeId, behind: Option<String> },
    /// An import has replaced the data of a volume, so the copies are of other data.
    Invalidate,
    /// From a standby, for the `outage` of `home` that it has timed.
    Offer { node: NodeId, term: u64, home: NodeId, outage: Outage, copy: Option<OfferedCopy> },
    /// Makes the node of `offer` the home. Unless `by_hand`, the policies must have accepted it.
    FailOver { offer: Index, by_hand: bool },
    /// Ends a move to a standby, whose copy of `term` has the last changes.
    FinishMove { id: Index, term: u64 },
    /// From the new home. `set_aside` has the new name of any other data that a volume had there.
    Installed { node: NodeId, set_aside: BTreeMap<String, String> },
    /// From a standby that has kept its copy of each volume under a new name, and leaves the set.
    SetAside { node: NodeId, names: BTreeMap<String, String> },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum CertificateCommand {
    Register(Account),
    /// `after` is the previous order, so that only one of two racing nodes begins.
    Begin {
        host: String,
        after: Index,
        pause: Duration,
    },
    Challenge {
        host: String,
        order: Index,
        token: String,
        answer: String,
    },
    Issue {
        host: String,
        order: Index,
        issued: Issued,
        pause: Duration,
    },
    Fail {
        host: String,
        order: Index,
        why: String,
        pause: Duration,
        fault: OrderFault,
    },
    /// An operator has fixed the cause, so the next order need not wait.
    Retry(String),
    Forget(String),
    /// An operator wants a new certificate now.
    Renew(#[serde(serialize_with = "codec::needs::<3, _, _>")] String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum IngressCommand {
    AddHost {
        host: String,
        like: String,
        project: String,
    },
    RemoveHost(String),
    /// From the leader: where some added hosts lead.
    RecordDns(Vec<(String, DnsState)>),
    /// Begins a service's maintenance, or with `None` ends it.
    Maintain(ServiceId, Option<Maintenance>),
    /// From a node whose gateway holds a request for a sleeping service.
    Wake(ServiceId),
}

/// From the leader, about one project.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ExpiryCommand {
    /// Removes its services, unless a deploy has moved its expiry from `at`.
    Begin {
        at: Timestamp,
        order: RemovalOrder,
    },
    Fail(String),
    /// Its services, volumes and secrets are gone.
    Finish,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum WebhookCommand {
    Set {
        url: String,
        key: Vec<u8>,
        kinds: BTreeSet<AlertKind>,
    },
    Remove,
    Delivered(RequestId),
    /// With an alert's id, that alert is dropped.
    Failed(String, Option<RequestId>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum DataCommand {
    /// Removes a node by force, and keeps its slots waiting for their data.
    RemoveNode(NodeId),
    /// Discards the data of a node that was removed by `RemoveNode`.
    Discard(NodeId),
    /// Makes `copy` the volume's home, if its home is still `replacing`.
    UseCopy { copy: VolumeCopy, replacing: Option<NodeId> },
    /// From a replica's node, which keeps its files of the volume `of` as `copy`.
    SetAside { of: String, copy: VolumeCopy },
    /// An archive has replaced the files of a replicated service's volume.
    Imported(VolumeCopy),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Setting {
    DisableCascadingDeletion(bool),
    TimeZone(String),
    ContainerSubnet(Subnet),
    Ingress(#[serde(serialize_with = "codec::needs::<2, _, _>")] IngressSetting),
    EncryptTraffic(#[serde(serialize_with = "codec::needs::<2, _, _>")] bool),
    /// The leader has tested the tunnel between all the nodes that the catalog had at `tested_at`.
    EncryptByDefault {
        #[serde(serialize_with = "codec::needs::<3, _, _>")]
        tested_at: Index,
    },
}
