//! Commands that only read.

use anyhow::Result;
use mesh_api::{
    EventView, Problem, ServiceView, ShadowSummary, ShadowView, Why,
    client::{Client, escape},
};
use mesh_core::{
    model::Run,
    status::{ScheduleStatus, ServiceStatus, TaskStatus},
    text,
    time::Timestamp,
};

use super::logs;
use crate::{
    flags,
    output::{self, or_dash, say, say_line, show, table},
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
    let row = |it: &ServiceView| {
        let (name, healthy) =
            (format!("{}/{}", it.project, it.name), format!("{}/{}", it.healthy, it.replicas));
        [
            name,
            describe_state(it),
            healthy,
            it.revision.to_string(),
            it.rollout.to_string(),
            it.ports.join(", "),
            output::brief(&it.runs),
        ]
    };
    let services: Vec<ServiceView> = client.get(&format!("services?{}", filter.query())).await?;
    show(&services, |it| {
        table(
            ["SERVICE", "STATE", "HEALTHY", "REVISION", "ROLLOUT", "PORTS", "IMAGE/CMD"],
            it.iter().map(row),
        )
    });
    Ok(())
}

fn describe_state(service: &ServiceView) -> String {
    let next =
        service.next_tick.map(|it| format!(", next {}", it.to_string().replace(".000Z", "Z")));
    let last = service.last_run.as_ref().map(|it| format!(", last {}", it.result));
    format!("{}{}{}", service.state, next.unwrap_or_default(), last.unwrap_or_default())
}

pub fn service_filter(service: Option<&str>) -> String {
    service.map(|name| format!("service={}", escape(name))).unwrap_or_default()
}

async fn ps(client: &Client, service: Option<&str>, all: bool, filter: &Filter) -> Result<()> {
    let tasks: Vec<TaskStatus> = client
        .get(&format!("tasks?all={all}&{}{}", filter.query(), service_filter(service)))
        .await?;
    show(&tasks, |tasks| print_tasks(tasks));
    Ok(())
}

fn print_tasks(tasks: &[TaskStatus]) {
    let row = |it: &TaskStatus| {
        let slot = format!("{}/{}.{}", it.project, it.service, it.slot);
        let state =
            it.role.as_ref().map_or(it.state.to_string(), |role| format!("{} ({role})", it.state));
        let (node, error) = (or_dash(it.node.as_ref()), it.error.clone().unwrap_or_default());
        [
            slot,
            it.id.to_string(),
            node,
            it.revision.to_string(),
            state,
            or_dash(it.pid),
            it.restarts.to_string(),
            output::brief(&it.runs),
            error,
        ]
    };
    table(
        [
            "SLOT",
            "TASK",
            "NODE",
            "REVISION",
            "STATE",
            "PID",
            "RESTARTS",
            "IMAGE/CMD",
            "LAST FAILURE",
        ],
        tasks.iter().map(row),
    );
}

async fn inspect(client: &Client, target: &str) -> Result<()> {
    let found: serde_json::Value = client.get(&format!("services/{}", escape(target))).await?;
    if output::wants_json() {
        show(&found, |_| {});
    } else if found.get("tasks").is_none() {
        print_tasks(&[serde_json::from_value(found)?]);
    } else {
        let it: ServiceStatus = serde_json::from_value(found)?;
        say(format_args!(
            "{}/{}: {}, {}/{} healthy, at revision {}",
            it.project, it.name, it.state, it.healthy, it.replicas, it.revision
        ));
        say(format_args!("supervisor: on {}, epoch {}", it.supervisor.node, it.supervisor.epoch));
        it.providers
            .iter()
            .for_each(|binding| say(format_args!("uses: {} ({})", binding.service, binding.state)));
        it.consumers.iter().for_each(|binding| {
            say(format_args!("used by: {} ({})", binding.service, binding.state))
        });
        print_rollout(&it);
        it.schedule.iter().for_each(print_runs);
        say("");
        print_tasks(&it.tasks);
    }
    Ok(())
}

fn print_runs(schedule: &ScheduleStatus) {
    say(format_args!("schedule: {}; next run: {}\n", schedule.cron, or_dash(schedule.next)));
    let row = |it: &Run| {
        let took = it.ended_at.map(|at| text::duration(at.since(it.started_at)));
        [
            it.number.to_string(),
            it.revision.to_string(),
            it.started_at.to_string(),
            or_dash(took),
            it.result.to_string(),
            it.error.clone().unwrap_or_default(),
        ]
    };
    table(
        ["RUN", "REVISION", "STARTED", "DURATION", "RESULT", "ERROR"],
        schedule.runs.iter().map(row),
    );
}

pub fn print_rollout(status: &ServiceStatus) {
    let it = &status.rollout;
    say(format_args!(
        "rollout of revision {}: {}; {}/{} slots updated, {} failed",
        it.revision, it.state, it.updated, it.total, it.failed
    ));
    it.reason.iter().for_each(|reason| say_line(format_args!("reason: {reason}")));
    status.waiting_for.iter().for_each(|reason| say(format_args!("waiting for {reason}")));
    it.incidents.iter().for_each(|incident| say(Progress::describe(&status.name, incident)));
}

async fn why(client: &Client, service: &str) -> Result<()> {
    show(&client.get::<Why>(&format!("why/{}", escape(service))).await?, |why| {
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
        why.data.iter().for_each(|advice| say_line(format_args!("data: {advice}")));
        for it in &why.decisions {
            let field = |name: &str| it.answer[name].as_str().unwrap_or_default();
            let revision =
                it.revision.map(|number| format!("revision {number}: ")).unwrap_or_default();
            say_line(format_args!(
                "{} {revision}{} by {}: {}: {}",
                it.at,
                it.hook,
                it.policy,
                field("action"),
                field("reason")
            ));
            it.error
                .iter()
                .for_each(|error| say_line(format_args!("  the policy failed: {error}")));
            it.overruled.iter().for_each(|promise| say(format_args!("  overruled: {promise}")));
            it.output.lines().for_each(|line| say(format_args!("  output |  {line}")));
            if let Some(ShadowView { policy, answer, error, disagrees, .. }) = &it.shadow {
                let said = answer
                    .as_ref()
                    .map(ToString::to_string)
                    .or(error.as_ref().map(|it| format!("the policy failed: {it}")));
                let verb = if *disagrees { "disagrees" } else { "agrees" };
                say_line(format_args!(
                    "  shadow {policy} {verb}: {}",
                    text::clip(&said.unwrap_or_default(), 2048)
                ));
            }
        }
        why.scaling.iter().for_each(|reason| say_line(format_args!("scaling: {reason}")));
        for ShadowSummary { hook, policy, asked, disagreed } in &why.shadows {
            say(format_args!(
                "shadow {policy} disagreed with {disagreed} of the last {asked} {hook} decisions"
            ));
        }
    });
    Ok(())
}

fn describe_event(it: &EventView) -> String {
    let subject = it
        .project
        .as_ref()
        .zip(it.service.as_ref())
        .map(|(project, name)| format!("{project}/{name}: "));
    let actor = it
        .actor
        .as_ref()
        .filter(|actor| !it.message.contains(*actor))
        .map(|actor| format!(" (by {actor})"));
    format!("{} {}{}{}", it.at, subject.unwrap_or_default(), it.message, actor.unwrap_or_default())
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
