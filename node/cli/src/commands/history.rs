//! `stats --since`.

use anyhow::Result;
use mesh_api::{
    NodeHistory, STALE_HEADER, ServiceHistory,
    client::{self, Client, Method},
};
use mesh_core::{
    history::{MarkView, Step},
    text,
    time::Timestamp,
};
use serde::de::DeserializeOwned;

use crate::{
    flags,
    output::{self, Column, or_dash, show_table},
};

#[derive(clap::Args)]
pub struct Time {
    /// Show the history since a duration ago (6h) or a time (2030-01-31T03:00Z)
    #[arg(long, value_name = "T", value_parser = flags::instant)]
    since: Option<Timestamp>,
    /// End the history at a duration ago or a time
    #[arg(long, value_name = "T", value_parser = flags::instant, requires = "since")]
    until: Option<Timestamp>,
    /// minute or hour [default: minute within the last two days, and otherwise hour]
    #[arg(long, requires = "since")]
    step: Option<Step>,
}

impl Time {
    /// `None` without `--since`.
    pub fn query(&self) -> Option<String> {
        let until = self.until.map(|it| format!("until={}&", it.0)).unwrap_or_default();
        let step = self.step.map(|it| format!("step={it}&")).unwrap_or_default();
        Some(format!("since={}&{until}{step}", self.since?.0))
    }
}

async fn read<T: DeserializeOwned>(client: &Client, path: &str) -> Result<Vec<T>> {
    let response = client.send(Method::GET, path, Vec::new()).await?;
    if response.headers().contains_key(STALE_HEADER) {
        output::warn("these figures may lack the share of a node that is lost or did not answer");
    }
    let rows: Vec<T> = client::json(response).await?;
    if rows.is_empty() {
        output::note("there is no history of that time; a minute is recorded once it is over");
    }
    Ok(rows)
}

pub async fn of_services(client: &Client, query: &str) -> Result<()> {
    let columns: [Column<ServiceHistory>; _] = [
        ("TIME", |it| minute(it.at)),
        ("SERVICE", |it| format!("{}/{}", it.project, it.service)),
        ("CPU", |it| or_dash(it.cpu.map(percent))),
        ("MEMORY", |it| or_dash(it.memory_bytes.map(text::bytes))),
        ("REQUESTS", |it| or_dash(it.requests)),
        ("ERRORS", |it| or_dash(it.errors)),
        ("P50", |it| or_dash(it.latency_p50_ms.map(|it| format!("{it} ms")))),
        ("P99", |it| or_dash(it.latency_p99_ms.map(|it| format!("{it} ms")))),
        ("RESTARTS", |it| or_dash(it.restarts)),
        ("EVENTS", |it| describe(&it.marks)),
    ];
    read(client, &format!("history?{query}")).await.map(|rows| show_table(&rows, columns))
}

pub async fn of_nodes(client: &Client, query: &str) -> Result<()> {
    let columns: [Column<NodeHistory>; _] = [
        ("TIME", |it| minute(it.at)),
        ("NODE", |it| it.node.clone()),
        ("CPU", |it| or_dash(it.cpu.zip(it.cpus).map(|(used, all)| format!("{used:.2} of {all}")))),
        ("MEMORY", |it| share(it.memory_bytes, it.memory_total_bytes)),
        ("DISK", |it| share(it.disk_bytes, it.disk_total_bytes)),
        ("EVENTS", |it| describe(&it.marks)),
    ];
    read(client, &format!("node-history?{query}")).await.map(|rows| show_table(&rows, columns))
}

fn minute(at: Timestamp) -> String {
    at.to_string().replace(":00.000Z", "Z")
}

fn percent(cores: f64) -> String {
    format!("{:.1}%", cores * 100.0)
}

fn share(used: Option<u64>, total: Option<u64>) -> String {
    or_dash(
        used.zip(total).map(|(used, all)| format!("{} of {}", text::bytes(used), text::bytes(all))),
    )
}

fn describe(marks: &[MarkView]) -> String {
    const SHOWN: usize = 3;
    let shown = marks.iter().take(SHOWN).map(|it| text::clip(&it.message, 120));
    let more = marks.len().checked_sub(SHOWN + 1).map(|it| format!("and {} more", it + 1));
    Vec::from_iter(shown.chain(more)).join("; ")
}
