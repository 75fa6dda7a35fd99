//! The rule for a host and a path.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use bytes::Bytes;
use mesh_core::{
    ingress::{Path, Schemes},
    signals::Responses,
};
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;

use super::{
    spelling::{FoldedPath, fold},
    steps::Step,
};
use crate::{backend::Pool, observe::Observer};

pub struct Route {
    pub path: Path,
    pub schemes: Schemes,
    pub steps: Vec<Step>,
    /// `None` if the route is closed.
    pub pool: Option<Arc<Pool>>,
    pub sticky_cookie: Option<String>,
    pub responses: Arc<Mutex<Responses>>,
    pub observer: Arc<Observer>,
    pub access_log: Option<Arc<mesh_log::Writer>>,
    pub error_page: Option<Bytes>,
}

impl Route {
    pub fn requires_https(&self) -> bool {
        self.steps.iter().any(|step| matches!(step, Step::RequireHttps { .. }))
    }

    /// Whether no request on this route reaches a task.
    fn serves_nothing(&self) -> bool {
        self.pool.is_none() || self.schemes == Schemes::Http && self.requires_https()
    }

    /// Whether the route restricts access.
    fn is_guarded(&self) -> bool {
        self.serves_nothing()
            || self
                .steps
                .iter()
                .any(|it| matches!(it, Step::Allow(_) | Step::BasicAuth { .. } | Step::Login(_)))
    }
}

struct Entry {
    route: Arc<Route>,
    folded: FoldedPath,
    /// The rule also matches other spellings of its path.
    guards_a_path: bool,
}

#[derive(Default)]
pub struct Hosts {
    /// The empty name stands for all other hosts.
    exact: HashMap<String, Vec<Entry>>,
    /// Keyed by what follows the `*.`.
    wildcards: HashMap<String, Vec<Entry>>,
    /// Each added host, with the host whose routes it has.
    pub aliases: BTreeMap<String, String>,
}

#[derive(Debug, PartialEq)]
pub enum NoRoute {
    Unknown,
    /// A task could read the path as that of another rule, which may be protected.
    Ambiguous,
}

impl Hosts {
    pub fn insert(&mut self, host: &str, routes: Vec<Arc<Route>>) {
        let entry = |route: Arc<Route>| Entry {
            folded: FoldedPath::new(&route.path),
            guards_a_path: route.is_guarded() && !route.path.is_everything(),
            route,
        };
        let routes = routes.into_iter().map(entry).collect();
        match host.strip_prefix("*.") {
            Some(domain) => self.wildcards.insert(domain.into(), routes),
            None => self.exact.insert(host.into(), routes),
        };
    }

    /// A protected rule also gets the other spellings of its path, as tasks may not tell them
    /// apart.
    ///
    /// `host` is in lower case. `is_tls` describes the connection; `is_https` may come from a
    /// proxy.
    pub fn find(
        &self,
        host: &str,
        path: &str,
        is_tls: bool,
        is_https: bool,
    ) -> Result<&Arc<Route>, NoRoute> {
        let host = self.aliases.get(host).map_or(host, String::as_str);
        let own = self.exact.get(host);
        let wildcard = host.split_once('.').and_then(|(_, domain)| self.wildcards.get(domain));
        let others = own.or(wildcard).map_or_else(|| self.exact.get(""), |_| None);
        let all = [own, wildcard, others].into_iter().flatten().flatten();
        let entries = all.filter(|Entry { route, .. }| {
            route.schemes.cover(is_https) || route.schemes.cover(is_tls) && !route.requires_https()
        });
        let find =
            |path: &str| entries.clone().enumerate().find(|(_, it)| it.route.path.matches(path));
        let (place, found) = find(path).ok_or(NoRoute::Unknown)?;
        let is_clear = is_plain(path)
            || entries.clone().all(|it| it.route.path.is_everything())
            || plain(path).is_some_and(|it| find(&it).is_some_and(|(other, _)| other == place));
        if !is_clear {
            return Err(NoRoute::Ambiguous);
        }
        let mut guards = entries.enumerate().filter(|(_, it)| it.guards_a_path).peekable();
        if guards.peek().is_none() || found.route.serves_nothing() {
            return Ok(&found.route);
        }
        let (folded, is_guarded) =
            (fold(path).ok_or(NoRoute::Ambiguous)?, found.route.is_guarded());
        let overrules = |(other, guard): &(usize, &Entry)| {
            let is_twin = guard.folded == found.folded && guard.route.path != found.route.path;
            guard.folded.covers(&folded) && if is_twin { !is_guarded } else { *other < place }
        };
        match guards.find(overrules) {
            None => Ok(&found.route),
            // Following either rule would skip the other's protection.
            Some((_, guard)) if is_guarded && !guard.route.serves_nothing() => {
                Err(NoRoute::Ambiguous)
            }
            Some((_, guard)) => Ok(&guard.route),
        }
    }
}

fn is_plain(path: &str) -> bool {
    let bytes = path.as_bytes();
    !bytes.iter().any(|it| b"%\\;".contains(it))
        && !bytes.windows(2).any(|it| it == b"//" || it == b"/.")
}

/// How the most lenient server would read `path`. `None` for `..`, on which servers disagree.
fn plain(path: &str) -> Option<String> {
    let decoded = percent_decode_str(path).decode_utf8_lossy();
    let mut plain = String::new();
    for segment in decoded.split(['/', '\\']) {
        match segment.split(';').next().unwrap_or_default() {
            ".." => return None,
            "" | "." => {}
            name => plain.extend(["/", name]),
        }
    }
    plain.extend((plain.is_empty() || decoded.ends_with('/')).then_some('/'));
    Some(plain)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The path of the rule that matches `path`. Rules that end in `!` are protected.
    fn rule_for(rules: &[&str], path: &str) -> Result<String, NoRoute> {
        let route = |rule: &&str| Route {
            path: Path::Under(rule.trim_end_matches('!').into()),
            schemes: Schemes::Both,
            steps: Vec::from_iter(rule.ends_with('!').then(|| Step::Allow(Vec::new()))),
            pool: Some(Arc::default()),
            sticky_cookie: None,
            responses: Arc::default(),
            observer: Arc::default(),
            access_log: None,
            error_page: None,
        };
        let mut hosts = Hosts::default();
        hosts.insert("a", rules.iter().map(route).map(Arc::new).collect());
        hosts.find("a", path, false, false).map(|it| it.path.text().into())
    }

    #[test]
    fn another_spelling_never_gets_less_protection() {
        let rules = ["/admin/public", "/admin!", "/api", ""];
        for (path, rule) in [
            ("/Admin/users", "/admin"),
            ("/admin/Public", "/admin"),
            ("/admin/public/X", "/admin/public"),
            ("/API", ""),
            ("/Administer", ""),
        ] {
            assert_eq!(rule_for(&rules, path).unwrap(), rule, "{path}");
        }
        assert_eq!(rule_for(&["/Admin", "/admin!"], "/Admin").unwrap(), "/admin");
        assert_eq!(rule_for(&["/Admin!", "/admin!"], "/admin").unwrap(), "/admin");
        assert_eq!(rule_for(&["/hook!", "!"], "/Hook"), Err(NoRoute::Ambiguous));
        assert_eq!(rule_for(&rules, "/admin/public/%252e%252e/x"), Err(NoRoute::Ambiguous));
    }
}
