//! `meshnode check-ports`: whether hosts that run no node yet can reach each other. `setup` runs it
//! on all of them at once, and each answers the others while it probes them.

use std::{
    cell::RefCell,
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result};
use futures::future::join_all;
use mesh_core::model::{VXLAN_PORT, WIREGUARD_PORT};
use tokio::{
    net::{TcpListener, TcpStream, UdpSocket},
    time::{Instant, sleep, timeout},
};

const PATIENCE: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// For a peer whose last answer was lost.
const LINGER: Duration = Duration::from_millis(500);
const QUESTION: &[u8] = b"meshnode?";
const ANSWER: &[u8] = b"meshnode!";

#[derive(clap::Args)]
pub struct Options {
    own: IpAddr,
    /// The hosts that run this command too
    peers: Vec<IpAddr>,
    /// The nodes that are running
    #[arg(long)]
    member: Vec<SocketAddr>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    ConnectedFrom(IpAddr),
    AskedBy(IpAddr),
    AnsweredBy(IpAddr),
}

/// Prints a line for each port that cannot be reached.
pub async fn check(Options { own, peers, member: members }: Options) -> Result<()> {
    let in_use = |protocol, port| format!("cannot listen on {protocol} port {port} of {own}");
    let tcp =
        TcpListener::bind((own, VXLAN_PORT)).await.with_context(|| in_use("TCP", VXLAN_PORT))?;
    let udp = UdpSocket::bind((own, WIREGUARD_PORT))
        .await
        .with_context(|| in_use("UDP", WIREGUARD_PORT))?;
    let (seen, deadline) = (RefCell::new(BTreeSet::new()), Instant::now() + PATIENCE);
    let has_seen = |event| seen.borrow().contains(&event);

    let answering = async {
        let mut packet = [0; QUESTION.len()];
        loop {
            let event = tokio::select! {
                Ok((_, from)) = tcp.accept() => Event::ConnectedFrom(from.ip()),
                Ok((_, from)) = udp.recv_from(&mut packet) => match packet == QUESTION {
                    true => (udp.send_to(ANSWER, from).await, Event::AskedBy(from.ip())).1,
                    false => Event::AnsweredBy(from.ip()),
                },
                else => continue,
            };
            seen.borrow_mut().insert(event);
        }
    };
    let connect = async |address: SocketAddr| {
        let connects = async || {
            matches!(timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await, Ok(Ok(_)))
        };
        if !until(deadline, connects).await {
            println!("TCP {address}");
        }
    };
    let ask = async |peer: &IpAddr| {
        let address = SocketAddr::from((*peer, WIREGUARD_PORT));
        let answers =
            async || (udp.send_to(QUESTION, address).await, has_seen(Event::AnsweredBy(*peer))).1;
        if !until(deadline, answers).await {
            println!("UDP {address}");
        }
    };
    let probing = async {
        let addresses = peers.iter().map(|it| (*it, VXLAN_PORT).into()).chain(members);
        tokio::join!(join_all(addresses.map(connect)), join_all(peers.iter().map(ask)));
        let has_probed =
            |it: &IpAddr| has_seen(Event::ConnectedFrom(*it)) && has_seen(Event::AskedBy(*it));
        until(deadline, async || peers.iter().all(has_probed)).await;
        sleep(LINGER).await;
    };
    tokio::select! {
        () = answering => Ok(()),
        () = probing => Ok(()),
    }
}

/// Whether `holds` came true by `deadline`.
async fn until(deadline: Instant, holds: impl AsyncFn() -> bool) -> bool {
    while !holds().await {
        if Instant::now() >= deadline {
            return false;
        }
        sleep(RETRY_PAUSE).await;
    }
    true
}
