//! The PROXY protocol, by which a connection begins with its client's address.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use mesh_core::model::ProxyProtocol;
use ppp::{HeaderResult, PartialResult, v1, v2};
use tokio::{io::AsyncReadExt, net::TcpStream};

const MAX_HEADER_BYTES: usize = 1024;
/// Peeking does not wait for more data, and a header almost always arrives whole.
const PARTIAL_RETRY: Duration = Duration::from_millis(10);

/// Without `addresses`, the header says that the connection is the gateway's own.
pub fn header(
    version: ProxyProtocol,
    addresses: Option<(SocketAddr, SocketAddr)>,
) -> io::Result<Vec<u8>> {
    match (version, addresses) {
        (ProxyProtocol::V1, _) => {
            Ok(addresses.map_or(v1::Addresses::Unknown, Into::into).to_string().into())
        }
        (ProxyProtocol::V2, Some(addresses)) => {
            let command = v2::Version::Two | v2::Command::Proxy;
            v2::Builder::with_addresses(command, v2::Protocol::Stream, addresses).build()
        }
        (ProxyProtocol::V2, None) => {
            let command = v2::Version::Two | v2::Command::Local;
            let (protocol, addresses) = (v2::Protocol::Unspecified, v2::Addresses::Unspecified);
            v2::Builder::with_addresses(command, protocol, addresses).build()
        }
    }
}

/// Consumes the header, if `stream` begins with one, and returns the client that it names.
pub async fn receive(stream: &mut TcpStream) -> io::Result<Option<IpAddr>> {
    let mut buffer = [0; MAX_HEADER_BYTES];
    let (length, client) = loop {
        let count = stream.peek(&mut buffer).await?;
        let agrees = |prefix: &[u8]| prefix.iter().zip(&buffer[..count]).all(|(a, b)| a == b);
        if count == 0 || !agrees(b"PROXY ") && !agrees(v2::PROTOCOL_PREFIX) {
            return Ok(None);
        }
        match HeaderResult::parse(&buffer[..count]) {
            HeaderResult::V1(Ok(header)) => break (header.header.len(), source_of_v1(&header)),
            HeaderResult::V2(Ok(header)) => break (header.len(), source_of_v2(&header)),
            partial if partial.is_incomplete() && count < buffer.len() => {
                tokio::time::sleep(PARTIAL_RETRY).await
            }
            _ => return Err(io::ErrorKind::InvalidData.into()),
        }
    };
    stream.read_exact(&mut buffer[..length]).await?;
    Ok(client.map(|it| it.to_canonical()))
}

fn source_of_v1(header: &v1::Header) -> Option<IpAddr> {
    match header.addresses {
        v1::Addresses::Tcp4(it) => Some(it.source_address.into()),
        v1::Addresses::Tcp6(it) => Some(it.source_address.into()),
        v1::Addresses::Unknown => None,
    }
}

fn source_of_v2(header: &v2::Header) -> Option<IpAddr> {
    match (header.command, header.addresses) {
        (v2::Command::Proxy, v2::Addresses::IPv4(it)) => Some(it.source_address.into()),
        (v2::Command::Proxy, v2::Addresses::IPv6(it)) => Some(it.source_address.into()),
        _ => None,
    }
}
