//! `logs`.

use anyhow::Result;
use mesh_api::{
    LogLine,
    client::{Client, escape},
};
use mesh_core::{codec::Feature, time::Timestamp};

use crate::{flags, output};

#[derive(clap::Args)]
pub struct Options {
    #[arg(
        value_name = "SERVICE|SLOT|TASK",
        required_unless_present = "project",
        conflicts_with = "project"
    )]
    targets: Vec<String>,
    /// Show the logs of every service in this project
    #[arg(short, long)]
    project: Option<String>,
    /// Keep printing new lines
    #[arg(short, long)]
    follow: bool,
    /// Show only the last N lines of each task
    #[arg(short = 'n', long, value_name = "N", value_parser = flags::whole_number)]
    tail: Option<u32>,
    /// Show only lines since a duration ago (10m) or a time (2030-01-31T12:00Z)
    #[arg(long, value_name = "T", value_parser = flags::instant)]
    since: Option<Timestamp>,
    /// Show only lines up to a duration ago or a time
    #[arg(long, value_name = "T", value_parser = flags::instant, conflicts_with = "follow")]
    until: Option<Timestamp>,
    /// Show only lines that contain this text, in any case. The nodes do the search
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    grep: Option<String>,
    /// Show timestamps
    #[arg(short, long)]
    timestamps: bool,
    /// Show only this revision's logs
    #[arg(long, value_parser = flags::whole_number)]
    revision: Option<u32>,
    /// Show the access log, for ingress rules that set `access_log`
    #[arg(long, conflicts_with = "revision")]
    access: bool,
}

pub async fn logs(client: &Client, options: Options) -> Result<()> {
    let Options {
        targets,
        project,
        follow,
        tail,
        since,
        until,
        grep,
        timestamps,
        revision,
        access,
    } = options;
    if until.is_some() || grep.is_some() {
        client.require(Feature::LogSearch).await?;
    }
    let mut path = match project {
        Some(project) => format!("logs?project={}&", escape(&project)),
        None => format!("logs/{}?", escape(&targets.join(","))),
    };
    path += &format!("follow={follow}&access={access}");
    path.extend(revision.map(|number| format!("&revision={number}")));
    path.extend(tail.map(|count| format!("&tail={count}")));
    path.extend(since.map(|time| format!("&since={time}")));
    path.extend(until.map(|time| format!("&until={time}")));
    path.extend(grep.map(|text| format!("&grep={}", escape(&text))));
    client.lines(&path, |line| print_line(&line, timestamps)).await
}

pub fn print_line(line: &LogLine, with_time: bool) {
    output::show_line(line, |LogLine { at, service, slot, node, text, .. }| match slot {
        0 => format!("{at} {service} {node} | {text}"),
        _ if with_time => format!("{at} {service}.{slot} {node} | {text}"),
        _ => format!("{service}.{slot} {node} | {text}"),
    });
}
