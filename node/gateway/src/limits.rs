//! Sharing a bounded resource among clients, so that none can take it all.

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv6Addr},
    sync::LazyLock,
};

use nix::sys::resource::{Resource, getrlimit};
use parking_lot::Mutex;

/// Counts connections, and HTTP/2 requests beyond a connection's first. Each takes two file
/// descriptors, and a quarter of the descriptors is reserved for everything else.
pub static CONNECTIONS: LazyLock<Limit> =
    LazyLock::new(|| Limit::new((descriptors() / 8 * 3).min(1 << 16)));
/// Connections from local processes to their providers, which no outside flood may crowd out.
pub static RELAYED: LazyLock<Limit> =
    LazyLock::new(|| Limit::new((descriptors() / 16).min(1 << 16)));

pub fn open_connections() -> u64 {
    CONNECTIONS.used() + RELAYED.used()
}

fn descriptors() -> u64 {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft, _)| soft)
}

pub struct Limit {
    capacity: u64,
    usage: Mutex<Usage>,
}

#[derive(Default)]
struct Usage {
    total: u64,
    refused: u64,
    by_client: HashMap<Option<IpAddr>, u64>,
}

pub struct Permit {
    limit: &'static Limit,
    client: Option<IpAddr>,
}

impl Limit {
    pub fn new(capacity: u64) -> Self {
        Self { capacity, usage: Mutex::default() }
    }

    /// A client may hold only as much as it leaves free. Pass `None` for a proxy of many clients.
    pub fn admit(&'static self, client: Option<IpAddr>) -> Option<Permit> {
        let (client, mut usage) = (client.map(subscriber), self.usage.lock());
        let held = client.and(usage.by_client.get(&client).copied()).unwrap_or(0);
        if held >= self.capacity - usage.total {
            usage.refused += 1;
            return None;
        }
        usage.total += 1;
        *usage.by_client.entry(client).or_default() += 1;
        Some(Permit { limit: self, client })
    }

    pub fn used(&self) -> u64 {
        self.usage.lock().total
    }

    pub fn refused(&self) -> u64 {
        self.usage.lock().refused
    }

    pub fn is_nearly_full(&self) -> bool {
        self.used() > self.capacity / 4 * 3
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut usage = self.limit.usage.lock();
        usage.total -= 1;
        if let Some(held @ 2..) = usage.by_client.remove(&self.client) {
            usage.by_client.insert(self.client, held - 1);
        }
    }
}

/// An IPv6 client can use any address of its /64.
pub fn subscriber(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() >> 64 << 64).into(),
        ip => ip,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_greedy_client_gets_half_of_what_the_others_have_left() {
        let limit = &*Box::leak(Box::new(Limit::new(64)));
        let take = |client: Option<&str>| {
            Vec::from_iter(std::iter::from_fn(|| limit.admit(client.map(|it| it.parse().unwrap()))))
        };
        let held = [Some("10.0.0.1"), Some("2001:db8::1"), Some("2001:db8::2"), None].map(take);
        assert_eq!(held.each_ref().map(Vec::len), [32, 16, 0, 16]);
        drop(held);
        assert!(limit.used() == 0 && limit.usage.lock().by_client.is_empty());
    }
}
