//! The name server of this node's containers, and the one for DNS challenges.

mod challenges;
mod upstream;

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use futures::{SinkExt, StreamExt};
use hickory_proto::{
    op::{Message, ResponseCode},
    rr::{Name, RData, Record, RecordType, rdata::PTR},
};
use mesh_core::routes::Names;
use rand::seq::SliceRandom;
use tokio::{
    net::{TcpListener, UdpSocket},
    sync::{Semaphore, watch},
    time::timeout,
};
use upstream::{
    DATAGRAM_BYTES, Transport, forward, framed, hosts_nameservers, look_up_on_host, response_code,
};
pub use upstream::{probe, resolver_file};

use crate::shared::Shared;

/// Short, because tasks come and go, and a repeated query is cheap.
const TTL_SECONDS: u32 = 1;
const ACCEPT_RETRY: Duration = Duration::from_secs(1);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(15);
/// Limits forwarded queries. Service names are answered at once, and never wait behind them.
static FORWARDED: Semaphore = Semaphore::const_new(512);
const MAX_CONNECTIONS: usize = 64;

#[derive(Clone, Copy)]
pub(crate) enum Server {
    Names(&'static Shared),
    Challenges(&'static Shared),
}

impl Server {
    async fn answer(self, query: &[u8], from: SocketAddr, transport: Transport) -> Option<Vec<u8>> {
        match self {
            Self::Names(shared) => answer(query, from, transport, &shared.names).await,
            Self::Challenges(shared) => {
                challenges::answer(&shared.routing().dns_challenges, query, transport)
            }
        }
    }
}

pub(crate) async fn serve_udp(socket: Arc<UdpSocket>, server: Server) {
    let mut buffer = [0; DATAGRAM_BYTES];
    loop {
        let Ok((length, client)) = socket.recv_from(&mut buffer).await else { continue };
        let (query, socket) = (buffer[..length].to_vec(), socket.clone());
        tokio::spawn(async move {
            socket.send_to(&server.answer(&query, client, Transport::Udp).await?, client).await.ok()
        });
    }
}

pub(crate) async fn serve_tcp(listener: TcpListener, server: Server) {
    // Of this socket's own, so that the internet cannot use up the containers'.
    let connections = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = connections.clone().acquire_owned().await {
        let Ok((stream, client)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY).await;
            continue;
        };
        tokio::spawn(timeout(CONNECTION_TIMEOUT, async move {
            let (_permit, mut stream) = (permit, framed(stream));
            while let Some(Ok(query)) = stream.next().await
                && let Some(reply) = server.answer(&query, client, Transport::Tcp).await
                && stream.send(&reply[..]).await.is_ok()
            {}
        }));
    }
}

async fn answer(
    bytes: &[u8],
    from: SocketAddr,
    transport: Transport,
    names: &watch::Sender<Names>,
) -> Option<Vec<u8>> {
    let request = Message::from_vec(bytes).ok()?;
    let (query, IpAddr::V4(address)) = (request.queries.first()?, from.ip()) else { return None };
    let name = query.name().to_ascii();
    let reply = |code, answers| respond(&request, code, answers, transport);
    let as_answers =
        |addresses: Vec<Ipv4Addr>| addresses.into_iter().map(|it| RData::A(it.into())).collect();
    let nameservers = {
        let names = names.borrow();
        let Some(client) = names.clients.get(&address) else {
            return reply(ResponseCode::Refused, Vec::new());
        };
        if let Some(addresses) = names.look_up(client, &name) {
            return reply(ResponseCode::NoError, as_answers(addresses.into_iter().collect()));
        }
        match reversed(query.name()).and_then(|address| names.look_up_address(client, address)) {
            Some(Some(name)) => {
                let name = Name::from_labels(name.split('.').map(str::as_bytes)).ok()?;
                return reply(ResponseCode::NoError, vec![RData::PTR(PTR(name))]);
            }
            None if !client.is_sealed && !names.is_internal(client, &name) => {
                client.nameservers.clone()
            }
            _ => return reply(ResponseCode::NXDomain, Vec::new()),
        }
    };
    let _permit = FORWARDED.try_acquire().ok()?;
    let as_on_the_host = nameservers.is_empty();
    let servers = if as_on_the_host { hosts_nameservers() } else { nameservers };
    let upstream =
        forward(bytes, servers.into_iter().map(|ip| (ip, 53).into()).collect(), transport).await;
    if as_on_the_host
        && upstream.as_deref().and_then(response_code) != Some(ResponseCode::NoError)
        && let Some(addresses) = look_up_on_host(name).await
    {
        return reply(ResponseCode::NoError, as_answers(addresses));
    }
    upstream.or_else(|| reply(ResponseCode::ServFail, Vec::new()))
}

/// The address that a name under `in-addr.arpa` stands for.
fn reversed(name: &Name) -> Option<Ipv4Addr> {
    let network = name.parse_arpa_name().ok().filter(|it| it.prefix_len() == 32)?;
    if let IpAddr::V4(address) = network.addr() { Some(address) } else { None }
}

fn respond(
    request: &Message,
    code: ResponseCode,
    mut answers: Vec<RData>,
    transport: Transport,
) -> Option<Vec<u8>> {
    let query = request.queries.first()?;
    let mut response = Message::error_msg(request.metadata.id, request.metadata.op_code, code);
    response.metadata.recursion_desired = request.metadata.recursion_desired;
    response.metadata.recursion_available = true;
    response.add_query(query.clone());
    answers.retain(|it| [it.record_type(), RecordType::ANY].contains(&query.query_type()));
    // Most clients take the first.
    answers.shuffle(&mut rand::rng());
    let record = |data| Record::from_rdata(query.name().clone(), TTL_SECONDS, data);
    response.add_answers(answers.into_iter().map(record));
    loop {
        let bytes = response.to_vec().ok()?;
        if transport == Transport::Tcp || bytes.len() <= usize::from(request.max_payload()) {
            return Some(bytes);
        }
        // Keep some answers, for clients that never retry over TCP.
        response.metadata.truncation = true;
        response.answers.truncate(response.answers.len().checked_sub(1)? * 3 / 4);
    }
}
