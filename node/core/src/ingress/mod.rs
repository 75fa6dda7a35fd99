//! Ingress rules in the one form that the gateway serves, whether they came from `x-mesh.ingress` or
//! from Traefik's labels.

mod labels;
mod matchers;
mod middlewares;
mod rule;
mod traefik;

use std::collections::BTreeMap;

pub use labels::{has_traefik_labels, traefik_ports};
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
    /// What is not understood of its labels, and what follows from that.
    pub problems: Vec<String>,
}

/// All together, as one service's labels may use a middleware that another's define. Where a service
/// has several sources, the first is the one that defines.
pub fn read(sources: &[Source]) -> Vec<Reading> {
    let labels: Vec<_> = sources.iter().map(|it| labels::Labels::sort(it.labels)).collect();
    let definitions = middlewares::Definitions::new(sources.iter().map(|it| it.name).zip(&labels));
    let read = |(source, labels): (&Source, _)| {
        let mut reading = traefik::read(source, labels, &definitions);
        let own = source.template.networking.ingress.iter();
        reading.rules.splice(..0, own.map(|rule| from_file(rule, source)));
        reading
    };
    sources.iter().zip(&labels).map(read).collect()
}

fn from_file(rule: &IngressRule, Source { name, template, .. }: &Source) -> Rule {
    let IngressRule { host, path, port, tls, allow, headers, .. } = rule;
    let users =
        |users| BasicAuth { users, realm: host.clone(), removes_header: false, user_header: None };
    let steps = [
        (!allow.is_empty()).then(|| Step::Allow(allow.clone())),
        (*tls != Tls::Off).then_some(Step::RequireHttps {
            host: None,
            port: None,
            is_permanent: true,
        }),
        (!headers.is_empty()).then(|| Step::ResponseHeaders(headers.clone().into_iter().collect())),
        rule.basic_auth.clone().map(users).map(Step::BasicAuth),
        rule.redirect.clone().map(Step::Redirect),
        rule.max_body.map(Step::MaxBody),
        (rule.strip_prefix && !path.is_empty()).then(|| Step::StripPrefix(vec![path.clone()])),
    ];
    // What Traefik gives the same rule, for when one of its routers has as long a path.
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
        }),
        access_log: rule.access_log,
    }
}
