//! Which requests the dashboard's server accepts. Any page in the browser, and any user of this
//! host, can reach its port.

use std::net::IpAddr;

use http::{HeaderMap, Method, header, uri::Authority};

/// All of the API that the dashboard uses. `*` is one name, with any slash in it escaped.
const ROUTES: &[&str] = &[
    "GET backup-target",
    "GET caller",
    "GET differences/*",
    "GET differences-with-env/*",
    "GET drains/*",
    "GET events",
    "GET history",
    "GET ingress",
    "GET logs/*",
    "GET node-history",
    "GET nodes",
    "GET policies",
    "GET revisions/*",
    "GET risks",
    "GET services",
    "GET services/*",
    "GET stats",
    "GET volumes",
    "GET why/*",
    "POST nodes/*/activate",
    "POST nodes/*/drain",
    "POST remove",
    "POST rollouts/approve/*",
    "POST rollouts/pause/*",
    "POST rollouts/promote/*",
    "POST rollouts/resume/*",
    "POST rollouts/undo/*",
    "POST scale",
];

pub fn is_forwarded(method: &Method, path: &str) -> bool {
    let matches = |pattern: &str| {
        pattern.split('/').count() == path.split('/').count()
            && pattern.split('/').zip(path.split('/')).all(|(wanted, part)| {
                wanted == part || wanted == "*" && !["", ".", ".."].contains(&part)
            })
    };
    ROUTES.iter().filter_map(|it| it.strip_prefix(method.as_str())?.strip_prefix(' ')).any(matches)
}

/// `Host` reveals DNS rebinding, and `Origin` a cross-site request. Any port is accepted, because
/// it may be forwarded.
pub fn is_from_own_page(method: &Method, headers: &HeaderMap) -> bool {
    let text = |name| headers.get(name).map(|it| it.to_str().unwrap_or_default());
    let Some(Ok(host)) = text(header::HOST).map(str::parse::<Authority>) else { return false };
    let is_loopback = host.host() == "localhost"
        || host.host().trim_matches(['[', ']']).parse().is_ok_and(|it: IpAddr| it.is_loopback());
    is_loopback
        && text(header::ORIGIN).map_or(method == Method::GET, |it| it == format!("http://{host}"))
}
