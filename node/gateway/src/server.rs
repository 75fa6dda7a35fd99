//! Serving one socket, according to its current purpose.

use std::{io, sync::Arc, time::Duration};

use mesh_core::{model::Protocol, routes::Listener};
use socket2::Socket;
use tokio::net::{TcpListener, UdpSocket};

use crate::{
    dns, http,
    limits::{CONNECTIONS, RELAYED},
    relay::{tcp, udp},
    routing::Purpose,
    shared::Shared,
};

const ACCEPT_RETRY: Duration = Duration::from_millis(50);

pub async fn serve(shared: &'static Shared, listener: Listener, socket: Socket) -> io::Result<()> {
    let purpose = shared.routing().listeners.get(&listener).cloned();
    let name_server = match purpose {
        Some(Purpose::Names) => Some(dns::Server::Names(shared)),
        Some(Purpose::DnsChallenges) => Some(dns::Server::Challenges(shared)),
        _ => None,
    };
    match (listener.protocol, name_server, purpose) {
        (Protocol::Tcp, Some(server), _) => {
            dns::serve_tcp(TcpListener::from_std(socket.into())?, server).await
        }
        (Protocol::Udp, Some(server), _) => {
            dns::serve_udp(Arc::new(UdpSocket::from_std(socket.into())?), server).await
        }
        (Protocol::Tcp, ..) => {
            accept(shared, listener, TcpListener::from_std(socket.into())?).await
        }
        (Protocol::Udp, _, Some(Purpose::Relay(pool))) => udp::serve(socket.into(), pool).await?,
        (Protocol::Udp, ..) => {}
    }
    Ok(())
}

async fn accept(shared: &'static Shared, listener: Listener, socket: TcpListener) {
    loop {
        let Ok((stream, peer)) = socket.accept().await else {
            // Out of descriptors, most likely. The backlog holds the clients meanwhile.
            tokio::time::sleep(ACCEPT_RETRY).await;
            continue;
        };
        let (routing, address) = (shared.routing(), peer.ip().to_canonical());
        let reserved = listener.is_relay().then(|| RELAYED.admit(None)).flatten();
        let shared_one = || CONNECTIONS.admit(Some(address).filter(|it| !routing.trusts(*it)));
        let Some(permit) = reserved.or_else(shared_one) else { continue };
        let is_tls = match routing.listeners.get(&listener) {
            Some(Purpose::Ingress { is_tls }) => *is_tls,
            Some(Purpose::Http(_)) => false,
            Some(Purpose::Relay(pool)) => {
                let pool = pool.clone();
                tokio::spawn(async move {
                    tcp::relay(stream, pool).await;
                    drop(permit);
                });
                continue;
            }
            Some(Purpose::Names | Purpose::DnsChallenges) | None => continue,
        };
        tokio::spawn(http::serve(shared, (stream, address, permit), listener, is_tls));
    }
}
