//! Finding out whether the hosts of `ingress add` lead to the mesh yet.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::Result;
use futures::{StreamExt, stream};
use mesh_core::{
    catalog::{Catalog, Command, DnsState, IngressCommand},
    time::Timestamp,
};
use mesh_os::clock;

use super::{dns::Resolver, next_round};
use crate::catalog::Replica;

const TICK: Duration = Duration::from_secs(1);
const HOSTS_PER_ROUND: usize = 256;
const LOOKUPS_AT_ONCE: usize = 32;

pub async fn keep_looking_up(replica: &Replica) {
    let (mut looked_up, mut last_error) = (BTreeMap::<String, Timestamp>::new(), None);
    let has_work = |it: &Catalog| !it.domains.by_host.is_empty();
    loop {
        let (catalog, now) = (next_round(replica, TICK, has_work).await, clock::wall());
        if catalog.settings.ingress.acme_directory.is_none() {
            continue;
        }
        let all = &catalog.domains.by_host;
        looked_up.retain(|host, at| {
            *at <= now && all.get(host).is_some_and(|it| it.dns != DnsState::Here)
        });
        let waiting = all.iter().filter(|(_, it)| it.dns != DnsState::Here);
        let timed =
            waiting.map(|(host, it)| (looked_up.get(host).map(|at| it.next_lookup(*at)), host));
        let due = BTreeSet::from_iter(timed.filter(|(at, _)| *at <= Some(now)));
        let due = Vec::from_iter(due.into_iter().take(HOSTS_PER_ROUND).map(|(_, it)| it.as_str()));
        looked_up.extend(due.iter().map(|host| ((*host).into(), now)));
        let error = look_up(replica, &catalog, &due).await.err().map(|it| format!("{it:#}"));
        if let Some(why) = error.as_ref().filter(|_| error != last_error) {
            tracing::warn!("cannot look up the added hosts: {why}");
        }
        last_error = error;
    }
}

/// Records where `hosts` lead, and returns whether all lead to the mesh. They do if they have an
/// address of a node, or of the host that they are like, which may be a load balancer's.
pub async fn look_up(replica: &Replica, catalog: &Catalog, hosts: &[&str]) -> Result<bool> {
    let domains = hosts.iter().filter_map(|it| catalog.domains.by_host.get_key_value(*it));
    let domains = Vec::from_iter(domains);
    if domains.is_empty() {
        return Ok(false);
    }
    let resolver = &Resolver::new(*catalog.settings.ingress.acme_resolver)?;
    let mut own = BTreeMap::new();
    for like in BTreeSet::from_iter(domains.iter().map(|(_, it)| &it.like)) {
        let mut addresses = resolver.addresses(&like.replace('*', "any-label-at-all")).await;
        addresses.extend(catalog.nodes.values().map(|it| it.profile.address.ip()));
        own.insert(like, addresses);
    }
    let own = &own;
    let lookups = Vec::from_iter(domains.into_iter().map(|(host, domain)| async move {
        (host, domain.dns, DnsState::of(&resolver.addresses(host).await, &own[&domain.like]))
    }));
    let found: Vec<_> = stream::iter(lookups).buffer_unordered(LOOKUPS_AT_ONCE).collect().await;
    let news = found.iter().filter(|(_, old, new)| !old.is_like(*new));
    let news = Vec::from_iter(news.map(|(host, _, new)| ((*host).clone(), *new)));
    if !news.is_empty() {
        replica.write_and_reach(Command::Ingress(IngressCommand::RecordDns(news))).await?;
    }
    Ok(found.iter().all(|(.., it)| *it == DnsState::Here))
}
