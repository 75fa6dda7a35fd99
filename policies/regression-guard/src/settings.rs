//! The policy's settings.

use mesh_policy::v2::Context;
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// How many requests the new revision must answer before it passes.
    pub requests: u64,
    /// Its initial share of the requests.
    pub share: f64,
    /// How many times slower it may be.
    pub slowdown: f64,
    /// How many of a new task's first requests may be slow.
    pub warm_up: u64,
    /// The fraction of good releases that may be rolled back by chance.
    pub false_alarms: f64,
    /// The reference if the stable revision has no requests to compare with.
    pub max_error_rate: f64,
    /// Such as `GET /old`, `/users/*` or `/beta/**`.
    pub ignore_routes: Vec<String>,
}

/// The oldest age by which the mesh counts a task's requests.
const MAX_WARM_UP: u64 = 6400;

impl Default for Settings {
    fn default() -> Self {
        Self {
            requests: 500,
            share: 0.1,
            slowdown: 2.0,
            warm_up: 200,
            false_alarms: 0.005,
            max_error_rate: 0.05,
            ignore_routes: Vec::new(),
        }
    }
}

impl Settings {
    pub fn read(context: &Context) -> Result<Self, String> {
        context.settings().map_err(|error| error.to_string()).and_then(Self::check)
    }

    pub fn check(self) -> Result<Self, String> {
        let parts = [
            ("share", self.share),
            ("false_alarms", self.false_alarms),
            ("max_error_rate", self.max_error_rate),
        ];
        if let Some((name, _)) = parts.into_iter().find(|(_, it)| *it <= 0.0 || *it >= 1.0) {
            return Err(format!("`{name}` must be between 0 and 1"));
        }
        if self.requests == 0 || self.slowdown < 1.0 {
            return Err("`requests` and `slowdown` must be 1 or more".into());
        }
        if self.warm_up > MAX_WARM_UP {
            return Err(format!("`warm_up` can be at most {MAX_WARM_UP} requests"));
        }
        match self.ignore_routes.iter().find(|it| !split(it).1.starts_with('/') || it.contains('?'))
        {
            Some(route) => Err(format!(
                "`{route}` in `ignore_routes` is not a route such as `GET /old` or `/users/*`"
            )),
            None => Ok(self),
        }
    }

    /// The evidence for a rollback. Errors, routes and latency split the allowed false alarms.
    pub fn threshold(&self) -> f64 {
        3.0 / self.false_alarms
    }

    pub fn ignores(&self, route: &str) -> bool {
        let (method, path) = split(route);
        self.ignore_routes.iter().map(|it| split(it)).any(|(wanted, pattern)| {
            (wanted.is_empty() || wanted.eq_ignore_ascii_case(method)) && matches(pattern, path)
        })
    }
}

/// The method, which may be left out, and the path.
fn split(route: &str) -> (&str, &str) {
    let (method, path) = route.trim().split_once(' ').unwrap_or(("", route));
    (method, path.trim())
}

fn matches(pattern: &str, path: &str) -> bool {
    let [pattern, mut path] = [pattern, path].map(|it| it.split('/').filter(|it| !it.is_empty()));
    for wanted in pattern {
        match (wanted, path.next()) {
            ("**", _) => return true,
            (_, Some(segment))
                if wanted == "*" || wanted == segment || folds_to(wanted, segment) => {}
            _ => return false,
        }
    }
    path.next().is_none()
}

/// The mesh counts `/users/42` as `/users/*`, and `/logo.png` as `/*.png`.
fn folds_to(wanted: &str, segment: &str) -> bool {
    match segment.strip_prefix('*') {
        Some("") => wanted.contains(|it: char| it.is_ascii_digit()),
        extension => extension.is_some_and(|it| wanted.ends_with(it)),
    }
}
