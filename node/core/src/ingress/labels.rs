//! Traefik's labels, grouped by router, service, middleware and entry point.

use std::collections::BTreeMap;

/// These choose a network or an instance of Traefik, and a mesh has only one of each.
const IGNORED: &[&str] = &[
    "docker.network",
    "docker.lbswarm",
    "swarm.network",
    "swarm.lbswarm",
    "constraint-label",
    "tags",
];

/// The options of one router, service or middleware, by their keys in lower case.
pub type Options<'a> = BTreeMap<String, &'a str>;

#[derive(Default)]
pub struct Labels<'a> {
    pub is_disabled: bool,
    pub routers: BTreeMap<String, Options<'a>>,
    pub services: BTreeMap<String, Options<'a>>,
    pub middlewares: BTreeMap<String, Options<'a>>,
    /// meshnode's stand-in for Traefik's static configuration. These apply even if `enable` is off.
    pub entry_points: BTreeMap<String, Options<'a>>,
    pub others: Vec<&'a str>,
}

/// Traefik's keys are case-insensitive.
fn own_key(key: &str) -> Option<String> {
    let (prefix, rest) = key.split_once('.')?;
    prefix.eq_ignore_ascii_case("traefik").then(|| rest.to_ascii_lowercase())
}

impl<'a> Labels<'a> {
    pub fn parse(labels: Option<&'a BTreeMap<String, String>>) -> Self {
        let mut parsed = Self::default();
        for (label, value) in labels.into_iter().flatten() {
            let Some(key) = own_key(label) else { continue };
            let (group, name, option) = match key.splitn(4, '.').collect::<Vec<_>>()[..] {
                ["http", "routers", name, option] => (&mut parsed.routers, name, option),
                ["http", "services", name, option] => (&mut parsed.services, name, option),
                ["http", "middlewares", name, option] => (&mut parsed.middlewares, name, option),
                ["entrypoints", name, _, ..] => {
                    let option = &key["entrypoints..".len() + name.len()..];
                    (&mut parsed.entry_points, name, option)
                }
                ["enable"] => {
                    parsed.is_disabled = boolean(value) != Ok(true);
                    continue;
                }
                _ => {
                    parsed.others.extend((!IGNORED.contains(&&*key)).then_some(&**label));
                    continue;
                }
            };
            group.entry(name.into()).or_default().insert(option.into(), value.trim());
        }
        match parsed.is_disabled {
            true => {
                Self { is_disabled: true, entry_points: parsed.entry_points, ..Self::default() }
            }
            false => parsed,
        }
    }
}

pub fn has_traefik_labels(labels: &BTreeMap<String, String>) -> bool {
    let Labels { routers, middlewares, entry_points, others, .. } = Labels::parse(Some(labels));
    !routers.is_empty() || !middlewares.is_empty() || !entry_points.is_empty() || !others.is_empty()
}

pub fn has_traefik_routers(labels: &BTreeMap<String, String>) -> bool {
    !Labels::parse(Some(labels)).routers.is_empty()
}

/// Whether a router may have no `server.port`, and so use the task's lowest port.
pub fn routes_to_lowest_port(labels: &BTreeMap<String, String>) -> bool {
    let Labels { routers, services, .. } = Labels::parse(Some(labels));
    let has_no_port = |it: &Options| !it.contains_key("loadbalancer.server.port");
    !routers.is_empty() && (services.is_empty() || services.values().any(has_no_port))
}

/// The labels about Traefik's entry points, by their full keys in lower case.
pub fn entry_point_labels(labels: &BTreeMap<String, String>) -> BTreeMap<String, &str> {
    let all = Labels::parse(Some(labels)).entry_points.into_iter().flat_map(|(name, options)| {
        options.into_iter().map(move |(key, it)| (format!("traefik.entrypoints.{name}.{key}"), it))
    });
    all.collect()
}

pub fn traefik_ports(labels: &BTreeMap<String, String>) -> Vec<u16> {
    let services = Labels::parse(Some(labels)).services.into_values();
    services.filter_map(|it| it.get("loadbalancer.server.port")?.parse().ok()).collect()
}

pub fn boolean(value: &str) -> Result<bool, String> {
    match value.trim().to_ascii_lowercase().as_str() {
        "true" | "t" | "1" => Ok(true),
        "false" | "f" | "0" => Ok(false),
        _ => Err(format!("{value:?} is neither true nor false")),
    }
}

pub fn number<T: std::str::FromStr>(value: &str) -> Result<T, String> {
    value.parse().map_err(|_| format!("{value:?} is not a number in the allowed range"))
}

pub fn list(value: &str) -> impl Iterator<Item = &str> {
    value.split(',').map(str::trim).filter(|it| !it.is_empty())
}

/// A reference without its `@docker` or `@swarm` suffix.
pub fn local_name(reference: &str) -> String {
    let name = reference.to_ascii_lowercase();
    name.strip_suffix("@docker").or(name.strip_suffix("@swarm")).unwrap_or(&name).into()
}

pub fn unsupported(key: &str) -> String {
    format!("`{key}` is not supported")
}
