//! Sending full-size packets through the tunnel and back. The sockets are bound to its link, so
//! this works while all other traffic still bypasses it.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use anyhow::{Context, Result};
use mesh_core::{model::TASK_PORTS, routes::Tunnel};
use mesh_os::host_lock::HostLock;
use tokio::{
    net::UdpSocket,
    time::{Instant, timeout, timeout_at},
};

use super::LINK;

const ANSWER_FOR: Duration = Duration::from_secs(30);
const RESEND_INTERVAL: Duration = Duration::from_millis(200);
/// The IPv6 and UDP headers, which is the larger case.
const HEADER_BYTES: usize = 48;
const PORTS_TRIED: usize = 64;

async fn bind(host: IpAddr, port: u16) -> Result<UdpSocket> {
    let socket = UdpSocket::bind((host, port)).await?;
    socket.bind_device(Some(LINK.as_bytes()))?;
    Ok(socket)
}

/// Echoes probes for a while, and returns the port. It is in the tasks' range, so a firewall that
/// would block tunnel traffic to tasks blocks the probes too.
pub async fn answer(tunnel: &Tunnel) -> Result<u16> {
    for _ in 0..PORTS_TRIED {
        let port = rand::random_range(TASK_PORTS);
        if let Some(lock) = HostLock::try_take(&format!("port {port}"))?
            && let Ok(socket) = bind(tunnel.own_host, port).await
        {
            tokio::spawn(timeout(ANSWER_FOR, async move {
                let (_lock, mut packet) = (lock, [0; 2048]);
                while let Ok((length, from)) = socket.recv_from(&mut packet).await {
                    let _ = socket.send_to(&packet[..length], from).await;
                }
            }));
            return Ok(port);
        }
    }
    anyhow::bail!("cannot listen on any UDP port of {LINK}")
}

/// The peers among `ports` from which no echo came.
pub async fn silent_peers(
    tunnel: &Tunnel,
    mut ports: BTreeMap<IpAddr, u16>,
    limit: Duration,
) -> Result<BTreeSet<IpAddr>> {
    ports.remove(&tunnel.own_host);
    let socket =
        bind(tunnel.own_host, 0).await.with_context(|| format!("cannot send on {LINK}"))?;
    let mut packet = vec![0; (tunnel.mtu as usize).saturating_sub(HEADER_BYTES)];
    let deadline = Instant::now() + limit.min(ANSWER_FOR);
    while !ports.is_empty() && Instant::now() < deadline {
        for (host, port) in &ports {
            let _ = socket.send_to(&packet, (*host, *port)).await;
        }
        let resend_at = Instant::now() + RESEND_INTERVAL;
        while !ports.is_empty()
            && let Ok(received) = timeout_at(resend_at, socket.recv_from(&mut packet)).await
        {
            ports.remove(&received?.1.ip());
        }
    }
    Ok(ports.into_keys().collect())
}
