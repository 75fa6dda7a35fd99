//! Whether a service is well. See [`mesh_core::health`].

use std::collections::BTreeSet;

use mesh_core::{
    catalog::{Catalog, RecordedProblems, Subject, view},
    health::{Health, HealthProblem, HealthState},
    model::{
        AlertKind, Exit, Failure, Intent, Node, Phase, Presence, Role, Scale, Service, Sleep, Task,
        TaskState,
    },
    report::{Reports, TaskReport, is_out_of_service},
    time::Timestamp,
};

use crate::{Waiting, tasks::task_state};

pub struct Facts<'a> {
    pub catalog: &'a Catalog,
    pub service: &'a Service,
    pub reports: &'a Reports,
    pub waiting: &'a [Waiting],
    pub now: Timestamp,
}

/// Whether a service has the healthy tasks that it should.
enum Availability {
    Full,
    Starting,
    Unknown,
    Short { healthy: usize, wanted: usize, cause: String },
}

pub fn assess(facts: &Facts) -> Health {
    let Facts { catalog, service, .. } = *facts;
    let recorded = catalog.problems.of(&Subject::Service(service.id));
    if service.removal.is_some() || *service.is_suspended {
        return Health::new([], HealthState::Ok, recorded);
    }
    let specific = [
        failing_requests(facts, recorded),
        blocked_schedule(facts),
        crash_loop(facts),
        out_of_memory(facts),
        unschedulable(facts),
        failed_job(facts),
        failed_rollout(facts),
    ];
    let mut problems = Vec::from_iter(specific.into_iter().flatten());

    let degraded = |message| HealthProblem::new(AlertKind::ServiceDegraded, message);
    let (state, shortage) = match availability(facts) {
        Availability::Starting => (HealthState::Starting, None),
        Availability::Unknown => {
            let kinds = [AlertKind::ServiceDown, AlertKind::ServiceDegraded].into_iter();
            (
                HealthState::Unknown,
                { kinds }.find_map(|it| HealthProblem::as_recorded(it, recorded)),
            )
        }
        Availability::Short { healthy: 0, cause, .. } if !service.settings.must_complete => {
            let message = format!("no task is healthy: {cause}");
            (HealthState::Down, Some(HealthProblem::new(AlertKind::ServiceDown, message)))
        }
        Availability::Short { healthy, wanted, cause } => {
            let short = degraded(format!("{healthy} of {wanted} tasks are healthy: {cause}"));
            (HealthState::Degraded, missing_primary(facts).or(Some(short)))
        }
        Availability::Full => (HealthState::Ok, missing_primary(facts)),
    };
    let halt = facts.waiting.iter().find(|it| it.is_halt());
    let general = shortage.or(halt.map(|it| degraded(format!("the rollout is waiting for {it}"))));
    // A lesser shortage says nothing that its cause does not, if that cause raises an alert.
    let is_explained = problems.iter().any(|it| it.kind.delay().is_some());
    if let Some(it) = general.filter(|it| it.kind == AlertKind::ServiceDown || !is_explained) {
        problems.insert(0, it);
    }
    // Its alert must not end because things have become worse.
    if matches!(state, HealthState::Down | HealthState::Degraded)
        && problems.iter().all(|it| it.kind != AlertKind::ServiceDegraded)
    {
        problems.extend(HealthProblem::as_recorded(AlertKind::ServiceDegraded, recorded));
    }
    Health::new(problems, state, recorded)
}

impl Facts<'_> {
    fn node(&self, task: &Task) -> Option<&Node> {
        self.catalog.nodes.get(&task.node?).map(|it| &**it)
    }

    fn report(&self, task: &Task) -> Option<&TaskReport> {
        self.reports.fresh(self.node(task)?, task)
    }

    /// The last report of a stopped daemon says nothing of the present.
    fn state(&self, task: &Task) -> TaskState {
        match (task_state(self.catalog, self.reports, task), self.node(task)) {
            (TaskState::Running, Some(node)) if node.presence == Presence::Away => {
                TaskState::Unknown
            }
            (state, _) => state,
        }
    }

    fn is_shutting_down(&self, task: &Task) -> bool {
        self.node(task).is_some_and(|it| it.shutdown.is_some())
    }

    fn failure<'t>(&'t self, task: &'t Task) -> Option<&'t Failure> {
        match &task.end {
            Some(end) => end.failure.as_ref(),
            None => self.report(task)?.last_failure.as_ref(),
        }
    }

    /// The tasks that hold a slot or are about to, unless their node is lost.
    fn current_tasks(&self) -> impl Iterator<Item = &Task> {
        let tasks = self.service.tasks.values();
        let tasks = tasks.filter(|it| it.is(Role::Primary) || it.is(Role::Candidate));
        tasks.filter(|it| self.state(it) != TaskState::Lost)
    }

    fn name(&self, task: &Task) -> String {
        let slot = self.service.slot_name(task.slot);
        task.node.map_or(slot.clone(), |it| format!("{slot} on {}", self.catalog.node_name(it)))
    }
}

fn availability(facts: &Facts) -> Availability {
    let service = facts.service;
    if service.is_stopped() || service.is_scheduled() {
        return Availability::Full;
    }
    // A global service has no task to spare for a lost node.
    let is_global = service.scale == Scale::Global;
    let tasks = || service.tasks.values().map(|it| (it, facts.state(it)));
    let slots_in = |states: &[TaskState]| {
        BTreeSet::from_iter(tasks().filter(|(_, it)| states.contains(it)).map(|(it, _)| it.slot))
    };
    let served = slots_in(&[TaskState::Running, TaskState::Completed]);
    let excused = if is_global && !served.is_empty() {
        slots_in(&[TaskState::Lost])
    } else {
        BTreeSet::new()
    };
    let wanted = match service.scale {
        Scale::Replicas(count) => count as usize,
        Scale::Global => service.slots.len().saturating_sub(excused.len()),
    };
    if served.len() >= wanted {
        return Availability::Full;
    }

    let is_needed = |slot| !served.contains(&slot) && !excused.contains(&slot);
    let lacking = || tasks().filter(|(it, _)| is_needed(it.slot));
    let cause = lacking().find_map(|(task, state)| absence(facts, task, state)).or_else(|| {
        let has_given_up = service.slots.len() < wanted
            && !service.rollout.is_active()
            && service.rollout.phase() != Phase::Completed;
        has_given_up.then(|| "its first rollout ended before every task could start".into())
    });
    match cause {
        Some(cause) => Availability::Short { healthy: served.len(), wanted, cause },
        None if lacking().any(|(task, _)| is_unseen(facts, task)) => Availability::Unknown,
        None => Availability::Starting,
    }
}

fn is_new(facts: &Facts, task: &Task) -> bool {
    task.intent == Intent::Prepare
        || facts.now < task.created_at + facts.service.settings.start_timeout
}

fn is_unseen(facts: &Facts, task: &Task) -> bool {
    let is_away = facts.node(task).is_some_and(|it| it.presence == Presence::Away);
    facts.state(task) == TaskState::Unknown && (is_away || !is_new(facts, task))
}

/// What is wrong with a task that is not healthy. `None` if it is only starting or being replaced.
fn absence(facts: &Facts, task: &Task, state: TaskState) -> Option<String> {
    let is_awaited = |it: &Waiting| matches!(it, Waiting::Room { .. } | Waiting::LostData { .. });
    let how = match (state, facts.failure(task)) {
        (TaskState::Lost, _) => "was lost with its node".into(),
        _ if task.intent == Intent::Stop => return None,
        _ if facts.is_shutting_down(task) => "was stopped as its host went down".into(),
        (TaskState::Pending, _) => match facts.waiting.iter().find(|it| is_awaited(it))? {
            Waiting::LostData { node, .. } => format!("has its data on lost node {node}"),
            _ => "fits on no node".into(),
        },
        (TaskState::Unknown, _) => return None,
        (_, Some(failure)) => failure.message.clone(),
        // A task that is late fails by its start timeout, unless it is cloning a database.
        (_, None) if is_new(facts, task) => return None,
        (state, None) => format!("is {state}"),
    };
    Some(format!("{} {how}", facts.name(task)))
}

fn missing_primary(Facts { service, .. }: &Facts) -> Option<HealthProblem> {
    let is_up = service.newest_stable(None).is_some() && *service.sleep == Sleep::Awake;
    let is_due = is_up && !service.is_stopped() && !service.slots.is_empty();
    (is_due && service.replication.as_ref()?.serving().is_none()).then(|| {
        HealthProblem::new(
            AlertKind::ServiceDown,
            "the database has no primary, so it takes no writes",
        )
    })
}

fn failing_requests(facts: &Facts, recorded: &RecordedProblems) -> Option<HealthProblem> {
    let kind = AlertKind::RequestsFailing;
    let as_recorded = HealthProblem::as_recorded(kind, recorded);
    match &facts.reports.requests {
        _ if is_out_of_service(facts.service) => None,
        None => as_recorded,
        // A daemon that has restarted has too few rounds to show that it goes on.
        Some(requests) => (requests.failure().map(|it| HealthProblem::new(kind, it)))
            .or(as_recorded.filter(|_| requests.is_suspect())),
    }
}

fn crash_loop(facts: &Facts) -> Option<HealthProblem> {
    facts.current_tasks().filter(|it| it.end.is_none()).find_map(|task| {
        let count = facts.reports.failures.crash_loop(task.id, facts.now)?;
        let (task, last) = (facts.name(task), facts.failure(task));
        let last = last.map(|it| format!("; most recently it {}", it.message)).unwrap_or_default();
        let message = format!("{task} keeps failing, {count} times so far{last}");
        Some(HealthProblem::new(AlertKind::CrashLoop, message))
    })
}

fn out_of_memory(facts: &Facts) -> Option<HealthProblem> {
    let task = facts.current_tasks().find(|task| match &task.end {
        Some(end) => end.exit == Some(Exit::OutOfMemory),
        None => facts.reports.failures.ran_out_of_memory(task.id, facts.now),
    })?;
    let message = format!("{} {}", facts.name(task), Exit::OutOfMemory);
    Some(HealthProblem::new(AlertKind::OutOfMemory, message))
}

fn unschedulable(facts: &Facts) -> Option<HealthProblem> {
    facts.waiting.iter().find_map(|it| {
        let Waiting::Room { slot, nodes } = it else { return None };
        Some(HealthProblem::new(
            AlertKind::Unschedulable,
            format!("{slot} fits on no node: {nodes}"),
        ))
    })
}

/// This holds between runs too, so that it is known before a tick is skipped.
fn blocked_schedule(Facts { catalog, service, .. }: &Facts) -> Option<HealthProblem> {
    let Scale::Replicas(count) = service.scale else { return None };
    let count = service.settings.schedule.as_ref()?.replicas.unwrap_or(count);
    let awaited = |slot| view::data::awaited_node(catalog, service, slot, service.rollout.target);
    let node = catalog.node_name((1..=count).find_map(awaited)?);
    let message = format!("its runs cannot start, because its data is on lost node {node}");
    Some(HealthProblem::new(AlertKind::ScheduleBlocked, message))
}

fn failed_job(facts: &Facts) -> Option<HealthProblem> {
    let message = if facts.service.is_scheduled() {
        let run = facts.service.job.standing_failure()?;
        format!("run {} failed: {}", run.number, run.error.as_ref()?)
    } else {
        let task = facts.current_tasks().find(|it| facts.state(it) == TaskState::Failed)?;
        let failure = facts.failure(task).map_or("failed", |it| &it.message);
        format!("{} {failure}, and will not be restarted", facts.name(task))
    };
    Some(HealthProblem::new(AlertKind::JobFailed, message))
}

fn failed_rollout(Facts { service, .. }: &Facts) -> Option<HealthProblem> {
    let rollout = &service.rollout;
    let has_failed = match rollout.phase() {
        Phase::Aborted | Phase::Unstable => true,
        Phase::Paused => !rollout.failed.is_empty(),
        _ => false,
    };
    has_failed.then(|| {
        let (revision, state) = (rollout.target, rollout.state());
        let reason = rollout.reason().unwrap_or_default();
        let message = format!("the rollout of revision {revision} is {state}: {reason}");
        HealthProblem::new(AlertKind::RolloutFailed, message)
    })
}
