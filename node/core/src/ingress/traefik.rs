//! Turns Traefik's routers into rules. A router with any unsupported option is closed, because that
//! option may be what protects it.

use super::{
    Reading, Source,
    entry_points::{EntryPoints, entry_point_scheme},
    labels::{Labels, Options, boolean, local_name, number, unsupported},
    matchers::{self, Match},
    middlewares::Definitions,
    rule::{Rule, Schemes, Step, Target, sticky_cookie},
};
use crate::{
    model::{AppProtocol, MAX_INGRESS_RULES, Protocol, Tls, check_header},
    text,
};

struct Router {
    schemes: Schemes,
    has_tls: bool,
    steps: Vec<Step>,
    target: Option<Target>,
}

pub(super) fn read(
    source: &Source,
    labels: &Labels,
    definitions: &Definitions,
    entry_points: &EntryPoints,
) -> Reading {
    let mut reading = Reading::default();
    if !labels.others.is_empty() {
        reading.problems.push(format!(
            "nothing is served for {}: only the HTTP labels of Traefik 2 and 3 are supported",
            text::list(&labels.others)
        ));
    }
    for (name, options) in &labels.routers {
        let rule = options.get("rule").copied().unwrap_or_default();
        let (matches, unreadable) = match rule {
            "" => (Vec::new(), Some("`rule` is missing".into())),
            rule => matchers::read(rule),
        };
        let understood = unreadable
            .map_or_else(|| router(source, labels, definitions, entry_points, options), Err);
        let router = understood.unwrap_or_else(|why| {
            reading.problems.push(text::clip(&format!("router `{name}` is closed: {why}"), 512));
            let schemes = schemes(options, &entry_points.of(options)).unwrap_or(Schemes::Both);
            Router { schemes, has_tls: false, steps: Vec::new(), target: None }
        });
        let priority = options.get("priority").and_then(|it| it.parse().ok()).filter(|it| *it != 0);
        let priority = priority.unwrap_or(rule.len() as i64);
        reading.rules.extend(matches.into_iter().map(|it| router.rule(it, priority)));
        if reading.rules.len() > MAX_INGRESS_RULES {
            let why = format!(
                "nothing is served, because the labels create over {MAX_INGRESS_RULES} rules"
            );
            return Reading { rules: Vec::new(), problems: vec![why] };
        }
    }
    // Highest priority first, because only the first of several equivalent rules is used.
    reading.rules.sort_by_key(|rule| (std::cmp::Reverse(rule.priority), rule.target.is_some()));
    add_redirects(&mut reading.rules);
    reading
}

impl Router {
    fn rule(&self, Match { host, path }: Match, priority: i64) -> Rule {
        Rule {
            host,
            path,
            priority,
            schemes: self.schemes,
            tls: if self.has_tls { Tls::Auto } else { Tls::Off },
            steps: self.steps.clone(),
            target: self.target.clone(),
            access_log: false,
            error_page: Default::default(),
        }
    }
}

/// Redirects to HTTPS where no router serves plain HTTP, as most Traefik installations do.
fn add_redirects(rules: &mut Vec<Rule>) {
    let has_plain = |rule: &Rule| {
        let mut plain = rules.iter().filter(|it| it.schemes.cover(false));
        plain.any(|it| (&it.host, &it.path) == (&rule.host, &rule.path))
    };
    let redirect = |rule: &Rule| Rule {
        // A protected router's requests must not fall through to another, even over plain HTTP.
        priority: match rule.target.is_none() || rule.steps.iter().any(Step::protects) {
            true => rule.priority,
            false => i64::MIN,
        },
        schemes: Schemes::Http,
        tls: Tls::Off,
        steps: vec![Step::REQUIRE_HTTPS],
        ..rule.clone()
    };
    let secure = rules.iter().filter(|it| !has_plain(it));
    rules.extend(secure.map(redirect).collect::<Vec<_>>());
}

fn router(
    source: &Source,
    labels: &Labels,
    definitions: &Definitions,
    entry_points: &EntryPoints,
    options: &Options,
) -> Result<Router, String> {
    const KNOWN: [&str; 7] =
        ["rule", "priority", "entrypoints", "middlewares", "service", "tls", "tls.certresolver"];
    // `tls.domains` is ignored, because each host gets its own certificate.
    let is_known = |key: &str| KNOWN.contains(&key) || key.starts_with("tls.domains[");
    options.keys().find(|key| !is_known(key)).map_or(Ok(()), |key| Err(unsupported(key)))?;
    options.get("priority").map(|it| number::<i64>(it)).transpose()?;
    let middlewares = options.get("middlewares").copied().unwrap_or_default();
    let own_steps = definitions.steps(source.name, labels, middlewares)?;
    let names = entry_points.of(options);
    let schemes = schemes(options, &names)?;
    let redirects = |steps: &[Step]| steps.iter().any(|it| matches!(it, Step::RequireHttps { .. }));
    // A router that names no entry point uses all of them, but that alone orders no certificate.
    let is_named = !names.is_empty();
    if redirects(&own_steps) && (schemes == Schemes::Http || schemes == Schemes::Both && !is_named)
    {
        let steps = [entry_points.steps(&names, Schemes::Http)?, own_steps].concat();
        let target = Some(Target::default());
        return Ok(Router { schemes: Schemes::Http, has_tls: false, steps, target });
    }
    let mut steps = [entry_points.steps(&names, schemes)?, own_steps].concat();
    let none = Options::new();
    let undefined = |name| format!("this service's labels do not define the service `{name}`");
    let service = match (options.get("service"), &Vec::from_iter(labels.services.values())[..]) {
        (Some(name), _) => labels.services.get(&local_name(name)).ok_or_else(|| undefined(name))?,
        (None, []) => &none,
        (None, [only]) => *only,
        _ => return Err("the labels define several services; choose one with `service`".into()),
    };
    let target = target(source, service, &mut steps)?;
    let has_tls =
        schemes == Schemes::Https || schemes == Schemes::Both && (is_named || redirects(&steps));
    Ok(Router { schemes, has_tls, steps, target: Some(target) })
}

fn schemes(options: &Options, entry_points: &[&str]) -> Result<Schemes, String> {
    let (mut plain, mut secure) = (false, false);
    for name in entry_points {
        let scheme = entry_point_scheme(name).ok_or_else(|| {
            format!("the entry point `{name}` is not web, http, websecure or https")
        })?;
        (plain, secure) = (plain || scheme.cover(false), secure || scheme.cover(true));
    }
    let is_on = |it: &&str| if it.is_empty() { Ok(true) } else { boolean(it) };
    let has_tls = options.get("tls").map_or(Ok(false), is_on)?
        || options.keys().any(|key| key.starts_with("tls."));
    Ok(match (plain, secure) {
        _ if has_tls => Schemes::Https,
        (true, true) | (false, false) => Schemes::Both,
        (false, true) => Schemes::Https,
        (true, false) => Schemes::Http,
    })
}

fn target(source: &Source, service: &Options, steps: &mut Vec<Step>) -> Result<Target, String> {
    let mut target = Target::default();
    for (key, value) in service {
        match (key.strip_prefix("loadbalancer.").unwrap_or_default(), *value) {
            ("server.port", port) => target.port = Some(number(port)?),
            ("server.scheme", "http") => {}
            ("server.scheme", "h2c") => target.protocol = Some(AppProtocol::H2c),
            ("passhostheader", passes) if boolean(passes)? => {}
            ("passhostheader", _) => {
                steps.push(Step::RequestHeaders(vec![("host".into(), String::new())]))
            }
            ("sticky" | "sticky.cookie", is_on) if !boolean(is_on)? => {}
            ("sticky" | "sticky.cookie" | "sticky.cookie.secure" | "sticky.cookie.httponly", _) => {
                target.sticky_cookie.get_or_insert(sticky_cookie(source.name));
            }
            ("sticky.cookie.name", name) => {
                check_header(name, "")
                    .map_err(|_| format!("{name:?} is not a valid cookie name"))?;
                target.sticky_cookie = Some(name.into());
            }
            _ => return Err(unsupported(&format!("{key}={}", text::clip(value, 60)))),
        }
    }
    let template = source.template;
    if target.port.is_none() {
        // Traefik takes the lowest that is exposed, by the file or by the image.
        let networking = &template.networking;
        let published = networking.ports.iter().filter(|it| it.protocol == Protocol::Tcp);
        let exposed = published.map(|it| it.target).chain(networking.expose.iter().copied());
        (target.port, target.yields_to_image) = (exposed.min(), template.container().is_some());
    }
    let is_reachable = match (template.container(), target.port) {
        (None, Some(port)) => template.networking.targets().any(|it| it == port),
        _ => template.may_listen(),
    };
    is_reachable.then_some(target).ok_or("the service does not `expose` its port".into())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use crate::{
        ids::ServiceName,
        ingress::{Source, read},
        model::Template,
    };

    /// The rules and problems of `app/web`, with the options of one router, beside `edge/proxy`.
    fn web(proxy: &[&str], router: &[&str]) -> String {
        let labels = |prefix: &str, lines: &[&[&str]]| -> BTreeMap<_, _> {
            let pairs = lines.iter().copied().flatten().filter_map(|it| it.split_once('='));
            pairs.map(|(key, value)| (format!("traefik.{prefix}{key}"), value.into())).collect()
        };
        let near = ["http.middlewares.near.ipallowlist.sourcerange=10.0.0.0/8"];
        let labels = [
            labels("", &[proxy, &near]),
            labels("http.routers.r.", &[router, &["rule=Host(`a`)"]]),
        ];
        let names = [ServiceName::new("edge", "proxy"), ServiceName::new("app", "web")];
        let mut template = Template::default();
        template.networking.expose = vec![9000, 80];
        let sources = [0, 1].map(|at| Source {
            name: &names[at],
            template: &template,
            labels: Some(&labels[at]),
        });
        let reading = read(&sources).remove(1);
        let rules = reading.rules.iter().map(ToString::to_string);
        Vec::from_iter(rules.chain(reading.problems)).join("; ")
    }

    #[test]
    fn a_router_gets_the_middlewares_of_its_entry_points_or_is_closed() {
        const GUARDED: &str = "entrypoints.websecure.http.middlewares=near@docker";
        const REDIRECTED: &str = "entrypoints.web.http.redirections.entrypoint.to=websecure";
        for (proxy, router, expected) in [
            (&[GUARDED][..], "entrypoints=https", "https://a -> port 80 (allowed addresses);"),
            (&[GUARDED], "", "http://a -> port 80 (allowed addresses)"),
            (&[GUARDED, REDIRECTED], "", "https://a -> port 80 (allowed addresses)"),
            (&[GUARDED, REDIRECTED], "entrypoints=web", "http://a -> redirect to https"),
            (&["entrypoints.public.http.middlewares=near"], "", "(allowed addresses)"),
            (&["entrypoints.web.http.middlewares=x@file"], "", "closed: on the entry point `web`"),
            (&["entrypoints.https.http.tls.options=mtls"], "tls=true", "`http.tls.options` is not"),
            (&["entrypoints.lan.asDefault=true"], "", "closed: the entry point `lan`"),
        ] {
            let found = web(proxy, &[router]);
            assert!(found.contains(expected), "{proxy:?} {router}: {found}");
        }
        assert_eq!(web(&[GUARDED], &["entrypoints=web"]), "http://a -> port 80");
    }
}
