//! Traefik's labels, sorted by what each is about.

use std::collections::BTreeMap;

/// They choose a network or an instance of Traefik, and a mesh has one of each.
const WITHOUT_MEANING: &[&str] = &[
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
    /// No label of Traefik's: these stand for its own configuration, and count whatever `enable` says.
    pub entry_points: BTreeMap<String, Options<'a>>,
    pub others: Vec<&'a str>,
}

/// Traefik reads keys without regard to case.
fn own_key(key: &str) -> Option<String> {
    let (prefix, rest) = key.split_once('.')?;
    prefix.eq_ignore_ascii_case("traefik").then(|| rest.to_ascii_lowercase())
}

impl<'a> Labels<'a> {
    pub fn sort(labels: Option<&'a BTreeMap<String, String>>) -> Self {
        let mut sorted = Self::default();
        for (label, value) in labels.into_iter().flatten() {
            let Some(key) = own_key(label) else { continue };
            let (group, name, option) = match key.splitn(4, '.').collect::<Vec<_>>()[..] {
                ["http", "routers", name, option] => (&mut sorted.routers, name, option),
                ["http", "services", name, option] => (&mut sorted.services, name, option),
                ["http", "middlewares", name, option] => (&mut sorted.middlewares, name, option),
                ["entrypoints", name, _, ..] => {
                    let option = &key["entrypoints..".len() + name.len()..];
                    (&mut sorted.entry_points, name, option)
                }
                ["enable"] => {
                    sorted.is_disabled = boolean(value) != Ok(true);
                    continue;
                }
                _ => {
                    sorted.others.extend((!WITHOUT_MEANING.contains(&&*key)).then_some(&**label));
                    continue;
                }
            };
            group.entry(name.into()).or_default().insert(option.into(), value.trim());
        }
        match sorted.is_disabled {
            true => {
                Self { is_disabled: true, entry_points: sorted.entry_points, ..Self::default() }
            }
            false => sorted,
        }
    }
}

/// Whether they ask Traefik for anything.
pub fn has_traefik_labels(labels: &BTreeMap<String, String>) -> bool {
    let Labels { routers, middlewares, entry_points, others, .. } = Labels::sort(Some(labels));
    !routers.is_empty() || !middlewares.is_empty() || !entry_points.is_empty() || !others.is_empty()
}

pub fn has_traefik_routers(labels: &BTreeMap<String, String>) -> bool {
    !Labels::sort(Some(labels)).routers.is_empty()
}

/// Whether a router may lead to no `server.port`, and so to the task's lowest.
pub fn routes_to_lowest_port(labels: &BTreeMap<String, String>) -> bool {
    let Labels { routers, services, .. } = Labels::sort(Some(labels));
    let has_no_port = |it: &Options| !it.contains_key("loadbalancer.server.port");
    !routers.is_empty() && (services.is_empty() || services.values().any(has_no_port))
}

/// What they say of Traefik's entry points, by the whole key in lower case.
pub fn entry_point_labels(labels: &BTreeMap<String, String>) -> BTreeMap<String, &str> {
    let all = Labels::sort(Some(labels)).entry_points.into_iter().flat_map(|(name, options)| {
        options.into_iter().map(move |(key, it)| (format!("traefik.entrypoints.{name}.{key}"), it))
    });
    all.collect()
}

pub fn traefik_ports(labels: &BTreeMap<String, String>) -> Vec<u16> {
    let services = Labels::sort(Some(labels)).services.into_values();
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
    value.parse().map_err(|_| format!("{value:?} is not a number that fits there"))
}

pub fn list(value: &str) -> impl Iterator<Item = &str> {
    value.split(',').map(str::trim).filter(|it| !it.is_empty())
}

/// A reference without its provider, if that is the one that labels have.
pub fn local_name(reference: &str) -> String {
    let name = reference.to_ascii_lowercase();
    name.strip_suffix("@docker").or(name.strip_suffix("@swarm")).unwrap_or(&name).into()
}

pub fn unknown(key: &str) -> String {
    format!("`{key}` is not understood")
}
