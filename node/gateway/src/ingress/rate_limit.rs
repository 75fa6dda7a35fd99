//! Counting each client's requests against a rule's limit. Every node counts by itself.

use std::{
    collections::HashMap,
    hash::{DefaultHasher, Hash, Hasher},
    net::IpAddr,
    num::NonZeroU32,
    sync::LazyLock,
    time::Duration,
};

use governor::{DefaultDirectRateLimiter, Quota, clock::Clock};
use mesh_core::model;
use parking_lot::Mutex;

use crate::limits::subscriber;

/// Between this many clients and twice as many are remembered, over all rules. Forgetting those
/// that have been quiet for longest only gives them a new burst.
const GENERATION: usize = 28_000;

static CLIENTS: LazyLock<Mutex<Clients>> = LazyLock::new(Mutex::default);

type Limiters = HashMap<(u64, IpAddr), DefaultDirectRateLimiter>;

#[derive(Default)]
struct Clients {
    recent: Limiters,
    earlier: Limiters,
}

pub struct RateLimit {
    /// The same in every table that has the rule, so that a deploy resets no count.
    id: u64,
    quota: Quota,
}

impl RateLimit {
    pub fn new(rule: impl Hash, limit: model::RateLimit) -> Option<Self> {
        let quota =
            Quota::with_period(limit.interval())?.allow_burst(NonZeroU32::new(limit.burst)?);
        let mut id = DefaultHasher::new();
        (rule, limit.interval(), limit.burst).hash(&mut id);
        Some(Self { id: id.finish(), quota })
    }

    /// The error is how long `client` has to wait.
    pub fn admit(&self, client: IpAddr) -> Result<(), Duration> {
        CLIENTS.lock().admit(self, client)
    }
}

impl Clients {
    fn admit(&mut self, limit: &RateLimit, client: IpAddr) -> Result<(), Duration> {
        if self.recent.len() >= GENERATION {
            self.earlier = std::mem::take(&mut self.recent);
        }
        let limiter = self.recent.entry((limit.id, subscriber(client))).or_insert_with_key(|key| {
            self.earlier
                .remove(key)
                .unwrap_or_else(|| DefaultDirectRateLimiter::direct(limit.quota))
        });
        limiter.check().map_err(|until| until.wait_time_from(limiter.clock().now()))
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn a_flood_of_addresses_takes_bounded_memory_and_frees_no_client_that_keeps_asking() {
        let hourly = model::RateLimit { requests: 1, per: Duration::from_secs(3600), burst: 1 };
        let (limit, mut clients) = (RateLimit::new("rule", hourly).unwrap(), Clients::default());
        let greedy = "2001:db8::1".parse().unwrap();
        clients.admit(&limit, greedy).unwrap();
        for number in 0..GENERATION as u32 * 5 {
            clients.admit(&limit, Ipv4Addr::from_bits(number).into()).unwrap();
            if number % 1000 == 0 {
                let wait = clients.admit(&limit, "2001:db8::2".parse().unwrap()).unwrap_err();
                assert!(wait > Duration::from_secs(3000));
            }
        }
        assert!(clients.recent.len() + clients.earlier.len() <= GENERATION * 2);
    }
}
