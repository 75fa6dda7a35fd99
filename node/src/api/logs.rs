//! Gathering tasks' logs from their nodes, as one JSON object a line.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use axum::{
    body::Body,
    extract::{Path, Query, State},
};
use futures::StreamExt;
use mesh_api::LogLine;
use mesh_core::{
    ids::{NodeId, RevisionNo, SlotNo, TaskId},
    model::Service,
};
use mesh_os::clock;
use mesh_wire::{
    log::{Cursor, Line, Stream},
    peer::ReadLog,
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
}

/// One task's log, and how much of it has been sent.
struct Source {
    slot: SlotNo,
    revision: RevisionNo,
    node: NodeId,
    from: Cursor,
    has_ended: bool,
    is_drained: bool,
    is_unreachable: bool,
}

pub fn routes() -> Vec<Route> {
    vec![
        Route::new("GET logs/{*target}", stream, "The output of a service, a slot or a task")
            .query(&[("follow", "boolean"), ("revision", "integer")])
            .gives(openapi::Body::lines::<LogLine>()),
    ]
}

async fn stream(
    State(reader): State<Reader>,
    Path(target): Path<String>,
    Query(options): Query<Options>,
) -> Reply<Body> {
    let target = Target::find(&reader.view().await.catalog, &target)?;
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
        refresh(&mut sources, &service, |slot, task, revision| {
            target.covers(slot, task) && options.revision.is_none_or(|it| it == revision)
        });
        let mut open: Vec<_> = sources.iter_mut().filter(|(_, it)| !it.is_drained).collect();
        let mut more = false;
        for batch in open.chunks_mut(TASKS_AT_ONCE) {
            let mut reading = Vec::new();
            for (task, source) in batch {
                reading.push(read(&reader, &service, **task, source, options.follow));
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
    sources: &mut BTreeMap<TaskId, Source>,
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
        let fresh = Source {
            slot,
            revision,
            node,
            from: Cursor::default(),
            has_ended,
            is_drained: false,
            is_unreachable: false,
        };
        sources.insert(task, Source { has_ended, ..known.remove(&task).unwrap_or(fresh) });
    }
}

/// The next lines of one task, and whether there are more at once.
async fn read(
    reader: &Reader,
    service: &Service,
    task: TaskId,
    source: &mut Source,
    follow: bool,
) -> (Vec<LogLine>, bool) {
    let catalog = reader.replica.catalog();
    let node = catalog.node_name(source.node);
    let page = match catalog.nodes.get(&source.node).filter(|it| !it.is_lost()) {
        Some(_) => reader
            .net
            .call(source.node, ReadLog { task, from: source.from }, READ_TIMEOUT)
            .await
            .unwrap_or_else(|error| Err(format!("{error:#}"))),
        None => Err("it is lost".into()),
    };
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
        task,
        node: node.clone(),
        revision,
        stream,
        text,
    };
    (lines.into_iter().map(line).collect(), more)
}
