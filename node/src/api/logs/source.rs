//! Reading one log from its node, a page at a time.

use std::time::Duration;

use anyhow::{Context, Result};
use mesh_api::LogLine;
use mesh_core::{
    ids::{NodeId, RevisionNo, ServiceName, SlotNo, TaskId},
    time::Timestamp,
};
use mesh_os::clock;
use mesh_wire::{
    log::{Cursor, Filter, Line, LogId, Page, Stream, Window},
    peer::{ReadAccessLog, ReadLog, SearchLog, SeekLog},
};

use crate::api::view::Reader;

const READ_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Source {
    log: LogId,
    node: NodeId,
    service: ServiceName,
    slot: SlotNo,
    revision: RevisionNo,
    window: Window,
    /// Absent until the window has been found.
    from: Option<Cursor>,
    is_unreachable: bool,
    /// Read and not yet sent, each with the time to merge it by.
    pub held: Vec<(Timestamp, LogLine)>,
    /// The latest merge time. It never decreases, so lines stay in order if a clock is set back.
    pub latest: Timestamp,
    pub has_more: bool,
    pub has_ended: bool,
    pub is_drained: bool,
}

impl Source {
    pub fn new(
        log: LogId,
        node: NodeId,
        service: ServiceName,
        slot: SlotNo,
        revision: RevisionNo,
        window: Window,
    ) -> Self {
        Self {
            log,
            node,
            service,
            slot,
            revision,
            from: (window.tail.is_none() && window.since.is_none()).then(Cursor::default),
            window,
            is_unreachable: false,
            held: Vec::new(),
            latest: Timestamp(0),
            has_more: true,
            has_ended: false,
            is_drained: false,
        }
    }

    /// Clears `has_more` past `until`, so that a busy task does not hold up the other logs.
    pub async fn read_page(&mut self, reader: &Reader, until: Option<Timestamp>) {
        let (node, page) =
            (reader.replica.catalog().node_name(self.node), self.fetch(reader).await);
        let was_unreachable = std::mem::replace(&mut self.is_unreachable, page.is_err());
        let Page { lines, more, .. } = page.unwrap_or_else(|error| {
            let text = format!("cannot read this log from node {node}: {error:#}");
            let line = Line { at: clock::wall(), stream: Stream::Meshnode, text };
            Page { lines: Vec::from_iter((!was_unreachable).then_some(line)), ..Page::default() }
        });
        let task = if let LogId::Task(task) = self.log { task } else { TaskId::default() };
        for Line { at, stream, text } in lines {
            self.latest = self.latest.max(at);
            let (ServiceName { project, name }, slot, revision) =
                (self.service.clone(), self.slot, self.revision);
            let line = LogLine {
                at,
                project,
                service: name,
                slot,
                task,
                node: node.clone(),
                revision,
                stream,
                text,
            };
            self.held.push((self.latest, line));
        }
        self.has_more = more && until.is_none_or(|it| self.latest <= it);
        self.is_drained = !more && self.has_ended;
    }

    async fn fetch(&mut self, reader: &Reader) -> Result<Page> {
        let (catalog, net) = (reader.replica.catalog(), &reader.net);
        let node =
            catalog.nodes.get(&self.node).filter(|it| !it.is_lost()).context("the node is lost")?;
        let from = match self.from {
            Some(from) => from,
            None => {
                let call = SeekLog { log: self.log, window: self.window.clone() };
                *self.from.insert(net.ask(node.id, call, READ_TIMEOUT).await?)
            }
        };
        let (log, filter) = (self.log, self.window.filter.0.clone());
        let page = match log {
            _ if filter != Filter::default() => {
                net.ask(node.id, SearchLog { log, from, filter }, READ_TIMEOUT).await?
            }
            LogId::Task(task) => net.ask(node.id, ReadLog { task, from }, READ_TIMEOUT).await?,
            LogId::Access(service) => {
                net.ask(node.id, ReadAccessLog { service, from }, READ_TIMEOUT).await?
            }
        };

        self.from = Some(page.next);
        Ok(page)
    }
}
