//! The daemon as a process: its lock, its sockets, its signals, and re-executing itself.

use std::{
    net::SocketAddr,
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
use mesh_transport::PortInUse;
use nix::sys::stat::{Mode, umask};
use tokio::signal::unix::{SignalKind, signal};

use super::{Daemon, Ending, Member, Options, idle, platform::Linux};
use crate::{agent::one_off, api, membership::outages, traffic::launcher::take_port_from_gateway};

/// Set when the daemon re-executes itself, so that `--restore` is not applied twice.
const RESTARTED: &str = "MESHNODE_RESTARTED";
/// The value of [`RESTARTED`] after the catalog was replaced.
const REPAIRED: &str = "repaired";

pub fn main(mut options: Options, socket: Option<PathBuf>) -> Result<()> {
    this_program::name_process(c"meshnode");
    if std::env::var_os(RESTARTED).is_some() {
        (options.restore, options.restore_from) = (None, None);
    }
    // Whatever the daemon creates is private unless it says otherwise.
    umask(Mode::from_bits_truncate(0o077));
    this_program::allow_many_files();
    this_program::use_one_arena();
    let data = DataDir::given_or_default(options.data_dir.clone())?;
    let socket = socket.unwrap_or_else(|| data.socket());
    // Connect before locking: a 0.2 gateway retires if the lock's holder has not connected.
    let platform = Arc::new(Linux::new(data.clone(), socket.clone()));
    let _lock = data.lock()?;
    let socket = api::Socket::claim(socket)?;

    let system = actix::System::new();
    let ending = system.block_on(run(platform, data, options, &socket));
    // Nothing is left to flush, and dropping the runtime would wait for a policy or a disk.
    std::mem::forget(system);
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
    platform: Arc<Linux>,
    data: DataDir,
    options: Options,
    socket: &api::Socket,
) -> Result<Ending> {
    let bind = async |address: SocketAddr| {
        let mut bound = tokio::net::TcpListener::bind(address).await;
        if bound.is_err() && take_port_from_gateway(&data, address).await {
            bound = tokio::net::TcpListener::bind(address).await;
        }
        bound.with_context(|| {
            format!("cannot serve metrics at {address}; choose another --metrics-listen")
        })
    };
    let monitors = OptionFuture::from(options.metrics_listen.map(bind)).await.transpose()?;
    let start = || Member::start(platform.clone(), data.clone(), options.clone());
    let mut started = start().await;
    if let Some(&PortInUse(address)) = started.as_ref().err().and_then(|it| it.downcast_ref())
        && take_port_from_gateway(&data, address).await
    {
        started = start().await;
    }
    let member = started?;
    let metrics = monitors.iter().filter_map(|it| it.local_addr().ok());
    platform.launcher.keep_gateway_off(metrics.chain([member.listener.address]));
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    // A half-dead daemon would hold leases and epochs. A dead one is replaced, and keeps its tasks.
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        std::process::abort();
    }));

    let is_repaired = std::env::var_os(RESTARTED).is_some_and(|it| it == REPAIRED);
    let daemon = Daemon::start(platform, member, is_repaired).await?;
    let api::Handles { host_control, membership, monitor, .. } = &daemon.handles;
    tokio::spawn(monitor.clone().run());
    let (replica, node_data) = (&daemon.handles.replica, daemon.agent.host.data.clone());
    tokio::spawn(outages::keep_noting_quorum(replica.clone(), node_data));
    tokio::spawn(idle::keep_releasing_memory(replica.clone()));
    let serving = api::serve(socket.bind()?, daemon.handles.clone());
    let monitoring = monitors.map(|it| api::serve_monitoring(it, daemon.handles.clone()));
    let (name, address) = (&membership.profile.name, daemon.handles.net.address);
    tracing::info!("node {name} is at {address}, with its socket at {}", socket.path().display());
    if let Err(error) = tell_service_manager() {
        tracing::warn!("cannot tell NOTIFY_SOCKET that the node is ready: {error}");
    }
    let mut signalled = async || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    let stop = async {
        signalled().await;
        let stopping = async {
            tokio::join!(
                one_off::stop_all(&daemon.agent.host, &daemon.agent.sessions),
                host_control.leave_if_shutting_down(membership.profile.generation),
                monitor.finish(),
            )
        };
        tokio::select! {
            _ = stopping => {}
            () = signalled() => {}
        }
    };
    tokio::select! {
        served = serving => served.map(|()| Ending::Stop),
        Some(served) = OptionFuture::from(monitoring) => served.map(|()| Ending::Stop),
        ending = daemon.run(stop) => ending,
    }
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
