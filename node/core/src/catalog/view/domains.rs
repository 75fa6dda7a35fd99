//! The hosts that `ingress add` has given the rules of another.

use std::collections::{BTreeMap, BTreeSet};

use super::ingress::{ServiceIngress, ingress_rules};
use crate::{
    catalog::{Catalog, Domain, IngressCommand, Rejection, Result, reject},
    model::{check_host, normal_host, wildcard_over},
};

/// The projects that have rules for each host.
pub struct HostOwners<'a>(BTreeMap<&'a str, BTreeSet<&'a str>>);

impl<'a> HostOwners<'a> {
    pub fn of(all: &'a [ServiceIngress]) -> Self {
        let mut owners = BTreeMap::<_, BTreeSet<_>>::new();
        for ingress in all {
            for rule in ingress.rules() {
                owners.entry(&*rule.host).or_default().insert(&*ingress.service.name.project);
            }
        }
        Self(owners)
    }

    /// Of the rules that name exactly `host`.
    pub fn exactly(&self, host: &str) -> impl Iterator<Item = &'a str> {
        self.0.get(host).into_iter().flatten().copied()
    }

    /// Of all the rules that a request for `host` may get, which include a wildcard's.
    pub fn serving(&self, host: &str) -> BTreeSet<&'a str> {
        let wildcard = wildcard_over(host).and_then(|it| self.0.get(&*it));
        self.exactly(host).chain(wildcard.into_iter().flatten().copied()).collect()
    }

    /// Another project that takes a removed one's host does not get its added hosts too.
    pub fn serves(&self, domain: &Domain) -> bool {
        self.0.get(&*domain.like).is_some_and(|it| it.contains(&*domain.project))
    }
}

/// The added hosts that are in force.
pub fn served<'a>(
    catalog: &'a Catalog,
    owners: &HostOwners,
) -> impl Iterator<Item = (&'a String, &'a Domain)> {
    let all = catalog.domains.by_host.iter().map(|(host, domain)| (host, &**domain));
    all.filter(|(host, it)| owners.serves(it) && owners.exactly(host).next().is_none())
}

/// The command for `ingress add`. `catalog` is what the caller may see.
pub fn addition(catalog: &Catalog, host: &str, like: &str) -> Result<IngressCommand> {
    let (host, like) = (normal_host(host), normal_host(like));
    check_host(&host).and(check_host(&like)).map_err(Rejection::Invalid)?;
    if host.starts_with("*.") {
        reject!(Invalid, "the wildcard {host} cannot be added; give it a rule in the Compose file");
    }
    let like = catalog.domains.by_host.get(&like).map_or(like, |it| it.like.clone());
    let all = ingress_rules(catalog);
    let Some(project) = HostOwners::of(&all).exactly(&like).next().map(String::from) else {
        reject!(NotFound, "no rule has the host {like}; `meshnode ingress ls` lists them");
    };
    Ok(IngressCommand::AddHost { host, like, project })
}
