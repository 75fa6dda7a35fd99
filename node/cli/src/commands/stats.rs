//! `stats`.

use std::collections::BTreeMap;

use anyhow::Result;
use console::Term;
use mesh_api::client::Client;
use mesh_core::{signals::TaskStats, text};

use super::{
    history,
    reads::{Filter, service_filter},
};
use crate::{
    exit::invalid,
    output::{self, or_dash},
};

#[derive(clap::Args)]
pub struct Options {
    #[arg(value_name = "SERVICE|SLOT")]
    service: Option<String>,
    /// How to group rows [default: task, or with --since service]. Live JSON is always by task
    #[arg(long, value_enum)]
    by: Option<Grouping>,
    #[command(flatten)]
    time: history::Time,
    /// Print the table once, even on a terminal
    #[arg(long)]
    no_stream: bool,
    #[command(flatten)]
    filter: Filter,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Grouping {
    Task,
    Service,
    Node,
}

pub async fn stats(client: &Client, options: Options) -> Result<()> {
    let filter = options.filter.query() + &service_filter(options.service.as_deref());
    match (options.time.query(), options.by) {
        (None, _) => {}
        (Some(time), None | Some(Grouping::Service)) => {
            return history::of_services(client, &(time + &filter)).await;
        }
        (Some(time), Some(Grouping::Node))
            if options.service.is_none() && !options.filter.has_project() =>
        {
            return history::of_nodes(client, &(time + &filter)).await;
        }
        (Some(_), Some(Grouping::Node)) => {
            return Err(invalid(
                "`--by node` shows the history of whole hosts; for a service's share of one, \
                 use --node NODE",
            ));
        }
        (Some(_), Some(Grouping::Task)) => {
            return Err(invalid("no history is kept by task; use `--by service` or `--by node`"));
        }
    }
    let path = format!("stats?{filter}");
    let (terminal, mut drawn) = (Term::stdout(), 0);
    loop {
        let tasks: Vec<TaskStats> = client.get(&path).await?;
        let mut lines = table(&tasks, options.by.unwrap_or(Grouping::Task));
        if options.no_stream || output::wants_json() || !terminal.is_term() {
            output::show(&tasks, |_| lines.into_iter().for_each(output::say));
            return Ok(());
        }
        let (rows, columns) = terminal.size();
        let room = usize::from(rows).saturating_sub(2).max(2);
        if lines.len() > room {
            let hidden = lines.drain(room - 1..).count();
            lines.push(format!("and {hidden} more; name a service, or try --by service"));
        }
        terminal.clear_last_lines(std::mem::replace(&mut drawn, lines.len()))?;
        lines.iter().for_each(|line| {
            output::say(console::truncate_str(line, usize::from(columns).saturating_sub(1), "…"))
        });
    }
}

fn table(tasks: &[TaskStats], by: Grouping) -> Vec<String> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (position, task) in tasks.iter().enumerate() {
        let service = format!("{}/{}", task.project, task.service);
        let key = match by {
            Grouping::Task => (position, format!("{service}.{}", task.slot)),
            Grouping::Service => (0, service),
            Grouping::Node => (0, task.node.clone()),
        };
        groups.entry(key).or_default().push(task);
    }
    let row = |((_, name), tasks): ((usize, String), Vec<&TaskStats>)| {
        let each =
            |figure: fn(&TaskStats) -> Option<f64>| tasks.iter().filter_map(move |it| figure(it));
        let sum = |figure| each(figure).reduce(|a, b| a + b);
        // A group shows the latency of its slowest task.
        let latency = |figure| or_dash(each(figure).reduce(f64::max).map(|it| format!("{it} ms")));
        let rate = |figure| or_dash(sum(figure).map(|it| format!("{it:.1}")));
        let memory = tasks.iter().filter_map(|it| it.memory_bytes).reduce(u64::saturating_add);
        [
            name,
            if let Grouping::Task = by { tasks[0].node.clone() } else { tasks.len().to_string() },
            or_dash(sum(|it| it.cpu).map(|it| format!("{:.1}%", it * 100.0))),
            or_dash(memory.map(text::bytes)),
            rate(|it| it.requests_per_second),
            rate(|it| it.errors_per_second),
            latency(|it| it.latency_p50_ms),
            latency(|it| it.latency_p99_ms),
        ]
    };
    let [first, second] = match by {
        Grouping::Task => ["SLOT", "NODE"],
        Grouping::Service => ["SERVICE", "TASKS"],
        Grouping::Node => ["NODE", "TASKS"],
    };
    output::table_lines(
        [first, second, "CPU", "MEMORY", "REQUESTS/S", "ERRORS/S", "P50", "P99"],
        groups.into_iter().map(row),
    )
}
