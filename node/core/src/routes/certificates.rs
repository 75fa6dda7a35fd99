//! The certificates that a gateway serves, and the DNS challenges that it answers to get them.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use super::listeners::Listener;
use crate::{
    catalog::{
        Catalog, KeyPair,
        view::{
            certificates::{challenge_name, hosts_among},
            contents::read_secret,
            ingress::ServiceIngress,
        },
    },
    model::{Node, Tls},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DnsChallenges {
    /// For UDP too.
    pub listener: Listener,
    /// The texts of each name that is delegated to the nodes. There are none between orders.
    pub records: BTreeMap<String, Vec<String>>,
}

/// `None` unless the nodes are to be name servers.
pub(super) fn dns_challenges(
    catalog: &Catalog,
    node: &Node,
    all: &[ServiceIngress],
) -> Option<DnsChallenges> {
    let (settings, mut records) = (&catalog.settings.ingress, BTreeMap::<_, Vec<_>>::new());
    let rules = all.iter().flat_map(|it| it.rules()).filter(|it| it.tls == Tls::Dns(()));
    for host in rules.map(|it| &it.host) {
        let challenge = catalog.certificates.hosts.get(host).and_then(|it| it.challenge.as_ref());
        let texts = records.entry(challenge_name(host)).or_default();
        texts.extend(challenge.map(|(_, text)| text.clone()).filter(|it| !texts.contains(it)));
    }
    let listener = Listener::tcp(settings.acme_dns_port(), node);
    (!records.is_empty()
        && settings.acme_dns_command.is_none()
        && settings.acme_directory.is_some())
    .then_some(DnsChallenges { listener, records })
}

/// By host. A user-supplied certificate takes precedence over an ACME one.
pub(super) fn key_pairs(
    catalog: &Catalog,
    all: &[ServiceIngress],
) -> BTreeMap<String, Arc<KeyPair>> {
    let issued = hosts_among(catalog, all).into_keys().filter_map(|host| {
        let pair = catalog.certificates.hosts.get(&host)?.issued.as_ref()?.pair.clone();
        Some((host, pair))
    });
    let mut pairs = BTreeMap::from_iter(issued);
    for rule in all.iter().flat_map(|it| it.rules()) {
        if let Tls::Own { cert, key } = &rule.tls
            && let (Ok(chain), Ok(key)) = (read_secret(catalog, cert), read_secret(catalog, key))
        {
            let pair = || Arc::new(KeyPair { chain: chain.into(), key: key.into() });
            pairs.entry(rule.host.clone()).or_insert_with(pair);
        }
    }
    pairs
}
