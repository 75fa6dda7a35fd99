//! Every message between nodes.
//!
//! A call is one stream: an [`Envelope`] one way, then a `Result<Reply, Refusal>` back. A request's
//! position is its tag, so new ones go at the end, with `since` and their format level. An older
//! node refuses them as [`Refusal::Unreadable`].

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::Duration,
};

use mesh_core::{
    catalog::{BackupTarget, Catalog, Location, Verdict},
    codec::{self, Since},
    history,
    ids::{Digest, Index, MeshId, NodeId, ServiceId, StandbyId, TaskId},
    model::{Image, ImageKey, Login, Port, Profile},
    report::RecentRequests,
    report::Report,
    routes::{Offer, OfferChange},
    signals::{OpenRequests, RouteQuery, Sample, Usage},
    status::ServiceStatus,
    time::Timestamp,
};
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, InstallSnapshotRequest, InstallSnapshotResponse,
    VoteRequest, VoteResponse,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_bytes::ByteBuf;

use crate::{
    backup::{BackupJob, TargetTest},
    host::HostStatus,
    log::{Cursor, FailedTask, Filter, LogId, Page, Window},
    raft::Types,
    session::{Input, Invocation, Output},
    standby::CopyStatus,
    volume::{Contents, Measures, Transfer},
};

#[derive(Debug, Serialize, Deserialize)]
pub struct Envelope {
    pub mesh: MeshId,
    /// Where the sender listens, in case the catalog does not have its new address yet.
    pub address: SocketAddr,
    #[serde(serialize_with = "at_its_level")]
    pub request: Request,
}

fn at_its_level<S: serde::Serializer>(request: &Request, to: S) -> Result<S::Ok, S::Error> {
    codec::require(request.since())?;
    request.serialize(to)
}

/// Why a peer refused a request without handling it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("the peer does not know this node as a member")]
    Stranger,
    #[error("this node has been removed from the mesh")]
    Removed,
    #[error("the peer belongs to another mesh")]
    OtherMesh,
    #[error("the peer belongs to a mesh that was recovered from this one")]
    Recovered,
    #[error("the peer could not read the request: {0}")]
    Unreadable(String),
}

/// Each lane has its own connection, so that a transfer never delays a heartbeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Lane {
    Control,
    Work,
    /// Large or slow calls.
    Bulk,
    /// Large appends to the log.
    Log,
}

pub trait Call: Into<Request> {
    type Reply: Serialize + DeserializeOwned;
    const LANE: Lane;
}

macro_rules! calls {
    ($(
        $(#[$doc:meta])* $lane:ident $name:ident $(since $level:literal)?
        { $($field:ident: $type:ty),* $(,)? } -> $reply:ty;
    )+) => {
        #[derive(Debug, Serialize, Deserialize)]
        pub enum Request {
            $($name($name),)+
        }

        impl Request {
            pub fn lane(&self) -> Lane {
                match self {
                    $(Self::$name(_) => Lane::$lane,)+
                }
            }

            /// The first format level whose nodes answer it.
            fn since(&self) -> u8 {
                match self {
                    $($(Self::$name(_) => $level,)?)+
                    _ => codec::FIRST_FORMAT,
                }
            }
        }

        $(
            $(#[$doc])*
            #[derive(Debug, Serialize, Deserialize)]
            pub struct $name {
                $(pub $field: $type,)*
            }

            impl From<$name> for Request {
                fn from(call: $name) -> Self {
                    Self::$name(call)
                }
            }

            impl Call for $name {
                type Reply = $reply;
                const LANE: Lane = Lane::$lane;
            }
        )+
    };
}

calls! {
    /// Asks to join the mesh. The caller need not be a member.
    Work Join { profile: Profile, proof: Option<[u8; 32]> } -> Result<Welcome, JoinRefusal>;
    Control Gossip { packet: ByteBuf } -> ();
    Control Append { request: AppendEntriesRequest<Types> }
        -> Result<AppendEntriesResponse<NodeId>, String>;
    Control Vote { request: VoteRequest<NodeId> } -> Result<VoteResponse<NodeId>, String>;
    Bulk Snapshot { request: InstallSnapshotRequest<Types> }
        -> Result<InstallSnapshotResponse<NodeId>, SnapshotRefusal>;
    /// The members that a peer knows, and how much of the log it holds.
    Control Survey {} -> Surveyed;
    /// Asks the leader to commit an encoded proposal. `checked_at` is the index of the catalog
    /// against which the sender has checked it.
    Work Propose { proposal: ByteBuf, checked_at: codec::Since<3, Option<Index>> }
        -> Result<Verdict, Declined>;
    /// The catalog's index, from a leader that has just heard from a quorum.
    Control Barrier {} -> Result<Index, Declined>;
    /// The index from which the caller's lease holds, and its duration. `None` for a lost node.
    Control Lease {} -> Result<Option<(Index, Duration)>, Declined>;
    Work Deliver { reports: Vec<Report> } -> ();
    /// An agent's reports on one service, for a reader that cannot reach the supervisor.
    Work Collect { service: ServiceId } -> Option<Report>;
    /// A supervisor's view as of `index` or later. With `seen`, it waits a while for a change.
    Bulk Inspect { service: ServiceId, index: Index, seen: Option<u64> } -> Option<ServiceStatus>;
    Bulk ReadLog { task: TaskId, from: Cursor } -> Result<Page, String>;
    /// Runs a command in a task's environment, and returns its standard output.
    Bulk Execute {
        task: TaskId,
        command: Vec<String>,
        environment: BTreeMap<String, String>,
        timeout: Duration,
    } -> Result<String, String>;
    /// One chunk of a blob; an empty one at its end.
    Bulk ReadBlob { digest: Digest, offset: u64 } -> Option<ByteBuf>;
    /// Asks a node to fetch a blob from the caller, and store it durably.
    Bulk HoldBlob { digest: Digest } -> Result<(), String>;
    /// Which of these a node has: images and volumes in its engine, processes' volumes, the sources
    /// of bind mounts, and ports to listen on.
    Bulk TakeInventory {
        images: BTreeSet<String>,
        volumes: BTreeSet<String>,
        directories: BTreeSet<String>,
        paths: BTreeSet<String>,
        ports: BTreeSet<Port>,
    } -> Result<Inventory, String>;
    /// Resolves an image's digest at its registry, through the node's engine.
    Bulk ResolveImage { image: Image, login: Option<Login> } -> Result<String, String>;
    /// Deletes a volume's data, unless it is in use as of `index` or later.
    Bulk DeleteVolume { name: String, index: Index } -> Result<(), String>;
    /// Starts a command for `exec`, and returns the session number that the next three calls use.
    Bulk OpenSession { task: TaskId, invocation: Invocation } -> Result<u64, String>;
    Bulk WriteSession { session: u64, input: Input } -> Result<bool, String>;
    Bulk ReadSession { session: u64 } -> Result<Option<Output>, String>;
    Bulk CloseSession { session: u64 } -> ();
    /// Offers the caller's healthy tasks, as of the catalog at `index`. The node replies once its
    /// routes include them, with its own offer if that is wanted.
    Work Exchange { offer: Offer, index: Index, wants_reply: bool } -> Option<Offer>;
    /// The digest of a node's catalog as of one log entry, if the node still has it.
    Bulk ReadDigest since 2 { log_index: u64 } -> Option<Digest>;
    /// One chunk of a node's encoded snapshot, or an empty one at its end. The node first takes a
    /// new snapshot if its own is older than `log_index`.
    Bulk ReadSnapshot since 2 { log_index: u64, offset: u64 } -> Result<SnapshotChunk, String>;
    /// For `doctor`. The padding shows whether full packets get through.
    Work Echo since 2 { padding: ByteBuf } -> Echoed;
    /// Answered once the node's gateway follows the catalog at `index`.
    Work Settle since 2 { index: Index } -> ();
    Bulk ReadAccessLog since 2 { service: ServiceId, from: Cursor } -> Result<Page, String>;
    /// With `settle_at`, it is answered once the node's gateway follows the catalog at that index.
    Work ReadSignals since 2 {
        service: ServiceId,
        settle_at: Option<Index>,
        routes: Since<3, Option<RouteQuery>>,
    } -> Sample;
    Bulk SeekLog since 2 { log: LogId, window: Window } -> Result<Cursor, String>;
    /// Starts a one-off task that is in the catalog at `index`, and returns its session number.
    Bulk OpenOneOff since 2 {
        service: ServiceId, task: TaskId, index: Index, invocation: Invocation,
    } -> Result<u64, String>;
    Bulk ReadUsage since 2 { services: BTreeSet<ServiceId> } -> Usage;
    /// Keeps a session open while the caller is not ready for more output.
    Work KeepSession since 2 { session: u64 } -> ();
    Bulk MeasureVolumes since 2 { names: BTreeSet<String>, in_engine: bool }
        -> Result<Measures, String>;
    /// Returns a session number. If the transfer fails, the session's standard error says why.
    Bulk OpenVolumes since 2 { names: Vec<String>, in_engine: bool, transfer: Transfer }
        -> Result<u64, String>;
    /// The volume move that a node is receiving, the bytes received, and what it is waiting for.
    Work ReadMoveProgress since 2 {} -> Option<(Index, u64, Option<String>)>;
    /// The engine's id. It is equal for nodes that share an engine, as those of `dev` do.
    Bulk IdentifyEngine since 2 {} -> Result<String, String>;
    /// Sent by the holder of a credential, which is the connection's key. The reply proves that the
    /// node belongs to the mesh. After that, each stream is one HTTP exchange.
    Work Greet since 2 {} -> Result<[u8; 32], String>;
    Bulk FindImage since 2 { key: ImageKey } -> Option<ImageCopy>;
    /// Asks a node to copy a whole image into its store, from its engine or from other nodes.
    /// Returns the manifest's digest.
    Bulk HoldImage since 2 { key: ImageKey } -> Result<Digest, String>;
    /// The size of a layer, configuration or manifest, if the node has all of it. The node then
    /// keeps it for a while.
    Bulk FindImageBlob since 2 { digest: Digest } -> Option<u64>;
    Bulk ReadImageBlob since 2 { digest: Digest, offset: u64 } -> Result<ByteBuf, String>;
    /// Sent after a download of the blob failed. The node deletes its copy if that is damaged.
    Bulk VerifyImageBlob since 2 { digest: Digest } -> ();
    /// [`Inspect`] for a listing. It leaves out the services that the node does not supervise.
    Bulk InspectMany since 2 { services: Vec<ServiceId>, index: Index } -> Vec<ServiceStatus>;
    /// An incremental [`Exchange`]. Returns whether the node had the offer that it builds on.
    Work ChangeOffer since 2 { change: OfferChange, index: Index } -> bool;
    /// Asks a node to forward a packet as its own [`Gossip`].
    Control ForwardGossip since 2 { to: NodeId, packet: ByteBuf } -> ();
    /// Asks a node to open its tunnel for a while to the nodes in the catalog at `index`, even if
    /// the mesh does not encrypt. Returns the UDP port on which it echoes probes.
    Work PrepareTunnel since 3 { index: Index } -> Result<u16, String>;
    /// Asks a node to probe these hosts through its tunnel. Returns those that did not answer.
    Work ProbeTunnel since 3 { ports: BTreeMap<IpAddr, u16>, patience: Duration }
        -> Result<BTreeSet<IpAddr>, String>;
    /// `None` if the node has no such volume.
    Bulk DescribeVolume since 3 { name: String, in_engine: bool }
        -> Result<Option<Contents>, String>;
    /// A person has chosen the node's copy of a volume. It is made, empty, if it does not exist.
    Bulk AcceptVolume since 3 { name: String, in_engine: bool } -> Result<(), String>;
    /// Returns the host paths that are not empty.
    Bulk FindData since 3 { paths: BTreeSet<String> } -> BTreeSet<String>;
    /// Which of these ports another program listens on.
    Bulk FindPortsInUse since 3 { ports: BTreeSet<Port> } -> BTreeSet<Port>;
    /// Opens the repository, and writes a lock to it.
    Bulk TestBackupTarget since 3 { target: BackupTarget } -> Result<TargetTest, String>;
    /// Runs a job against the catalog at `index` or later, and returns its session number.
    Bulk OpenBackupJob since 3 { job: BackupJob, index: Index } -> Result<u64, String>;
    /// The disk space of each of these, if the node has measured it recently or can do so quickly.
    Bulk ReadDataSizes since 3 { locations: Vec<Location> } -> Vec<Option<u64>>;
    /// Returns the number of a session in which the home sends the rounds of a standby copy.
    Bulk OpenStandby since 3 { set: StandbyId, term: u64 } -> Result<u64, String>;
    Work ReadStandbyCopies since 3 {} -> Vec<CopyStatus>;
    Work ReadLoad since 3 {} -> Option<Load>;
    /// How long since a service last had a request or a connection on the node. `None` if never.
    Work ReadIdleness since 3 { service: ServiceId } -> Option<Duration>;
    Work ReadOpenRequests since 3 { task: TaskId } -> OpenRequests;
    Bulk SearchLog since 3 { log: LogId, from: Cursor, filter: Filter } -> Result<Page, String>;
    /// Those of `project`, and those that answer to one of `names`.
    Bulk FindFailedTasks since 3 { project: Option<String>, names: Vec<String> } -> Vec<FailedTask>;
    /// Tells these services' supervisors that most of their requests have just failed here.
    Work SuspectRequests since 3 { services: Vec<ServiceId> } -> ();
    Work ReadRecentRequests since 3 { service: ServiceId } -> RecentRequests;
    Bulk ReadHistory since 3 { query: history::Query } -> Result<history::Page, String>;
    Bulk ReadHost since 3 {} -> Result<HostStatus, String>;
    /// Answered once the node has the binary, which is an image blob, and has begun to install it.
    Bulk UpgradeHost since 3 { program: Digest, patience: Duration } -> Result<(), String>;
    /// Fails if the host has booted since `boot_id`.
    Bulk RebootHost since 3 { boot_id: String } -> Result<(), String>;
}

/// Of a whole host, including what meshnode does not run.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Load {
    /// Over the last minute.
    pub load_average: f64,
    pub available_memory_bytes: u64,
}

/// The members as of one index. A node whose catalog is missing or far behind needs it to accept a
/// leader that it has never heard of.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Roster {
    pub mesh: MeshId,
    pub index: Index,
    pub members: BTreeMap<NodeId, Member>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub key: Vec<u8>,
    pub address: SocketAddr,
}

impl Roster {
    pub fn of(catalog: &Catalog) -> Self {
        let profiles = catalog.nodes.values().map(|node| (node.id, &node.profile));
        let members =
            profiles.map(|(id, it)| (id, Member { key: it.key.clone(), address: it.address }));
        Self { mesh: catalog.mesh, index: catalog.index, members: members.collect() }
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Inventory {
    /// Each image's id, by name.
    pub images: BTreeMap<String, String>,
    pub volumes: BTreeSet<String>,
    pub missing_paths: BTreeSet<String>,
    /// Each port with the reason why it cannot be used.
    pub unusable_ports: Vec<(Port, String)>,
}

/// Where a node has an image.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum ImageCopy {
    /// With its manifest.
    InStore(Digest),
    InEngine,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Welcome {
    pub roster: Roster,
    /// Proves that the answering node also has the token.
    pub proof: [u8; 32],
}

#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
pub enum JoinRefusal {
    #[error("the joining node gave no token")]
    NoToken,
    #[error("the join token is wrong")]
    WrongToken,
    #[error("{0}")]
    Rejected(String),
    /// Asking again may succeed.
    #[error("{0}")]
    NotNow(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum SnapshotRefusal {
    /// A chunk went missing, so the transfer must start again.
    Mismatch(openraft::error::InstallSnapshotError),
    Stopped(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SnapshotChunk {
    /// How many log entries the snapshot covers. Chunks of the same snapshot agree on this.
    pub length: u64,
    pub bytes: ByteBuf,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Echoed {
    /// The node's wall clock.
    pub at: Timestamp,
    /// Its address on the containers' network, while it serves names there.
    pub gateway: Option<Ipv4Addr>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Surveyed {
    pub roster: Roster,
    pub last_log_index: Option<u64>,
}

/// Why a node did not act as the leader.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Declined {
    /// Nothing was done. The leader may be this other node.
    NotLeader(Option<NodeId>),
    /// The node accepted the proposal, but does not know its outcome.
    Unknown,
}
