//! Commands that only read.

use anyhow::Result;
use mesh_api::{
    DecisionView, EventView, Problem, ServiceView, ShadowSummary, ShadowView, Why,
    client::{Client, escape},
};
use mesh_core::{
    health::{Health, HealthProblem},
    model::{CopyState, RolloutState, Run},
    policy::Hook,
    status::{RolloutStatus, ScheduleStatus, ServiceStatus, TaskStatus},
    text,
    time::Timestamp,
};

use super::logs;
use crate::{
    comparison, flags,
    output::{self, Column, or_dash, say, say_line, show, show_table, table},
    progress::{Progress, describe_failure},
};

#[derive(clap::Args)]
pub struct Filter {
    /// Show only this project
    #[arg(short, long)]
    project: Option<String>,
    /// Show only what runs on this node
    #[arg(long)]
    node: Option<String>,
}

impl Filter {
    pub fn has_project(&self) -> bool {
        self.project.is_some()
    }

    pub fn query(&self) -> String {
        let given = [("project", &self.project), ("node", &self.node)].into_iter();
        given
            .filter_map(|(key, value)| Some(format!("{key}={}&", escape(value.as_ref()?))))
            .collect()
    }
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// List services
    Ls(Filter),
    /// List tasks
    Ps {
        service: Option<String>,
        /// Include tasks that have ended, or were abandoned on a lost node
        #[arg(short, long)]
        all: bool,
        #[command(flatten)]
        filter: Filter,
    },
    /// Show the details of a service, slot or task
    Inspect {
        #[arg(value_name = "SERVICE|SLOT|TASK")]
        target: String,
    },
    /// Print tasks' logs
    Logs(logs::Options),
    /// Print recent events
    Events {
        service: Option<String>,
        /// Keep printing new events
        #[arg(short, long)]
        follow: bool,
        /// Show only events since a duration ago (10m) or a time (2030-01-31T12:00Z)
        #[arg(long, value_name = "T", value_parser = flags::instant)]
        since: Option<Timestamp>,
    },
    /// Explain what a service is waiting for, and what its policies decided
    Why { service: String },
}

pub async fn run(client: &Client, command: Command) -> Result<()> {
    match command {
        Command::Ls(filter) => ls(client, &filter).await,
        Command::Ps { service, all, filter } => ps(client, service.as_deref(), all, &filter).await,
        Command::Inspect { target } => inspect(client, &target).await,
        Command::Logs(options) => logs::logs(client, options).await,
        Command::Events { service, follow, since } => {
            events(client, service.as_deref(), follow, since.unwrap_or_default()).await
        }
        Command::Why { service } => why(client, &service).await,
    }
}

async fn ls(client: &Client, filter: &Filter) -> Result<()> {
    let columns: [Column<ServiceView>; _] = [
        ("SERVICE", |it| format!("{}/{}", it.project, it.name)),
        ("STATE", describe_state),
        ("HEALTH", |it| it.health.state.to_string()),
        ("HEALTHY", |it| format!("{}/{}", it.healthy, it.replicas)),
        ("REVISION", |it| it.revision.to_string()),
        ("ROLLOUT", |it| it.rollout.to_string()),
        ("PORTS", |it| it.ports.join(", ")),
        ("IMAGE/CMD", |it| output::brief(&it.runs)),
    ];
    let path = format!("services?{}", filter.query());
    show(&client.get::<Vec<ServiceView>>(&path).await?, |all| {
        table(all, columns);
        print_problems(all.iter().map(|it| (format!("{}/{}: ", it.project, it.name), &it.health)));
    });
    Ok(())
}

/// Below a table. Each verdict comes with the prefix for its lines.
pub fn print_problems<'a>(verdicts: impl Iterator<Item = (String, &'a Health)>) {
    let lines = verdicts.flat_map(|(prefix, health)| {
        health.problems.iter().map(move |it| format!("{prefix}{}", it.message))
    });
    let mut lines = lines.peekable();
    lines.peek().inspect(|_| say(""));
    lines.for_each(say_line);
}

fn print_health(health: &Health) {
    say(format_args!("health: {}", health.state));
    for HealthProblem { kind, message, since } in &health.problems {
        let since = since.map(|it| format!(" (since {it})")).unwrap_or_default();
        say_line(format_args!("  {kind}: {message}{since}"));
    }
}

fn describe_state(service: &ServiceView) -> String {
    let next =
        service.next_tick.map(|it| format!(", next {}", it.to_string().replace(".000Z", "Z")));
    let last = service.last_run.as_ref().map(|it| format!(", last {}", it.result));
    let maintenance = if service.maintenance { ", in maintenance" } else { "" };
    let expiry = service
        .expires_at
        .map(|it| format!(", expires {}", Timestamp(it.0 / 1000 * 1000)).replace(".000Z", "Z"));
    let primary = if service.lacks_primary { ", no primary" } else { "" };
    let approval = if service.awaited_approval.is_some() { ", awaits approval" } else { "" };
    format!(
        "{}{primary}{approval}{maintenance}{}{}{}",
        service.state,
        expiry.unwrap_or_default(),
        next.unwrap_or_default(),
        last.unwrap_or_default()
    )
}

pub fn service_filter(service: Option<&str>) -> String {
    service.map(|name| format!("service={}", escape(name))).unwrap_or_default()
}

async fn ps(client: &Client, service: Option<&str>, all: bool, filter: &Filter) -> Result<()> {
    let path = format!("tasks?all={all}&{}{}", filter.query(), service_filter(service));
    client.get(&path).await.map(|tasks: Vec<_>| show_table(&tasks, TASK_COLUMNS))
}

const TASK_COLUMNS: [Column<TaskStatus>; 9] = [
    ("SLOT", |it| format!("{}/{}.{}", it.project, it.service, it.slot)),
    ("TASK", |it| it.id.to_string()),
    ("NODE", |it| or_dash(it.node.as_ref())),
    ("REVISION", |it| it.revision.to_string()),
    ("STATE", describe_task_state),
    ("PID", |it| or_dash(it.pid)),
    ("RESTARTS", |it| it.restarts.to_string()),
    ("IMAGE/CMD", |it| output::brief(&it.runs)),
    ("LAST FAILURE", |it| it.error.clone().unwrap_or_default()),
];

fn describe_task_state(task: &TaskStatus) -> String {
    let copy = match (*task.primary, *task.copy, *task.lag_bytes) {
        (Some(true), ..) => Some("primary".into()),
        (_, Some(CopyState::Following | CopyState::CatchingUp), Some(lag)) => {
            Some(format!("replica, {} behind", text::bytes(lag)))
        }
        (_, state, _) => state.map(|it| format!("replica, {it}")),
    };
    let notes = Vec::from_iter(task.role.clone().into_iter().chain(copy)).join(", ");
    if notes.is_empty() { task.state.to_string() } else { format!("{} ({notes})", task.state) }
}

async fn inspect(client: &Client, target: &str) -> Result<()> {
    let found: serde_json::Value = client.get(&format!("services/{}", escape(target))).await?;
    if output::wants_json() {
        show(&found, |_| {});
    } else if found.get("tasks").is_none() {
        table(&[serde_json::from_value(found)?], TASK_COLUMNS);
    } else {
        let it: ServiceStatus = serde_json::from_value(found)?;
        say(format_args!(
            "{}/{}: {}, {}/{} healthy, at revision {}",
            it.project, it.name, it.state, it.healthy, it.replicas, it.revision
        ));
        it.health.iter().for_each(print_health);
        say(format_args!("supervisor: on {}, epoch {}", it.supervisor.node, it.supervisor.epoch));
        for (relation, bindings) in [("uses", &it.providers), ("used by", &it.consumers)] {
            for it in bindings {
                say(format_args!("{relation}: {} ({})", it.service, it.state));
            }
        }
        print_rollout(&it);
        it.schedule.iter().for_each(print_runs);
        say("");
        table(&it.tasks, TASK_COLUMNS);
    }
    Ok(())
}

fn print_runs(schedule: &ScheduleStatus) {
    say(format_args!("schedule: {}; next run: {}\n", schedule.cron, or_dash(schedule.next)));
    let columns: [Column<Run>; _] = [
        ("RUN", |it| it.number.to_string()),
        ("REVISION", |it| it.revision.to_string()),
        ("STARTED", |it| it.started_at.to_string()),
        ("DURATION", |it| or_dash(it.ended_at.map(|at| text::duration(at.since(it.started_at))))),
        ("RESULT", |it| it.result.to_string()),
        ("ERROR", |it| it.error.clone().unwrap_or_default()),
    ];
    table(&schedule.runs, columns);
}

pub fn print_rollout(status: &ServiceStatus) {
    let it @ RolloutStatus { revision, state, updated, total, failed, .. } = &status.rollout;
    let went_back = matches!(state, RolloutState::RollingBack | RolloutState::RolledBack);
    let place = if went_back { "on the earlier revision" } else { "updated" };
    let slots = format!("{updated}/{total} slots {place}, {failed} failed");
    say(format_args!("rollout of revision {revision}: {state}; {slots}"));
    // A pause's reason is part of what the service waits for.
    let reason = it.reason.iter().filter(|_| *state != RolloutState::Paused || status.stale);
    reason.for_each(|reason| say_line(format_args!("reason: {reason}")));
    if !it.approvals.is_empty() {
        say_line(format_args!("approved by {}", text::list(&*it.approvals)));
    }
    status.waiting_for.iter().for_each(|reason| say(format_args!("waiting for {reason}")));
    it.incidents.iter().for_each(|incident| say(Progress::describe(&status.name, incident)));
}

async fn why(client: &Client, service: &str) -> Result<()> {
    show(&client.get::<Why>(&format!("why/{}", escape(service))).await?, |why| {
        print_health(&why.health);
        for Problem { slot, node, revision, state, restarts, failure, .. } in &why.problems {
            let restarts = text::count(*restarts as usize, "restart");
            let task = format!(
                "slot {slot} on {node} (revision {revision}) is {state} after {restarts}; it last"
            );
            say(describe_failure(&task, failure));
        }
        why.ingress.iter().for_each(|problem| say_line(format_args!("ingress: {problem}")));
        let reasons = why.waiting_for.iter().flat_map(|it| it.lines());
        reasons.for_each(|reason| say(format_args!("waiting for {reason}")));
        if why.waiting_for.is_none() && why.problems.is_empty() && why.ingress.is_empty() {
            say("not waiting for anything");
        }
        why.backups.iter().for_each(|problem| say_line(format_args!("backup: {problem}")));
        why.data.iter().for_each(|advice| say_line(format_args!("data: {advice}")));
        why.decisions.iter().for_each(print_decision);
        why.comparison.iter().flat_map(comparison::lines).for_each(say_line);
        why.scaling.iter().for_each(|reason| say_line(format_args!("scaling: {reason}")));
        for ShadowSummary { hook, policy, asked, disagreed } in &why.shadows {
            say(format_args!(
                "shadow {policy} disagreed with {disagreed} of the last {asked} {hook} decisions"
            ));
        }
    });
    Ok(())
}

fn print_decision(decision: &DecisionView) {
    let DecisionView { at, hook, policy, answer, .. } = decision;
    let [action, reason] = ["action", "reason"].map(|key| answer[key].as_str().unwrap_or_default());
    let revision = decision.revision.map(|it| format!("revision {it}: ")).unwrap_or_default();
    say_line(format_args!("{at} {revision}{hook} by {policy}: {action}: {reason}"));
    decision.error.iter().for_each(|error| say_line(format_args!("  the policy failed: {error}")));
    decision.overruled.iter().for_each(|why| say(format_args!("  overruled: {why}")));
    decision.output.lines().for_each(|line| say(format_args!("  output | {line}")));
    for it in decision.answers.iter().filter(|_| decision.answers.len() > 1) {
        let [action, reason] =
            ["action", "reason"].map(|key| it.answer[key].as_str().unwrap_or_default());
        let (mark, kind) =
            (if it.won { '*' } else { '-' }, if it.required { " (required)" } else { "" });
        let amounts = ["slots", "seconds", "share", "replicas", "slot"]
            .into_iter()
            .filter_map(|key| Some(format!(", {key} {}", it.answer.get(key)?)));
        say_line(format_args!(
            "  {mark} {}{kind}: {action}{}: {reason}",
            it.policy,
            String::from_iter(amounts)
        ));
        it.error
            .iter()
            .filter(|_| !it.won)
            .for_each(|error| say_line(format_args!("    the policy failed: {error}")));
    }
    if let Some(ShadowView { policy, answer, error, disagrees, .. }) = &decision.shadow {
        let failure = error.as_ref().map(|it| format!("the policy failed: {it}"));
        let outcome = answer.as_ref().map(ToString::to_string).or(failure).unwrap_or_default();
        let waits =
            *hook == Hook::Judge && answer.as_ref().is_some_and(|it| it["action"] == "wait");
        let verb = match (*disagrees, waits) {
            (true, _) => "disagrees",
            (false, true) => "has no verdict yet",
            (false, false) => "agrees",
        };
        say_line(format_args!("  shadow {policy} {verb}: {}", text::clip(&outcome, 2048)));
    }
}

fn describe_event(EventView { at, project, service, message, actor, .. }: &EventView) -> String {
    let mut line = match (project, service) {
        (Some(project), Some(service)) => format!("{at} {project}/{service}: {message}"),
        _ => format!("{at} {message}"),
    };
    line.extend(actor.iter().filter(|it| !message.contains(*it)).map(|it| format!(" (by {it})")));
    line
}

async fn events(
    client: &Client,
    service: Option<&str>,
    follow: bool,
    since: Timestamp,
) -> Result<()> {
    let mut events: Vec<EventView> =
        client.get(&format!("events?{}", service_filter(service))).await?;
    let earlier = events.iter().take_while(|it| it.at < since).count();
    let mut seen = events.drain(..earlier).next_back().map_or(0, |it| it.number);
    if follow {
        return follow_events(client, service, &mut seen).await;
    }
    show(&events, |events| events.iter().map(describe_event).for_each(say_line));
    Ok(())
}

/// Prints the events after number `seen`, for as long as the node answers.
pub async fn follow_events(client: &Client, service: Option<&str>, seen: &mut u64) -> Result<()> {
    loop {
        let path = format!("events?after={seen}&{}", service_filter(service));
        for event in client.get::<Vec<EventView>>(&path).await? {
            output::show_line(&event, describe_event);
            *seen = event.number;
        }
    }
}
