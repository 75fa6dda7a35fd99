//! Gathering tasks' logs from their nodes, as one JSON object a line.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use axum::{
    body::Body,
    extract::{Path, Query, State},
};
use futures::StreamExt;
use mesh_api::{FailureKind, LogLine};
use mesh_core::{
    ids::{NodeId, RevisionNo, SlotNo, TaskId},
    model::Service,
};
use mesh_os::clock;
use mesh_wire::{
    log::{Cursor, Line, Stream},
    peer::{ReadAccessLog, ReadLog},
};
use serde::Deserialize;
use tokio::sync::mpsc;

use super::{Reply, openapi, openapi::Route, target::Target, view::Reader};

const FOLLOW_INTERVAL: Duration = Duration::from_millis(200);
const READ_TIMEOUT: Duration = Duration::from_secs(3);
/// With a page from each, this bounds what is held in order to sort it.
const TASKS_AT_ONCE: usize = 64;

#[derive(Deserialize)]
pub struct Options {
    #[serde(default)]
    follow: bool,
    revision: Option<RevisionNo>,
    /// The requests that the gateways have logged, in place of the output.
    #[serde(default)]
    access: bool,
}

/// A task's log, or with no task a gateway's.
type Key = (Option<TaskId>, NodeId);

/// How much of one log has been sent.
#[derive(Default)]
struct Source {
    slot: SlotNo,
    revision: RevisionNo,
    from: Cursor,
    has_ended: bool,
    is_drained: bool,
    is_unreachable: bool,
}

pub fn routes() -> Vec<Route> {
    vec![
        Route::new("GET logs/{*target}", stream, "The output of a service, a slot or a task")
            .query(&[("follow", "boolean"), ("revision", "integer"), ("access", "boolean")])
            .gives(openapi::Body::lines::<LogLine>()),
    ]
}

async fn stream(
    State(reader): State<Reader>,
    Path(target): Path<String>,
    Query(options): Query<Options>,
) -> Reply<Body> {
    let catalog = reader.view().await.catalog;
    let target = Target::find(&catalog, &target)?;
    let mut rules = catalog.services[&target.service]
        .templates_in_use()
        .flat_map(|it| it.networking.ingress.iter());
    if options.access && !rules.any(|rule| rule.access_log) {
        let why = "it keeps no access log; give a rule of its `x-mesh.ingress` `access_log: true`";
        return Err(FailureKind::NotFound.because(why));
    }
    drop(rules);
    let (sender, mut receiver) = mpsc::channel(1);
    tokio::spawn(gather(reader, target, options, sender));
    Ok(Body::from_stream(
        futures::stream::poll_fn(move |context| receiver.poll_recv(context))
            .map(Ok::<_, Infallible>),
    ))
}

async fn gather(reader: Reader, target: Target, options: Options, output: mpsc::Sender<String>) {
    let mut sources = BTreeMap::new();
    while let Some(service) = reader.replica.catalog().services.get(&target.service).cloned() {
        if options.access {
            for node in reader.replica.catalog().nodes.keys() {
                sources.entry((None, *node)).or_default();
            }
        } else {
            refresh(&mut sources, &service, |slot, task, revision| {
                target.covers(slot, task) && options.revision.is_none_or(|it| it == revision)
            });
        }
        let mut open: Vec<_> = sources.iter_mut().filter(|(_, it)| !it.is_drained).collect();
        let mut more = false;
        for batch in open.chunks_mut(TASKS_AT_ONCE) {
            let mut reading = Vec::new();
            for (key, source) in batch {
                reading.push(read(&reader, &service, **key, source, options.follow));
            }
            let (pages, unfinished): (Vec<_>, Vec<bool>) =
                futures::future::join_all(reading).await.into_iter().unzip();
            more |= unfinished.contains(&true);
            let mut lines: Vec<LogLine> = pages.into_iter().flatten().collect();
            lines.sort_by_key(|line| line.at);
            let text: String = lines
                .iter()
                .filter_map(|line| serde_json::to_string(line).ok())
                .map(|json| json + "\n")
                .collect();
            if !text.is_empty() && output.send(text).await.is_err() {
                return;
            }
        }
        if !more
            && (!options.follow
                || tokio::time::timeout(FOLLOW_INTERVAL, output.closed()).await.is_ok())
        {
            return;
        }
    }
}

fn refresh(
    sources: &mut BTreeMap<Key, Source>,
    service: &Service,
    wanted: impl Fn(SlotNo, TaskId, RevisionNo) -> bool,
) {
    let live = service
        .tasks
        .values()
        .filter_map(|it| Some((it.id, it.slot, it.revision, it.node?, false)));
    let ended = service.ended.iter().map(|it| (it.id, it.slot, it.revision, it.node, true));
    let mut known = std::mem::take(sources);
    for (task, slot, revision, node, has_ended) in
        live.chain(ended).filter(|it| wanted(it.1, it.0, it.2))
    {
        let key = (Some(task), node);
        sources.insert(
            key,
            Source { slot, revision, has_ended, ..known.remove(&key).unwrap_or_default() },
        );
    }
}

/// The next lines of one log, and whether there are more at once.
async fn read(
    reader: &Reader,
    service: &Service,
    (task, id): Key,
    source: &mut Source,
    follow: bool,
) -> (Vec<LogLine>, bool) {
    let (catalog, from) = (reader.replica.catalog(), source.from);
    let node = catalog.node_name(id);
    let page = match task {
        _ if catalog.nodes.get(&id).is_none_or(|it| it.is_lost()) => Ok(Err("it is lost".into())),
        Some(task) => reader.net.call(id, ReadLog { task, from }, READ_TIMEOUT).await,
        None => {
            reader.net.call(id, ReadAccessLog { service: service.id, from }, READ_TIMEOUT).await
        }
    };
    let page = page.unwrap_or_else(|error| Err(format!("{error:#}")));
    let was_unreachable = std::mem::replace(&mut source.is_unreachable, page.is_err());
    let (lines, more) = match page {
        Ok(page) => {
            source.from = page.next;
            (page.lines, page.more)
        }
        Err(_) if was_unreachable => (Vec::new(), false),
        Err(error) => {
            let text = format!("cannot read this log from node {node}: {error}");
            (vec![Line { at: clock::wall(), stream: Stream::Meshnode, text }], false)
        }
    };
    source.is_drained = !more && (source.has_ended || !follow);
    let Source { slot, revision, .. } = *source;
    let line = |Line { at, stream, text }| LogLine {
        at,
        service: service.name.name.clone(),
        slot,
        task: task.unwrap_or_default(),
        node: node.clone(),
        revision,
        stream,
        text,
    };
    (lines.into_iter().map(line).collect(), more)
}
