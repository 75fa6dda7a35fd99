//! What can be asked of the catalog, and what it answers.
//!
//! Commands are stored, so a released one keeps its position and its meaning for good.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    CertificateCommand, DataCommand, MoveCommand, Plan, PolicyModule, Setting, VolumeCopy,
    WebhookCommand, Write,
};
use crate::{
    codec::{self, Since},
    ids::{Digest, Index, NodeId, RequestId, RevisionNo, ServiceId, ServiceName, SlotNo, TaskId},
    model::{ContentKind, Credential, EventKind, OneOff, Profile, ReleaseNo, ServiceSpec},
    policy::{Decision, Hook, PolicyChoice},
    text,
    time::Timestamp,
    words::words,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Proposal {
    pub request: RequestId,
    /// The proposer's clock: applying a command reads none.
    pub at: Timestamp,
    pub command: Command,
    /// Who gave the command, as `USER@NODE` or `credential:NAME`.
    pub actor: Since<2, Option<String>>,
    pub options: Since<2, Options>,
    /// The one that it was given with, unless it came by the socket.
    pub credential: Since<2, Option<Digest>>,
}

/// The flags of commands that release 1 had without them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Options {
    /// An undo or a restart takes each external secret as it is now.
    pub takes_current_secrets: bool,
    /// Of the release that a deploy or a project's undo makes.
    pub message: String,
    /// If one service of a deploy fails, all go back.
    pub is_atomic: bool,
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
        }
    }

    #[must_use]
    pub fn with(self, options: Options) -> Self {
        Self { options: Since(options), ..self }
    }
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
    RaiseFormat(#[serde(serialize_with = "super::format::at_own_level")] u8),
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
    /// Its data has been deleted.
    ForgetVolume(String),
    /// Volumes that were found where the catalog did not know of them.
    RecordCopies {
        #[serde(serialize_with = "codec::needs::<2, _, _>")]
        copies: Vec<VolumeCopy>,
        /// The node whose removal they are recorded for.
        leaving: Option<NodeId>,
    },
    /// The same as `RaiseFormat`, whatever release `leaving` ran: it is gone, and is removed next.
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
}

impl Command {
    /// Whether a person who gives it twice gets its work done twice: another run, another restart, or a
    /// step past the next pause. The others say what is to be, and change nothing the second time.
    pub fn repeats_its_work(&self) -> bool {
        use ServiceCommand::{Restart, RestartSlot, Resume};
        matches!(self, Self::Trigger(_) | Self::Service(_, Restart | RestartSlot(_) | Resume))
    }
}

impl Write {
    pub(super) fn run(&mut self, command: &Command) -> Result<Vec<Submission>, Rejection> {
        match command {
            Command::Deploy { services, prune } => return self.deploy(services, prune.as_ref()),
            Command::Service(id, command) => return Ok(vec![self.change_rollout(*id, command)?]),
            Command::Scale(counts) => {
                return counts.iter().map(|(id, count)| self.scale(*id, *count)).collect();
            }
            Command::Suspend(ids, is_suspended) => {
                return ids.iter().map(|id| self.suspend(*id, *is_suspended)).collect();
            }
            Command::UndoRelease { project, to } => return self.undo_release(project, *to),
            Command::Trigger(id) => return Ok(vec![self.trigger(*id)?]),
            Command::BeginOneOff { service, task, one_off } => {
                self.begin_one_off(*service, *task, one_off)?
            }
            Command::EndOneOff { service, task, ending } => {
                self.end_one_off(*service, *task, ending)
            }
            Command::Webhook(name, command) => self.change_webhook(name, command)?,
            Command::Move(command) => return self.change_move(command),
            Command::Data(command) => return self.change_data(command),
            Command::ForgetCopy(name, node) => self.forget_copy(name, *node)?,
            Command::AddCredential(key, credential) => self.add_credential(*key, credential)?,
            Command::RemoveCredential(name) => self.remove_credential(name)?,
            Command::Node(id, command) => self.change_node(*id, command)?,
            Command::Remove(order) => self.remove(order)?,
            Command::Plan(plan) => self.apply_plan(plan)?,
            Command::Record(decisions) => self.record(decisions),
            Command::StopTask(task) => self.stop_task(*task)?,
            Command::AddPolicy { name, module } => self.add_policy(name, module)?,
            Command::RemovePolicy(name) => self.remove_policy(name)?,
            Command::DefaultPolicy { hook, name, settings } => {
                self.default_policy(*hook, name, settings);
            }
            Command::DefaultShadow(hook, choice) => self.default_shadow(*hook, choice.as_ref()),
            Command::Set(setting) => self.set(setting)?,
            Command::RotateToken(token) => {
                self.catalog.token = token.as_str().into();
                self.event(EventKind::Mesh, None, "the join token was rotated");
            }
            Command::RaiseFormat(format) => self.raise_format(*format, None)?,
            Command::RaiseFormatWithout { format, leaving } => {
                self.raise_format(*format, Some(*leaving))?
            }
            Command::SetContent { kind, name, bytes } => {
                return self.set_content(*kind, name, bytes);
            }
            Command::RemoveContent { kind, name } => self.remove_content(*kind, name)?,
            Command::ForgetVolume(name) => self.forget_volume(name)?,
            Command::RecordCopies { copies, .. } => self.record_copies(copies),
            Command::Certificate(command) => self.change_certificates(command)?,
        }
        Ok(Vec::new())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum NodeCommand {
    /// `token` is the digest of the one that it proved, which may have been rotated since.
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
    // The leader's findings. `seen` is the node's `changed_at`, so a late one does nothing.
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
    /// It is the host that `former` was, and gets that node's labels, volumes and tasks.
    TakeOver {
        #[serde(serialize_with = "codec::needs::<2, _, _>")]
        former: NodeId,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ServiceCommand {
    Pause,
    Resume,
    Cancel,
    Restart,
    Undo { to: Option<RevisionNo> },
    Rebalance,
    RestartSlot(#[serde(serialize_with = "codec::needs::<2, _, _>")] SlotNo),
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Receipt {
    pub index: Index,
    pub services: Vec<Submission>,
}

/// What a command did to one service, and what to wait for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Submission {
    pub id: ServiceId,
    pub name: ServiceName,
    pub effect: Effect,
    pub rollout: Index,
    pub revision: RevisionNo,
    pub changes: Vec<String>,
}

words! {
    Effect {
        Create = "create",
        Update = "update",
        /// Only what restarts nothing has changed.
        Reconfigure = "reconfigure",
        /// The same revision is rolled out anew.
        Retry = "retry",
        Nothing = "unchanged",
    }
}

/// Why a command changed nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum Rejection {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Refused(String),
    #[error("{} is being removed; wait for that to finish", text::list(.0))]
    Removing(Vec<ServiceName>),
    /// It was made for a state that has since changed. Making it anew may succeed.
    #[error("{0}")]
    Outdated(String),
    #[error("another supervisor has taken over")]
    Deposed,
}

pub type Verdict = Result<Receipt, Rejection>;
