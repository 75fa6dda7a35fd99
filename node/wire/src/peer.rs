//! Every message between nodes.
//!
//! A call is one stream: an [`Envelope`] one way, then a `Result<Reply, Refusal>` back. New
//! requests go at the end of the list, as their position is their tag, and say `since` which format
//! level they exist. An older node refuses such a one as [`Refusal::Unreadable`].

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::Duration,
};

use mesh_core::{
    catalog::{Catalog, Verdict},
    codec,
    ids::{Digest, Index, MeshId, NodeId, ServiceId, TaskId},
    model::{Image, ImageKey, Login, Port, Profile},
    report::Report,
    routes::{Offer, OfferChange},
    signals::{Sample, Usage},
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
    log::{Cursor, LogId, Page, Window},
    raft::Types,
    session::{Input, Invocation, Output},
    volume::{Contents, Measures, Transfer},
};

#[derive(Debug, Serialize, Deserialize)]
pub struct Envelope {
    pub mesh: MeshId,
    /// Where the sender listens, in case the catalog has yet to hear that it has moved.
    pub address: SocketAddr,
    #[serde(serialize_with = "at_its_level")]
    pub request: Request,
}

fn at_its_level<S: serde::Serializer>(request: &Request, to: S) -> Result<S::Ok, S::Error> {
    codec::require(request.since().unwrap_or(codec::FIRST_FORMAT))?;
    request.serialize(to)
}

/// Why a request was not even looked at.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("it does not know this node as a member")]
    Stranger,
    #[error("this node has been removed from the mesh")]
    Removed,
    #[error("it belongs to another mesh")]
    OtherMesh,
    #[error("it belongs to a mesh that was recovered from this one")]
    Recovered,
    #[error("it could not read the request: {0}")]
    Unreadable(String),
}

/// Each has a connection of its own, so that no transfer holds up a heartbeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Lane {
    Control,
    Work,
    /// Large, or long in coming.
    Bulk,
    /// Large appends to the log.
    Log,
}

pub trait Call: Into<Request> {
    type Reply: Serialize + DeserializeOwned;
    const LANE: Lane;
    /// The first format level whose nodes answer it.
    const SINCE: u8 = mesh_core::codec::FIRST_FORMAT;
}

macro_rules! calls {
    ($($(#[$doc:meta])* $lane:ident $name:ident $(since $level:literal)? { $($field:ident: $type:ty),* $(,)? } -> $reply:ty;)+) => {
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

            fn since(&self) -> Option<u8> {
                match self {
                    $($(Self::$name(_) => Some($level),)?)+
                    _ => None,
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
                $(const SINCE: u8 = $level;)?
            }
        )+
    };
}

calls! {
    /// The one request that a node which is no member may make.
    Work Join { profile: Profile, proof: Option<[u8; 32]> } -> Result<Welcome, JoinRefusal>;
    Control Gossip { packet: ByteBuf } -> ();
    Control Append { request: AppendEntriesRequest<Types> } -> Result<AppendEntriesResponse<NodeId>, String>;
    Control Vote { request: VoteRequest<NodeId> } -> Result<VoteResponse<NodeId>, String>;
    Bulk Snapshot { request: InstallSnapshotRequest<Types> } -> Result<InstallSnapshotResponse<NodeId>, SnapshotRefusal>;
    /// The members that a peer knows, and how much of the log it holds.
    Control Survey {} -> Surveyed;
    /// Has the leader commit an encoded proposal.
    Work Propose { proposal: ByteBuf } -> Result<Verdict, Declined>;
    /// The catalog's index, from a leader that has just heard from a quorum.
    Control Barrier {} -> Result<Index, Declined>;
    /// The index from which the caller's lease holds, and its length; none for a lost node.
    Control Lease {} -> Result<Option<(Index, Duration)>, Declined>;
    Work Deliver { reports: Vec<Report> } -> ();
    /// An agent's reports on one service, for a reader that cannot reach the supervisor.
    Work Collect { service: ServiceId } -> Option<Report>;
    /// A supervisor's view as of `index` or later. With `seen`, it waits a while for a change.
    Bulk Inspect { service: ServiceId, index: Index, seen: Option<u64> } -> Option<ServiceStatus>;
    Bulk ReadLog { task: TaskId, from: Cursor } -> Result<Page, String>;
    /// Runs a command as a task would be run, and gives its standard output.
    Bulk Execute {
        task: TaskId,
        command: Vec<String>,
        environment: BTreeMap<String, String>,
        timeout: Duration,
    } -> Result<String, String>;
    /// One chunk of a blob; an empty one at its end.
    Bulk ReadBlob { digest: Digest, offset: u64 } -> Option<ByteBuf>;
    /// Has a node fetch a blob from the caller, and store it durably.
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
    /// Has a node's engine ask an image's registry for its digest.
    Bulk ResolveImage { image: Image, login: Option<Login> } -> Result<String, String>;
    /// Deletes a volume's data, unless it is in use as of `index` or later.
    Bulk DeleteVolume { name: String, index: Index } -> Result<(), String>;
    /// Starts a command for `exec`, and gives the number by which the next three calls know it.
    Bulk OpenSession { task: TaskId, invocation: Invocation } -> Result<u64, String>;
    Bulk WriteSession { session: u64, input: Input } -> Result<bool, String>;
    Bulk ReadSession { session: u64 } -> Result<Option<Output>, String>;
    Bulk CloseSession { session: u64 } -> ();
    /// The caller's healthy tasks, as of the catalog at `index`. The reply comes once the node's routes
    /// follow them, with its own if they are wanted.
    Work Exchange { offer: Offer, index: Index, wants_reply: bool } -> Option<Offer>;
    /// Of a node's catalog as of one entry of the log, if it still has that.
    Bulk ReadDigest since 2 { log_index: u64 } -> Option<Digest>;
    /// One chunk of a node's encoded snapshot, which it first renews if that is older than
    /// `log_index`. An empty one at its end.
    Bulk ReadSnapshot since 2 { log_index: u64, offset: u64 } -> Result<SnapshotChunk, String>;
    /// For `doctor`. The padding shows whether full packets get through.
    Work Echo since 2 { padding: ByteBuf } -> Echoed;
    /// Answered once the node's gateway follows the catalog at `index`.
    Work Settle since 2 { index: Index } -> ();
    Bulk ReadAccessLog since 2 { service: ServiceId, from: Cursor } -> Result<Page, String>;
    /// With `settle_at`, it is answered once the node's gateway follows the catalog at that index.
    Work ReadSignals since 2 { service: ServiceId, settle_at: Option<Index> } -> Sample;
    Bulk SeekLog since 2 { log: LogId, window: Window } -> Result<Cursor, String>;
    /// Starts a one-off task that the catalog has as of `index`, and gives the number of its session.
    Bulk OpenOneOff since 2 { service: ServiceId, task: TaskId, index: Index, invocation: Invocation } -> Result<u64, String>;
    Bulk ReadUsage since 2 { services: BTreeSet<ServiceId> } -> Usage;
    /// For a caller that is not yet ready for more of a session's output.
    Work KeepSession since 2 { session: u64 } -> ();
    Bulk MeasureVolumes since 2 { names: BTreeSet<String>, in_engine: bool } -> Result<Measures, String>;
    /// Gives the number of a session. Its standard error has why it failed.
    Bulk OpenVolumes since 2 { names: Vec<String>, in_engine: bool, transfer: Transfer } -> Result<u64, String>;
    /// The move that a node is receiving, how many bytes of it have come, and what it waits for.
    Work ReadMoveProgress since 2 {} -> Option<(Index, u64, Option<String>)>;
    /// The same for nodes that share an engine, as those of `dev` do.
    Bulk IdentifyEngine since 2 {} -> Result<String, String>;
    /// From the holder of a credential, which is the key of its connection. The reply proves the mesh,
    /// and from then on each stream of the connection is one exchange of HTTP.
    Work Greet since 2 {} -> Result<[u8; 32], String>;
    Bulk FindImage since 2 { key: ImageKey } -> Option<ImageCopy>;
    /// Has a node put an image whole into its store, from its engine or from other nodes. It gives the
    /// manifest.
    Bulk HoldImage since 2 { key: ImageKey } -> Result<Digest, String>;
    /// The size of a layer, a configuration or a manifest that a node has whole, and will now keep a while.
    Bulk FindImageBlob since 2 { digest: Digest } -> Option<u64>;
    Bulk ReadImageBlob since 2 { digest: Digest, offset: u64 } -> Result<ByteBuf, String>;
    /// From a node that could not get a blob whole from this one. A copy that is damaged is deleted.
    Bulk VerifyImageBlob since 2 { digest: Digest } -> ();
    /// [`Inspect`] for a listing. It leaves out the services that the node does not supervise.
    Bulk InspectMany since 2 { services: Vec<ServiceId>, index: Index } -> Vec<ServiceStatus>;
    /// [`Exchange`] for a node that has an earlier offer. It says whether that was so.
    Work ChangeOffer since 2 { change: OfferChange, index: Index } -> bool;
    /// Has a node send a packet on, as its own [`Gossip`].
    Control ForwardGossip since 2 { to: NodeId, packet: ByteBuf } -> ();
    /// Has a node bring its tunnel up for a while, to the nodes of the catalog at `index`, whether or not
    /// the mesh encrypts. It gives the UDP port at which it echoes probes.
    Work PrepareTunnel since 3 { index: Index } -> Result<u16, String>;
    /// Has a node probe these hosts through its tunnel. It gives those that did not answer.
    Work ProbeTunnel since 3 { ports: BTreeMap<IpAddr, u16>, patience: Duration } -> Result<BTreeSet<IpAddr>, String>;
    /// Nothing if the node has no such volume.
    Bulk DescribeVolume since 3 { name: String, in_engine: bool } -> Result<Option<Contents>, String>;
    /// A person has chosen the node's copy of a volume. It is made, empty, if it does not exist.
    Bulk AcceptVolume since 3 { name: String, in_engine: bool } -> Result<(), String>;
    /// Those of these host paths that are not empty.
    Bulk FindData since 3 { paths: BTreeSet<String> } -> BTreeSet<String>;
}

/// The members as of one index. It stands in for a catalog that is absent or far behind, which
/// could otherwise never catch up from a leader that it has not heard of.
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
    /// The id of each.
    pub images: BTreeMap<String, String>,
    pub volumes: BTreeSet<String>,
    pub missing_paths: BTreeSet<String>,
    /// Each with the reason.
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
    /// That the answering node holds the token too.
    pub proof: [u8; 32],
}

#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
pub enum JoinRefusal {
    #[error("it gave no token")]
    NoToken,
    #[error("its token is wrong")]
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
    /// How many entries of the log the snapshot stands for. Chunks that agree on this are of one.
    pub length: u64,
    pub bytes: ByteBuf,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Echoed {
    /// By its wall clock.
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
    /// It took the proposal, and lost track of it.
    Unknown,
}
