//! The life of one task on its node: checked, started, probed, restarted in place, stopped.

use std::{collections::BTreeSet, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    Action, Assignment, Disposition, Findings, Observation, Process,
    duty::Next,
    gate::Gate,
    health::Health,
    phase::Phase,
    replicator::{Due, Replicator},
    restart,
};
use crate::{
    codec,
    ids::{Index, MeshId, TaskId},
    model::{
        CopyReport, CopyState, Endpoint, Exit, Failure, Intent, Position, RestartCondition,
        TaskState,
    },
    policy::Cause,
    report::TaskReport,
    text,
    time::Timestamp,
};

/// A task does not start on less lease than this, because it would be fenced at once.
const LEASE_TO_START: Duration = Duration::from_secs(2);
const MESSAGE_BYTES: usize = 1024;

/// The catalog from which an assignment was taken.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    pub mesh: MeshId,
    pub index: Index,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Runner {
    pub assignment: Assignment,
    pub stamp: Stamp,
    pub findings: Findings,
    phase: Phase,
    gate: Gate,
    runs: u32,
    /// Restarts that count against `max_attempts`.
    attempts: u32,
    /// Short runs in a row, for the backoff.
    short_runs: u32,
    /// When the wait for the task to become stably healthy began. `None` once it has.
    unproven_since: Option<Timestamp>,
    /// The parts of its report that do not follow from the phase.
    healthy_for: Duration,
    overdue: bool,
    failures: u32,
    last_failure: Option<Failure>,
    exit: Option<Exit>,
    probe_output: String,
    lease: Option<Timestamp>,
    #[serde(rename = "released")]
    freed: bool,
    /// It restarts through no fault of its own: a sidecar, to join its main task's new network
    /// namespace; a copy, to have its volumes set aside; or any task, with its host.
    must_rejoin: codec::Since<2, bool>,
    /// A replicated task is probed and gets connections only while this is set.
    is_serving: codec::Since<3, bool>,
    #[serde(skip)]
    replicator: Replicator,
    /// Its volumes are to be set aside before its next run.
    #[serde(skip)]
    pub sets_aside: bool,
    /// The assignment is from this daemon's catalog, and not from the memo of an earlier one.
    #[serde(skip)]
    is_current: bool,
    #[serde(skip)]
    progress: Option<String>,
    #[serde(skip)]
    image_volumes: Option<BTreeSet<String>>,
    #[serde(skip)]
    pub(super) wake_at: Option<Timestamp>,
    /// Why it may not start yet. Completes "the task is …".
    #[serde(skip)]
    pub(super) hold: Option<String>,
    #[serde(skip)]
    remembered: Option<(TaskReport, Stamp)>,
    /// The phase is `Stopping`, but the keeper has not been told yet.
    #[serde(skip)]
    owes_stop: bool,
    #[serde(skip)]
    cut_requests: u32,
}

impl Runner {
    pub(super) fn new(assignment: Assignment, stamp: Stamp, now: Timestamp) -> Self {
        Self {
            assignment,
            stamp,
            findings: Findings::default(),
            gate: Gate::Closed,
            progress: None,
            image_volumes: None,
            phase: Phase::Unchecked,
            runs: 0,
            attempts: 0,
            short_runs: 0,
            unproven_since: Some(now),
            healthy_for: Duration::ZERO,
            overdue: false,
            failures: 0,
            last_failure: None,
            exit: None,
            probe_output: String::new(),
            lease: None,
            freed: false,
            must_rejoin: Default::default(),
            is_serving: Default::default(),
            replicator: Replicator::default(),
            sets_aside: false,
            is_current: true,
            wake_at: None,
            hold: None,
            remembered: None,
            owes_stop: false,
            cut_requests: 0,
        }
    }

    pub(super) fn reassign(&mut self, mut assignment: Assignment, stamp: Stamp, now: Timestamp) {
        if self.stamp.mesh == stamp.mesh && self.stamp.index > stamp.index {
            return;
        }
        if (self.assignment.intent, assignment.intent) == (Intent::Prepare, Intent::Run) {
            self.unproven_since = Some(now);
        }
        // A restored catalog may be behind, and a stop is never undone.
        assignment.intent = assignment.intent.max(self.assignment.intent);
        (self.assignment, self.stamp, self.is_current) = (assignment, stamp, true);
    }

    /// Picks up after a daemon that died with work in flight.
    pub(super) fn resume(&mut self, process: Process, now: Timestamp) {
        self.observe(Observation::Process(process), now);
        let is_probed = self.findings.healthcheck.is_some() && !self.is_paused();
        match &mut self.phase {
            Phase::Checking | Phase::Launching => self.phase = Phase::Unchecked,
            Phase::Running { health, .. } if is_probed => {
                health.next_probe = Some(now);
            }
            Phase::Stopping { .. } => self.owes_stop = true,
            _ => {}
        }
        self.gate.undo_turn();
        // The keeper may have a lease, but the remembered renewal may never have been sent.
        self.lease = self.assignment.needs_lease().then_some(Timestamp(0));
    }

    /// The endpoint to route to, if the task is healthy.
    pub fn offer(&self) -> Option<&Endpoint> {
        self.findings.endpoint.as_ref().filter(|_| self.phase.healthy_since().is_some())
    }

    pub(super) fn may_be_running(&self) -> bool {
        self.phase == Phase::Launching || self.phase.pid().is_some()
    }

    /// Whether it runs from before it needed a lease, and its keeper has not been given one yet.
    pub(super) fn awaits_lease(&self) -> bool {
        self.may_be_running() && self.lease.is_none()
    }

    /// Schedules a restart if this runner shares the network of `task`. Returns whether it does.
    pub(super) fn rejoin(&mut self, task: TaskId) -> bool {
        let Assignment { main, template, .. } = &self.assignment;
        let is_affected = **main == Some(task)
            && template.sidecar().is_some_and(|it| it.shares_network)
            && self.may_be_running();
        *self.must_rejoin |= is_affected;
        is_affected
    }

    /// Leaves the routes and stops, without that counting as a failure.
    pub(super) fn stop_with_host(&mut self) {
        *self.must_rejoin |= self.may_be_running();
    }

    pub(super) fn is_new(&self) -> bool {
        self.phase == Phase::Unchecked && self.runs == 0
    }

    pub(super) fn is_about_to_start(&self) -> bool {
        self.phase == Phase::Ready && self.assignment.intent == Intent::Run
    }

    /// For a task that was assigned in a history that the catalog has lost. Its absence from the
    /// catalog is then no reason to stop it.
    pub fn forget_history(&mut self) {
        self.stamp.mesh = MeshId::default();
    }

    pub(super) fn is_freed(&self) -> bool {
        self.freed
    }

    pub fn report(&self) -> TaskReport {
        let is_routed = self.gate == Gate::Open || self.findings.endpoint.is_none();
        TaskReport {
            state: self.phase.state(self.failures > 0, is_routed),
            pid: self.phase.pid(),
            restarts: self.runs.saturating_sub(1),
            healthy_for: self.healthy_for,
            overdue: self.overdue,
            failures: self.failures,
            last_failure: self.last_failure.clone(),
            exit: self.exit,
            progress: match self.phase {
                Phase::Checking => self.progress.clone(),
                Phase::Ready | Phase::Unchecked => self.hold.clone(),
                Phase::PostStart { .. } => Some("running its `post_start` hook".into()),
                Phase::Running { .. } if self.is_copying() => {
                    Some("copying the primary's data".into())
                }
                _ => None,
            },
            image_volumes: codec::Since(self.image_volumes.clone()),
            copy: codec::Since(self.copy_report()),
            cut_requests: codec::Since(self.cut_requests),
        }
    }

    fn copy_report(&self) -> Option<CopyReport> {
        let (template, Replicator { position, done, .. }) =
            (&self.assignment.template, &self.replicator);
        let position =
            position.filter(|_| matches!(self.phase, Phase::Running { .. }) && !self.sets_aside)?;
        let port = template.recipe.as_ref()?.port_in(template);
        let address =
            self.findings.endpoint.as_ref().zip(port).and_then(|(it, port)| it.socket(port));
        Some(CopyReport { position, sequence: *done, address })
    }

    fn is_copying(&self) -> bool {
        self.replicator.position.is_some_and(|it| it.state == CopyState::Copying)
    }

    fn is_paused(&self) -> bool {
        self.assignment.template.recipe.is_some() && !*self.is_serving
    }

    pub(super) fn observe(&mut self, observation: Observation, now: Timestamp) {
        match (observation, &self.phase) {
            (Observation::Progress(progress), Phase::Checking) => self.progress = Some(progress),
            (Observation::Checked(Ok(findings)), Phase::Checking) => {
                (self.phase, self.findings) = (Phase::Ready, findings);
            }
            (Observation::ImageVolumes(paths), _) => self.image_volumes = Some(paths),
            (Observation::Routed { cut_requests }, _) => {
                self.gate.finish_turn();
                self.cut_requests = cut_requests;
            }
            (Observation::Checked(Err(error)), Phase::Checking) => {
                self.could_not_start(&error, String::new(), now);
            }
            (Observation::Process(process), _) if process.run() == self.runs => {
                self.on_keeper_report(process, now);
            }
            (Observation::Probed { run, passed, output }, _)
                if run == self.runs && !self.is_paused() =>
            {
                self.probed(passed, output, now)
            }
            (Observation::Replicated { run, result }, Phase::Running { .. })
                if run == self.runs =>
            {
                self.replicated(result, now);
            }
            _ => {}
        }
    }

    fn on_keeper_report(&mut self, process: Process, now: Timestamp) {
        let is_starting = matches!(self.phase, Phase::Launching | Phase::PostStart { .. });
        match process {
            Process::NotStarted { error, .. } if is_starting => {
                self.could_not_start(&error, String::new(), now);
            }
            Process::InPostStart { pid, .. } if self.phase == Phase::Launching => {
                (self.phase, self.exit) = (Phase::PostStart { pid, started_at: now }, None);
            }
            Process::Running { pid, .. } if is_starting => {
                (self.replicator, *self.is_serving) = Default::default();
                let health = self.new_health(now);
                (self.phase, self.exit) = (Phase::Running { pid, health }, None);
            }
            Process::PostStartFailed { error, output, .. } if is_starting => {
                self.could_not_start(&error, output, now);
            }
            // The task was being stopped anyway.
            Process::PostStartFailed { output, .. } => {
                self.exited(Exit::Unknown, false, output, now)
            }
            Process::Exited { exit, fenced, output, .. } => self.exited(exit, fenced, output, now),
            _ => {}
        }
    }

    fn could_not_start(&mut self, error: &str, output: String, now: Timestamp) {
        let failure = Failure::new(Cause::CannotStart, format!("cannot start: {error}"));
        self.fail(Failure { output, ..failure }, now);
        self.restart_or_end(false, Duration::ZERO, now);
    }

    fn new_health(&self, now: Timestamp) -> Health {
        match self.is_paused() {
            true => Health::paused(now),
            false => Health::new(self.findings.healthcheck.as_ref(), now),
        }
    }

    fn probed(&mut self, passed: bool, output: String, now: Timestamp) {
        let (Phase::Running { health, .. }, Some(check)) =
            (&mut self.phase, &self.findings.healthcheck)
        else {
            return;
        };
        self.probe_output = output;
        if health.record(check, passed, now) {
            let times = text::count(check.retries.max(1) as usize, "time");
            self.stop_unhealthy(format!("failed its health check {times} in a row"), now);
        }
    }

    fn stop_unhealthy(&mut self, message: String, now: Timestamp) {
        let Phase::Running { pid, health } = &self.phase else { return };
        let stopping =
            Phase::Stopping { pid: *pid, started_at: health.started_at, unhealthy: true };
        self.fail(Failure::new(Cause::Unhealthy, message), now);
        (self.phase, self.owes_stop) = (stopping, true);
    }

    fn replicated(&mut self, result: Result<Position, String>, now: Timestamp) {
        let Some(duty) = &*self.assignment.duty else { return };
        let has_given_up = self.replicator.record(result.as_ref().ok().copied(), duty, now);
        let is_serving = self.replicator.is_serving(duty, now).unwrap_or(*self.is_serving);
        if std::mem::replace(&mut *self.is_serving, is_serving) != is_serving
            && let new = self.new_health(now)
            && let Phase::Running { health, .. } = &mut self.phase
        {
            *health = new;
        }
        // A clone takes as long as it takes.
        if self.is_copying() {
            self.unproven_since = self.unproven_since.map(|_| now);
        }
        if let Some(error) = result.err().filter(|_| has_given_up) {
            self.stop_unhealthy(error, now);
        }
    }

    fn replicate(&mut self, now: Timestamp) -> Option<Action> {
        let duty = self
            .assignment
            .duty
            .as_ref()
            .filter(|_| matches!(self.phase, Phase::Running { .. }))?;
        // A duty from the memo may be outdated, unless no other copy could have taken over.
        let may_act = match duty.needs_lease() {
            true => self.is_current && self.lease > Some(now),
            false => self.is_current || duty.is_primary,
        };
        match self.replicator.poll(duty, may_act, now) {
            Due::Now(Next::Run(step)) => return Some(Action::Replicate(step)),
            Due::Now(Next::SetAside) => {
                (self.sets_aside, *self.must_rejoin) = (true, true);
                self.wake_by(now);
            }
            Due::At(time) => self.wake_by(time),
            Due::Later => {}
        }
        None
    }

    fn wake_by(&mut self, time: Timestamp) {
        self.wake_at = Some(self.wake_at.map_or(time, |at| at.min(time)));
    }

    fn exited(&mut self, exit: Exit, fenced: bool, output: String, now: Timestamp) {
        let (started_at, unhealthy) = match &self.phase {
            Phase::Launching => (now, false),
            Phase::Running { health, .. } => (health.started_at, false),
            Phase::PostStart { started_at, .. } => (*started_at, false),
            Phase::Stopping { started_at, unhealthy, .. } => (*started_at, *unhealthy),
            _ => return,
        };
        (self.exit, self.owes_stop) = (Some(exit), false);
        if self.assignment.intent == Intent::Stop {
            self.phase = Phase::Ended(TaskState::Stopped);
        } else if fenced || *self.must_rejoin {
            // Not the task's fault: it starts again once it has a lease, or a network namespace.
            (self.phase, self.unproven_since) = (Phase::Unchecked, Some(now));
        } else {
            let succeeded = exit == Exit::Code(0) && !unhealthy;
            let completes =
                succeeded && self.assignment.template.restart.condition != RestartCondition::Always;
            if !completes && !unhealthy {
                let failure = Failure::new(Cause::Exited, exit.to_string());
                self.fail(Failure { exit: Some(exit), output, ..failure }, now);
            }
            self.restart_or_end(succeeded, now.since(started_at), now);
        }
    }

    fn fail(&mut self, mut failure: Failure, now: Timestamp) {
        if let Phase::Running { health, .. } = &self.phase {
            failure.healthy_for = health.healthy_since.map(|since| now.since(since));
        }
        failure.message = text::clip(&failure.message, MESSAGE_BYTES);
        failure.probe_output = self.probe_output.clone();
        self.failures = self.failures.saturating_add(1);
        self.last_failure = Some(failure);
        self.unproven_since.get_or_insert(now);
    }

    fn restart_or_end(&mut self, succeeded: bool, lasted: Duration, now: Timestamp) {
        let policy = &self.assignment.template.restart;
        if lasted >= restart::STEADY_RUN {
            self.short_runs = 0;
        }
        if policy.window.is_some_and(|window| lasted >= window) {
            self.attempts = 0;
        }
        let wanted = restart::is_wanted(policy.condition, succeeded);
        if wanted && policy.max_attempts.is_none_or(|most| self.attempts < most) {
            self.phase =
                Phase::BackingOff { until: now + restart::backoff(policy.delay, self.short_runs) };
            self.attempts = self.attempts.saturating_add(1);
            self.short_runs = self.short_runs.saturating_add(1);
        } else {
            let state = if succeeded && !wanted { TaskState::Completed } else { TaskState::Failed };
            self.phase = Phase::Ended(state);
        }
    }

    /// Returns the actions that are due, and whether the report has changed.
    pub(super) fn step(&mut self, now: Timestamp, lease: Option<Timestamp>) -> (Vec<Action>, bool) {
        self.wake_at = None;
        let mut actions: Vec<Action> = self.advance(now, lease).into_iter().collect();
        self.check_deadlines(now);
        actions.extend(self.gate.turn_towards(self.offer().is_some()));
        if self.gate == Gate::Closed && std::mem::take(&mut self.owes_stop) {
            actions.push(Action::Stop);
        }
        let needs_lease = self.assignment.needs_lease();
        // A running task that comes to need a lease must not get one that the node held long ago.
        let least = self.lease.unwrap_or(now + LEASE_TO_START);
        let is_renewed = needs_lease && self.may_be_running() && lease > Some(least);
        if is_renewed || !needs_lease && self.lease.is_some() {
            self.lease = lease.filter(|_| needs_lease);
            actions.push(Action::SetLease(self.lease));
        }
        actions.extend(self.replicate(now));
        let current = Some((self.report(), self.stamp));
        let changed = self.remembered != current;
        if changed && self.runs > 0 && !self.freed {
            // First, so that the keeper never holds a process that its memo does not explain.
            actions.insert(0, Action::Remember);
        }
        self.remembered = current;
        (actions, changed)
    }

    fn advance(&mut self, now: Timestamp, lease: Option<Timestamp>) -> Option<Action> {
        let Assignment { intent, standing, .. } = self.assignment;
        match &mut self.phase {
            Phase::Ended(_) => {
                // The keeper holds the exit status until the catalog does.
                let recorded = matches!(standing, Disposition::Finished | Disposition::Dismissed);
                (recorded && !std::mem::replace(&mut self.freed, true)).then_some(Action::Free)
            }
            Phase::Running { pid, health: Health { started_at, .. } }
            | Phase::PostStart { pid, started_at }
                if intent == Intent::Stop || *self.must_rejoin =>
            {
                self.phase =
                    Phase::Stopping { pid: *pid, started_at: *started_at, unhealthy: false };
                self.owes_stop = true;
                None
            }
            Phase::Running { health, .. } => {
                let due = health.next_probe.take_if(|at| *at <= now);
                self.wake_at = health.next_probe;
                due.map(|_| Action::Probe { run: self.runs })
            }
            Phase::Launching | Phase::PostStart { .. } | Phase::Stopping { .. } => None,
            Phase::Unchecked if self.hold.is_some() => None,
            _ if intent == Intent::Stop || standing != Disposition::Wanted => {
                self.phase = Phase::Ended(TaskState::Stopped);
                self.advance(now, lease)
            }
            Phase::BackingOff { until } if *until > now => {
                self.wake_at = Some(*until);
                None
            }
            // The next run may use another port.
            Phase::BackingOff { .. } | Phase::Unchecked if self.gate != Gate::Closed => None,
            Phase::BackingOff { .. } | Phase::Unchecked => {
                (self.phase, self.progress) = (Phase::Checking, None);
                Some(Action::Check)
            }
            Phase::Ready if intent == Intent::Run && self.hold.is_none() => {
                let needs_lease = self.assignment.needs_lease();
                if needs_lease && lease.is_none_or(|until| until < now + LEASE_TO_START) {
                    return None;
                }
                (self.phase, *self.must_rejoin, self.sets_aside) = (Phase::Launching, false, false);
                self.runs += 1;
                self.probe_output.clear();
                self.lease = lease.filter(|_| needs_lease);
                Some(Action::Start { run: self.runs, lease: self.lease })
            }
            Phase::Checking | Phase::Ready => None,
        }
    }

    /// Records that the task has stayed healthy for `monitor`, or has missed its start timeout.
    fn check_deadlines(&mut self, now: Timestamp) {
        let Assignment { monitor, start_timeout, intent, .. } = self.assignment;
        let awaits_turn = intent == Intent::Prepare && self.phase == Phase::Ready;
        let deadline = match (self.phase.healthy_since(), self.unproven_since) {
            (Some(since), _) if now >= since + monitor => {
                self.healthy_for = self.healthy_for.max(monitor);
                (self.unproven_since, self.overdue) = (None, false);
                return;
            }
            (Some(since), _) => since + monitor,
            (None, since) => {
                self.healthy_for = Duration::ZERO;
                let over = matches!(self.phase, Phase::Ended(_)) || intent == Intent::Stop;
                let Some(since) = since.filter(|_| !over && !awaits_turn && !self.overdue) else {
                    return;
                };
                if now >= since + start_timeout {
                    return self.time_out(now);
                }
                since + start_timeout
            }
        };
        self.wake_by(deadline);
    }

    fn time_out(&mut self, now: Timestamp) {
        let last = self.last_failure.take();
        let timeout = text::duration(self.assignment.start_timeout);
        let mut message = format!("did not become healthy within {timeout}");
        message.extend(self.report().progress.map(|progress| format!("; the task is {progress}")));
        message.extend(last.iter().map(|last| format!("; last failure: {}", last.message)));
        self.fail(Failure { cause: Cause::StartTimeout, message, ..last.unwrap_or_default() }, now);
        self.overdue = true;
    }
}
