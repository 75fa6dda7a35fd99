//! Hop-by-hop headers, and the headers that tell a task about its client.

use std::net::IpAddr;

use http::{
    HeaderMap, HeaderName, HeaderValue, Uri, Version,
    header::{CONNECTION, CONTENT_LENGTH, COOKIE, HOST, TE, TRANSFER_ENCODING, UPGRADE},
    request::Parts,
    uri::Authority,
};

use super::client::Client;
use crate::routing::Routing;

/// Also limits how much of a body is buffered in each direction.
pub const MAX_HEAD_BYTES: usize = 64 << 10;

const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
const FORWARDED_PORT: HeaderName = HeaderName::from_static("x-forwarded-port");
const FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
const REAL_IP: HeaderName = HeaderName::from_static("x-real-ip");

pub fn address_value(address: IpAddr) -> HeaderValue {
    address.to_string().try_into().expect("an address is plain ASCII")
}

/// The comma-separated items of all headers with that name.
pub fn items<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl DoubleEndedIterator<Item = &'a str> + use<'a> {
    let values = headers.get_all(name).into_iter();
    values.flat_map(|it| it.to_str().unwrap_or("?").split(',')).map(str::trim)
}

fn is_hop_by_hop(name: &HeaderName) -> bool {
    matches!(
        name.as_str(),
        "connection"
            | "expect"
            | "keep-alive"
            | "proxy-authenticate"
            | "proxy-authorization"
            | "proxy-connection"
            | "te"
            | "transfer-encoding"
            | "upgrade"
    )
}

/// Also matches underscores, which many frameworks read as hyphens.
fn is_set_by_proxies(name: &HeaderName) -> bool {
    let starts = |prefix: &str| {
        let own = name.as_str().bytes().map(|it| if it == b'_' { b'-' } else { it });
        own.take(prefix.len()).eq(prefix.bytes())
    };
    name == "forwarded"
        || name.as_str().starts_with('x') && (starts("x-forwarded-") || starts("x-real-ip"))
}

fn remove_where(headers: &mut HeaderMap, is_unwanted: impl Fn(&HeaderName) -> bool) {
    while let Some(name) = headers.keys().find(|it| is_unwanted(it)).cloned() {
        let removed = headers.remove(&name);
        match name {
            CONNECTION => {
                let named = removed.iter().flat_map(|it| it.to_str()).flat_map(|it| it.split(','));
                let named =
                    named.map(str::trim).filter(|it| !it.eq_ignore_ascii_case("keep-alive"));
                named.for_each(|it| _ = headers.remove(it));
            }
            TRANSFER_ENCODING => drop(headers.remove(CONTENT_LENGTH)),
            _ => {}
        }
    }
}

pub fn remove_hop_by_hop(headers: &mut HeaderMap) {
    remove_where(headers, is_hop_by_hop);
}

/// The requested host. Fails if it is malformed or repeated. HTTP/1.0 may omit it.
pub fn authority(request: &Parts) -> Result<Option<Authority>, ()> {
    let mut hosts = request.headers.get_all(HOST).into_iter();
    let authority = match (request.uri.authority(), hosts.next(), hosts.next()) {
        (Some(authority), _, None) => authority.clone(),
        (None, Some(host), None) if !host.is_empty() => host.as_bytes().try_into().map_err(drop)?,
        (None, _, None) => return Ok(None),
        _ => return Err(()),
    };
    if authority.as_str().contains('@') { Err(()) } else { Ok(Some(authority)) }
}

/// The protocol that the client asks to switch to. An upgrade to HTTP/2 is not passed on, because
/// its requests would bypass the rules.
pub fn upgrade(request: &Parts) -> Option<HeaderValue> {
    let protocol = request.headers.get(UPGRADE).filter(|_| request.version == Version::HTTP_11)?;
    let is_http2 =
        items(&request.headers, &UPGRADE).any(|it| it.to_ascii_lowercase().starts_with("h2"));
    let is_asked =
        items(&request.headers, &CONNECTION).any(|it| it.eq_ignore_ascii_case("upgrade"));
    (is_asked && !is_http2).then(|| protocol.clone())
}

/// Rewrites `request` for a task. Returns the client's address, and whether it used HTTPS.
pub fn prepare(request: &mut Parts, client: &Client, routing: &Routing) -> (IpAddr, bool) {
    let (headers, is_proxy) = (&mut request.headers, routing.trusts(client.address));
    let takes_trailers = items(headers, &TE).any(|it| it == "trailers");
    let host = match request.uri.authority() {
        Some(authority) => authority.as_str().try_into().ok(),
        None => headers.get(HOST).cloned(),
    };
    // Only a gateway's own requests are replays, whatever proxy a visitor comes through.
    let marks_replay = |name: &HeaderName| matches!(name.as_str(), "mesh-replay" | "mesh_replay");
    remove_where(headers, |name| {
        is_hop_by_hop(name) || marks_replay(name) || !is_proxy && is_set_by_proxies(name)
    });
    if request.uri.authority().is_some() {
        request.uri = request.uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();
    }
    if std::mem::replace(&mut request.version, Version::HTTP_11) == Version::HTTP_2 {
        join_cookies(headers);
    }
    if takes_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
    if let Some(host) = host {
        headers.entry(FORWARDED_HOST).or_insert(host.clone());
        headers.insert(HOST, host);
    }
    let scheme = HeaderValue::from_static(if client.is_tls { "https" } else { "http" });
    let is_https =
        headers.entry(FORWARDED_PROTO).or_insert(scheme).as_bytes().eq_ignore_ascii_case(b"https");
    if !headers.contains_key(FORWARDED_PORT) {
        headers.insert(FORWARDED_PORT, public_port(headers, is_https || client.is_tls));
    }
    let (address, own, chain) = match is_proxy {
        true => behind_proxies(headers, client, routing),
        false => (client.address, client.address_header.clone(), client.address_header.clone()),
    };
    headers.insert(FORWARDED_FOR, chain);
    headers.insert(REAL_IP, own);
    (address, is_https || client.is_tls)
}

/// The port in the client's URL, which a load balancer or NAT may have mapped to another.
fn public_port(headers: &HeaderMap, is_https: bool) -> HeaderValue {
    let host = headers.get(FORWARDED_HOST).and_then(|it| it.to_str().ok());
    let port = host.and_then(|it| it.rsplit_once(':')?.1.parse::<u16>().ok());
    port.map_or(HeaderValue::from_static(if is_https { "443" } else { "80" }), HeaderValue::from)
}

/// The client is the last hop before the trusted proxies. Earlier hops may be forged: drop them.
fn behind_proxies(
    headers: &HeaderMap,
    proxy: &Client,
    routing: &Routing,
) -> (IpAddr, HeaderValue, HeaderValue) {
    let parse = |hop: &str| {
        hop.parse().ok().or_else(|| hop.parse::<std::net::SocketAddr>().ok().map(|it| it.ip()))
    };
    let (mut client, mut chain) = (proxy.address, proxy.address.to_string());
    for hop in items(headers, &FORWARDED_FOR).rev().take(32) {
        if !routing.trusts(client) {
            break;
        }
        // An unreadable hop must not be mistaken for the proxy that reported it.
        client = parse(hop).unwrap_or(std::net::Ipv4Addr::UNSPECIFIED.into()).to_canonical();
        chain = format!("{client}, {chain}");
    }
    (client, address_value(client), chain.try_into().expect("addresses are plain ASCII"))
}

/// HTTP/2 may send each cookie in its own header, but HTTP/1 allows only one.
fn join_cookies(headers: &mut HeaderMap) {
    let cookies: Vec<_> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if cookies.len() > 1
        && let Ok(joined) = cookies.join(&b"; "[..]).try_into()
    {
        headers.insert(COOKIE, joined);
    }
}
