//! `meshnode start`: putting a node together.
//!
//! One thread carries the connections between nodes, gossip and Raft; one runs the agent; one works
//! out the routes; the main one runs the supervisors and the API.

mod bootstrap;
mod identity;
mod lifecycle;
mod options;
mod peers;

use std::{
    os::{
        linux::net::SocketAddrExt,
        unix::{net, process::CommandExt},
    },
    path::PathBuf,
    sync::Arc,
};

use anyhow::{Context, Result};
use futures::future::OptionFuture;
use mesh_os::{data_dir::DataDir, this_program};
use nix::sys::stat::{Mode, umask};
pub use options::{LogFormat, Options};
use tokio::signal::unix::{SignalKind, signal};

use crate::{
    admission::Admission,
    agent::{AgentHandle, Past},
    api,
    catalog::Replica,
    certificates,
    doctor::Doctor,
    images::ImageLibrary,
    membership::{Membership, gossip::Gossip, steward},
    net::Net,
    policy::PolicyLibrary,
    supervisor::{Dependencies, Supervisors},
    traffic::{Router, tunnel::WireGuard},
    webhooks,
};

/// Set when the daemon runs itself again, so that `--restore` is not applied twice.
const RESTARTED: &str = "MESHNODE_RESTARTED";
/// Its value after the catalog was replaced.
const REPAIRED: &str = "repaired";

struct Daemon {
    data: DataDir,
    net: Arc<Net>,
    gossip: Gossip,
    replica: Arc<Replica>,
    membership: Arc<Membership>,
    policies: Arc<PolicyLibrary>,
    images: Arc<ImageLibrary>,
    supervisors: Arc<Supervisors>,
    router: Arc<Router>,
    agent: AgentHandle,
}

enum Ending {
    Stop,
    Restart,
    Repaired,
}

pub fn main(mut options: Options, socket: Option<PathBuf>) -> Result<()> {
    this_program::name_process(c"meshnode");
    options.restore.take_if(|_| std::env::var_os(RESTARTED).is_some());
    // Whatever the daemon creates is private unless it says otherwise.
    umask(Mode::from_bits_truncate(0o077));
    this_program::allow_many_files();
    this_program::use_one_arena();
    let data = DataDir::given_or_default(options.data_dir.clone())?;
    // Before the lock, or the gateway would take this for a daemon of release 1, and leave.
    let gateway = mesh_gateway::control::connect(&data);
    let _lock = data.lock()?;
    let socket = api::Socket::claim(socket.unwrap_or_else(|| data.socket()))?;

    let mesh = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .thread_name("mesh")
        .enable_all()
        .build()?;
    let system = actix::System::new();
    let ending = system.block_on(run(data, options, &socket, gateway, mesh.handle()));
    // Nothing is left to flush, and dropping the runtimes would wait for a policy or a disk.
    std::mem::forget((mesh, system));
    drop(socket);
    match ending? {
        Ending::Stop => Ok(()),
        ending => {
            let error = this_program::command()
                .args(std::env::args_os().skip(1))
                .env(RESTARTED, if matches!(ending, Ending::Repaired) { REPAIRED } else { "1" })
                .exec();
            Err(error).context("cannot restart")
        }
    }
}

async fn run(
    data: DataDir,
    options: Options,
    socket: &api::Socket,
    gateway: std::io::Result<net::UnixStream>,
    mesh: &tokio::runtime::Handle,
) -> Result<Ending> {
    let bind = async |address| {
        let bound = tokio::net::TcpListener::bind(address).await;
        bound.with_context(|| {
            format!("cannot serve metrics at {address}; choose another --metrics-listen")
        })
    };
    let monitors = OptionFuture::from(options.metrics_listen.map(bind)).await.transpose()?;
    let seeds = options.join.clone();
    let member = mesh.spawn(bootstrap::become_member(data.clone(), options)).await??;
    let bootstrap::Member {
        key,
        store,
        profile,
        net,
        listener,
        gossip,
        replica,
        engine,
        has_moved,
        is_behind,
    } = member;
    let is_repaired = std::env::var_os(RESTARTED).is_some_and(|it| it == REPAIRED);
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    // A half-dead daemon would hold leases and epochs. A dead one is replaced, and its tasks run on.
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        std::process::abort();
    }));

    let policies = PolicyLibrary::start(&data, net.clone(), replica.clone())?;
    let images = ImageLibrary::start(
        &data,
        engine.clone(),
        net.clone(),
        replica.clone(),
        gossip.alive.clone(),
    );
    let supervisors = Supervisors::start(Dependencies {
        net: net.clone(),
        replica: replica.clone(),
        policies: policies.clone(),
    });
    let router = Router::start(
        &data,
        &profile,
        net.clone(),
        replica.clone(),
        gossip.alive.clone(),
        gateway,
        WireGuard::new(data.clone(), key, listener.address.port()),
    )?;
    let agent = AgentHandle::start(
        data.clone(),
        &profile,
        net.clone(),
        replica.clone(),
        router.clone(),
        images.clone(),
        Past { has_moved, is_repaired },
    )
    .await?;
    let alive = gossip.alive.clone();
    let membership =
        Arc::new(Membership::new(profile, store, net.clone(), replica.clone(), alive.clone()));
    let admission = Admission {
        net: net.clone(),
        replica: replica.clone(),
        alive,
        policies: policies.clone(),
        images: images.clone(),
        actor: None,
        holder: None,
    };
    let handles = api::Handles {
        admission: Arc::new(admission),
        data: Arc::new(data.clone()),
        doctor: Arc::new(Doctor {
            data: data.clone(),
            engine,
            net: net.clone(),
            replica: replica.clone(),
            router: router.clone(),
        }),
        gateway: router.gateway.clone(),
        images: images.clone(),
        membership: membership.clone(),
        net: net.clone(),
        policies: policies.clone(),
        replica: replica.clone(),
        supervisors: supervisors.clone(),
    };
    let daemon = Arc::new(Daemon {
        data,
        net,
        gossip,
        replica,
        membership,
        policies,
        images,
        supervisors,
        router,
        agent,
    });
    daemon.net.serve(listener, peers::handler(daemon.clone()), api::greeter(handles.clone()));
    {
        let _context = mesh.enter();
        steward::start(&daemon.replica, daemon.net.me, &daemon.gossip.alive, is_behind);
    }
    tokio::spawn(certificates::keep_current(
        daemon.replica.clone(),
        daemon.net.clone(),
        daemon.gossip.alive.clone(),
    ));
    tokio::spawn(webhooks::keep_sending(daemon.replica.clone()));
    let serving = api::serve(socket.bind()?, handles.clone());
    let monitoring = OptionFuture::from(monitors.map(|it| api::serve_monitoring(it, handles)));
    let (name, address) = (&daemon.membership.profile.name, daemon.net.address);
    tracing::info!("node {name} is at {address}, with its socket at {}", socket.path().display());

    if let Err(error) = tell_service_manager() {
        tracing::warn!("cannot tell NOTIFY_SOCKET that the node is ready: {error}");
    }

    let registered = async {
        daemon.membership.register().await?;
        daemon.log_events().await;
        anyhow::Ok(Ending::Stop)
    };
    tokio::select! {
        served = serving => return served.map(|()| Ending::Stop),
        Some(served) = monitoring => return served.map(|()| Ending::Stop),
        ending = registered => return ending,
        () = daemon.membership.look_for_leader(&seeds) => {}
        () = daemon.until_removed() => return Ok(Ending::Stop),
        () = daemon.until_store_needs_reopening() => return Ok(Ending::Restart),
        () = daemon.until_repaired() => return Ok(Ending::Repaired),
        Err(error) = daemon.membership.until_copied() => return Err(error),
        () = daemon.membership.restart.notified() => return Ok(Ending::Restart),
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    daemon.membership.announce_stop().await;
    tracing::info!("stopped; the node's tasks go on running");
    Ok(Ending::Stop)
}

/// So that `systemctl start` returns only once the socket is there. The `sd-notify` crate cannot
/// reach an abstract socket, which a manager in a container may give.
fn tell_service_manager() -> std::io::Result<()> {
    let Some(path) = std::env::var_os("NOTIFY_SOCKET") else { return Ok(()) };
    let address = match path.as_encoded_bytes().strip_prefix(b"@") {
        Some(name) => net::SocketAddr::from_abstract_name(name)?,
        None => net::SocketAddr::from_pathname(&path)?,
    };
    net::UnixDatagram::unbound()?.send_to_addr(b"READY=1", &address).map(drop)
}
