//! What a waiting command shows: a live view on a terminal, and plain lines elsewhere.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use console::Term;
use mesh_core::{
    ids::TaskId,
    model::{Failure, Incident, TaskState},
    status::{ServiceState, ServiceStatus, TaskStatus},
    text::{bytes, count, one_line, printable},
};

use crate::output;

/// A plain log gets a line for each change, but no more often than this for one service.
const PLAIN_INTERVAL: Duration = Duration::from_millis(500);
/// The same, if only the figures in a judge's reason have changed.
const FIGURES_INTERVAL: Duration = Duration::from_secs(15);

pub struct Progress {
    terminal: Option<Term>,
    /// Each service's latest line.
    lines: BTreeMap<String, String>,
    printed: BTreeMap<String, (String, Instant)>,
    drawn: usize,
}

impl Progress {
    pub fn new(live: bool) -> Self {
        let terminal =
            Some(Term::stdout()).filter(|it| live && it.is_term() && !output::wants_json());
        Self { terminal, lines: BTreeMap::new(), printed: BTreeMap::new(), drawn: 0 }
    }

    pub fn update(&mut self, name: &str, status: &ServiceStatus) {
        let ServiceStatus { state, healthy, replicas, revision, tasks, .. } = status;
        let placed = tasks.iter().filter(|it| it.state != TaskState::Pending);
        let updated = placed.filter(|it| it.revision == *revision).count().min(*replicas as usize);
        let mut line = match state {
            ServiceState::Removing => format!("removing, {} left", count(tasks.len(), "task")),
            _ => format!("{state}, {updated}/{replicas} at revision {revision}, {healthy} healthy"),
        };
        line.extend(status.waiting_for.first().map(|reason| format!("; waiting for {reason}")));
        self.show(name, format!("{name}: {line}"));
    }

    pub fn show(&mut self, name: &str, line: String) {
        if self.terminal.is_some() {
            self.lines.insert(name.into(), line);
            return self.draw();
        }
        let printed = self.printed.get(name);
        let is_due = |(last, at): &(String, Instant)| {
            let is_like = without_figures(last) == without_figures(&line);
            *last != line && at.elapsed() >= if is_like { FIGURES_INTERVAL } else { PLAIN_INTERVAL }
        };
        if printed.is_none_or(is_due) {
            output::say(&line);
            self.printed.insert(name.into(), (line, Instant::now()));
        }
    }

    /// Like [`Self::show`], with a bar on a terminal for `done` of `total` bytes.
    pub fn show_bytes(&mut self, name: &str, step: &str, done: u64, total: u64) {
        const WIDTH: usize = 24;
        let mut line = one_line(&format!("{name}: {step}"));
        if total > 0 {
            let (done, share) = (done.min(total), done.min(total) as f64 / total as f64);
            let filled = "=".repeat((share * WIDTH as f64) as usize);
            line.extend(
                self.terminal
                    .is_some()
                    .then(|| format!(" [{filled:WIDTH$}] {:3.0}%", share * 100.0)),
            );
            line += &format!(", {} of {}", bytes(done), bytes(total));
        }
        self.show(name, line);
    }

    /// Prints text that stays, above the live view.
    pub fn tell(&mut self, text: &str, is_error: bool) {
        self.clear();
        let print = if is_error { output::note } else { output::say };
        print(text);
        self.draw();
    }

    pub fn finish(&mut self, name: &str) {
        self.lines.remove(name);
    }

    pub fn describe(service: &str, incident: &Incident) -> String {
        let Incident { slot, revision, node, failure, .. } = incident;
        let place = node.as_ref().map(|node| format!(" on {node}")).unwrap_or_default();
        describe_failure(&format!("{service}.{slot}{place} (revision {revision})"), failure)
    }

    pub fn clear(&mut self) {
        if let Some(terminal) = &self.terminal {
            let _ = terminal.clear_last_lines(std::mem::take(&mut self.drawn));
        }
    }

    fn draw(&mut self) {
        self.clear();
        let Some(terminal) = &self.terminal else { return };
        let (rows, columns) = terminal.size();
        for line in self.lines.values().take(usize::from(rows).saturating_sub(2)) {
            let line = printable(line).replace(['\n', '\t'], " ");
            let width = usize::from(columns).saturating_sub(1);
            let _ = terminal.write_line(&console::truncate_str(&line, width, "…"));
            self.drawn += 1;
        }
    }
}

/// The tasks that were stopped with requests still open, while a command waited.
#[derive(Default)]
pub struct CutRequests(Option<BTreeSet<TaskId>>);

impl CutRequests {
    pub fn news(&mut self, name: &str, status: &ServiceStatus) -> Vec<String> {
        let all =
            || status.tasks.iter().chain(&status.ended_tasks).filter(|it| *it.cut_requests > 0);
        let Some(known) = self.0.replace(all().map(|it| it.id).collect()) else {
            return Vec::new();
        };
        let describe = |it: &TaskStatus| {
            format!(
                "warning: {name}.{} was stopped with {} still open; `x-mesh.drain_timeout` sets \
                 how long it waits",
                it.slot,
                count(*it.cut_requests as usize, "request")
            )
        };
        all().filter(|it| !known.contains(&it.id)).map(describe).collect()
    }
}

/// A line's state, and the words of its judge's reason.
fn without_figures(line: &str) -> (&str, String) {
    let (state, reason) = line.split_once("its judge").unwrap_or((line, ""));
    (state, reason.replace(|it: char| !it.is_alphabetic(), ""))
}

/// The failure, followed by the task's last output.
pub fn describe_failure(task: &str, failure: &Failure) -> String {
    let mut text = one_line(&format!("{task} {}", failure.message));
    for (title, lines) in [("log", &failure.output), ("probe", &failure.probe_output)] {
        text.extend(lines.lines().map(|line| format!("\n  {title} | {line}")));
    }
    text
}
