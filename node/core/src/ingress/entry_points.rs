//! Traefik's entry points. Their middlewares run before those of every router that uses them.

use std::collections::BTreeMap;

use super::{
    labels::{Labels, Options, boolean, list, unsupported},
    middlewares::{Definitions, Steps},
    rule::{Schemes, Step},
};
use crate::ids::ServiceName;

const MIDDLEWARES: &str = "http.middlewares";
const TLS_OPTIONS: &str = "http.tls.options";
const REDIRECTION: &str = "http.redirections.entrypoint.to";
const AS_DEFAULT: &str = "asdefault";
/// The options of an entry point that decide who gets through it.
pub const ENTRY_POINT_OPTIONS: [&str; 4] = [MIDDLEWARES, TLS_OPTIONS, REDIRECTION, AS_DEFAULT];

/// Whether the entry point's option `key` restricts access.
pub fn guards_entry_point(key: &str) -> bool {
    key.ends_with(MIDDLEWARES) || key.ends_with(TLS_OPTIONS)
}

/// Only the conventional names are recognised. Any other may be an internal port.
pub fn entry_point_scheme(name: &str) -> Option<Schemes> {
    match name.to_ascii_lowercase().as_str() {
        "web" | "http" => Some(Schemes::Http),
        "websecure" | "web-secure" | "https" => Some(Schemes::Https),
        _ => None,
    }
}

struct EntryPoint<'a> {
    name: &'a str,
    is_default: bool,
    /// An error closes every router on the entry point.
    steps: Steps,
}

/// The entry points of the whole mesh, because one Traefik serves every project.
#[derive(Default)]
pub struct EntryPoints<'a>(Vec<EntryPoint<'a>>);

impl<'a> EntryPoints<'a> {
    /// If a service is listed several times, its first entry counts.
    pub fn new(services: &[(&'a ServiceName, &'a Labels<'a>)]) -> Self {
        let (mut all, mut first) = (Vec::new(), BTreeMap::new());
        services.iter().for_each(|(name, labels)| _ = first.entry(*name).or_insert(*labels));
        for (service, labels) in first.into_iter().filter(|(_, it)| !it.entry_points.is_empty()) {
            // These middlewares apply to every router, so another project must not define them.
            let near = services.iter().copied().filter(|(it, _)| it.project == service.project);
            let definitions = Definitions::new(near);
            for (name, options) in &labels.entry_points {
                let steps = steps(options, |it| definitions.steps(service, labels, it))
                    .map_err(|why| format!("on the entry point `{name}` of {service}, {why}"));
                let is_default = options.get(AS_DEFAULT).is_some_and(|it| boolean(it) == Ok(true));
                all.push(EntryPoint { name, is_default, steps });
            }
        }
        // A redirect to HTTPS comes before a password is asked for.
        all.sort_by_key(|it| entry_point_scheme(it.name) != Some(Schemes::Http));
        Self(all)
    }

    /// The entry points that `router` uses. An empty list means all.
    pub fn of(&self, router: &Options<'a>) -> Vec<&'a str> {
        match Vec::from_iter(list(router.get("entrypoints").copied().unwrap_or_default())) {
            named if !named.is_empty() => named,
            _ => self.0.iter().filter(|it| it.is_default).map(|it| it.name).collect(),
        }
    }

    /// The combined steps of the entry points `names`, for a router that serves `schemes`.
    pub fn steps(&self, names: &[&str], schemes: Schemes) -> Steps {
        let is_on = |it: &&EntryPoint| match (names, entry_point_scheme(it.name)) {
            // That one is for Traefik's own dashboard.
            ([], None) => it.name != "traefik",
            ([], Some(own)) => schemes.cover(own == Schemes::Https),
            (_, own) => names.iter().any(|name| entry_point_scheme(name) == own),
        };
        let mut steps = Vec::new();
        for entry_point in self.0.iter().filter(is_on) {
            let mut own = entry_point.steps.clone()?;
            own.retain(|it| !steps.contains(it));
            steps.append(&mut own);
        }
        Ok(steps)
    }
}

fn steps(options: &Options, of_middlewares: impl Fn(&str) -> Steps) -> Steps {
    let (mut redirect, mut steps) = (Vec::new(), Vec::new());
    for (key, value) in options.iter().filter(|(_, value)| !value.is_empty()) {
        match key.as_str() {
            MIDDLEWARES => steps = of_middlewares(value)?,
            REDIRECTION => redirect = vec![Step::REQUIRE_HTTPS],
            AS_DEFAULT => _ = boolean(value)?,
            _ => return Err(unsupported(key)),
        }
    }
    Ok([redirect, steps].concat())
}
