//! Relaying UDP. Each client sticks to one task for as long as that task is offered.

use std::{
    collections::HashMap,
    io::{self, IoSlice, IoSliceMut},
    net::SocketAddr,
    os::fd::AsRawFd,
    sync::Arc,
    time::{Duration, Instant},
};

use nix::{
    libc,
    sys::socket::{
        ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, sendmsg,
        setsockopt, sockopt,
    },
};
use parking_lot::Mutex;
use tokio::{io::Interest, net::UdpSocket, task::JoinHandle};

use crate::{backend::Pool, sockets};

/// Per port. The flow that has been idle the longest is evicted.
const FLOWS: usize = 2048;
const IDLE: Duration = Duration::from_secs(60);
const DATAGRAM_BYTES: usize = 64 << 10;

struct Flow {
    backend: SocketAddr,
    socket: Arc<UdpSocket>,
    last_used: Arc<Mutex<Instant>>,
    replies: JoinHandle<()>,
}

impl Drop for Flow {
    fn drop(&mut self) {
        self.replies.abort();
    }
}

/// A client, and the host's address that it sent to, which is where it expects answers from.
#[derive(Clone, Copy)]
struct Sender {
    address: SocketAddr,
    via: Option<Via>,
}

#[derive(Clone, Copy)]
enum Via {
    V4(libc::in_pktinfo),
    V6(libc::in6_pktinfo),
}

pub async fn serve(socket: std::net::UdpSocket, pool: Arc<Pool>) -> io::Result<()> {
    match socket.local_addr()? {
        SocketAddr::V4(_) => setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?,
        SocketAddr::V6(_) => setsockopt(&socket, sockopt::Ipv6RecvPacketInfo, &true)?,
    }
    let (socket, mut flows) =
        (Arc::new(UdpSocket::from_std(socket)?), HashMap::<SocketAddr, Flow>::new());
    let (mut sweeps, mut turn) =
        (tokio::time::interval(IDLE / 2), usize::from(rand::random::<u16>()));
    loop {
        let forward = || {
            let mut datagram = [0; DATAGRAM_BYTES];
            let (length, sender) = receive(&socket, &mut datagram)?;
            let pool = pool.members();
            let is_offered =
                |flow: &Flow| pool.backends.iter().any(|it| it.address == flow.backend);
            if !flows.get(&sender.address).is_some_and(is_offered) {
                turn += 1;
                let Some(index) = turn.checked_rem(pool.backends.len()) else { return Ok(()) };
                if flows.len() >= FLOWS {
                    let quietest = flows.iter().min_by_key(|(_, flow)| *flow.last_used.lock());
                    quietest.map(|(client, _)| *client).map(|client| flows.remove(&client));
                }
                flows.insert(
                    sender.address,
                    Flow::open(pool.backends[index].address, socket.clone(), sender)?,
                );
            }
            let flow = &flows[&sender.address];
            *flow.last_used.lock() = Instant::now();
            // Bypass Tokio, which does not know yet that a new socket is writable.
            let _ = socket2::SockRef::from(&*flow.socket).send(&datagram[..length]);
            Ok(())
        };
        tokio::select! {
            // A datagram that cannot be relayed is dropped, as anywhere else on its way.
            _ = socket.async_io(Interest::READABLE, forward) => {}
            _ = sweeps.tick() => flows.retain(|_, flow| flow.last_used.lock().elapsed() < IDLE),
        }
    }
}

impl Flow {
    fn open(backend: SocketAddr, listener: Arc<UdpSocket>, client: Sender) -> io::Result<Self> {
        let socket = std::net::UdpSocket::bind(sockets::any_address_for(backend))?;
        socket.connect(backend)?;
        socket.set_nonblocking(true)?;
        let (socket, last_used) =
            (Arc::new(UdpSocket::from_std(socket)?), Arc::new(Mutex::new(Instant::now())));
        let (from, used) = (socket.clone(), last_used.clone());
        let replies = tokio::spawn(async move {
            let reply = || {
                let mut datagram = [0; DATAGRAM_BYTES];
                let (length, _) = receive(&from, &mut datagram)?;
                *used.lock() = Instant::now();
                let _ = send(&listener, &datagram[..length], client);
                Ok(())
            };
            loop {
                let _ = from.async_io(Interest::READABLE, reply).await;
            }
        });
        Ok(Self { backend, socket, last_used, replies })
    }
}

fn receive(socket: &UdpSocket, datagram: &mut [u8]) -> io::Result<(usize, Sender)> {
    let (mut parts, mut control) =
        ([IoSliceMut::new(datagram)], nix::cmsg_space!(libc::in6_pktinfo));
    let (descriptor, flags) = (socket.as_raw_fd(), MsgFlags::empty());
    let message = recvmsg::<SockaddrStorage>(descriptor, &mut parts, Some(&mut control), flags)?;
    let via = message.cmsgs()?.find_map(|it| match it {
        ControlMessageOwned::Ipv4PacketInfo(info) => {
            Some(Via::V4(libc::in_pktinfo { ipi_ifindex: 0, ..info }))
        }
        ControlMessageOwned::Ipv6PacketInfo(info) => Some(Via::V6(info)),
        _ => None,
    });
    let address = message.address.and_then(|it| {
        let v4 = it.as_sockaddr_in().map(|it| SocketAddr::V4((*it).into()));
        v4.or(it.as_sockaddr_in6().map(|it| SocketAddr::V6((*it).into())))
    });
    Ok((message.bytes, Sender { address: address.ok_or(io::ErrorKind::InvalidData)?, via }))
}

fn send(socket: &UdpSocket, datagram: &[u8], to: Sender) -> nix::Result<usize> {
    let control = to.via.as_ref().map(|via| match via {
        Via::V4(info) => ControlMessage::Ipv4PacketInfo(info),
        Via::V6(info) => ControlMessage::Ipv6PacketInfo(info),
    });
    let (address, parts) = (SockaddrStorage::from(to.address), [IoSlice::new(datagram)]);
    sendmsg(socket.as_raw_fd(), &parts, control.as_slice(), MsgFlags::empty(), Some(&address))
}
