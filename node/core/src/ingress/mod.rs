//! Turns `x-mesh.ingress` and Traefik's labels into the rules that the gateway serves.

mod entry_points;
mod labels;
mod matchers;
mod middlewares;
mod rule;
mod traefik;

use std::collections::{BTreeMap, BTreeSet};

pub use entry_points::{ENTRY_POINT_OPTIONS, entry_point_scheme, guards_entry_point};
pub use labels::{
    entry_point_labels, has_traefik_labels, has_traefik_routers, routes_to_lowest_port,
    traefik_ports,
};
pub use rule::*;

use crate::{
    ids::ServiceName,
    model::{IngressRule, Template, Tls},
};

/// One revision of a service.
pub struct Source<'a> {
    pub name: &'a ServiceName,
    pub template: &'a Template,
    /// Absent unless Traefik's labels are to be read.
    pub labels: Option<&'a BTreeMap<String, String>>,
}

#[derive(Debug, Default)]
pub struct Reading {
    pub rules: Vec<Rule>,
    /// The labels that are invalid or unsupported, each with its consequence.
    pub problems: Vec<String>,
}

/// Reads all sources together, because one service may use a middleware that another defines. If a
/// service has several sources, the first one's definitions count.
pub fn read(sources: &[Source]) -> Vec<Reading> {
    read_with(sources, true)
}

pub(crate) fn read_with(sources: &[Source], with_entry_points: bool) -> Vec<Reading> {
    let labels: Vec<_> = sources.iter().map(|it| labels::Labels::parse(it.labels)).collect();
    let services: Vec<_> = sources.iter().map(|it| it.name).zip(&labels).collect();
    let definitions = middlewares::Definitions::new(services.iter().copied());
    let entry_points =
        entry_points::EntryPoints::new(if with_entry_points { &services } else { &[] });
    let read = |(source, labels): (&Source, _)| {
        let mut reading = traefik::read(source, labels, &definitions, &entry_points);
        let own = source.template.networking.ingress.iter();
        reading.rules.splice(..0, own.map(|rule| from_file(rule, source)));
        reading
    };
    sources.iter().zip(&labels).map(read).collect()
}

/// Middlewares that `sources` define but never use. Traefik may have had them on an entry point.
pub fn unused_middlewares<'a>(sources: &[Source<'a>]) -> Vec<(&'a ServiceName, String)> {
    let labels: Vec<_> = sources.iter().map(|it| labels::Labels::parse(it.labels)).collect();
    let groups = labels.iter().flat_map(|it| [&it.routers, &it.middlewares, &it.entry_points]);
    let references = groups.flat_map(|it| it.values().flatten());
    let used: BTreeSet<_> = references
        .filter(|(key, _)| key.ends_with("middlewares"))
        .flat_map(|(_, names)| labels::list(names).map(labels::local_name))
        .collect();
    let defined = sources.iter().zip(&labels).flat_map(|(source, labels)| {
        labels.middlewares.keys().map(|name| (source.name, name.clone()))
    });
    defined.filter(|(_, name)| !used.contains(name)).collect()
}

fn from_file(rule: &IngressRule, Source { name, template, .. }: &Source) -> Rule {
    let IngressRule { host, path, port, tls, allow, headers, .. } = rule;
    let users =
        |users| BasicAuth { users, realm: host.clone(), removes_header: false, user_header: None };
    let steps = [
        (!allow.is_empty()).then(|| Step::Allow(allow.clone())),
        (*tls != Tls::Off).then_some(Step::REQUIRE_HTTPS),
        (!headers.is_empty()).then(|| Step::ResponseHeaders(headers.clone().into_iter().collect())),
        // Before the logins, so that it also limits the guessing of passwords.
        rule.rate_limit.map(Step::RateLimit),
        rule.basic_auth.clone().map(users).map(Step::BasicAuth),
        rule.forward_auth.0.clone().map(|at| Step::Login(Login { at, ..Login::default() })),
        rule.compress.then(|| Step::Compress(Compression::default())),
        rule.redirect.clone().map(Step::Redirect),
        rule.max_body.map(Step::MaxBody),
        (rule.strip_prefix && !path.is_empty()).then(|| Step::StripPrefix(vec![path.clone()])),
    ];
    // Traefik's priority for the same rule, so that it ranks fairly against rules from labels.
    let priority = match path.len() {
        0 => "Host(``)".len() + host.len(),
        length => "Host(``) && PathPrefix(``)".len() + host.len() + length,
    };
    let of_port = || template.networking.http_ports.get(&(*port)?).copied();
    Rule {
        host: host.clone(),
        path: Path::Under(path.clone()),
        priority: priority as i64,
        schemes: Schemes::Both,
        tls: tls.clone(),
        steps: steps.into_iter().flatten().collect(),
        target: Some(Target {
            port: *port,
            protocol: rule.app_protocol.or_else(of_port),
            sticky_cookie: rule.sticky.then(|| sticky_cookie(name)),
            yields_to_image: false,
        }),
        access_log: rule.access_log,
        error_page: rule.error_page.clone(),
    }
}
