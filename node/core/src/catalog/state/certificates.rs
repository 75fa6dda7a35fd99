//! The certificates that an ACME authority has issued to the mesh, and when to order each.
//!
//! Every attempt is recorded before it is made, so no restart or change of leader forgets a pause.

use std::{net::IpAddr, sync::Arc, time::Duration};

use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use super::{Catalog, MAX_DOMAINS};
use crate::{
    codec::{Feature, Since},
    ids::Index,
    model::History,
    time::Timestamp,
};

const MINUTE: Duration = Duration::from_secs(60);

/// Let's Encrypt allows an account 300 orders in three hours.
pub(crate) const ORDERS_IN_WINDOW: usize = 250;
const ORDER_WINDOW: Duration = Duration::from_secs(3 * 3600);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Certificates {
    pub account: Option<Arc<Account>>,
    #[serde(deserialize_with = "crate::codec::collected")]
    pub hosts: OrdMap<String, Arc<HostCertificate>>,
    /// When the latest orders began.
    pub(crate) orders: History<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Account {
    pub directory: String,
    pub email: Option<String>,
    /// Its key and its URL, as JSON.
    pub credentials: String,
    /// The id of the external account that it is bound to.
    pub external_id: Since<3, Option<String>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HostCertificate {
    /// The index at which its latest order began. Only that order may change it.
    pub order: Index,
    pub is_ordering: bool,
    /// A token, and what the authority expects for it: a response, or the text of a DNS record.
    pub challenge: Option<(String, String)>,
    pub issued: Option<Issued>,
    /// The orders since the last successful one, including the one in progress.
    pub attempts: u32,
    /// Consecutive orders that never reached the authority. They do not count as `attempts`.
    pub unreachable: u32,
    pub failure: Option<String>,
    /// No order begins before this.
    pub paused_until: Timestamp,
    /// An operator has asked for a new certificate, which no order has brought yet.
    pub is_requested: Since<3, bool>,
}

/// Both in PEM.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct KeyPair {
    pub chain: String,
    pub key: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Issued {
    pub pair: Arc<KeyPair>,
    pub directory: String,
    pub issuer: String,
    pub not_before: Timestamp,
    pub not_after: Timestamp,
}

/// How far a failed order got.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum OrderFault {
    /// It never reached the authority, so it counts against none of its limits.
    Unreachable,
    Refused,
}

impl OrderFault {
    /// How long to wait after the last of `attempts`. Let's Encrypt allows a host five failed
    /// validations an hour, and these make four.
    pub fn pause(self, attempts: u32) -> Duration {
        let doublings = attempts.saturating_sub(1).min(16);
        match (self, attempts) {
            (Self::Unreachable, _) => (Duration::from_secs(5) * (1 << doublings)).min(MINUTE * 10),
            (Self::Refused, ..=1) => MINUTE,
            (Self::Refused, 2) => MINUTE * 5,
            (Self::Refused, 3) => MINUTE * 15,
            (Self::Refused, _) => (MINUTE * 60 * (1 << (doublings - 3))).min(MINUTE * 720),
        }
    }
}

impl Issued {
    /// When a third of its lifetime is left, as Let's Encrypt advises.
    pub fn renewal(&self) -> Timestamp {
        self.not_before + self.lifetime() * 2 / 3
    }

    /// Whatever the authority suggests, this leaves time to repeat a failed order.
    fn latest_renewal(&self) -> Timestamp {
        self.not_before + self.lifetime() * 5 / 6
    }

    pub fn lifetime(&self) -> Duration {
        self.not_after.since(self.not_before)
    }
}

/// Whether a public certificate authority could issue a certificate for `host`.
pub fn is_orderable(host: &str) -> bool {
    host.contains('.') && !host.ends_with(".localhost") && host.parse::<IpAddr>().is_err()
}

impl Catalog {
    /// How many hosts' certificates it can hold.
    pub fn max_certificates(&self) -> usize {
        4096 + if self.has(Feature::FrontDoor) { MAX_DOMAINS } else { 0 }
    }
}

impl Certificates {
    /// When the next order for `host` at `directory` is due. `suggested` is when the authority
    /// wants the current certificate renewed, if it has said.
    pub fn due(&self, host: &str, directory: &str, suggested: Option<Timestamp>) -> Timestamp {
        let is_limited =
            directory.contains(".letsencrypt.org/") && self.orders.len() == ORDERS_IN_WINDOW;
        let allowed = self.orders.front().filter(|_| is_limited).map(|it| *it + ORDER_WINDOW);
        let own = self.hosts.get(host).map(|record| {
            let current = record.issued.as_ref().filter(|it| it.directory == directory);
            match (current.filter(|_| !*record.is_requested), suggested) {
                (None, _) => record.paused_until,
                (Some(it), None) => record.paused_until.max(it.renewal()),
                // The pause after a successful order must not delay the answer to a revocation.
                (Some(it), Some(at)) if record.attempts + record.unreachable == 0 => {
                    at.min(it.latest_renewal())
                }
                (Some(it), Some(at)) => record.paused_until.max(at.min(it.latest_renewal())),
            }
        });
        own.max(allowed).unwrap_or_default()
    }

    pub(crate) fn forget_failures(&mut self) {
        for host in self.hosts.keys().cloned().collect::<Vec<_>>() {
            let record = Arc::make_mut(&mut self.hosts[&host]);
            (record.attempts, record.unreachable, record.failure, record.paused_until) =
                Default::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_that_always_fails_stays_within_lets_encrypts_limits() {
        let mut times = vec![Duration::ZERO];
        for attempts in 1..1000 {
            times.push(times[times.len() - 1] + OrderFault::Refused.pause(attempts));
        }
        assert!(times.windows(5).all(|five| five[4] - five[0] > MINUTE * 60));
        assert!(times.windows(2).all(|two| two[1] - two[0] <= MINUTE * 720), "it keeps trying");
    }

    #[test]
    fn many_new_hosts_stay_within_an_accounts_orders() {
        let orders = (0..ORDERS_IN_WINDOW as u64).map(Timestamp).collect();
        let certificates = Certificates { orders, ..Certificates::default() };
        assert_eq!(
            certificates.due("a.example", crate::model::LETS_ENCRYPT, None),
            Timestamp(0) + ORDER_WINDOW
        );
        assert_eq!(certificates.due("a.example", "https://ca.example/", None), Timestamp(0));
    }
}
