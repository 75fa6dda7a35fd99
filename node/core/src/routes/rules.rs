//! A service's rule as a gateway gets it: with its users inlined, and without its certificate.

use std::{collections::BTreeSet, mem::discriminant};

use crate::{
    catalog::{
        Catalog,
        view::{contents::read_secret, ingress::ServiceIngress},
    },
    ingress::{Rule, Step},
    model::{SecretSource, Tls},
};

/// A task checks these itself, and a login service may need them.
const CREDENTIALS: [&str; 2] = ["authorization", "cookie"];

pub(super) struct GatewayRules<'a> {
    catalog: &'a Catalog,
    ingress: &'a ServiceIngress<'a>,
    /// The headers that any of the service's rules copies from a login service. Its tasks trust
    /// them whichever rule a request came by.
    trusted_headers: Vec<String>,
}

impl<'a> GatewayRules<'a> {
    pub fn new(catalog: &'a Catalog, ingress: &'a ServiceIngress) -> Self {
        let rules = ingress.revisions.iter().flat_map(|(_, it)| &it.rules);
        let copied = rules.flat_map(Rule::logins).flat_map(|it| &it.headers);
        let copied = BTreeSet::from_iter(copied.filter(|it| !CREDENTIALS.contains(&it.as_str())));
        Self { catalog, ingress, trusted_headers: copied.into_iter().cloned().collect() }
    }

    pub fn of(&self, rule: &Rule) -> Rule {
        let mut steps = self.with_former_protection(rule);
        for step in &mut steps {
            if let Step::BasicAuth(auth) = step {
                // If the secret is gone, nobody is let in.
                let users = read_secret(self.catalog, &auth.users).unwrap_or_default();
                auth.users = SecretSource::Inline(users.into());
            }
        }
        let only_redirects = steps.iter().any(|it| matches!(it, Step::Redirect(_)));
        if let Some(it) = self.ingress.service.maintenance.as_ref().filter(|_| !only_redirects) {
            let comes_first = |it: &&Step| {
                matches!(it, Step::Allow(_) | Step::RequireHttps { .. } | Step::ResponseHeaders(_))
            };
            let place = steps.iter().take_while(comes_first).count();
            steps.insert(place, Step::Maintenance(it.allowed.clone()));
        }
        if !self.trusted_headers.is_empty() {
            steps.insert(0, Step::DropHeaders(self.trusted_headers.clone()));
        }
        let tls = if rule.tls == Tls::Off { Tls::Off } else { Tls::Auto };
        let mut rule = Rule { tls, steps, ..rule.clone() };
        rule.target.iter_mut().for_each(|it| it.yields_to_image = false);
        rule
    }

    /// An update may drop a password because the new tasks check their own. The old ones do not.
    fn with_former_protection(&self, rule: &Rule) -> Vec<Step> {
        let own =
            |step: &&Step| rule.steps.iter().any(|it| discriminant(it) == discriminant(*step));
        let earlier = self.ingress.revisions.iter().skip(1).flat_map(|(_, it)| &it.rules);
        let steps = earlier.filter(|it| it.key() == rule.key()).flat_map(|it| &it.steps);
        let kept = Vec::from_iter(steps.filter(|it| it.protects() && !own(it)));
        if kept.is_empty() {
            return rule.steps.clone();
        }
        let (redirects, rest): (Vec<_>, Vec<_>) =
            rule.steps.iter().partition(|it| matches!(it, Step::RequireHttps { .. }));
        [redirects, kept, rest].into_iter().flatten().cloned().collect()
    }
}
