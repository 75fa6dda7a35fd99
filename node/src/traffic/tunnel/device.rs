//! The WireGuard link and its peers.

use std::{net::UdpSocket, time::Duration};

use anyhow::{Context, Result, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::{SinkExt, StreamExt};
use mesh_core::{
    codec,
    model::{VXLAN_PORT, WIREGUARD_PORT},
    routes::Tunnel,
};
use mesh_os::{data_dir::DataDir, this_program};
use mesh_wire::tunnel::{Keys, Reply, Request};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use nl_wireguard::{WireguardIpAddress, WireguardParsed, WireguardPeerParsed};
use rtnetlink::{
    LinkWireguard,
    packet_route::link::{InfoKind, LinkInfo},
};
use tokio::time::timeout;

use super::{
    LINK,
    process::{self, Control},
};
use crate::traffic::netlink;

const CALL_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Device {
    data: DataDir,
    /// The connection to the user-space process, used if the kernel has no WireGuard.
    control: Option<Control>,
}

impl Device {
    pub fn new(data: DataDir) -> Self {
        Self { data, control: None }
    }

    pub async fn follow(&mut self, keys: Keys) -> Result<()> {
        let handle = netlink::connect()?;
        let is_in_kernel = match netlink::find(&handle, LINK).await {
            Some(link) => {
                netlink::infos(&link).any(|it| *it == LinkInfo::Kind(InfoKind::Wireguard))
            }
            None => handle.link().add(LinkWireguard::new(LINK).build()).execute().await.is_ok(),
        };
        match is_in_kernel {
            true => set_in_kernel(&keys).await.context("cannot set up the kernel's WireGuard"),
            false => self.set_in_process(keys).await,
        }
    }

    async fn set_in_process(&mut self, keys: Keys) -> Result<()> {
        let request = Request::Follow(keys);
        let running = match self.control.take() {
            None => process::connect(&self.data).await.ok(),
            control => control,
        };
        if let Some(mut control) = running {
            if call(&mut control, &request).await.is_ok_and(|it| it == this_program::identity()) {
                self.control = Some(control);
                return Ok(());
            }
            stop(control).await;
        }
        let spawned = this_program::spawn_helper("tunnel", self.data.path());
        let mut control = process::control(spawned.context("cannot start the tunnel process")?.1);
        call(&mut control, &request).await?;
        self.control = Some(control);
        Ok(())
    }

    pub async fn until_ended(&mut self) {
        match &mut self.control {
            Some(control) => drop(control.next().await),
            None => std::future::pending().await,
        }
        self.control = None;
    }

    pub async fn stop(&mut self) {
        self.control = None;
        stop_process(&self.data).await;
    }
}

/// Triggers handshakes. Peers keep using the old link's sessions until they hear from this one.
pub fn shake_hands(tunnel: &Tunnel) {
    let Ok(socket) = UdpSocket::bind((tunnel.own_host, 0)) else { return };
    if socket.set_nonblocking(true).is_ok() {
        tunnel.peers.keys().for_each(|host| _ = socket.send_to(&[], (*host, VXLAN_PORT)));
    }
}

/// The routes stay, so that nothing goes in the clear.
pub async fn stop_process(data: &DataDir) {
    if let Ok(control) = process::connect(data).await {
        stop(control).await;
    }
}

async fn stop(mut control: Control) {
    let process = control.get_ref().peer_cred().ok().and_then(|it| it.pid());
    let process = process.filter(|it| *it as u32 != std::process::id());
    let asked = call(&mut control, &Request::Stop).await;
    if asked.is_err_and(|it| it.is::<tokio::time::error::Elapsed>())
        && let Some(pid) = process
    {
        // The process is frozen, and holds the link and the port.
        let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
    }
}

async fn call(control: &mut Control, request: &Request) -> Result<String> {
    let exchange = async {
        control.send(bytes::Bytes::from(codec::encode(request))).await?;
        codec::decode::<Reply>(&control.next().await.context("the tunnel process has exited")??)?
            .map_err(|why| anyhow!(why))
    };
    timeout(CALL_TIMEOUT, exchange).await?
}

/// Updates peers one by one, because replacing the list would end every session.
async fn set_in_kernel(keys: &Keys) -> Result<()> {
    let (connection, mut handle, _) = nl_wireguard::new_connection()?;
    tokio::spawn(connection);
    let peer = |(key, host): (&[u8; 32], &std::net::IpAddr)| {
        let mut peer = WireguardPeerParsed::default();
        peer.public_key = Some(BASE64_STANDARD.encode(key));
        peer.endpoint = Some((*host, WIREGUARD_PORT).into());
        let prefix_length = ipnet::IpNet::from(*host).prefix_len();
        peer.allowed_ips =
            Some(vec![WireguardIpAddress { ip_addr: *host, prefix_length, flags: None }]);
        peer
    };
    let mut peers: Vec<_> = keys.peers.iter().map(peer).collect();
    let known =
        handle.get_by_name(LINK).await?.peers.into_iter().flatten().filter_map(|it| it.public_key);
    let gone: Vec<_> =
        known.filter(|key| peers.iter().all(|it| it.public_key.as_ref() != Some(key))).collect();
    peers.extend(gone.iter().map(|key| WireguardPeerParsed::remove(key)));
    let mut settings = WireguardParsed::default();
    settings.iface_name = Some(LINK.into());
    settings.private_key = Some(BASE64_STANDARD.encode(keys.private_key));
    (settings.listen_port, settings.peers) = (Some(WIREGUARD_PORT), Some(peers));
    Ok(handle.set(settings).await?)
}
