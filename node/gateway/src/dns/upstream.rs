//! Asking other name servers, and the host's own resolver.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::Duration,
};

use futures::{SinkExt, StreamExt, stream::FuturesUnordered};
use hickory_proto::{
    op::{Message, Query, ResponseCode},
    rr::{Name, RecordType},
};
use mesh_core::model::DNS_PORT;
use tokio::{
    net::{TcpStream, UdpSocket},
    sync::Semaphore,
    time::{sleep, timeout},
};
use tokio_util::codec::{Framed, LengthDelimitedCodec};

use crate::sockets;

pub const DATAGRAM_BYTES: usize = 4096;
/// Longer than a client's retry interval, since it still accepts an answer to its first query.
const FORWARD_TIMEOUT: Duration = Duration::from_secs(10);
/// How long one server has before the next is asked as well.
const HEAD_START: Duration = Duration::from_secs(1);
const HOST_TIMEOUT: Duration = Duration::from_millis(1500);
static HOST_LOOKUPS: Semaphore = Semaphore::const_new(16);

#[derive(Clone, Copy, PartialEq)]
pub enum Transport {
    Udp,
    Tcp,
}

fn hosts_resolver() -> resolv_conf::Config {
    resolv_conf::Config::parse_with_errors(&std::fs::read("/etc/resolv.conf").unwrap_or_default()).0
}

pub fn hosts_nameservers() -> Vec<IpAddr> {
    hosts_resolver().get_nameservers_or_local().into_iter().map(IpAddr::from).collect()
}

/// A container's `/etc/resolv.conf`. The engine's own would query the engine first, which resolves
/// the hostnames of all local containers, regardless of their networks and health.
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
        // So that `db` is looked up as is, before any search domain is tried.
        options.push("ndots:0".into());
    }
    format!("nameserver {gateway}\n{search}options {}\n", options.join(" "))
}

/// The first real answer from any of `servers`, unchanged, or else the last error reply.
pub async fn forward(
    query: &[u8],
    servers: Vec<SocketAddr>,
    transport: Transport,
) -> Option<Vec<u8>> {
    let (mut unasked, mut asked, mut last) = (servers.into_iter(), FuturesUnordered::new(), None);
    let asking = async {
        loop {
            asked.extend(unasked.next().map(|server| ask(query, server, transport)));
            let reply = tokio::select! {
                reply = asked.next() => reply?,
                () = sleep(HEAD_START) => continue,
            };
            let Ok(reply) = reply else { continue };
            let code = response_code(last.insert(reply));
            if matches!(code, Some(ResponseCode::NoError | ResponseCode::NXDomain)) {
                return Some(());
            }
        }
    };
    let _ = timeout(FORWARD_TIMEOUT, asking).await;
    last
}

pub fn response_code(reply: &[u8]) -> Option<ResponseCode> {
    Message::from_vec(reply).ok().map(|it| it.metadata.response_code)
}

async fn ask(query: &[u8], server: SocketAddr, transport: Transport) -> io::Result<Vec<u8>> {
    if transport == Transport::Tcp {
        let mut stream = framed(TcpStream::connect(server).await?);
        stream.send(query).await?;
        return stream.next().await.ok_or(io::ErrorKind::UnexpectedEof)?.map(Vec::from);
    }
    let socket = UdpSocket::bind(sockets::any_address_for(server)).await?;
    let mut reply = Vec::with_capacity(DATAGRAM_BYTES);
    socket.connect(server).await?;
    socket.send(query).await?;
    socket.recv_buf(&mut reply).await.map(|_| reply)
}

/// Whether the name server of the node at `gateway` answers a datagram of `bytes`.
pub async fn probe(gateway: Ipv4Addr, bytes: usize, limit: Duration) -> bool {
    let mut query = Message::query();
    query.add_query(Query::query(Name::root(), RecordType::A));
    let mut query = query.to_vec().unwrap_or_default();
    query.resize(bytes.max(query.len()), 0);
    let asking = ask(&query, (gateway, DNS_PORT).into(), Transport::Udp);
    matches!(timeout(limit, asking).await, Ok(Ok(_)))
}

/// Resolves a name as the host does, including `/etc/hosts`. Drops the host's loopback addresses.
pub async fn look_up_on_host(name: String) -> Option<Vec<Ipv4Addr>> {
    let permit = HOST_LOOKUPS.try_acquire().ok()?;
    let looking = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        std::net::ToSocketAddrs::to_socket_addrs(&(name.trim_end_matches('.'), 0))
    });
    let found = timeout(HOST_TIMEOUT, looking).await.ok()?.ok()?.ok()?;
    let usable = |it: SocketAddr| {
        if let IpAddr::V4(ip) = it.ip() { Some(ip).filter(|ip| !ip.is_loopback()) } else { None }
    };
    Some(found.filter_map(usable).collect::<Vec<_>>()).filter(|it| !it.is_empty())
}

/// Over TCP, each message goes after its length, in two bytes.
pub fn framed(stream: TcpStream) -> Framed<TcpStream, LengthDelimitedCodec> {
    LengthDelimitedCodec::builder().length_field_type::<u16>().new_framed(stream)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// It answers each query with `code`, once `delay` has passed.
    async fn server(code: ResponseCode, delay: Duration) -> SocketAddr {
        let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        let address = socket.local_addr().unwrap();
        tokio::spawn(async move {
            let (_, client) = socket.recv_from(&mut [0; 512]).await.unwrap();
            sleep(delay).await;
            let reply = Message::error_msg(0, hickory_proto::op::OpCode::Query, code);
            socket.send_to(&reply.to_vec().unwrap(), client).await.unwrap();
        });
        address
    }

    #[tokio::test]
    async fn a_slow_server_is_waited_for_and_one_that_fails_is_passed_over() {
        use ResponseCode::{NXDomain, NoError, Refused, ServFail};
        for (servers, expected) in [
            (vec![(NoError, 2)], NoError),
            (vec![(ServFail, 0), (Refused, 0), (NXDomain, 0), (NoError, 0)], NXDomain),
            (vec![(NXDomain, 3600), (NoError, 0)], NoError),
            (vec![(ServFail, 0)], ServFail),
        ] {
            let servers =
                servers.into_iter().map(|(code, delay)| server(code, Duration::from_secs(delay)));
            let reply =
                forward(b"query", futures::future::join_all(servers).await, Transport::Udp).await;
            assert_eq!(response_code(&reply.unwrap()), Some(expected));
        }
    }
}
