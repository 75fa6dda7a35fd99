//! Sending sampled requests to a new revision and to the stable one, as a supervisor orders.

use std::{
    collections::BTreeSet,
    pin::pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use http::{Request, Response, header::HOST, request::Parts};
use http_body_util::BodyExt;
use mesh_core::{
    ids::RevisionNo,
    ingress::Path,
    signals::{Counts, Outcome, ReplayOrder, Route, RouteQuery, RouteReport, route_of},
};
use mesh_os::clock;
use percent_encoding::{CONTROLS, utf8_percent_encode};
use rand::seq::IndexedRandom;
use tokio::time::timeout;

use super::{Measurement, Observer, sample::SampledRequest};
use crate::backend::{Backend, Pool, RequestBody, SendOptions, TaskBody, assets};

/// The supervisor keeps below this. It holds whatever is ordered.
const MAX_REPLAYING: u32 = 16;
/// For the head, and again for the body.
const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_BODY_BYTES: usize = 1 << 20;

/// One of a service's ingress rules or ports, through which the file's own `paths` are replayed.
pub struct Entrance {
    /// Empty for any.
    pub host: String,
    pub path: Path,
    pub is_https: bool,
    pub pool: Arc<Pool>,
    /// What its steps do to a request's path.
    pub rewrite: Box<dyn Fn(&mut Parts) + Send + Sync>,
}

pub fn answer_query(
    observer: &Arc<Observer>,
    entrances: &[Entrance],
    query: &RouteQuery,
) -> (Counts, RouteReport) {
    let (counts, mut report) = {
        let (by_task, by_route) = &*observer.meters.lock();
        (by_task.counts(), by_route.report(query.after, clock::monotonic()))
    };
    report.replaying = observer.replaying.load(Relaxed);
    let Some(order) = &query.replay else { return (counts, report) };
    let replayer = Replayer::new(observer, entrances, order);
    let knows_new_task = entrances.iter().any(|it| task_of(&it.pool, Some(order.new)).is_some());
    if order.wants_list && knows_new_task {
        observer.meters.lock().1.forget_replays();
        report.replayable = Some(replayer.routes());
    }
    order.routes.iter().for_each(|route| _ = replayer.begin(route));
    (counts, report)
}

struct Replayer<'a> {
    observer: &'a Arc<Observer>,
    order: &'a ReplayOrder,
    /// For the file's own `paths`.
    listed: Vec<(Route, SampledRequest)>,
}

impl<'a> Replayer<'a> {
    fn new(observer: &'a Arc<Observer>, entrances: &[Entrance], order: &'a ReplayOrder) -> Self {
        let request = |path: &String| {
            let path = utf8_percent_encode(path, CONTROLS).to_string();
            let open = entrances.iter().filter(|it| task_of(&it.pool, Some(order.new)).is_some());
            let entrance = open.min_by_key(|it| {
                (!it.path.matches(&path), it.host.is_empty(), it.host.starts_with('*'))
            })?;
            let request = entrance.request(&path)?;
            Some((route_of("GET", &request.path, false), request))
        };
        let is_idle = !order.wants_list && order.routes.is_empty();
        let paths = order.settings.paths.iter().filter(|_| !is_idle);
        Self { observer, order, listed: paths.filter_map(request).collect() }
    }

    fn requests(&self, route: &str) -> Vec<SampledRequest> {
        let mut all = self.observer.sample.lock().requests(route).to_vec();
        all.extend(self.listed.iter().filter(|(it, _)| it == route).map(|(_, it)| it.clone()));
        let has_new_task = |pool: Arc<Pool>| task_of(&pool, Some(self.order.new)).is_some();
        all.retain(|it| {
            !it.is_excluded(&self.order.settings) && it.pool.upgrade().is_some_and(has_new_task)
        });
        all
    }

    fn routes(&self) -> Vec<Route> {
        let sampled = BTreeSet::from_iter(self.observer.sample.lock().routes().cloned());
        let listed = self.listed.iter().map(|(route, _)| route.clone());
        listed.chain(sampled).filter(|it| !self.requests(it).is_empty()).collect()
    }

    fn begin(&self, route: &str) -> Option<()> {
        let requests = self.requests(route);
        let request = requests.choose(&mut rand::rng())?;
        let (pool, head) = (request.pool.upgrade()?, request.to_replay()?);
        let (new, stable) =
            (task_of(&pool, Some(self.order.new))?, task_of(&pool, self.order.stable));
        // It has refused the last request, and may be about to listen. The order is repeated.
        (!new.is_starting() || !new.is_down()).then_some(())?;
        let observer = self.observer.clone();
        let one_more = |count| (count < MAX_REPLAYING).then_some(count + 1);
        observer.replaying.fetch_update(Relaxed, Relaxed, one_more).ok()?;
        tokio::spawn(async move {
            replay(&observer, &head, new, stable).await;
            observer.replaying.fetch_sub(1, Relaxed);
        });
        Some(())
    }
}

impl Entrance {
    fn request(&self, path: &str) -> Option<SampledRequest> {
        let scheme = if self.is_https { "https" } else { "http" };
        let mut request =
            Request::get(path).header("accept", "*/*").header("x-forwarded-proto", scheme);
        if !self.host.is_empty() {
            let host = self.host.replacen('*', "www", 1);
            request = request.header("x-forwarded-host", &host).header(HOST, host);
        }
        let (mut head, ()) = request.body(()).ok()?.into_parts();
        let visitors_uri = head.uri.clone();
        (self.rewrite)(&mut head);
        SampledRequest::of(&head, &visitors_uri, &self.pool)
    }
}

/// Always the same one, so that the replays show one task's warm-up.
fn task_of(pool: &Pool, revision: Option<RevisionNo>) -> Option<Arc<Backend>> {
    let members = pool.members();
    let all = members.backends.iter().chain(&members.withheld);
    all.filter(|it| Some(it.task.revision) == revision).min_by_key(|it| it.task.id).cloned()
}

async fn replay(
    observer: &Arc<Observer>,
    head: &Parts,
    new: Arc<Backend>,
    stable: Option<Arc<Backend>>,
) {
    let mut is_lent = false;
    if let Some(stable) = stable
        && let Some((response, measurement)) = send(observer, head, &stable).await
    {
        is_lent = assets::is_asset(head) && assets::has_file(head, &response);
        read(response, measurement).await;
    }
    match send(observer, head, &new).await {
        Some((response, mut measurement)) if is_lent && assets::is_missing(head, &response) => {
            measurement.end(Outcome::Borrowed);
        }
        Some((response, measurement)) => read(response, measurement).await,
        None => {}
    }
}

async fn send(
    observer: &Arc<Observer>,
    head: &Parts,
    backend: &Arc<Backend>,
) -> Option<(Response<TaskBody>, Measurement)> {
    let mut measurement = Measurement::of_replay(observer, head);
    let request = Request::from_parts(head.clone(), RequestBody::empty());
    let sending = pin!(timeout(TIMEOUT, backend.send(request, SendOptions::default())));
    let Ok(Ok(response)) = measurement.wait_for(backend.task, sending).await else {
        match backend.is_starting() && backend.is_down() {
            true => measurement.end_unsent(false),
            false => measurement.end(Outcome::NoAnswer),
        }
        return None;
    };
    measurement.answered(&response);
    Some((response, measurement))
}

async fn read(response: Response<TaskBody>, measurement: Measurement) {
    let (mut body, mut bytes) = (measurement.watch(response.into_body()), 0);
    let reading = async {
        while bytes < MAX_BODY_BYTES
            && let Some(Ok(frame)) = body.frame().await
        {
            bytes += frame.data_ref().map_or(0, |it| it.len());
        }
    };
    let _ = timeout(TIMEOUT, reading).await;
}
