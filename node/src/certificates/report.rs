//! Describes each ingress rule and the state of its certificate, for users.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use mesh_api::{CertificateState, IngressView};
use mesh_core::{
    catalog::{
        Catalog, DnsState, Domain, KeyPair,
        state::is_orderable,
        view::{
            self,
            certificates::{Validation, awaits_dns, challenge_name, hosts_among},
            domains::HostOwners,
            ingress::ServiceIngress,
        },
    },
    ids::ServiceId,
    model::{SecretSource, Tls, wildcard_over},
    time::Timestamp,
};
use mesh_gateway::tls::{self, Facts};

const PROBLEMS_SHOWN: usize = 32;
const CLOSED: &str = "the route is closed; run `meshnode why` for the reason";

/// Checks that a user-supplied certificate is valid for `host`.
pub fn check_own(
    catalog: &Catalog,
    host: &str,
    [cert, key]: [&SecretSource; 2],
    now: Timestamp,
) -> Result<Facts> {
    let secret = |source| {
        view::contents::read_secret(catalog, source).map(String::from).map_err(anyhow::Error::msg)
    };
    let facts = tls::examine(&KeyPair { chain: secret(cert)?, key: secret(key)? }, host)?;
    ensure!(facts.not_after >= now, "the certificate expired at {}", facts.not_after);
    ensure!(facts.not_before <= now, "the certificate is not valid until {}", facts.not_before);
    Ok(facts)
}

/// What is known of one host's certificate.
struct Standing {
    tls: &'static str,
    state: CertificateState,
    /// The issuer, and the expiry.
    issued: Option<(String, Timestamp)>,
    problem: Option<String>,
}

struct Inspector<'a> {
    catalog: &'a Catalog,
    own: BTreeMap<&'a str, [&'a SecretSource; 2]>,
    wanted: BTreeMap<String, Validation>,
    now: Timestamp,
}

impl<'a> Inspector<'a> {
    fn new(catalog: &'a Catalog, all: &'a [ServiceIngress], now: Timestamp) -> Self {
        let own = all.iter().flat_map(|it| it.rules()).filter_map(|rule| match &rule.tls {
            Tls::Own { cert, key } => Some((&*rule.host, [cert, key])),
            _ => None,
        });
        Self { catalog, own: own.collect(), wanted: hosts_among(catalog, all), now }
    }

    fn standing(&self, host: &str, uses_tls: bool) -> Standing {
        if !uses_tls {
            return Standing {
                tls: "off",
                state: CertificateState::None,
                issued: None,
                problem: None,
            };
        }
        let has_one = |it: &str| self.own.contains_key(it) || self.wanted.contains_key(it);
        let wildcard = wildcard_over(host).filter(|it| !has_one(host) && has_one(it));
        let certified = wildcard.as_deref().unwrap_or(host);
        let Some(pair) = self.own.get(certified) else { return self.ordered(certified) };
        let (state, issued, problem) = match check_own(self.catalog, host, *pair, self.now) {
            Ok(it) => (CertificateState::Valid, Some((it.issuer, it.not_after)), None),
            Err(error) => (CertificateState::Failed, None, Some(format!("{error:#}"))),
        };
        Standing { tls: "own", state, issued, problem }
    }

    fn ordered(&self, host: &str) -> Standing {
        let issued = self.catalog.certificates.hosts.get(host).and_then(|it| it.issued.as_ref());
        let is_valid = issued.is_some_and(|it| it.not_after > self.now);
        let (state, problem) = self.progress(host, is_valid);
        let state = if is_valid && state != CertificateState::Ordering {
            CertificateState::Valid
        } else {
            state
        };
        Standing {
            tls: "auto",
            state,
            issued: issued.map(|it| (it.issuer.clone(), it.not_after)),
            problem,
        }
    }

    /// How the next order for `host` stands, and what is wrong with it.
    fn progress(&self, host: &str, is_valid: bool) -> (CertificateState, Option<String>) {
        use CertificateState::{Failed, Ordering, Valid, WaitingForDns};
        let (catalog, settings) = (self.catalog, &self.catalog.settings.ingress);
        let lack = if is_valid { "the certificate cannot be renewed" } else { "no certificate" };
        let Some(directory) = &settings.acme_directory else {
            return (
                CertificateState::None,
                Some(format!("{lack}, because acme-directory is off")),
            );
        };
        if !is_orderable(host) {
            let why =
                format!("{lack}, because no certificate authority issues one for such a name");
            return (CertificateState::None, Some(why));
        }
        let validation = self.wanted.get(host).copied().unwrap_or(Validation::Http);
        if let Some(domain) = catalog.domains.by_host.get(host)
            && awaits_dns(catalog, host, validation)
        {
            return (WaitingForDns, Some(format!("{lack}: {}", describe_dns(domain))));
        }
        let (record, due) =
            (catalog.certificates.hosts.get(host), catalog.certificates.due(host, directory, None));
        let hint = match validation == Validation::Dns && settings.acme_dns_command.is_none() {
            true => format!("; {} needs NS records that name the nodes", challenge_name(host)),
            false => String::new(),
        };
        let (state, problem) =
            match record.and_then(|it| Some((it.failure.as_ref()?, it.is_ordering))) {
                Some((why, true)) => (Failed, format!("{lack}: {why}{hint}; retrying now")),
                Some((why, false)) => (
                    Failed,
                    format!(
                        "{lack}: {why}{hint}; the next try is at {due}, or run `meshnode ingress \
                     retry {host}`"
                    ),
                ),
                None if is_valid && record.is_some_and(|it| *it.is_requested) => {
                    return (Ordering, None);
                }
                None if is_valid => return (Valid, None),
                None if due > self.now => {
                    (Ordering, format!("{lack} yet; one will be ordered at {due}"))
                }
                None => (Ordering, format!("{lack} yet; one is being ordered")),
            };
        (state, Some(problem))
    }
}

fn describe_dns(Domain { like, dns, .. }: &Domain) -> String {
    let advice = format!("point it at the same addresses as {like}");
    match dns {
        DnsState::Unchecked | DnsState::Here => "its name has not been looked up yet".into(),
        DnsState::NoAddress => format!("its name has no address; {advice}"),
        DnsState::Elsewhere(address) => format!("its name leads to {address}; {advice}"),
    }
}

impl Standing {
    fn fill(self, view: IngressView) -> IngressView {
        let (Self { tls, state, problem, .. }, (issuer, expires_at)) =
            (&self, self.issued.clone().unzip());
        let problem = problem.clone().or(view.problem.clone());
        IngressView { tls: (*tls).into(), certificate: *state, issuer, expires_at, problem, ..view }
    }
}

/// A row for each rule and for each added host, or only for those of one host.
pub fn describe(catalog: &Catalog, only: Option<&str>, now: Timestamp) -> Vec<IngressView> {
    let all = view::ingress::ingress_rules(catalog);
    let (inspector, owners) = (Inspector::new(catalog, &all, now), HostOwners::of(&all));
    let mut views = describe_rules(&inspector, all.iter());
    // An added host has the row of its model's shortest path.
    let models = BTreeMap::from_iter(views.iter().rev().map(|it| (&it.host, it)));
    let with_tls =
        BTreeSet::from_iter(views.iter().filter(|it| it.tls != "off").map(|it| &it.host));
    let is_wanted = |host: &str| only.is_none_or(|it| it == host);
    let added = catalog.domains.by_host.iter().filter(|(host, _)| is_wanted(host));
    let added = Vec::from_iter(added.map(|(host, domain)| {
        let Domain { like, project, .. } = &**domain;
        let model = models.get(like).filter(|_| owners.serves(domain));
        let gone = format!("it is not served, because project {project} has no rule for {like}");
        inspector.standing(host, model.is_some() && with_tls.contains(like)).fill(IngressView {
            host: host.clone(),
            path: "/".into(),
            project: project.clone(),
            service: model.map(|it| it.service.clone()).unwrap_or_default(),
            rule: format!("{host} has the rules of {like}"),
            like: Some(like.clone()),
            problem: model.is_none().then_some(gone),
            ..IngressView::default()
        })
    }));
    views.retain(|it| is_wanted(&it.host));
    views.extend(added);
    views.sort_by(|a, b| (&a.host, &a.path).cmp(&(&b.host, &b.path)));
    views
}

/// By host and path.
fn describe_rules<'a>(
    inspector: &Inspector,
    services: impl Iterator<Item = &'a ServiceIngress<'a>>,
) -> Vec<IngressView> {
    let mut views = Vec::new();
    for ingress in services {
        for rule in ingress.rules().filter(|it| !it.only_redirects_to_https()) {
            views.push(inspector.standing(&rule.host, rule.tls != Tls::Off).fill(IngressView {
                host: if rule.host.is_empty() { "*".into() } else { rule.host.clone() },
                path: Some(rule.path.text()).filter(|it| !it.is_empty()).unwrap_or("/").into(),
                project: ingress.service.name.project.clone(),
                service: ingress.service.name.name.clone(),
                rule: rule.to_string(),
                problem: rule.target.is_none().then(|| CLOSED.into()),
                ..IngressView::default()
            }));
        }
    }
    views.sort_by(|a, b| (&a.host, &a.path).cmp(&(&b.host, &b.path)));
    views
}

/// The problems with one service's labels and certificates.
pub fn problems(catalog: &Catalog, service: ServiceId, now: Timestamp) -> Vec<String> {
    let all = view::ingress::ingress_rules(catalog);
    let own = all.iter().filter(|it| it.service.id == service);
    let labels = own.clone().flat_map(|it| it.current().problems.clone());
    let views = describe_rules(&Inspector::new(catalog, &all, now), own);
    let views = views.into_iter().filter(|it| it.tls != "off");
    let mut problems: Vec<_> = labels
        .chain(views.filter_map(|it| Some(format!("{}: {}", it.host, it.problem?))))
        .collect();
    problems.dedup();
    problems.truncate(PROBLEMS_SHOWN);
    problems
}
