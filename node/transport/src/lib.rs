//! libp2p's TCP, Noise and yamux, without a swarm.
//!
//! Every exchange here is a call to a known member. A swarm's behaviours add nothing to that,
//! and their defaults drop work silently, so this crate drives the connections itself.

pub mod credential;
pub mod frame;
mod multiplexer;

use std::{io, net::SocketAddr, task::Poll, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use futures::future::poll_fn;
use libp2p_core::{
    Endpoint, Multiaddr, Transport as _,
    multiaddr::Protocol,
    muxing::{StreamMuxerBox, StreamMuxerExt, SubstreamBox},
    transport::{Boxed, DialOpts, ListenerId, PortUse},
    upgrade::{InboundConnectionUpgrade, OutboundConnectionUpgrade, Version},
};
use libp2p_identity::{Keypair, PeerId};
use libp2p_noise as noise;
use libp2p_tcp as tcp;
use multiplexer::Multiplexer;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::{mpsc, oneshot},
};
use tokio_util::compat::TokioAsyncReadCompatExt;

pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(3);

pub type Transport = Boxed<(PeerId, StreamMuxerBox)>;

pub fn new(key: &Keypair) -> Result<Transport> {
    let noise = noise::Config::new(key).context("cannot set up encryption")?;
    Ok(tcp::tokio::Transport::new(tcp::Config::new().nodelay(true))
        .upgrade(Version::V1Lazy)
        .authenticate(noise)
        .multiplex(Multiplexer::default())
        .boxed())
}

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {0}: the port is in use; free it, or choose another with --listen")]
pub struct PortInUse(pub SocketAddr);

/// Starts to listen, and returns the address with its port filled in.
pub fn listen(transport: &mut Transport, address: SocketAddr) -> Result<SocketAddr> {
    // libp2p sets SO_REUSEPORT, and would share a port with another node unnoticed.
    let address = match std::net::TcpListener::bind(address).and_then(|it| it.local_addr()) {
        Ok(address) => address,
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
            bail!(PortInUse(address))
        }
        Err(error) => {
            bail!("cannot listen on {address}: {error}; choose another address with --listen")
        }
    };
    transport
        .listen_on(ListenerId::next(), multiaddr(address))
        .with_context(|| format!("cannot listen on {address}"))?;
    Ok(address)
}

pub fn dial(
    transport: &mut Transport,
    address: SocketAddr,
) -> impl Future<Output = Result<(PeerId, StreamMuxerBox)>> + use<> {
    let dialing = transport
        .dial(multiaddr(address), DialOpts { role: Endpoint::Dialer, port_use: PortUse::New });
    async move {
        let connected = tokio::time::timeout(HANDSHAKE_TIMEOUT, dialing?).await;
        // libp2p's error repeats its cause at each of several layers.
        connected.map_err(|_| anyhow!("connection timed out"))?.map_err(|error| anyhow!("{error}"))
    }
}

/// Multiplexes a connection that is already secure. Exactly one of its ends sets `is_dialler`.
pub async fn multiplex(
    io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    is_dialler: bool,
) -> io::Result<StreamMuxerBox> {
    let (config, io) = (Multiplexer::default(), io.compat());
    let muxer =
        if is_dialler { config.upgrade_outbound(io, "") } else { config.upgrade_inbound(io, "") };
    muxer.await.map(StreamMuxerBox::new)
}

fn multiaddr(address: SocketAddr) -> Multiaddr {
    Multiaddr::from(address.ip()).with(Protocol::Tcp(address.port()))
}

/// Drives a dialled connection, opening a stream for each request, until it fails or nobody
/// can ask for more.
pub async fn drive_outbound(
    mut muxer: StreamMuxerBox,
    mut requests: mpsc::Receiver<oneshot::Sender<SubstreamBox>>,
) {
    let mut waiting: Option<oneshot::Sender<SubstreamBox>> = None;
    poll_fn(|cx| {
        loop {
            if let Poll::Ready(Err(_)) = muxer.poll_unpin(cx) {
                return Poll::Ready(());
            }
            let requester = match waiting.take() {
                Some(requester) => requester,
                None => match std::task::ready!(requests.poll_recv(cx)) {
                    Some(requester) => requester,
                    None => return Poll::Ready(()),
                },
            };
            match muxer.poll_outbound_unpin(cx) {
                Poll::Ready(Ok(stream)) => drop(requester.send(stream)),
                Poll::Ready(Err(_)) => return Poll::Ready(()),
                Poll::Pending => {
                    waiting = Some(requester);
                    return Poll::Pending;
                }
            }
        }
    })
    .await;
}

/// The next stream that the peer opens on an accepted connection.
pub async fn accept_stream(muxer: &mut StreamMuxerBox) -> io::Result<SubstreamBox> {
    poll_fn(|cx| {
        if let Poll::Ready(Err(error)) = muxer.poll_unpin(cx) {
            return Poll::Ready(Err(error));
        }
        muxer.poll_inbound_unpin(cx)
    })
    .await
}
