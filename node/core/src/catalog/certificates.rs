//! The certificates that an ACME authority has issued to the mesh, and when to order each.
//!
//! Every attempt is recorded before it is made, so no restart or change of leader forgets a pause.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc, time::Duration};

use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use super::{Catalog, Rejection, Write};
use crate::{
    ids::Index,
    model::{AlertKind, EventKind, History, Tls},
    text,
    time::Timestamp,
};

const MINUTE: Duration = Duration::from_secs(60);
const MAX_HOSTS: usize = 4096;
/// Let's Encrypt allows an account 300 orders in three hours.
const ORDERS_IN_WINDOW: usize = 250;
const ORDER_WINDOW: Duration = Duration::from_secs(3 * 3600);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Certificates {
    pub account: Option<Arc<Account>>,
    #[serde(deserialize_with = "crate::codec::collected")]
    pub hosts: OrdMap<String, Arc<HostCertificate>>,
    /// When the latest orders began.
    orders: History<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Account {
    pub directory: String,
    pub email: Option<String>,
    /// Its key and its URL, as JSON.
    pub credentials: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HostCertificate {
    /// The index at which its latest order began. Only that order may change it.
    pub order: Index,
    pub is_ordering: bool,
    /// A token, and what the authority expects to be answered for it.
    pub challenge: Option<(String, String)>,
    pub issued: Option<Issued>,
    /// The orders since the last that succeeded, and the one that is under way.
    pub attempts: u32,
    /// The last few in a row that never reached the authority, and are not among those.
    pub unreachable: u32,
    pub failure: Option<String>,
    /// No order begins before this.
    pub paused_until: Timestamp,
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum CertificateCommand {
    Register(Account),
    /// `after` is the order that came before, so that of two nodes only one begins.
    Begin {
        host: String,
        after: Index,
        pause: Duration,
    },
    Challenge {
        host: String,
        order: Index,
        token: String,
        answer: String,
    },
    Issue {
        host: String,
        order: Index,
        issued: Issued,
        pause: Duration,
    },
    Fail {
        host: String,
        order: Index,
        why: String,
        pause: Duration,
        fault: OrderFault,
    },
    /// An operator has mended what was wrong.
    Retry(String),
    Forget(String),
}

/// How far a failed order got.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum OrderFault {
    /// Not to the authority, so it counts against none of its limits.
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
    /// With a third of its life left, as Let's Encrypt advises.
    pub fn renewal(&self) -> Timestamp {
        self.not_before + self.lifetime() * 2 / 3
    }

    pub fn lifetime(&self) -> Duration {
        self.not_after.since(self.not_before)
    }
}

/// Whether a public authority could vouch for it.
pub fn is_orderable(host: &str) -> bool {
    host.contains('.') && !host.ends_with(".localhost") && host.parse::<IpAddr>().is_err()
}

impl Certificates {
    /// When the next order for `host` at `directory` is due.
    pub fn due(&self, host: &str, directory: &str) -> Timestamp {
        let is_limited =
            directory.contains(".letsencrypt.org/") && self.orders.len() == ORDERS_IN_WINDOW;
        let allowed = self.orders.front().filter(|_| is_limited).map(|it| *it + ORDER_WINDOW);
        let own = self.hosts.get(host).map(|record| {
            let current = record.issued.as_ref().filter(|it| it.directory == directory);
            record.paused_until.max(current.map(Issued::renewal).unwrap_or_default())
        });
        own.max(allowed).unwrap_or_default()
    }

    /// The hosts that are no longer `wanted`, and of which nothing is worth keeping. A service that
    /// is removed and deployed again must not use up the authority's limits.
    pub fn obsolete(
        &self,
        wanted: &BTreeSet<String>,
        now: Timestamp,
    ) -> impl Iterator<Item = &String> {
        let is_obsolete = move |host: &String, record: &HostCertificate| {
            let expiry = record.issued.as_ref().map(|it| it.not_after).unwrap_or_default();
            !wanted.contains(host)
                && (now > expiry.max(record.paused_until) || self.hosts.len() >= MAX_HOSTS)
        };
        self.hosts.iter().filter(move |(host, it)| is_obsolete(host, it)).map(|(host, _)| host)
    }

    pub(super) fn forget_failures(&mut self) {
        for host in self.hosts.keys().cloned().collect::<Vec<_>>() {
            let record = Arc::make_mut(&mut self.hosts[&host]);
            (record.attempts, record.unreachable, record.failure, record.paused_until) =
                Default::default();
        }
    }
}

impl Catalog {
    /// The hosts that are to have a certificate from the authority.
    pub fn hosts_to_certify(&self) -> BTreeSet<String> {
        let all = self.ingress();
        let rules =
            || all.iter().filter(|it| it.service.removal.is_none()).flat_map(|it| it.rules());
        let own: BTreeSet<_> =
            rules().filter(|it| matches!(it.tls, Tls::Own { .. })).map(|it| &it.host).collect();
        let hosts = rules().filter(|it| it.tls == Tls::Auto).map(|it| &it.host);
        hosts.filter(|host| is_orderable(host) && !own.contains(host)).cloned().collect()
    }
}

impl Write {
    pub(super) fn change_certificates(
        &mut self,
        command: &CertificateCommand,
    ) -> Result<(), Rejection> {
        let (now, index) = (self.now, self.catalog.index);
        let certificates = &mut *self.catalog.certificates;
        match command {
            CertificateCommand::Register(account) => {
                certificates.account = Some(Arc::new(account.clone()))
            }
            CertificateCommand::Begin { host, after, pause } => {
                if !certificates.hosts.contains_key(host) && certificates.hosts.len() >= MAX_HOSTS {
                    return Err(Rejection::Refused(format!(
                        "the mesh keeps up to {MAX_HOSTS} certificates"
                    )));
                }
                certificates.hosts.entry(host.clone()).or_default();
                certificates.orders.push_bounded(now, ORDERS_IN_WINDOW);
                let record = self.order(host, *after)?;
                (record.order, record.is_ordering, record.challenge) = (index, true, None);
                (record.attempts, record.paused_until) =
                    (record.attempts.saturating_add(1), now + *pause);
            }
            CertificateCommand::Challenge { host, order, token, answer } => {
                self.order(host, *order)?.challenge = Some((token.clone(), answer.clone()));
            }
            CertificateCommand::Issue { host, order, issued, pause } => {
                *self.order(host, *order)? = HostCertificate {
                    order: *order,
                    issued: Some(issued.clone()),
                    paused_until: now + *pause,
                    ..HostCertificate::default()
                };
                let Issued { issuer, not_after, .. } = issued;
                self.event(
                    EventKind::Mesh,
                    None,
                    format!("{host} has a certificate from {issuer}, until {not_after}"),
                );
            }
            CertificateCommand::Fail { host, order, why, pause, fault } => {
                let is_void = *fault == OrderFault::Unreachable;
                if is_void {
                    certificates.orders.pop_back();
                }
                let (record, why) = (self.order(host, *order)?, text::clip(why, 1024));
                record.attempts = record.attempts.saturating_sub(is_void.into());
                record.unreachable = if is_void { record.unreachable.saturating_add(1) } else { 0 };
                (record.is_ordering, record.challenge, record.paused_until) =
                    (false, None, now + *pause);
                let (is_first, message) = (
                    record.failure.replace(why.clone()).is_none(),
                    format!("cannot get a certificate for {host}: {why}"),
                );
                let expiry = record
                    .issued
                    .as_ref()
                    .map(|it| format!("; the present one ends at {}", it.not_after));
                self.alert_once(
                    AlertKind::CertificateFailed,
                    host,
                    None,
                    &(message.clone() + &expiry.unwrap_or_default()),
                );
                if is_first {
                    self.event(EventKind::Mesh, None, message);
                }
            }
            CertificateCommand::Retry(host) => {
                let failed = certificates.hosts.get_mut(host).filter(|it| it.failure.is_some());
                let failed = failed.ok_or_else(|| {
                    Rejection::NotFound(format!(
                        "no order for `{host}` has failed; `meshnode ingress ls` lists the hosts"
                    ))
                })?;
                Arc::make_mut(failed).paused_until = now;
            }
            CertificateCommand::Forget(host) => drop(certificates.hosts.remove(host)),
        }
        Ok(())
    }

    fn order(&mut self, host: &str, order: Index) -> Result<&mut HostCertificate, Rejection> {
        let record = self.catalog.certificates.hosts.get_mut(host).filter(|it| it.order == order);
        record
            .map(Arc::make_mut)
            .ok_or_else(|| Rejection::Outdated(format!("another order for {host} has begun")))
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
            certificates.due("a.example", crate::model::LETS_ENCRYPT),
            Timestamp(0) + ORDER_WINDOW
        );
        assert_eq!(certificates.due("a.example", "https://ca.example/"), Timestamp(0));
    }
}
