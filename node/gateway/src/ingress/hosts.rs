//! The rule for a host and a path.

use std::{collections::HashMap, sync::Arc};

use mesh_core::{
    ingress::{Path, Schemes},
    signals::{Meter, Responses},
};
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;

use super::steps::Step;
use crate::backend::Pool;

pub struct Route {
    pub path: Path,
    pub schemes: Schemes,
    pub steps: Vec<Step>,
    /// Absent if the route is closed.
    pub pool: Option<Arc<Pool>>,
    pub sticky_cookie: Option<String>,
    pub responses: Arc<Mutex<Responses>>,
    pub meter: Arc<Mutex<Meter>>,
    pub access_log: Option<Arc<mesh_log::Writer>>,
}

#[derive(Default)]
pub struct Hosts {
    /// The empty name is for all others.
    exact: HashMap<String, Vec<Arc<Route>>>,
    /// By what follows the `*.`.
    wildcards: HashMap<String, Vec<Arc<Route>>>,
}

#[derive(Debug, PartialEq)]
pub enum NoRoute {
    Unknown,
    /// A task could read the path as that of another rule, which may be protected.
    Ambiguous,
}

impl Hosts {
    pub fn insert(&mut self, host: &str, routes: Vec<Arc<Route>>) {
        match host.strip_prefix("*.") {
            Some(domain) => self.wildcards.insert(domain.into(), routes),
            None => self.exact.insert(host.into(), routes),
        };
    }

    /// `host` is in lower case. `is_tls` is of the connection, and `is_https` may be a proxy's word.
    pub fn find(
        &self,
        host: &str,
        path: &str,
        is_tls: bool,
        is_https: bool,
    ) -> Result<&Arc<Route>, NoRoute> {
        let own = self.exact.get(host);
        let wildcard = host.split_once('.').and_then(|(_, domain)| self.wildcards.get(domain));
        let others = own.or(wildcard).map_or_else(|| self.exact.get(""), |_| None);
        let all = [own, wildcard, others].into_iter().flatten().flatten();
        let routes = all.filter(|it| {
            let redirects =
                || it.steps.iter().any(|step| matches!(step, Step::RequireHttps { .. }));
            it.schemes.cover(is_https) || it.schemes.cover(is_tls) && !redirects()
        });
        let find = |path: &str| routes.clone().find(|it| it.path.matches(path));
        let route = find(path).ok_or(NoRoute::Unknown)?;
        let is_clear = is_plain(path)
            || routes.clone().all(|it| it.path.is_everything())
            || plain(path)
                .is_some_and(|it| find(&it).is_some_and(|other| Arc::ptr_eq(route, other)));
        if is_clear { Ok(route) } else { Err(NoRoute::Ambiguous) }
    }
}

fn is_plain(path: &str) -> bool {
    let bytes = path.as_bytes();
    !bytes.iter().any(|it| b"%\\;".contains(it))
        && !bytes.windows(2).any(|it| it == b"//" || it == b"/.")
}

/// What the most lenient of servers would make of `path`. Servers differ too much on `..` to say.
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
