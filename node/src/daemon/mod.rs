//! `meshnode start`: putting a node together.
//!
//! One thread carries the connections between nodes, gossip and Raft; one runs the agent; one or a
//! few carry the services' traffic; the main one runs the supervisors and the API.

pub mod backup;
mod bootstrap;
mod identity;
mod peers;
mod standing;

use std::{
    net::SocketAddr,
    os::{
        linux::net::SocketAddrExt,
        unix::{net, process::CommandExt},
    },
    path::PathBuf,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use anyhow::{Context, Result};
use futures::future::OptionFuture;
use mesh_core::model::Profile;
use nix::sys::stat::{Mode, umask};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::Notify,
};

use crate::{
    agent::AgentHandle,
    api,
    catalog::{Replica, store::Store},
    cli::parse,
    data_dir::DataDir,
    membership::{gossip::Gossip, steward},
    net::Net,
    policy::PolicyHost,
    supervisor::{Supervisors, Tools},
    this_program,
    traffic::Router,
};

/// Set when the daemon runs itself again, so that `--restore` is not applied twice.
const RESTARTED: &str = "MESHNODE_RESTARTED";

#[derive(Clone, clap::Args)]
pub struct Options {
    /// Where the node keeps its key, catalog and logs [default: /var/lib/meshnode for root,
    /// else ~/.local/state/meshnode]
    #[arg(long, env = "MESHNODE_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// The node's name [default: as before, else the host's]
    #[arg(long, env = "MESHNODE_NAME")]
    name: Option<String>,
    /// Where to listen for other nodes [default: as before, else 0.0.0.0:7421]
    #[arg(long, env = "MESHNODE_LISTEN", value_name = "IP:PORT")]
    listen: Option<SocketAddr>,
    /// Where other nodes reach this one, if not where it listens
    #[arg(long, env = "MESHNODE_ADVERTISE", value_name = "IP:PORT")]
    advertise: Option<SocketAddr>,
    /// A member of the mesh to join; ignored once the node has joined
    #[arg(long, env = "MESHNODE_JOIN", value_name = "HOST:PORT", value_delimiter = ',', value_parser = parse::host_and_port)]
    join: Vec<String>,
    /// A file with the join token, in place of MESHNODE_TOKEN
    #[arg(long, env = "MESHNODE_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// A label for placement constraints
    #[arg(long, env = "MESHNODE_LABEL", value_name = "K=V", value_delimiter = ',', value_parser = parse::pair)]
    label: Vec<(String, String)>,
    /// The silence after which this node is lost [default: as before, else 5s]
    #[arg(long, env = "MESHNODE_FAILURE_TIMEOUT", value_name = "T", value_parser = parse::failure_timeout)]
    failure_timeout: Option<Duration>,
    /// The container engine [default: as before, else DOCKER_HOST, else unix:///var/run/docker.sock]
    #[arg(long, env = "MESHNODE_DOCKER_HOST", value_name = "URL")]
    docker_host: Option<String>,
    /// Also serve /metrics and /v1/health over TCP, to anyone who can connect
    #[arg(long, env = "MESHNODE_METRICS_LISTEN", value_name = "IP:PORT")]
    metrics_listen: Option<SocketAddr>,
    /// How to write the daemon's own log
    #[arg(long, env = "MESHNODE_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,
    /// Found a mesh from a backup, in an empty data directory
    #[arg(long, env = "MESHNODE_RESTORE", value_name = "BACKUP", conflicts_with = "join")]
    restore: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    /// One object to a line
    Json,
}

impl Options {
    fn token(&self) -> Result<Option<String>> {
        let token = match &self.token_file {
            Some(path) => {
                let bytes =
                    mesh_compose::read_bytes(path, 4096).context("cannot read the token file")?;
                Some(String::from_utf8_lossy(&bytes).into_owned())
            }
            None => std::env::var("MESHNODE_TOKEN").ok(),
        };
        Ok(token
            .map(|token| token.trim_start_matches('\u{feff}').trim().to_owned())
            .filter(|token| !token.is_empty()))
    }
}

pub struct Daemon {
    pub data: DataDir,
    pub profile: Profile,
    pub store: Store,
    pub net: Arc<Net>,
    pub gossip: Gossip,
    pub replica: Arc<Replica>,
    pub policies: Arc<PolicyHost>,
    pub supervisors: Arc<Supervisors>,
    pub router: Arc<Router>,
    pub agent: AgentHandle,
    /// Has the daemon start afresh from its store. Its tasks run on meanwhile.
    pub restart: Notify,
    /// Its own catalog may never hear of that, as the leader stops talking to it.
    pub is_removed: AtomicBool,
}

enum Ending {
    Stop,
    Restart,
}

pub fn main(mut options: Options, socket: Option<PathBuf>) -> Result<()> {
    this_program::name_process(c"meshnode");
    options.restore.take_if(|_| std::env::var_os(RESTARTED).is_some());
    // Whatever the daemon creates is private unless it says otherwise.
    umask(Mode::from_bits_truncate(0o077));
    this_program::allow_many_files();
    let data = DataDir::given_or_default(options.data_dir.clone())?;
    let _lock = data.lock()?;
    let socket = api::Socket::claim(socket.unwrap_or_else(|| data.socket()))?;

    let mesh = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .thread_name("mesh")
        .enable_all()
        .build()?;
    let system = actix::System::new();
    let ending = system.block_on(run(data, options, &socket, mesh.handle()));
    // Nothing is left to flush, and dropping the runtimes would wait for a policy or a disk.
    std::mem::forget((mesh, system));
    drop(socket);
    match ending? {
        Ending::Stop => Ok(()),
        Ending::Restart => {
            let error = this_program::command()
                .args(std::env::args_os().skip(1))
                .env(RESTARTED, "1")
                .exec();
            Err(error).context("cannot restart")
        }
    }
}

async fn run(
    data: DataDir,
    options: Options,
    socket: &api::Socket,
    mesh: &tokio::runtime::Handle,
) -> Result<Ending> {
    let bind = async |address| {
        let bound = tokio::net::TcpListener::bind(address).await;
        bound.with_context(|| {
            format!("cannot serve metrics at {address}; choose another --metrics-listen")
        })
    };
    let monitors = OptionFuture::from(options.metrics_listen.map(bind)).await.transpose()?;
    let member = mesh.spawn(bootstrap::become_member(data.clone(), options)).await??;
    let bootstrap::Member { store, profile, net, listener, gossip, replica, engine } = member;
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    // A half-dead daemon would hold leases and epochs. A dead one is replaced, and its tasks run on.
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        std::process::abort();
    }));

    let policies = PolicyHost::start(&data, net.clone(), replica.clone())?;
    let supervisors = Supervisors::start(Tools {
        net: net.clone(),
        replica: replica.clone(),
        policies: policies.clone(),
    });
    let router =
        Router::start(&data, &profile, net.clone(), replica.clone(), gossip.alive.clone())?;
    let agent = AgentHandle::start(
        data.clone(),
        &profile,
        net.clone(),
        replica.clone(),
        router.clone(),
        engine,
    )
    .await?;
    let daemon = Arc::new(Daemon {
        data,
        profile,
        store,
        net,
        gossip,
        replica,
        policies,
        supervisors,
        router,
        agent,
        restart: Notify::new(),
        is_removed: AtomicBool::new(false),
    });
    daemon.net.serve(listener, peers::handler(daemon.clone()));
    {
        let _context = mesh.enter();
        steward::start(&daemon.replica, daemon.net.me, &daemon.gossip.alive);
    }
    let serving = api::serve(socket.bind()?, daemon.clone());
    let monitoring =
        OptionFuture::from(monitors.map(|it| api::serve_monitoring(it, daemon.clone())));
    let (name, address) = (&daemon.profile.name, daemon.net.address);
    tracing::info!("node {name} is at {address}, with its socket at {}", socket.path().display());

    if let Err(error) = tell_service_manager() {
        tracing::warn!("cannot tell NOTIFY_SOCKET that the node is ready: {error}");
    }

    let standing = async {
        daemon.register().await?;
        daemon.log_events().await;
        anyhow::Ok(Ending::Stop)
    };
    tokio::select! {
        served = serving => return served.map(|()| Ending::Stop),
        Some(served) = monitoring => return served.map(|()| Ending::Stop),
        ending = standing => return ending,
        () = daemon.look_for_leader() => {}
        () = daemon.until_removed() => return Ok(Ending::Stop),
        () = daemon.until_store_needs_reopening() => return Ok(Ending::Restart),
        () = daemon.restart.notified() => return Ok(Ending::Restart),
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    daemon.bid_farewell().await;
    tracing::info!("stopped; the node's tasks go on running");
    Ok(Ending::Stop)
}

/// So that `systemctl start` returns only once the socket is there.
fn tell_service_manager() -> std::io::Result<()> {
    let Some(path) = std::env::var_os("NOTIFY_SOCKET") else { return Ok(()) };
    let address = match path.as_encoded_bytes().strip_prefix(b"@") {
        Some(name) => net::SocketAddr::from_abstract_name(name)?,
        None => net::SocketAddr::from_pathname(&path)?,
    };
    net::UnixDatagram::unbound()?.send_to_addr(b"READY=1", &address).map(drop)
}
