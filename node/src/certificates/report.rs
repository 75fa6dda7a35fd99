//! Describes each ingress rule and the state of its certificate, for users.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use mesh_api::IngressView;
use mesh_core::{
    catalog::{Catalog, KeyPair, state::is_orderable, view},
    ids::ServiceId,
    model::{SecretSource, Tls},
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

/// What is wrong with the authority's certificate for `host`, or with getting one.
fn ordering_problem(catalog: &Catalog, host: &str, now: Timestamp) -> Option<String> {
    let record = catalog.certificates.hosts.get(host);
    let is_valid = record.and_then(|it| it.issued.as_ref()).is_some_and(|it| it.not_after > now);
    let state = if is_valid { "the certificate cannot be renewed" } else { "no certificate" };
    let Some(directory) = &catalog.settings.ingress.acme_directory else {
        return Some(format!("{state}, because acme-directory is off"));
    };
    if !is_orderable(host) {
        return Some(format!(
            "{state}, because no certificate authority issues one for such a name"
        ));
    }
    let due = catalog.certificates.due(host, directory);
    match record.and_then(|it| Some((it.failure.as_ref()?, it.is_ordering))) {
        Some((why, true)) => Some(format!("{state}: {why}; retrying now")),
        Some((why, false)) => Some(format!(
            "{state}: {why}; the next try is at {due}, or run `meshnode ingress retry {host}`"
        )),
        None if is_valid => None,
        None if due > now => Some(format!("{state} yet; one will be ordered at {due}")),
        None => Some(format!("{state} yet; one is being ordered")),
    }
}

pub fn describe(catalog: &Catalog, only: Option<ServiceId>, now: Timestamp) -> Vec<IngressView> {
    let (all, mut views) = (view::ingress::ingress_rules(catalog), Vec::new());
    let own = all.iter().flat_map(|it| it.rules()).filter_map(|rule| match &rule.tls {
        Tls::Own { cert, key } => Some((&rule.host, [cert, key])),
        _ => None,
    });
    let own: BTreeMap<_, _> = own.collect();
    for ingress in all.iter().filter(|it| only.is_none_or(|id| id == it.service.id)) {
        for rule in ingress.rules().filter(|it| !it.only_redirects_to_https()) {
            let (tls, certificate, problem) = match own.get(&rule.host) {
                _ if rule.tls == Tls::Off => ("off", None, None),
                Some(pair) => {
                    let checked = check_own(catalog, &rule.host, *pair, now);
                    let problem = checked.as_ref().err().map(|error| format!("{error:#}"));
                    ("own", checked.ok().map(|it| (it.issuer, it.not_after)), problem)
                }
                None => {
                    let record = catalog.certificates.hosts.get(&rule.host);
                    let issued = record.and_then(|it| it.issued.as_ref());
                    let certificate = issued.map(|it| (it.issuer.clone(), it.not_after));
                    ("auto", certificate, ordering_problem(catalog, &rule.host, now))
                }
            };
            let (issuer, expires_at) = certificate.unzip();
            let is_closed = rule.target.is_none();
            views.push(IngressView {
                host: if rule.host.is_empty() { "*".into() } else { rule.host.clone() },
                path: Some(rule.path.text()).filter(|it| !it.is_empty()).unwrap_or("/").into(),
                project: ingress.service.name.project.clone(),
                service: ingress.service.name.name.clone(),
                rule: rule.to_string(),
                tls: tls.into(),
                issuer,
                expires_at,
                problem: problem.or(is_closed.then(|| CLOSED.into())),
            });
        }
    }
    views.sort_by(|a, b| (&a.host, &a.path).cmp(&(&b.host, &b.path)));
    views
}

/// The problems with one service's labels and certificates.
pub fn problems(catalog: &Catalog, service: ServiceId, now: Timestamp) -> Vec<String> {
    let all = view::ingress::ingress_rules(catalog);
    let labels = all
        .iter()
        .filter(|it| it.service.id == service)
        .flat_map(|it| it.current().problems.clone());
    let views = describe(catalog, Some(service), now).into_iter().filter(|it| it.tls != "off");
    let mut problems: Vec<_> = labels
        .chain(views.filter_map(|it| Some(format!("{}: {}", it.host, it.problem?))))
        .collect();
    problems.dedup();
    problems.truncate(PROBLEMS_SHOWN);
    problems
}
