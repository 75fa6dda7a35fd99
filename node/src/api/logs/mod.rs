//! Gathering tasks' logs from their nodes, as one JSON object a line.

mod failed;
mod source;

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use axum::{
    body::Body,
    extract::{Path, Query},
};
use futures::{StreamExt, future::join_all};
use mesh_api::{FailureKind, LogLine};
use mesh_core::{
    catalog::{Catalog, Rejection},
    codec::Since,
    ids::{NodeId, RevisionNo},
    model::AccessRole::Read,
    time::Timestamp,
};
use mesh_os::clock;
use mesh_wire::{
    log::{FailedTask, Filter, LogId, Window},
    peer::FindFailedTasks,
};
use serde::Deserialize;
use source::Source;
use tokio::{
    sync::mpsc,
    time::{Instant, timeout},
};

use super::{Reply, openapi, openapi::Route, target::Target, view::Reader};

const FOLLOW_INTERVAL: Duration = Duration::from_millis(200);
/// The interval grows up to this while there are no new lines or changes.
const QUIET_FOLLOW_INTERVAL: Duration = Duration::from_secs(2);
/// The interval also grows with the number of logs.
const FOLLOW_INTERVAL_PER_LOG: Duration = Duration::from_millis(20);
/// Bounds the memory for merging, which holds one page of each log.
const LOGS_AT_ONCE: usize = 64;
const MAX_GREP_BYTES: usize = 1024;

#[derive(Deserialize)]
pub struct Options {
    project: Option<String>,
    #[serde(default)]
    follow: bool,
    revision: Option<RevisionNo>,
    /// Read the gateways' access logs instead of the tasks' output.
    #[serde(default)]
    access: bool,
    tail: Option<u32>,
    since: Option<Timestamp>,
    until: Option<Timestamp>,
    grep: Option<String>,
}

impl Options {
    fn window(&self) -> Reply<Window> {
        let Self { tail, since, until, .. } = *self;
        let why = match until {
            Some(_) if self.follow => "`until` is in conflict with `follow`; leave one out",
            Some(until) if since > Some(until) => "`since` is later than `until`; swap them",
            _ if self.grep.as_ref().is_some_and(|it| it.len() > MAX_GREP_BYTES) => {
                "the text of `grep` is longer than 1 KiB"
            }
            _ => {
                let text = self.grep.clone().filter(|it| !it.is_empty());
                return Ok(Window { tail, since, filter: Since(Filter { until, text }) });
            }
        };
        Err(FailureKind::Invalid.because(why))
    }
}

type Sources = BTreeMap<(LogId, NodeId), Source>;

pub fn routes() -> Vec<Route> {
    const QUERY: &[(&str, &str)] = &[
        ("project", "string"),
        ("follow", "boolean"),
        ("revision", "integer"),
        ("access", "boolean"),
        ("tail", "integer"),
        ("since", "string"),
        ("until", "string"),
        ("grep", "string"),
    ];
    let lines = openapi::Body::lines::<LogLine>;
    vec![
        Route::new(
            Read,
            "GET logs/{*target}",
            of_targets,
            "Read the logs of a comma-separated list of services, slots or tasks",
        )
        .query(&QUERY[1..])
        .gives(lines()),
        Route::new(Read, "GET logs", of_project, "Read a project's logs")
            .query(QUERY)
            .gives(lines()),
    ]
}

async fn of_targets(
    reader: Reader,
    Path(targets): Path<String>,
    Query(options): Query<Options>,
) -> Reply<Body> {
    let catalog = reader.view().await.catalog;
    let names = Vec::from_iter(targets.split(',').map(String::from));
    let call = FindFailedTasks { project: None, names: names.clone() };
    let (failed, mut targets) = (find_failed(&reader, &catalog, call, &options).await, Vec::new());
    let mut gone = Vec::new();
    for name in &names {
        match Target::find(&catalog, name) {
            Err(Rejection::NotFound(_)) if failed.iter().any(|(_, it)| it.answers_to(name)) => {
                gone.push(name)
            }
            found => targets.push(found?),
        }
    }
    // A name that a service has now stands for that one, and not for another project's old one.
    let is_meant = |(_, it): &(NodeId, FailedTask)| {
        let is_of = |target: &Target| {
            catalog.services[&target.service].name == it.service && target.covers(it.slot, it.task)
        };
        targets.iter().any(is_of) || gone.iter().any(|name| it.answers_to(name))
    };
    let failed = failed.into_iter().filter(is_meant).collect();
    stream(reader, &catalog, targets, failed, Options { project: None, ..options })
}

async fn find_failed(
    reader: &Reader,
    catalog: &Catalog,
    call: FindFailedTasks,
    options: &Options,
) -> Vec<(NodeId, FailedTask)> {
    match options.access {
        true => Vec::new(),
        false => failed::find(reader, catalog, &call, options.revision).await,
    }
}

async fn of_project(reader: Reader, Query(options): Query<Options>) -> Reply<Body> {
    let catalog = reader.view().await.catalog;
    let project = options
        .project
        .as_ref()
        .ok_or_else(|| FailureKind::Invalid.because("`project` is missing"))?;
    let call = FindFailedTasks { project: Some(project.clone()), names: Vec::new() };
    let failed = find_failed(&reader, &catalog, call, &options).await;
    if failed.is_empty() {
        catalog.check_project(project)?;
    }
    stream(reader, &catalog, Vec::new(), failed, options)
}

fn stream(
    reader: Reader,
    catalog: &Catalog,
    targets: Vec<Target>,
    failed: Vec<(NodeId, FailedTask)>,
    options: Options,
) -> Reply<Body> {
    let window = options.window()?;
    if options.access
        && wanted(catalog, &targets, &options).iter().all(|it| !keeps_access_log(catalog, it))
    {
        let why =
            "the service has no access log; set `access_log: true` on an `x-mesh.ingress` rule";
        return Err(FailureKind::NotFound.because(why));
    }
    let (sender, mut receiver) = mpsc::channel(1);
    let kept =
        failed.into_iter().map(|(node, FailedTask { task, service, slot, revision, .. })| {
            let log = LogId::Task(task);
            ((log, node), Source::new(log, node, service, slot, revision, window.clone()))
        });
    tokio::spawn(gather(reader, targets, kept.collect(), (options, window), sender));
    let texts = futures::stream::poll_fn(move |context| receiver.poll_recv(context));
    Ok(Body::from_stream(texts.map(Ok::<_, Infallible>)))
}

/// The `targets` that still exist, and the project's current services.
fn wanted(catalog: &Catalog, targets: &[Target], options: &Options) -> Vec<Target> {
    let services = options.project.iter().flat_map(|project| catalog.services_of(project));
    let whole = services.map(|it| Target { service: it.id, slot: None, task: None });
    targets
        .iter()
        .copied()
        .filter(|it| catalog.services.contains_key(&it.service))
        .chain(whole)
        .collect()
}

fn keeps_access_log(catalog: &Catalog, target: &Target) -> bool {
    let templates = catalog.services[&target.service].templates_in_use();
    templates.flat_map(|it| it.networking.ingress.iter()).any(|rule| rule.access_log)
}

/// `kept` are the logs that the catalog does not know.
async fn gather(
    reader: Reader,
    targets: Vec<Target>,
    mut kept: Sources,
    (options, mut window): (Options, Window),
    output: mpsc::Sender<String>,
) {
    let mut sources = Sources::new();
    let mut news = (None, Instant::now());
    loop {
        // The targets and the project were checked at the start.
        let catalog = reader.replica.catalog();
        let targets = wanted(&catalog, &targets, &options);
        refresh(&mut sources, &catalog, &targets, &options, &window);
        // They are complete, so the next refresh may drop them.
        sources.append(&mut kept);
        // A task that starts later is shown from its first line.
        window.tail = None;
        let mut open: Vec<_> = sources.values_mut().filter(|it| !it.is_drained).collect();
        for batch in open.chunks_mut(LOGS_AT_ONCE) {
            if catch_up(&reader, batch, options.follow.then(clock::wall), &output).await.is_none() {
                return;
            }
        }
        let (logs, latest) =
            (open.len() as u32, Some((catalog.index, open.iter().map(|it| it.latest).max())));
        if news.0 != latest {
            news = (latest, Instant::now());
        }
        let pause = (news.1.elapsed() / 10)
            .clamp(FOLLOW_INTERVAL, QUIET_FOLLOW_INTERVAL)
            .max(FOLLOW_INTERVAL_PER_LOG * logs);
        if !options.follow || targets.is_empty() || timeout(pause, output.closed()).await.is_ok() {
            return;
        }
    }
}

fn refresh(
    sources: &mut Sources,
    catalog: &Catalog,
    targets: &[Target],
    options: &Options,
    window: &Window,
) {
    let mut known = std::mem::take(sources);
    for target in targets {
        let service = &catalog.services[&target.service];
        let mut add = |key @ (log, node), slot, revision, has_ended| {
            let new =
                || Source::new(log, node, service.name.clone(), slot, revision, window.clone());
            sources
                .entry(key)
                .or_insert_with(|| known.remove(&key).unwrap_or_else(new))
                .has_ended = has_ended;
        };
        if options.access {
            let nodes = catalog.nodes.keys().filter(|_| keeps_access_log(catalog, target));
            nodes.for_each(|node| add((LogId::Access(service.id), *node), 0, 0, false));
            continue;
        }
        let live = service
            .tasks
            .values()
            .filter_map(|it| Some((it.id, it.slot, it.revision, it.node?, false)));
        let ended = service.ended.iter().map(|it| (it.id, it.slot, it.revision, it.node, true));
        for (task, slot, revision, node, has_ended) in live.chain(ended) {
            if target.covers(slot, task) && options.revision.is_none_or(|it| it == revision) {
                add((LogId::Task(task), node), slot, revision, has_ended);
            }
        }
    }
}

/// Sends the available lines, merged by time. Returns `None` if the caller has disconnected.
async fn catch_up(
    reader: &Reader,
    sources: &mut [&mut Source],
    until: Option<Timestamp>,
    output: &mpsc::Sender<String>,
) -> Option<()> {
    sources.iter_mut().for_each(|it| it.has_more = true);
    loop {
        let emptied = sources.iter_mut().filter(|it| it.has_more && it.held.is_empty());
        join_all(emptied.map(|it| it.read_page(reader, until)).collect::<Vec<_>>()).await;
        // Later lines must wait, because another log's next page may have earlier ones.
        let horizon = sources.iter().filter(|it| it.has_more).map(|it| it.latest).min();
        let mut lines = Vec::new();
        for source in sources.iter_mut() {
            let due = source.held.partition_point(|(at, _)| horizon.is_none_or(|it| *at <= it));
            lines.extend(source.held.drain(..due));
        }
        lines.sort_by_key(|(at, _)| *at);
        let texts = lines.iter().filter_map(|(_, line)| serde_json::to_string(line).ok());
        let text: String = texts.map(|json| json + "\n").collect();
        if !text.is_empty() {
            output.send(text).await.ok()?;
        }
        if horizon.is_none() {
            return Some(());
        }
    }
}
