//! A few recent anonymous requests for each route. They never leave this process but as replays.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Request, Uri,
    header::{AUTHORIZATION, COOKIE, UPGRADE},
    request::Parts,
};
use mesh_core::{
    model::{MAX_REPLAYED_PATH_BYTES, ReplaySettings},
    signals::{Route, RouteTable},
    time::Timestamp,
};

use crate::backend::Pool;

const PER_ROUTE: usize = 3;
/// A route takes a newer request no more often than this, so that sampling costs next to nothing.
const RENEWAL: Duration = Duration::from_secs(1);
/// Any other header might identify or authorize the visitor.
const KEPT_HEADERS: [&str; 7] = [
    "host",
    "accept",
    "accept-language",
    "sec-fetch-dest",
    "x-forwarded-host",
    "x-forwarded-proto",
    "x-forwarded-prefix",
];
const MAX_HEADER_BYTES: usize = 256;

#[derive(Default)]
pub struct Sample(RouteTable<Recent>);

#[derive(Default)]
struct Recent {
    /// Oldest first, each with another path.
    requests: Vec<SampledRequest>,
    renewed_at: Timestamp,
}

#[derive(Clone)]
pub struct SampledRequest {
    method: Method,
    /// As the task gets it, and as the visitor sent it, before any prefix was stripped.
    pub(super) path: Box<str>,
    visitors_path: Box<str>,
    headers: HeaderMap,
    pub(super) pool: Weak<Pool>,
}

impl Sample {
    /// Call this before the ingress's steps, which may remove an authorization.
    pub fn is_anonymous_read(request: &Parts) -> bool {
        matches!(request.method, Method::GET | Method::HEAD)
            && request.uri.query().is_none()
            && [COOKIE, AUTHORIZATION, UPGRADE].iter().all(|it| !request.headers.contains_key(it))
    }

    pub(super) fn wants(&self, route: &str, now: Timestamp) -> bool {
        match self.0.get(route) {
            Some(recent) => now.since(recent.renewed_at) >= RENEWAL,
            None => self.0.has_room(now),
        }
    }

    pub(super) fn add(&mut self, route: &str, request: SampledRequest, now: Timestamp) {
        let Some(Recent { requests, renewed_at }) = self.0.admit(route, now) else { return };
        let host = |it: &SampledRequest| it.headers.get("host").cloned();
        requests.retain(|it| it.path != request.path || host(it) != host(&request));
        requests.drain(..requests.len().saturating_sub(PER_ROUTE - 1));
        requests.push(request);
        *renewed_at = now;
    }

    pub(super) fn routes(&self) -> impl Iterator<Item = &Route> {
        self.0.iter().map(|(route, _)| route)
    }

    pub(super) fn requests(&self, route: &str) -> &[SampledRequest] {
        self.0.get(route).map_or(&[], |it| &it.requests)
    }
}

impl SampledRequest {
    /// It copies each value, as one that was shared would keep its connection's whole buffer.
    pub fn of(request: &Parts, visitors_uri: &Uri, pool: &Arc<Pool>) -> Option<Self> {
        let (path, visitors_path) = (request.uri.path(), visitors_uri.path());
        (path.len().max(visitors_path.len()) <= MAX_REPLAYED_PATH_BYTES).then_some(())?;
        let copy = |name| {
            let value = request.headers.get(name).filter(|it| it.len() <= MAX_HEADER_BYTES)?;
            Some((HeaderName::from_static(name), HeaderValue::from_bytes(value.as_bytes()).ok()?))
        };
        Some(Self {
            method: request.method.clone(),
            path: path.into(),
            visitors_path: visitors_path.into(),
            headers: KEPT_HEADERS.into_iter().filter_map(copy).collect(),
            pool: Arc::downgrade(pool),
        })
    }

    pub(super) fn is_excluded(&self, settings: &ReplaySettings) -> bool {
        settings.excludes(&self.path) || settings.excludes(&self.visitors_path)
    }

    pub(super) fn to_replay(&self) -> Option<Parts> {
        let request = Request::builder().method(&self.method).uri(&*self.path);
        let request = request.header("mesh-replay", "1").header("user-agent", "meshnode-replay");
        let (mut head, ()) = request.body(()).ok()?.into_parts();
        head.headers.extend(self.headers.clone());
        Some(head)
    }
}
