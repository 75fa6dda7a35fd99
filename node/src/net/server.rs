//! Accepting connections, and refusing everyone except members and credential holders.

use std::{
    net::IpAddr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures::{StreamExt, future::OptionFuture};
use libp2p_core::{
    Multiaddr,
    multiaddr::Protocol,
    muxing::{StreamMuxerBox, SubstreamBox},
    transport::TransportEvent,
};
use mesh_core::{codec, ids::NodeId};
use mesh_transport::{HANDSHAKE_TIMEOUT, Transport, frame};
use mesh_wire::{
    MAX_MESSAGE_BYTES,
    peer::{Envelope, Greet, Lane, Refusal, Request},
};
use tokio::{
    sync::{Notify, mpsc},
    task::JoinSet,
    time::timeout,
};

use super::{Greeter, Net, link, pool::Pool, reply};

/// The size of each pool: handshakes from members' hosts, other handshakes, and unknown keys.
const UNKNOWN_PEERS: usize = 512;
const UNKNOWN_PEER_STREAMS: usize = 4;
const UNKNOWN_PEER_TIMEOUT: Duration = Duration::from_secs(15);
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(60);

struct Connection {
    net: Arc<Net>,
    greeter: Arc<Greeter>,
    key: Arc<[u8]>,
    source: Option<IpAddr>,
    /// Takes the streams once a client has been admitted.
    client: OnceLock<mpsc::Sender<SubstreamBox>>,
    /// Only its first call shows what a connection is for.
    is_for_transfers: Notify,
}

pub async fn serve(net: Arc<Net>, mut transport: Transport, greeter: Arc<Greeter>) {
    let pools = Arc::new([(); 3].map(|()| Pool::new(UNKNOWN_PEERS)));
    while let Some(event) = transport.next().await {
        match event {
            TransportEvent::Incoming { upgrade, send_back_addr, .. } => {
                let source = host_of(&send_back_addr);
                let is_near = source.is_some_and(|it| net.directory.lock().is_members_host(it));
                let (net, greeter, pools) = (net.clone(), greeter.clone(), pools.clone());
                tokio::spawn(async move {
                    let [near, far, unknown] = &*pools;
                    let handshake =
                        if is_near { near } else { far }.run(timeout(HANDSHAKE_TIMEOUT, upgrade));
                    let Some(Ok(Ok((peer, muxer)))) = handshake.await else { return };
                    let connection = Connection {
                        net,
                        greeter,
                        key: peer.to_bytes().into(),
                        source,
                        client: OnceLock::new(),
                        is_for_transfers: Notify::new(),
                    };
                    Arc::new(connection).serve_if_known(muxer, unknown).await;
                });
            }
            TransportEvent::ListenerError { error, .. } => {
                tracing::warn!("cannot accept a peer: {error}")
            }
            _ => {}
        }
    }
}

fn host_of(address: &Multiaddr) -> Option<IpAddr> {
    match address.iter().next()? {
        Protocol::Ip4(ip) => Some(ip.into()),
        Protocol::Ip6(ip) => Some(ip.to_canonical()),
        _ => None,
    }
}

impl Connection {
    async fn serve_if_known(self: Arc<Self>, muxer: StreamMuxerBox, unknown: &Pool) {
        let is_known = || self.net.is_member(&self.key) || self.client.get().is_some();
        let mut serving = std::pin::pin!(self.clone().serve(muxer));
        // A new member may call before this node knows of it, and a client has not greeted yet.
        let has_left = !is_known()
            && matches!(
                unknown.run(timeout(UNKNOWN_PEER_TIMEOUT, &mut serving)).await,
                Some(Ok(()))
            );
        if !has_left && is_known() {
            serving.await;
        }
    }

    async fn serve(self: Arc<Self>, muxer: StreamMuxerBox) {
        let mut accepting = Box::pin(self.clone().accept_streams(muxer));
        tokio::select! {
            () = &mut accepting => return,
            () = self.is_for_transfers.notified() => {}
        }
        // In a set, so that dropping this still ends the connection.
        let mut moved = JoinSet::new();
        moved.spawn_on(accepting, &self.net.transfers);
        moved.join_next().await;
    }

    async fn accept_streams(self: Arc<Self>, mut muxer: StreamMuxerBox) {
        let mut answering = JoinSet::new();
        loop {
            let next = tokio::select! {
                next = timeout(link::IDLE * 2, mesh_transport::accept_stream(&mut muxer)) => next,
                Some(()) = OptionFuture::from(self.client.get().map(|it| it.closed())) => return,
            };
            while answering.try_join_next().is_some() {}
            let most_streams = if self.net.is_member(&self.key) {
                link::STREAMS * 2
            } else {
                UNKNOWN_PEER_STREAMS
            };
            match (next, self.client.get()) {
                (Ok(Ok(stream)), Some(client)) => drop(client.try_send(stream)),
                (Ok(Ok(stream)), None) if answering.len() < most_streams => {
                    answering.spawn(self.clone().answer(stream));
                }
                (Ok(Ok(_)), None) => {}
                // A command may run for longer than a connection may idle.
                (Err(_), _) if !answering.is_empty() => {}
                _ => return answering.detach_all(),
            }
        }
    }

    async fn answer(self: Arc<Self>, mut stream: SubstreamBox) {
        let Self { net, key, .. } = &*self;
        let limit = if net.is_member(key) { MAX_MESSAGE_BYTES } else { frame::UNKNOWN_PEER_LIMIT };
        let Ok(Ok(bytes)) = timeout(TRANSFER_TIMEOUT, frame::read(&mut stream, limit)).await else {
            return;
        };
        let reply = match admit(net, key, &bytes) {
            Ok(Request::Greet(_)) => Some(reply::<Greet>(self.greet().await)),
            Ok(request) => {
                // Anyone may ask to join.
                if let Some(source) = self.source.filter(|_| !matches!(request, Request::Join(_))) {
                    net.note_source(NodeId::of_key(key), source);
                }
                if request.lane() == Lane::Bulk {
                    self.is_for_transfers.notify_one();
                }
                net.handle(key.clone(), request).await
            }
            Err(refusal) => Some(codec::encode(&Err::<(), _>(refusal))),
        };
        let Some(reply) = reply else { return };
        let _ = timeout(TRANSFER_TIMEOUT, frame::write(stream, reply)).await;
    }

    async fn greet(&self) -> Result<[u8; 32], String> {
        let (proof, streams) = (self.greeter)(self.key.clone()).await?;
        self.client.set(streams).map_err(|_| "the client has already sent its greeting")?;
        // A client may send images and volumes.
        self.is_for_transfers.notify_one();
        Ok(proof)
    }
}

fn admit(net: &Net, key: &[u8], bytes: &[u8]) -> Result<Request, Refusal> {
    let Envelope { mesh, address, request } =
        codec::decode(bytes).map_err(|error| Refusal::Unreadable(error.to_string()))?;
    if !matches!(request, Request::Join(_) | Request::Greet(_)) {
        let mut directory = net.directory.lock();
        directory.admit(key, mesh)?;
        let id = NodeId::of_key(key);
        // Two copies of a node must not both hold its lease.
        if matches!(request, Request::Lease(_)) && directory.addresses(id).first() != Some(&address)
        {
            return Err(Refusal::Stranger);
        }
        directory.hint(id, address);
    }
    Ok(request)
}
