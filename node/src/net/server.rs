//! Accepting connections, and refusing all but members.

use std::{sync::Arc, time::Duration};

use futures::StreamExt;
use libp2p_core::{
    muxing::{StreamMuxerBox, SubstreamBox},
    transport::TransportEvent,
};
use mesh_core::{codec, ids::NodeId};
use mesh_wire::{
    MAX_MESSAGE_BYTES,
    peer::{Envelope, Refusal, Request},
};
use tokio::{sync::Semaphore, task::JoinSet, time::timeout};

use super::{
    Net, frame, link, transport,
    transport::{HANDSHAKE_TIMEOUT, Transport},
};

/// Connections that have not shown a member's key. They cannot crowd out those that have.
const UNKNOWN_PEERS: usize = 512;
const UNKNOWN_PEER_STREAMS: usize = 4;
const UNKNOWN_PEER_TIMEOUT: Duration = Duration::from_secs(15);
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(60);

pub async fn serve(net: Arc<Net>, mut transport: Transport) {
    let unknown_peers = Arc::new(Semaphore::new(UNKNOWN_PEERS));
    while let Some(event) = transport.next().await {
        match event {
            TransportEvent::Incoming { upgrade, .. } => {
                let Ok(permit) = unknown_peers.clone().try_acquire_owned() else { continue };
                let net = net.clone();
                tokio::spawn(async move {
                    let Ok(Ok((peer, muxer))) = timeout(HANDSHAKE_TIMEOUT, upgrade).await else {
                        return;
                    };
                    let key: Arc<[u8]> = peer.to_bytes().into();
                    let mut serving =
                        std::pin::pin!(serve_connection(net.clone(), key.clone(), muxer));
                    // A new member may call before word of it has come.
                    let left = !net.is_member(&key)
                        && timeout(UNKNOWN_PEER_TIMEOUT, &mut serving).await.is_ok();
                    if !left && net.is_member(&key) {
                        drop(permit);
                        serving.await;
                    }
                });
            }
            TransportEvent::ListenerError { error, .. } => {
                tracing::warn!("cannot accept a peer: {error}")
            }
            _ => {}
        }
    }
}

async fn serve_connection(net: Arc<Net>, key: Arc<[u8]>, mut muxer: StreamMuxerBox) {
    let mut answering = JoinSet::new();
    loop {
        let next = timeout(link::IDLE * 2, transport::accept_stream(&mut muxer)).await;
        while answering.try_join_next().is_some() {}
        let most_streams =
            if net.is_member(&key) { link::STREAMS * 2 } else { UNKNOWN_PEER_STREAMS };
        match next {
            Ok(Ok(stream)) if answering.len() < most_streams => {
                answering.spawn(answer(net.clone(), key.clone(), stream));
            }
            Ok(Ok(_)) => {}
            // A command may run for longer than a connection may idle.
            Err(_) if !answering.is_empty() => {}
            _ => return answering.detach_all(),
        }
    }
}

async fn answer(net: Arc<Net>, key: Arc<[u8]>, mut stream: SubstreamBox) {
    let limit = if net.is_member(&key) { MAX_MESSAGE_BYTES } else { frame::UNKNOWN_PEER_LIMIT };
    let Ok(Ok(bytes)) = timeout(TRANSFER_TIMEOUT, frame::read(&mut stream, limit)).await else {
        return;
    };
    let reply = match admit(&net, &key, &bytes) {
        Ok(request) => net.handle(key, request).await,
        Err(refusal) => Some(codec::encode(&Err::<(), _>(refusal))),
    };
    let Some(reply) = reply else { return };
    let _ = timeout(TRANSFER_TIMEOUT, frame::write(stream, reply)).await;
}

fn admit(net: &Net, key: &[u8], bytes: &[u8]) -> Result<Request, Refusal> {
    let Envelope { mesh, address, request } =
        codec::decode(bytes).map_err(|error| Refusal::Unreadable(error.to_string()))?;
    if !matches!(request, Request::Join(_)) {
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
