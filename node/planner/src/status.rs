//! Working out a service's status from the catalog, the nodes' reports and the planner's outcome.

use mesh_core::{
    catalog::{Catalog, state, view},
    codec::{Feature, Since},
    health::Health,
    ids::ServiceName,
    model::{
        Binding, EndedTask, Intent, Judgement, Phase, Position, Role, RolloutState, Scale, Service,
        Sleep, Task, TaskState,
    },
    policy::Hook,
    report::{Reports, TaskReport},
    status::{
        BindingStatus, Comparison, ReplicationStatus, RolloutStatus, ScheduleStatus, ServiceState,
        ServiceStatus, SupervisorStatus, SwitchoverStatus, TaskStatus, Verdict,
    },
    text,
    time::Timestamp,
};

use crate::{
    Outcome, Waiting, health,
    tasks::{is_up, task_state, trouble},
};

/// What a status is made from.
pub struct Sources<'a> {
    catalog: &'a Catalog,
    service: &'a Service,
    reports: &'a Reports,
    waiting: &'a [Waiting],
    scaling: Option<&'a String>,
    judged: Option<&'a str>,
    /// The planner has nothing more to change.
    at_rest: bool,
    now: Timestamp,
}

impl<'a> Sources<'a> {
    /// `outcome` is what the planner makes of the other arguments.
    pub fn new(
        catalog: &'a Catalog,
        service: &'a Service,
        reports: &'a Reports,
        outcome: &'a Outcome,
        now: Timestamp,
    ) -> Self {
        let at_rest = outcome.plan.is_none()
            && outcome.questions.iter().all(|(topic, _)| topic.is_periodic());
        let (waiting, scaling) = (&outcome.waiting, outcome.scaling.as_ref());
        let judged = outcome.judged.as_deref();
        Self { catalog, service, reports, waiting, scaling, judged, at_rest, now }
    }

    pub fn health(&self) -> Health {
        let Self { catalog, service, reports, waiting, now, .. } = *self;
        health::assess(&health::Facts { catalog, service, reports, waiting, now })
    }

    pub fn status(&self) -> ServiceStatus {
        let Self { catalog, service, .. } = *self;
        let primaries = || service.tasks.values().filter(|task| task.is(Role::Primary));
        let count = |state| primaries().filter(|task| self.state(task) == state).count();
        let (running, completed, slots) =
            (count(TaskState::Running), count(TaskState::Completed), service.slots.len());
        let state = match service.rollout.state() {
            _ if service.removal.is_some() => ServiceState::Removing,
            _ if *service.is_suspended => ServiceState::Suspended,
            RolloutState::Deploying => ServiceState::Deploying,
            RolloutState::Updating => ServiceState::Updating,
            RolloutState::RollingBack => ServiceState::RollingBack,
            RolloutState::Paused => ServiceState::Paused,
            _ if service.is_asleep() => ServiceState::Sleeping,
            _ if service.job.running().is_some() => ServiceState::Running,
            _ if service.is_scheduled() && !service.is_stopped() => ServiceState::Scheduled,
            _ if *service.sleep == Sleep::Waking => ServiceState::Waking,
            _ if slots == 0 => ServiceState::Idle,
            _ if completed == slots => ServiceState::Completed,
            _ if running + completed == slots => ServiceState::Running,
            _ => ServiceState::Degraded,
        };
        let mut tasks: Vec<_> = service.tasks.values().map(|task| self.task(task)).collect();
        tasks.sort_by_key(|task| (task.slot, task.created_at));
        let providers = catalog.providers_of(service.id).map(|(it, link)| binding(&it.name, link));
        let consumers = service.bindings.values().map(|link| binding(&link.consumer, link));
        // Rebalancing begins only after a rollout, and other commands do not wait for that.
        let settled = self.at_rest
            && !self.is_missing_slots()
            && (!service.rebalancing || service.rollout.is_active())
            && service.replacements.is_empty()
            && !self.waiting.iter().any(|it| matches!(it, Waiting::Replication(_)))
            && service.tasks.values().all(|task| self.is_settled(task));
        let is_waiting = !settled
            || !service.rollout.is_finished()
            || service.removal.is_some()
            || service.tasks.values().any(|task| self.is_on_drained_node(task))
            || service.job.running().is_some();
        let implied = (is_waiting && self.waiting.is_empty()).then(|| self.implied_wait());
        let waiting = self.waiting.iter().chain(&implied);
        ServiceStatus {
            id: service.id,
            project: service.name.project.clone(),
            name: service.name.name.clone(),
            state,
            revision: service.current_revision(),
            global: service.scale == Scale::Global,
            replicas: match service.scale {
                Scale::Replicas(count) => count,
                Scale::Global => slots as u32,
            },
            healthy: (running + completed) as u32,
            supervisor: SupervisorStatus {
                node: catalog.node_name(service.supervisor.node),
                epoch: service.supervisor.epoch,
            },
            rollout: self.rollout(),
            past_rollouts: service.past_rollouts.iter().cloned().collect(),
            tasks,
            ended_tasks: service.ended.iter().map(|task| self.ended_task(task)).collect(),
            providers: providers.collect(),
            consumers: consumers.collect(),
            waiting_for: waiting.map(|it| text::one_line(&it.to_string())).collect(),
            settled,
            stuck: self.stuck().or_else(|| self.held_rebalancing().filter(|_| settled)),
            stale: false,
            scaling: Since(self.scaling.cloned()),
            is_replacing: Since(self.is_replacing()),
            schedule: Since(self.schedule()),
            replication: Since(self.replication()),
            health: Since(catalog.all_nodes_support(Feature::Health).then(|| self.health())),
        }
    }

    /// What an unsettled service waits for, if the planner has named nothing. There is always an
    /// answer, so no service waits without a reason.
    fn implied_wait(&self) -> Waiting {
        let service = self.service;
        let is_awaited = |task: &&Task| match service.is_scheduled() {
            true => task.end.is_none(),
            false => !self.is_settled(task) || self.is_on_drained_node(task),
        };
        let Some(task) = service.tasks.values().filter(is_awaited).min_by_key(|it| it.slot) else {
            let has_given_up =
                self.is_missing_slots() && self.at_rest && !service.rollout.is_active();
            return if has_given_up { Waiting::FirstStart } else { Waiting::Supervisor };
        };
        let slot = service.slot_name(task.slot);
        let node = task.node.map(|it| self.catalog.node_name(it)).unwrap_or_default();
        match self.state(task) {
            TaskState::Stopping => Waiting::Exit { slot, node },
            TaskState::Lost => Waiting::LostNode { slot, node, has_data: false },
            TaskState::Running if service.settings.must_complete || service.is_scheduled() => {
                Waiting::Completion { slot }
            }
            TaskState::Running if task.is(Role::Candidate) => Waiting::Monitor { slot },
            TaskState::Running if task.main.is_some() && self.is_on_drained_node(task) => {
                Waiting::MainTask { slot, node }
            }
            TaskState::Running | TaskState::Completed => Waiting::Supervisor,
            _ if service.removal.is_some() => Waiting::Supervisor,
            state => Waiting::Health { slot, state },
        }
    }

    fn is_on_drained_node(&self, task: &Task) -> bool {
        let node = task.node.and_then(|it| self.catalog.nodes.get(&it));
        task.end.is_none() && node.is_some_and(|it| it.draining && !it.is_lost())
    }

    /// Why `rebalance` has to wait for a rollout that may take any time.
    fn held_rebalancing(&self) -> Option<String> {
        let is_open_ended = |it: &&Waiting| {
            use Waiting::{Approval, Hold, Judge, Resume, Watch};
            it.is_halt()
                || matches!(
                    it,
                    Resume { .. } | Judge(_) | Hold { .. } | Approval { .. } | Watch { .. }
                )
        };
        let reason = self.waiting.iter().find(is_open_ended)?;
        (self.service.rebalancing && self.service.rollout.is_active()).then(|| {
            format!("the service is rebalanced after its rollout, which waits for {reason}")
        })
    }

    fn state(&self, task: &Task) -> TaskState {
        task_state(self.catalog, self.reports, task)
    }

    fn report(&self, task: &Task) -> Option<&TaskReport> {
        self.reports.fresh(self.catalog.nodes.get(&task.node?)?, task)
    }

    fn replication(&self) -> Option<ReplicationStatus> {
        let replication = self.service.replication.as_ref()?;
        let switchover = replication.switchover.as_ref().map(|it| SwitchoverStatus {
            id: it.id,
            finished: it.outcome.is_some(),
            error: it.outcome.clone().and_then(Result::err),
        });
        Some(ReplicationStatus {
            primary: replication.serving(),
            term: replication.timelines.term(),
            protected: view::replication::survives_a_loss(self.catalog, self.service),
            switchover,
        })
    }

    fn is_primary(&self, task: &Task) -> Option<bool> {
        let serving = self.service.replication.as_ref()?.serving();
        Some(serving == Some(task.slot) && task.is(Role::Primary))
    }

    fn position(&self, task: &Task) -> Option<Position> {
        Some(self.report(task)?.copy.as_ref()?.position)
    }

    fn lag(&self, task: &Task) -> Option<u64> {
        let timelines = &self.service.replication.as_ref()?.timelines;
        let own = self.position(task).filter(|it| timelines.is_current(it.term))?.offset?;
        let mut others = self.service.tasks.values().filter(|it| it.id != task.id);
        let primary = others.find(|it| self.is_primary(it) == Some(true))?;
        Some(self.position(primary)?.offset?.saturating_sub(own))
    }

    fn schedule(&self) -> Option<ScheduleStatus> {
        let (service, schedule) = (self.service, self.service.settings.schedule.as_ref()?);
        let ticks = schedule.ticks(self.catalog.settings.time_zone.as_deref());
        let ticks = ticks.ok().filter(|_| !service.is_stopped());
        let next = ticks.and_then(|it| it.after(self.now.max(service.job.handled_until)));
        Some(ScheduleStatus { cron: schedule.cron.clone(), next, runs: service.job.runs.clone() })
    }

    /// Whether a paused rollout's slots are being replaced. That ends at the first failure, and
    /// does not wait for a lost node.
    fn is_replacing(&self) -> bool {
        let service = self.service;
        let is_paused = service.rollout.phase() == Phase::Paused;
        if !is_paused || !self.catalog.has(Feature::RotationWhileHalted) {
            return false;
        }
        let is_live = |it: &&Task| it.intent != Intent::Stop && self.state(it) != TaskState::Lost;
        let is_starting = |it: &&Task| {
            it.rollout.is_none() && it.node.is_some() && !is_up(service, self.state(it))
        };
        let has_failed =
            |task: &Task| task.end.is_some() || self.report(task).is_some_and(|it| it.failures > 0);
        let mut live = service.tasks.values().filter(is_live);
        live.any(|it| is_starting(&it) || service.replacements.contains_key(&it.slot))
            && !service.tasks.values().filter(is_live).filter(is_starting).any(has_failed)
    }

    /// A failure that an ended rollout has handled does not keep a later command waiting.
    fn is_excused(&self, task: &Task) -> bool {
        !self.service.rollout.is_active() && self.service.rollout.failed.contains(&task.slot)
    }

    fn is_settled(&self, task: &Task) -> bool {
        match self.state(task) {
            state if self.service.is_stopped() => {
                state == TaskState::Completed
                    || state == TaskState::Lost && task.role != Role::Primary
            }
            _ if self.is_excused(task) || self.service.is_scheduled() => true,
            TaskState::Lost => !task.is(Role::Primary) || self.service.scale == Scale::Global,
            _ if task.is(Role::Extra) || task.is(Role::Superseded) => true,
            state => {
                (task.is(Role::Primary) || self.is_before_judge(task)) && is_up(self.service, state)
            }
        }
    }

    /// Whether it runs beside its slot's task until a verdict, which only the rollout waits for.
    fn is_before_judge(&self, task: &Task) -> bool {
        let rollout = &self.service.rollout;
        task.is(Role::Candidate)
            && task.rollout == Some(rollout.id)
            && rollout.is_active()
            && rollout.judgement != Judgement::Passed
            && state::is_judged(self.catalog, self.service)
    }

    /// Whether it has fewer slots than replicas, as its dependencies have not let it start yet.
    fn is_missing_slots(&self) -> bool {
        let Scale::Replicas(count) = self.service.scale else { return false };
        let has_too_few = self.service.slots.len() < count as usize;
        has_too_few && !self.service.is_stopped() && !self.service.is_scheduled()
    }

    fn stuck(&self) -> Option<String> {
        let (service, rollout) = (self.service, &self.service.rollout);
        if service.is_stopped() {
            let is_lost =
                |it: &&Task| self.state(it) == TaskState::Lost && it.role == Role::Primary;
            let slot = service.slot_name(service.tasks.values().find(is_lost)?.slot);
            return Some(format!(
                "{slot} is on a lost node, and stops only once that node is back"
            ));
        }
        let is_handing_over = |it: &Waiting| match it {
            Waiting::Replication(wait) => wait.is_brief(),
            other => *other == Waiting::Policy(Hook::Elect),
        };
        if self.service.is_scheduled() {
            return None;
        }
        if self.at_rest && self.is_missing_slots() && !rollout.is_active() {
            let reason = rollout.reason().unwrap_or_default();
            return Some(format!("the service has never started: {reason}"));
        }
        let is_freeing_room = self.service.tasks.values().any(|task| {
            self.state(task) == TaskState::Stopping
                && self.report(task).is_some_and(|it| it.state != TaskState::Unknown)
        });
        let is_dead_end = |it: &&Waiting| match it {
            Waiting::RoomToRelocate { .. } => {
                !is_freeing_room && !self.waiting.iter().any(is_handing_over)
            }
            Waiting::FailedReplacement { .. }
            | Waiting::JudgedSlot { .. }
            | Waiting::LostData { .. } => true,
            _ => false,
        };
        let primaries = service.tasks.values().filter(|it| {
            it.is(Role::Primary)
                && !self.is_excused(it)
                && !service.replacements.contains_key(&it.slot)
        });
        let mut troubles = primaries.filter_map(|task| {
            let trouble = trouble(self.service, task, self.report(task), self.now)?;
            Some(format!("{} {trouble}", self.service.slot_name(task.slot)))
        });
        troubles.next().or_else(|| {
            let halt = self.waiting.iter().find(is_dead_end).or_else(|| self.awaited_node());
            halt.map(|it| format!("waiting for {it}"))
        })
    }

    /// The wait for a lost node, if a slot stays there and nothing else is left to do.
    fn awaited_node(&self) -> Option<&Waiting> {
        let mut tasks = self.service.tasks.values();
        let is_all_else_done = self.at_rest
            && self.service.scale != Scale::Global
            && self.waiting.iter().all(|it| matches!(it, Waiting::LostNode { .. }))
            && tasks.all(|task| task.reprieve.is_some() || self.is_settled(task));
        self.waiting.first().filter(|_| is_all_else_done)
    }

    fn is_blocked(&self) -> bool {
        let is_lost_data = |it: &Waiting| matches!(it, Waiting::LostData { .. });
        let waits_for_data =
            self.at_rest && !self.waiting.is_empty() && self.waiting.iter().all(is_lost_data);
        let waits_for_node =
            || self.awaited_node().is_some() && self.service.tasks.values().any(Task::stays);
        self.waiting.iter().any(Waiting::is_halt)
            || self.service.rollout.is_active() && (waits_for_data || waits_for_node())
    }

    fn rollout(&self) -> RolloutStatus {
        let (service, rollout) = (self.service, &self.service.rollout);
        let (failed, rolled_back) = (rollout.failed.len() as u32, rollout.is_rollback());
        // A node of the previous version could not read the status otherwise.
        let is_full = self.catalog.has(Feature::RolloutControl)
            || self.catalog.nodes.values().all(|it| it.profile.supports(Feature::RolloutControl));
        let comparison = self.judged.filter(|_| is_full).and_then(Comparison::of);
        let share = view::rollouts::limited_share(self.catalog, service);
        RolloutStatus {
            approvals: Since(rollout.approvals.clone()),
            awaited_approval: Since(
                service.awaited_approval().filter(|_| is_full).map(String::from),
            ),
            comparison: Since(comparison.map(Box::new)),
            target: Since(is_full.then_some(rollout.target)),
            origin: Since(is_full.then(|| rollout.origin())),
            verdict: Since(self.verdict().filter(|_| is_full)),
            share: Since(share.filter(|_| is_full)),
            id: rollout.id,
            state: rollout.state(),
            revision: rollout.submitted,
            started_at: rollout.started_at,
            updated: service.slots.values().filter(|it| **it == rollout.target).count() as u32,
            failed: if rolled_back { rollout.failed_before_rollback() } else { failed },
            failed_in_rollback: if rolled_back { failed } else { 0 },
            total: service.slots.len() as u32,
            reason: rollout.full_reason(),
            incidents: rollout.incidents.iter().cloned().collect(),
            blocked: self.is_blocked(),
            finished: service.rollout.is_finished(),
        }
    }

    fn verdict(&self) -> Option<Verdict> {
        let rollout = &self.service.rollout;
        match rollout.judgement {
            Judgement::Withdrawing { .. } | Judgement::Withdrawn => Some(Verdict::RolledBack),
            Judgement::Passed if rollout.is_promoted => Some(Verdict::Promoted),
            Judgement::Passed => Some(Verdict::Passed),
            _ => state::is_judged(self.catalog, self.service).then_some(Verdict::Waiting),
        }
    }

    fn task(&self, task: &Task) -> TaskStatus {
        let report = self.report(task);
        let (exit, failure) = match (&task.end, report) {
            (Some(end), _) => (end.exit, end.failure.as_ref()),
            (None, Some(report)) => (report.exit, report.last_failure.as_ref()),
            (None, None) => (None, None),
        };
        let role = match task.role {
            Role::Primary => None,
            Role::Candidate => Some("candidate"),
            Role::Superseded => Some("superseded"),
            Role::Extra => Some("extra"),
        };
        TaskStatus {
            project: self.service.name.project.clone(),
            service: self.service.name.name.clone(),
            slot: task.slot,
            id: task.id,
            node: task.node.map(|node| self.catalog.node_name(node)),
            node_id: task.node,
            revision: task.revision,
            state: self.state(task),
            role: role.map(String::from),
            given_up: self.state(task) == TaskState::Lost && !task.is(Role::Primary),
            pid: report.and_then(|report| report.pid),
            restarts: report.map_or(0, |report| report.restarts),
            exit_status: exit.and_then(|exit| exit.status()),
            error: failure.map(|failure| failure.message.clone()),
            progress: report.and_then(|report| report.progress.clone()),
            created_at: task.created_at,
            runs: Since::default(),
            primary: Since(self.is_primary(task)),
            copy: Since(self.position(task).map(|it| it.state)),
            lag_bytes: Since(self.lag(task)),
            cut_requests: task.end.as_ref().map(|it| it.cut_requests).unwrap_or_default(),
        }
    }

    fn ended_task(&self, task: &EndedTask) -> TaskStatus {
        let EndedTask { id, slot, revision, node, created_at, ending } = task.clone();
        let (node, intent, end) = (Some(node), Intent::Stop, Some(ending));
        self.task(&Task { id, slot, revision, node, intent, created_at, end, ..Task::default() })
    }
}

fn binding(other: &ServiceName, binding: &Binding) -> BindingStatus {
    let error = binding.setback.as_ref().map(|setback| setback.error.clone());
    BindingStatus { id: binding.id, service: other.to_string(), state: binding.state, error }
}
