//! TCP between the hosts: bytes come in order, late, or only once a cut has healed. yamux is real.
//! There is no Noise: a dial simply names its key.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    hash::{DefaultHasher, Hash, Hasher},
    io,
    net::{IpAddr, SocketAddr},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use fastrand::Rng;
use futures::{FutureExt, future::BoxFuture};
use libp2p_core::{
    Multiaddr, Transport,
    multiaddr::Protocol,
    muxing::StreamMuxerBox,
    transport::{DialOpts, ListenerId, TransportError, TransportEvent},
};
use libp2p_identity::{Keypair, PeerId};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    sync::{mpsc, oneshot},
};

use super::clock;
use crate::net;

const RETRANSMISSION: u64 = 1500;

#[derive(Clone)]
pub struct Network(Arc<Mutex<State>>);

struct State {
    random: Rng,
    /// From the first host to the second.
    cuts: BTreeSet<(IpAddr, IpAddr)>,
    /// The most that a packet to or from each host is held up.
    delays: BTreeMap<IpAddr, u64>,
    powered_off: BTreeSet<IpAddr>,
    listeners: BTreeMap<SocketAddr, (PeerId, mpsc::UnboundedSender<Call>)>,
    gateway_ports: BTreeSet<SocketAddr>,
    /// One direction of a connection each, by number, while they hold anything.
    in_flight: BTreeMap<u64, (Pipe, VecDeque<(u64, Bytes)>)>,
    pipes_made: u64,
    digest: DefaultHasher,
}

#[derive(Clone)]
struct Pipe {
    number: u64,
    from: IpAddr,
    to: IpAddr,
    /// No bytes stand for its end.
    receiver: mpsc::UnboundedSender<Bytes>,
}

struct Call {
    key: PeerId,
    socket: Socket,
    answer: oneshot::Sender<()>,
}

impl Network {
    pub fn new(random: Rng) -> Self {
        let (cuts, delays, powered_off, listeners, gateway_ports, in_flight, digest) =
            Default::default();
        let state = State {
            random,
            cuts,
            delays,
            powered_off,
            listeners,
            gateway_ports,
            in_flight,
            pipes_made: 0,
            digest,
        };
        Self(Arc::new(Mutex::new(state)))
    }

    pub fn interface(&self, ip: IpAddr) -> Interface {
        Interface { network: self.clone(), ip }
    }

    pub fn cut(&self, from: IpAddr, to: IpAddr) {
        self.0.lock().cuts.insert((from, to));
    }

    pub fn delay(&self, host: IpAddr, most: u64) {
        self.0.lock().delays.insert(host, most);
    }

    pub fn heal(&self, host: IpAddr) {
        let mut state = self.0.lock();
        state.cuts.retain(|(from, to)| *from != host && *to != host);
        state.delays.remove(&host);
    }

    pub fn is_open(&self, from: IpAddr, to: IpAddr) -> bool {
        self.0.lock().is_open(from, to)
    }

    /// Of every byte sent so far, with its time and its hosts.
    pub fn digest(&self) -> u64 {
        self.0.lock().digest.finish()
    }

    pub fn deliver(&self) {
        let (state, now) = (&mut *self.0.lock(), clock::now());
        let mut in_flight = std::mem::take(&mut state.in_flight);
        in_flight.retain(|_, (pipe, segments)| {
            while let Some((due, _)) = segments.front_mut().filter(|(due, _)| *due <= now) {
                match state.is_open(pipe.from, pipe.to) {
                    true => _ = pipe.receiver.send(segments.pop_front().unwrap().1),
                    false => *due = now + state.random.u64(1..RETRANSMISSION),
                }
            }
            !segments.is_empty()
        });
        state.in_flight = in_flight;
    }

    fn send(&self, pipe: &Pipe, bytes: &[u8]) {
        let mut state = self.0.lock();
        (clock::now(), pipe.from, pipe.to, bytes).hash(&mut state.digest);
        let segment =
            (clock::now() + state.latency(pipe.from, pipe.to), Bytes::copy_from_slice(bytes));
        state
            .in_flight
            .entry(pipe.number)
            .or_insert_with(|| (pipe.clone(), VecDeque::new()))
            .1
            .push_back(segment);
    }

    /// Until a packet has gone there and back.
    async fn reach(&self, from: IpAddr, to: IpAddr) {
        loop {
            let latency = self.0.lock().latency(from, to);
            tokio::time::sleep(Duration::from_millis(latency * 2)).await;
            if [(from, to), (to, from)].iter().all(|(a, b)| self.0.lock().is_open(*a, *b)) {
                return;
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    fn socket_pair(&self, from: IpAddr, to: IpAddr) -> [Socket; 2] {
        let ((there, at_far_end), (back, at_near_end)) =
            (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        [(from, to, there, at_near_end), (to, from, back, at_far_end)].map(
            |(from, to, receiver, incoming)| {
                let mut state = self.0.lock();
                state.pipes_made += 1;
                let outgoing = Pipe { number: state.pipes_made, from, to, receiver };
                Socket { network: self.clone(), outgoing, incoming, unread: Bytes::new() }
            },
        )
    }
}

impl State {
    fn is_open(&self, from: IpAddr, to: IpAddr) -> bool {
        !self.cuts.contains(&(from, to))
            && [from, to].iter().all(|it| !self.powered_off.contains(it))
    }

    fn latency(&mut self, from: IpAddr, to: IpAddr) -> u64 {
        let most = [from, to].iter().filter_map(|it| self.delays.get(it)).max();
        1 + most.map_or(0, |most| self.random.u64(..*most))
    }

    fn listener(&self, address: SocketAddr) -> Option<(PeerId, mpsc::UnboundedSender<Call>)> {
        self.listeners.get(&address).filter(|(_, calls)| !calls.is_closed()).cloned()
    }
}

struct Socket {
    network: Network,
    outgoing: Pipe,
    incoming: mpsc::UnboundedReceiver<Bytes>,
    unread: Bytes,
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        to: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            self.unread = ready!(self.incoming.poll_recv(context)).unwrap_or_default();
        }
        let count = self.unread.len().min(to.remaining());
        to.put_slice(&self.unread.split_to(count));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, _: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if !bytes.is_empty() {
            self.network.send(&self.outgoing, bytes);
        }
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.network.send(&self.outgoing, &[]);
    }
}

/// One host's end.
#[derive(Clone)]
pub struct Interface {
    network: Network,
    pub ip: IpAddr,
}

impl Interface {
    pub fn set_powered(&self, is_powered: bool) {
        let hosts = &mut self.network.0.lock().powered_off;
        _ = if is_powered { hosts.remove(&self.ip) } else { hosts.insert(self.ip) };
    }

    pub fn set_gateway_ports(&self, ports: impl Iterator<Item = u16>) {
        let open = &mut self.network.0.lock().gateway_ports;
        open.retain(|it| it.ip() != self.ip);
        open.extend(ports.map(|port| SocketAddr::new(self.ip, port)));
    }

    fn endpoint(&self, key: &Keypair) -> (mesh_transport::Transport, mpsc::UnboundedSender<Call>) {
        let (sender, calls) = mpsc::unbounded_channel();
        let endpoint = Endpoint { interface: self.clone(), key: key.public().to_peer_id(), calls };
        (Transport::boxed(endpoint), sender)
    }
}

impl net::Network for Interface {
    fn listen(&self, key: &Keypair, address: SocketAddr) -> anyhow::Result<net::Listener> {
        let (transport, calls) = self.endpoint(key);
        self.network.0.lock().listeners.insert(address, (key.public().to_peer_id(), calls));
        Ok(net::Listener { transport, address })
    }

    fn dialler(&self, key: &Keypair) -> anyhow::Result<mesh_transport::Transport> {
        Ok(self.endpoint(key).0)
    }

    fn is_refused(&self, address: SocketAddr) -> BoxFuture<'static, bool> {
        let Self { network, ip } = self.clone();
        Box::pin(async move {
            network.reach(ip, address.ip()).await;
            let state = network.0.lock();
            state.listener(address).is_none() && !state.gateway_ports.contains(&address)
        })
    }
}

struct Endpoint {
    interface: Interface,
    key: PeerId,
    calls: mpsc::UnboundedReceiver<Call>,
}

type Connecting = BoxFuture<'static, io::Result<(PeerId, StreamMuxerBox)>>;

impl Transport for Endpoint {
    type Output = (PeerId, StreamMuxerBox);
    type Error = io::Error;
    type ListenerUpgrade = Connecting;
    type Dial = Connecting;

    fn listen_on(
        &mut self,
        _: ListenerId,
        address: Multiaddr,
    ) -> Result<(), TransportError<io::Error>> {
        Err(TransportError::MultiaddrNotSupported(address))
    }

    fn remove_listener(&mut self, _: ListenerId) -> bool {
        false
    }

    fn dial(
        &mut self,
        address: Multiaddr,
        _: DialOpts,
    ) -> Result<Connecting, TransportError<io::Error>> {
        let [Protocol::Ip4(ip), Protocol::Tcp(port)] = Vec::from_iter(&address)[..] else {
            return Err(TransportError::MultiaddrNotSupported(address));
        };
        let (Interface { network, ip: own }, key) = (self.interface.clone(), self.key);
        Ok(Box::pin(async move {
            network.reach(own, ip.into()).await;
            let listener = network.0.lock().listener((ip, port).into());
            let (peer, calls) = listener.ok_or(io::ErrorKind::ConnectionRefused)?;
            let ([near, socket], (answer, answered)) =
                (network.socket_pair(own, ip.into()), oneshot::channel());
            let _ = calls.send(Call { key, socket, answer });
            answered.await.map_err(|_| io::ErrorKind::ConnectionReset)?;
            Ok((peer, mesh_transport::multiplex(near, true).await?))
        }))
    }

    fn poll(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<TransportEvent<Connecting, io::Error>> {
        let Some(Call { key, socket, answer }) = ready!(self.calls.poll_recv(context)) else {
            return Poll::Pending;
        };
        let _ = answer.send(());
        Poll::Ready(TransportEvent::Incoming {
            listener_id: ListenerId::next(),
            local_addr: socket.outgoing.from.into(),
            send_back_addr: socket.outgoing.to.into(),
            upgrade: async move { Ok((key, mesh_transport::multiplex(socket, false).await?)) }
                .boxed(),
        })
    }
}
