//! What services and nodes have used, added up from every node's share.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use axum::{extract::Query as Parameters, response::Response};
use futures::{StreamExt, stream};
use mesh_api::{FailureKind, NodeHistory, ServiceHistory};
use mesh_core::{
    catalog::{Catalog, Rejection},
    history::{
        HostFigures, Mark, MarkSubject, MarkView, Period, Query, Selection, ServiceFigures, Step,
    },
    ids::{NodeId, ServiceName},
    model::AccessRole::Read,
    time::{Timestamp, millis},
};
use mesh_os::clock;
use mesh_wire::peer::ReadHistory;
use parking_lot::Mutex;
use serde::Deserialize;

use super::{
    Reply,
    openapi::Route,
    view::{Reader, View},
};

const CALL_TIMEOUT: Duration = Duration::from_secs(20);
const NODES_AT_ONCE: usize = 16;
const MAX_ROWS: usize = 100_000;

pub fn routes() -> Vec<Route> {
    const TIME: [(&str, &str); 3] =
        [("since", "integer"), ("until", "integer"), ("step", "string")];
    vec![
        Route::new(
            Read,
            "GET history",
            services,
            "List what services have used, by `minute` or `hour`. Times are Unix milliseconds",
        )
        .query(&[
            TIME[0],
            TIME[1],
            TIME[2],
            ("service", "string"),
            ("project", "string"),
            ("node", "string"),
        ])
        .lists::<ServiceHistory>(),
        Route::new(Read, "GET node-history", nodes, "List what the nodes' hosts have used")
            .query(&[TIME[0], TIME[1], TIME[2], ("node", "string")])
            .lists::<NodeHistory>(),
    ]
}

#[derive(Deserialize)]
struct Filter {
    /// An hour ago, by default.
    since: Option<u64>,
    until: Option<u64>,
    step: Option<Step>,
    service: Option<String>,
    project: Option<String>,
    node: Option<String>,
}

impl Filter {
    fn query(&self, of: Selection) -> Reply<Query> {
        let now = clock::wall();
        let since =
            Timestamp(self.since.unwrap_or(now.0.saturating_sub(millis(Step::Hour.length()))));
        let step = self.step.unwrap_or(Step::covering(since, now));
        if self.until.is_some_and(|it| it < since.0) {
            return Err(FailureKind::Invalid.because("--until is before --since; swap them"));
        }
        Ok(Query { since, until: self.until.map_or(now, Timestamp), step, of })
    }

    fn node(&self, catalog: &Catalog) -> Reply<Option<NodeId>> {
        Ok(self.node.as_ref().map(|it| catalog.find_running_node(it)).transpose()?.map(|it| it.id))
    }
}

/// By the start of each step, and by subject.
struct Rows<K, F>(BTreeMap<(Timestamp, K), (F, BTreeSet<Mark>)>);

impl<K: Clone + Ord, F: Default> Rows<K, F> {
    fn at(&mut self, at: Timestamp, key: K) -> &mut (F, BTreeSet<Mark>) {
        self.0.entry((at, key)).or_default()
    }

    /// Gives `marks` to every subject that has a row.
    fn mark_all(&mut self, step: Step, marks: BTreeSet<Mark>) {
        let subjects = BTreeSet::from_iter(self.0.keys().map(|(_, key)| key.clone()));
        for (mark, key) in marks.iter().flat_map(|it| subjects.iter().map(move |key| (it, key))) {
            if self.0.len() <= MAX_ROWS {
                self.at(step.floor(mark.at), key.clone()).1.insert(mark.clone());
            }
        }
    }

    /// Gives `add` every node's periods. A node that does not answer makes the view stale.
    async fn gather(
        reader: &Reader,
        view: &mut View,
        (query, only): (&Query, Option<NodeId>),
        add: impl Fn(&mut Self, NodeId, Period),
    ) -> Reply<Self> {
        let (rows, catalog) = (&Mutex::new(Self(BTreeMap::new())), view.catalog.clone());
        let of_mesh = Mutex::new(BTreeSet::new());
        let add = &|rows: &mut Self, node, mut period: Period| {
            of_mesh
                .lock()
                .extend(period.marks.extract_if(.., |it| it.subject == MarkSubject::Mesh));
            add(rows, node, period);
        };
        let read_node = |node| async move {
            let mut since = Some(query.since);
            while let Some(from) = since.filter(|_| rows.lock().0.len() <= MAX_ROWS) {
                let call = ReadHistory { query: Query { since: from, ..query.clone() } };
                let page = reader.net.ask(node, call, CALL_TIMEOUT).await.ok()?;
                page.periods.into_iter().for_each(|it| add(&mut rows.lock(), node, it));
                since = page.next.filter(|it| *it > from);
            }
            Some(())
        };
        let nodes = catalog.nodes.values().filter(|it| only.is_none_or(|only| only == it.id));
        let (lost, live): (Vec<_>, Vec<_>) = nodes.partition(|it| it.is_lost());
        let reading = stream::iter(Vec::from_iter(live.iter().map(|it| read_node(it.id))));
        let answers: Vec<_> = reading.buffer_unordered(NODES_AT_ONCE).collect().await;
        view.stale |= !lost.is_empty() || answers.contains(&None);

        // The minute under way is on no disk yet.
        let marks =
            catalog.events.iter().filter_map(|it| Mark::of(it)).filter(|it| query.wants_mark(it));
        let mut rows = Self(std::mem::take(&mut rows.lock().0));
        add(&mut rows, reader.net.me, Period { marks: marks.collect(), ..Period::default() });
        rows.mark_all(query.step, of_mesh.into_inner());
        if rows.0.len() > MAX_ROWS {
            return Err(FailureKind::Invalid.because(format!(
                "that is over {MAX_ROWS} rows; name a service, a shorter time, or `--step hour`"
            )));
        }
        Ok(rows)
    }
}

fn describe(marks: BTreeSet<Mark>) -> Vec<MarkView> {
    marks.into_iter().map(|Mark { at, kind, message, .. }| MarkView { at, kind, message }).collect()
}

/// Also returns the refusal for a name that the catalog does not have, as only the history can tell
/// a removed service from a mistake.
fn selection(catalog: &Catalog, filter: &Filter) -> Reply<(Selection, Option<Rejection>)> {
    let named = |project: Option<&str>, name: Option<&str>| Selection::Services {
        project: project.or(filter.project.as_deref()).map(String::from),
        name: name.map(String::from),
    };
    let Some(text) = &filter.service else {
        let unknown = filter.project.as_ref().and_then(|it| catalog.check_project(it).err());
        return Ok((named(None, None), unknown));
    };
    let in_project = filter.project.as_ref().map(|it| ServiceName::within(it, text).to_string());
    match catalog.find_service(in_project.as_ref().unwrap_or(text)) {
        Ok(it) => Ok((named(Some(&it.name.project), Some(&it.name.name)), None)),
        Err(unknown @ Rejection::NotFound(_)) => Ok(match text.split_once('/') {
            Some((project, name)) => (named(Some(project), Some(name)), Some(unknown)),
            None => (named(None, Some(text)), Some(unknown)),
        }),
        Err(refusal) => Err(refusal.into()),
    }
}

async fn services(reader: Reader, Parameters(filter): Parameters<Filter>) -> Reply<Response> {
    let mut view = reader.view().await;
    let ((of, unknown), only) = (selection(&view.catalog, &filter)?, filter.node(&view.catalog)?);
    let query = filter.query(of)?;
    let may_see =
        |it: &ServiceName| reader.credential.as_ref().is_none_or(|own| own.covers(&it.project));
    let add = |rows: &mut Rows<ServiceName, ServiceFigures>, _, period: Period| {
        for (name, figures) in period.services.into_iter().filter(|(name, _)| may_see(name)) {
            rows.at(period.at, name).0.add(&figures);
        }
        for mark in period.marks {
            if let MarkSubject::Service(name) = &mark.subject
                && may_see(name)
            {
                rows.at(query.step.floor(mark.at), name.clone()).1.insert(mark);
            }
        }
    };
    let Rows(rows) = Rows::gather(&reader, &mut view, (&query, only), add).await?;
    if let Some(unknown) = unknown.filter(|_| rows.is_empty()) {
        return Err(unknown.into());
    }
    let row = |((at, name), (figures, marks)): ((_, ServiceName), (ServiceFigures, _))| {
        let traffic = figures.traffic.as_ref();
        ServiceHistory {
            at,
            seconds: query.step.length().as_secs(),
            project: name.project,
            service: name.name,
            cpu: figures.mean(figures.cpu).map(cores),
            memory_bytes: figures.mean(figures.memory_kib).map(|it| it << 10),
            requests: traffic.map(|it| it.requests),
            errors: traffic.map(|it| it.errors),
            latency_p50_ms: traffic.and_then(|it| it.latency.quantile_ms(0.5)),
            latency_p99_ms: traffic.and_then(|it| it.latency.quantile_ms(0.99)),
            restarts: figures.restarts,
            marks: describe(marks),
        }
    };
    Ok(view.reply(Vec::from_iter(rows.into_iter().map(row))))
}

async fn nodes(reader: Reader, Parameters(filter): Parameters<Filter>) -> Reply<Response> {
    let mut view = reader.view().await;
    let (catalog, query) = (view.catalog.clone(), filter.query(Selection::Nodes)?);
    let only = filter.node(&catalog)?;
    let add = |rows: &mut Rows<String, Option<HostFigures>>, node, period: Period| {
        if period.host.is_some() {
            rows.at(period.at, catalog.node_name(node)).0 = period.host;
        }
        for mark in period.marks {
            if let MarkSubject::Node(name) = &mark.subject
                && only.is_none_or(|it| catalog.node_name(it) == *name)
            {
                rows.at(query.step.floor(mark.at), name.clone()).1.insert(mark);
            }
        }
    };
    let Rows(rows) = Rows::gather(&reader, &mut view, (&query, only), add).await?;
    let row = |((at, node), (host, marks)): (_, (Option<HostFigures>, _))| NodeHistory {
        at,
        seconds: query.step.length().as_secs(),
        node,
        cpu: host.map(|it| cores(it.cpu)),
        cpus: host.map(|it| it.cpus),
        memory_bytes: host.map(|it| it.memory_bytes),
        memory_total_bytes: host.map(|it| it.memory_total_bytes),
        disk_bytes: host.map(|it| it.disk_bytes),
        disk_total_bytes: host.map(|it| it.disk_total_bytes),
        marks: describe(marks),
    };
    Ok(view.reply(Vec::from_iter(rows.into_iter().map(row))))
}

fn cores(millionths: u64) -> f64 {
    millionths as f64 / 1e6
}
