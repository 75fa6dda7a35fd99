//! `meshnode tunnel`: WireGuard in user space, with the last keys that a daemon gave it.

use std::{io, sync::Arc};

use anyhow::{Context, Result};
use futures::{SinkExt, StreamExt};
use gotatun::{
    device::{self, DefaultDeviceTransports, Peer},
    tun::{tun, tun_async_device::TunDevice},
};
use mesh_core::{codec, model::WIREGUARD_PORT};
use mesh_os::{data_dir::DataDir, socket_path::SocketPath, this_program};
use mesh_wire::{
    MAX_MESSAGE_BYTES, framing,
    tunnel::{Keys, Reply, Request},
};
use tokio::{
    net::{UnixListener, UnixStream},
    runtime::Builder,
    sync::Mutex,
};
use tokio_util::codec::{Framed, LengthDelimitedCodec};

use super::LINK;

const SOCKET: &str = "tunnel.sock";

pub(super) type Control = Framed<UnixStream, LengthDelimitedCodec>;
type Device = device::Device<DefaultDeviceTransports>;
type Running = Arc<Mutex<Option<(Device, Keys)>>>;

pub(super) fn control(stream: UnixStream) -> Control {
    Framed::new(stream, framing(MAX_MESSAGE_BYTES))
}

pub(super) async fn connect(data: &DataDir) -> io::Result<Control> {
    UnixStream::connect(SocketPath::of(data.path(), SOCKET)?.path()).await.map(control)
}

pub fn main(data: &DataDir) -> Result<()> {
    let first = this_program::become_helper(c"meshnode-tunnel")?;
    // Each direction is one task, so more threads would only pass packets between them.
    let threads = std::thread::available_parallelism().map_or(1, |it| (it.get() / 2).clamp(1, 4));
    let runtime = Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    runtime.block_on(async {
        let (socket, running) = (SocketPath::of(data.path(), SOCKET)?, Running::default());
        let _ = std::fs::remove_file(socket.path());
        let listener = UnixListener::bind(socket.path())?;
        tokio::spawn(serve(running.clone(), UnixStream::from_std(first)?));
        loop {
            tokio::spawn(serve(running.clone(), listener.accept().await?.0));
        }
    })
}

async fn serve(running: Running, stream: UnixStream) {
    let mut control = control(stream);
    while let Some(Ok(bytes)) = control.next().await
        && let Ok(request) = codec::decode(&bytes)
    {
        let mut running = running.lock().await;
        let (result, is_last) = match request {
            Request::Follow(keys) => {
                let result = follow(&mut running, keys).await;
                (result, running.is_none())
            }
            Request::Stop => {
                if let Some((device, _)) = running.take() {
                    device.stop().await;
                }
                (Ok(()), true)
            }
        };
        let reply: Reply =
            result.map(|()| this_program::identity()).map_err(|error| format!("{error:#}"));
        let _ = control.send(bytes::Bytes::from(codec::encode(&reply))).await;
        if is_last {
            std::process::exit(0);
        }
    }
}

async fn follow(running: &mut Option<(Device, Keys)>, keys: Keys) -> Result<()> {
    let (device, before) = match running {
        Some(running) => running,
        None => running.insert((open(&keys).await?, Keys { peers: [].into(), ..keys })),
    };
    nix::net::if_::if_nametoindex(LINK).context("the tunnel's link has been deleted")?;
    device.set_private_key(keys.private_key.into()).await?;
    for (key, _) in before.peers.iter().filter(|(key, host)| keys.peers.get(*key) != Some(host)) {
        device.remove_peer(&(*key).into()).await?;
    }
    let added = keys.peers.iter().filter(|(key, host)| before.peers.get(*key) != Some(host));
    let added = added.map(|(key, host)| {
        Peer::new((*key).into())
            .with_endpoint((*host, WIREGUARD_PORT).into())
            .with_allowed_ip((*host).into())
    });
    device.add_or_update_peers(Vec::from_iter(added)).await?;
    *before = keys;
    Ok(())
}

async fn open(keys: &Keys) -> Result<Device> {
    let link = tun::create_as_async(tun::Configuration::default().tun_name(LINK));
    let mut link = link.context("the kernel has no WireGuard, and /dev/net/tun cannot be used")?;
    // Keep the link and its routes, so that a restart only drops packets and refuses none.
    link.persist()?;
    let device = device::build().with_default_udp().with_ip(TunDevice::from_tun_device(link)?);
    let device = device.with_private_key(keys.private_key.into()).build().await?;
    // Without a peer, the device opens its socket only when its port is changed.
    device
        .set_listen_port(WIREGUARD_PORT)
        .await
        .with_context(|| format!("cannot listen on UDP port {WIREGUARD_PORT}"))?;
    Ok(device)
}
