//! The name server of this node's containers.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use futures::{SinkExt, StreamExt};
use hickory_proto::{
    op::{Message, ResponseCode},
    rr::{RData, Record, RecordType},
};
use mesh_core::{model::DNS_PORT, routes::Names};
use rand::seq::SliceRandom;
use tokio::{
    net::{TcpListener, TcpStream, UdpSocket},
    sync::{Semaphore, watch},
    task::JoinSet,
    time::timeout,
};
use tokio_util::codec::{Framed, LengthDelimitedCodec};

/// Tasks come and go, and a client that asks again costs little.
const TTL_SECONDS: u32 = 1;
const UPSTREAM_TIMEOUT: Duration = Duration::from_millis(1500);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
const DATAGRAM_BYTES: usize = 4096;
/// Names of services are answered at once, and never wait behind these.
static FORWARDED: Semaphore = Semaphore::const_new(512);
static CONNECTIONS: Semaphore = Semaphore::const_new(128);
static HOST_LOOKUPS: Semaphore = Semaphore::const_new(16);

/// Stops when it is dropped.
pub struct Server(#[expect(dead_code, reason = "it is held for its tasks")] JoinSet<()>);

#[derive(Clone, Copy, PartialEq)]
enum Transport {
    Udp,
    Tcp,
}

impl Server {
    pub async fn start(gateway: Ipv4Addr, names: watch::Receiver<Names>) -> Result<Self> {
        let bound = tokio::try_join!(
            UdpSocket::bind((gateway, DNS_PORT)),
            TcpListener::bind((gateway, DNS_PORT))
        );
        let (socket, listener) =
            bound.with_context(|| format!("cannot serve names at {gateway}:{DNS_PORT}"))?;
        let mut tasks = JoinSet::new();
        tasks.spawn(serve_udp(Arc::new(socket), names.clone()));
        tasks.spawn(serve_tcp(listener, names));
        Ok(Self(tasks))
    }
}

async fn serve_udp(socket: Arc<UdpSocket>, names: watch::Receiver<Names>) {
    let mut buffer = [0; DATAGRAM_BYTES];
    loop {
        let Ok((length, client)) = socket.recv_from(&mut buffer).await else { continue };
        let (query, socket, names) = (buffer[..length].to_vec(), socket.clone(), names.clone());
        tokio::spawn(async move {
            socket
                .send_to(&answer(&query, client, Transport::Udp, &names).await?, client)
                .await
                .ok()
        });
    }
}

async fn serve_tcp(listener: TcpListener, names: watch::Receiver<Names>) {
    while let Ok(permit) = CONNECTIONS.acquire().await {
        let Ok((stream, client)) = listener.accept().await else {
            tokio::time::sleep(UPSTREAM_TIMEOUT).await;
            continue;
        };
        let names = names.clone();
        tokio::spawn(timeout(CONNECTION_TIMEOUT, async move {
            let (_permit, mut stream) = (permit, framed(stream));
            while let Some(Ok(query)) = stream.next().await
                && let Some(reply) = answer(&query, client, Transport::Tcp, &names).await
                && stream.send(&reply[..]).await.is_ok()
            {}
        }));
    }
}

async fn answer(
    bytes: &[u8],
    from: SocketAddr,
    transport: Transport,
    names: &watch::Receiver<Names>,
) -> Option<Vec<u8>> {
    let request = Message::from_vec(bytes).ok()?;
    let (query, IpAddr::V4(address)) = (request.queries.first()?, from.ip()) else { return None };
    let name = query.name().to_ascii();
    let reply = |code, addresses| respond(&request, code, addresses, transport);
    let nameservers = {
        let names = names.borrow();
        let Some(client) = names.clients.get(&address) else {
            return reply(ResponseCode::Refused, Vec::new());
        };
        match names.look_up(client, &name) {
            Some(addresses) => {
                return reply(ResponseCode::NoError, addresses.into_iter().collect());
            }
            None if client.is_sealed => return reply(ResponseCode::NXDomain, Vec::new()),
            None => client.nameservers.clone(),
        }
    };
    let _permit = FORWARDED.try_acquire().ok()?;
    let as_on_the_host = nameservers.is_empty();
    let upstream =
        forward(bytes, if as_on_the_host { hosts_nameservers() } else { nameservers }, transport)
            .await;
    let is_found = |reply: &Vec<u8>| {
        Message::from_vec(reply).is_ok_and(|it| it.metadata.response_code == ResponseCode::NoError)
    };
    if as_on_the_host
        && !upstream.as_ref().is_some_and(is_found)
        && let Some(addresses) = look_up_on_host(name).await
    {
        return reply(ResponseCode::NoError, addresses);
    }
    upstream.or_else(|| reply(ResponseCode::ServFail, Vec::new()))
}

fn respond(
    request: &Message,
    code: ResponseCode,
    mut addresses: Vec<Ipv4Addr>,
    transport: Transport,
) -> Option<Vec<u8>> {
    let query = request.queries.first()?;
    let mut response = Message::error_msg(request.metadata.id, request.metadata.op_code, code);
    response.metadata.recursion_desired = request.metadata.recursion_desired;
    response.metadata.recursion_available = true;
    response.add_query(query.clone());
    addresses.retain(|_| matches!(query.query_type(), RecordType::A | RecordType::ANY));
    // Most clients take the first.
    addresses.shuffle(&mut rand::rng());
    let record = |address: Ipv4Addr| {
        Record::from_rdata(query.name().clone(), TTL_SECONDS, RData::A(address.into()))
    };
    response.add_answers(addresses.into_iter().map(record));
    loop {
        let bytes = response.to_vec().ok()?;
        if transport == Transport::Tcp || bytes.len() <= usize::from(request.max_payload()) {
            return Some(bytes);
        }
        // With some answers all the same, for the clients that never try TCP.
        response.metadata.truncation = true;
        response.answers.truncate(response.answers.len().checked_sub(1)? * 3 / 4);
    }
}

fn hosts_resolver() -> resolv_conf::Config {
    resolv_conf::Config::parse_with_errors(&std::fs::read("/etc/resolv.conf").unwrap_or_default()).0
}

fn hosts_nameservers() -> Vec<IpAddr> {
    hosts_resolver().get_nameservers_or_local().into_iter().map(IpAddr::from).collect()
}

/// A container's `/etc/resolv.conf`. The engine's would have it ask the engine first, which answers
/// for the hostnames of all the node's containers, whatever their networks and their health.
pub fn resolver_file(
    gateway: Ipv4Addr,
    search: Option<Vec<String>>,
    mut options: Vec<String>,
) -> String {
    let search =
        search.unwrap_or_else(|| hosts_resolver().get_last_search_or_domain().cloned().collect());
    let search =
        if search.is_empty() { String::new() } else { format!("search {}\n", search.join(" ")) };
    if !options.iter().any(|option| option.starts_with("ndots:")) {
        // So that `db` is asked for as it stands before any domain is tried.
        options.push("ndots:0".into());
    }
    format!("nameserver {gateway}\n{search}options {}\n", options.join(" "))
}

/// The first reply that any of `nameservers` gives, byte for byte.
async fn forward(query: &[u8], nameservers: Vec<IpAddr>, transport: Transport) -> Option<Vec<u8>> {
    for server in nameservers.into_iter().map(|ip| SocketAddr::new(ip, 53)) {
        let asking = async {
            if transport == Transport::Tcp {
                let mut stream = framed(TcpStream::connect(server).await?);
                stream.send(query).await?;
                return stream.next().await.ok_or(io::ErrorKind::UnexpectedEof)?.map(Vec::from);
            }
            let any: IpAddr = if server.is_ipv4() {
                Ipv4Addr::UNSPECIFIED.into()
            } else {
                Ipv6Addr::UNSPECIFIED.into()
            };
            let (socket, mut reply) =
                (UdpSocket::bind((any, 0)).await?, Vec::with_capacity(DATAGRAM_BYTES));
            socket.connect(server).await?;
            socket.send(query).await?;
            socket.recv_buf(&mut reply).await.map(|_| reply)
        };
        if let Ok(Ok(reply)) = timeout(UPSTREAM_TIMEOUT, asking).await {
            return Some(reply);
        }
    }
    None
}

/// What the host knows besides DNS, such as its `/etc/hosts`. Its loopback is not a container's.
async fn look_up_on_host(name: String) -> Option<Vec<Ipv4Addr>> {
    let permit = HOST_LOOKUPS.try_acquire().ok()?;
    let looking = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        std::net::ToSocketAddrs::to_socket_addrs(&(name.trim_end_matches('.'), 0))
    });
    let found = timeout(UPSTREAM_TIMEOUT, looking).await.ok()?.ok()?.ok()?;
    let usable = |it: SocketAddr| {
        if let IpAddr::V4(ip) = it.ip() { Some(ip).filter(|ip| !ip.is_loopback()) } else { None }
    };
    Some(found.filter_map(usable).collect::<Vec<_>>()).filter(|it| !it.is_empty())
}

/// Over TCP, each message goes after its length, in two bytes.
fn framed(stream: TcpStream) -> Framed<TcpStream, LengthDelimitedCodec> {
    LengthDelimitedCodec::builder().length_field_type::<u16>().new_framed(stream)
}
