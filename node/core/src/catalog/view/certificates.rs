//! Which hosts get a certificate from the authority, and how the mesh proves that it has them.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    domains::{self, HostOwners},
    ingress::{ServiceIngress, ingress_rules},
};
use crate::{
    catalog::{Catalog, CertificateCommand, DnsState, Issued, Result, refuse, reject, state},
    model::{Tls, normal_host, wildcard_over},
    time::Timestamp,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Validation {
    Http,
    /// For an added host, whose owner may not have pointed it at the mesh yet.
    HttpOnceItLeadsHere,
    Dns,
}

/// The name of the record that answers a DNS challenge for `host`.
pub fn challenge_name(host: &str) -> String {
    format!("_acme-challenge.{}", host.trim_start_matches("*."))
}

pub fn hosts_to_certify(catalog: &Catalog) -> BTreeMap<String, Validation> {
    let mut all = ingress_rules(catalog);
    all.retain(|it| it.service.removal.is_none());
    hosts_among(catalog, &all)
}

/// The hosts that `all` want certified, without those that a wildcard's certificate covers.
pub fn hosts_among(catalog: &Catalog, all: &[ServiceIngress]) -> BTreeMap<String, Validation> {
    let (mut hosts, mut own) = (BTreeMap::new(), BTreeSet::new());
    for rule in all.iter().flat_map(|it| it.rules()) {
        let validation = match rule.tls {
            Tls::Off => continue,
            Tls::Auto => Validation::Http,
            Tls::Dns(()) => Validation::Dns,
            Tls::Own { .. } => {
                own.insert(&rule.host);
                continue;
            }
        };
        let known = hosts.entry(rule.host.clone()).or_insert(validation);
        *known = validation.max(*known);
    }
    let (owners, has_own) = (HostOwners::of(all), |host: &String| own.contains(host));
    let added = domains::served(catalog, &owners).filter(|(host, it)| {
        (hosts.contains_key(&it.like) || has_own(&it.like))
            && !wildcard_over(host).is_some_and(|it| has_own(&it))
    });
    let added = Vec::from_iter(added.map(|(host, _)| host.clone()));
    hosts.extend(added.into_iter().map(|it| (it, Validation::HttpOnceItLeadsHere)));
    hosts.retain(|host, _| state::is_orderable(host) && !has_own(host));

    // Once a wildcard cannot be renewed in time, the hosts under it order their own.
    let is_usable = |host: &&String| {
        let record = catalog.certificates.hosts.get(*host);
        record.is_some_and(|record| {
            let lasts =
                |it: &Issued| record.failure.is_none() || record.paused_until < it.not_after;
            record.issued.as_ref().is_some_and(lasts)
        })
    };
    let wildcards = hosts.keys().filter(|it| it.starts_with("*.")).filter(is_usable);
    let wildcards = BTreeSet::from_iter(wildcards.cloned());
    if !wildcards.is_empty() {
        hosts.retain(|host, _| wildcard_over(host).is_none_or(|it| !wildcards.contains(&it)));
    }
    hosts
}

/// A host that is no longer `wanted`, and whose certificate and backoff have expired. Until then it
/// is kept, so that removing and redeploying a service does not use up the authority's limits.
pub fn obsolete<'a>(
    catalog: &'a Catalog,
    wanted: &BTreeMap<String, Validation>,
    now: Timestamp,
) -> Option<&'a String> {
    let hosts = &catalog.certificates.hosts;
    let is_full = hosts.len() >= catalog.max_certificates();
    let mut unwanted = hosts.iter().filter(|(host, _)| !wanted.contains_key(*host));
    let found = unwanted.find(|(_, record)| {
        let expiry = record.issued.as_ref().map(|it| it.not_after).unwrap_or_default();
        is_full || now > expiry.max(record.paused_until)
    });
    found.map(|(host, _)| host)
}

/// The hosts among `wanted` whose order is due, the most overdue first, so that hosts that keep
/// failing do not starve the others. `suggested` gives a renewal time that the authority wants.
pub fn due<'a>(
    catalog: &Catalog,
    wanted: &'a BTreeMap<String, Validation>,
    suggested: impl Fn(&str) -> Option<Timestamp>,
    now: Timestamp,
) -> Vec<(&'a String, Validation)> {
    let Some(directory) = &catalog.settings.ingress.acme_directory else { return Vec::new() };
    let timed = wanted.iter().filter_map(|(host, validation)| {
        let at = catalog.certificates.due(host, directory, suggested(host));
        (at <= now && !awaits_dns(catalog, host, *validation)).then_some((at, host, *validation))
    });
    BTreeSet::from_iter(timed).into_iter().map(|(_, host, it)| (host, it)).collect()
}

/// Whether an order for `host` depends on where its name leads. `ingress renew` does not ask.
pub fn needs_lookup(catalog: &Catalog, host: &str, validation: Validation) -> bool {
    validation == Validation::HttpOnceItLeadsHere
        && !catalog.certificates.hosts.get(host).is_some_and(|it| *it.is_requested)
}

pub fn awaits_dns(catalog: &Catalog, host: &str, validation: Validation) -> bool {
    needs_lookup(catalog, host, validation)
        && catalog.domains.by_host.get(host).is_none_or(|it| it.dns != DnsState::Here)
}

/// The command for `ingress renew`. A host that a wildcard's certificate covers renews that.
pub fn renewal(catalog: &Catalog, host: &str) -> Result<CertificateCommand> {
    let (wanted, host) = (hosts_to_certify(catalog), normal_host(host));
    let mut candidates = [Some(host.clone()), wildcard_over(&host)].into_iter().flatten();
    let Some(certified) = candidates.find(|it| wanted.contains_key(it)) else {
        reject!(
            NotFound,
            "the mesh orders no certificate for `{host}`; `meshnode ingress ls` lists the hosts, \
             and `meshnode secret set` replaces a certificate of your own"
        );
    };
    if catalog.settings.ingress.acme_directory.is_none() {
        refuse!("no certificate can be ordered, because acme-directory is off");
    }
    Ok(CertificateCommand::Renew(certified))
}
