//! Whether the mesh has done all that it must do by itself, and what is left for a person.
//!
//! This follows the manual and looks at what really runs on the hosts. It does not ask the planner,
//! which would only agree with itself.

use std::collections::{BTreeMap, BTreeSet};

use mesh_core::{
    catalog::{Catalog, state, view},
    ids::{NodeId, RevisionNo, TaskId},
    model::{
        BindingState, ContentKind, Intent, Node, Phase, Presence, Reprieve, Role, RunResult, Scale,
        Service, Task,
    },
    policy::Hook,
    time::Timestamp,
};

use super::{
    keepers::RunningTask,
    services::{Behaviour, SECRET_NAME},
    world::World,
};

/// A state that only a person can end, named for the command that ends it.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Help {
    /// Its host was wiped, and has joined as a new node.
    RemoveFormerNode(NodeId),
    /// It was drained.
    Activate(NodeId),
    /// `on-duplicate` kept both tasks.
    StopExtra(TaskId),
    /// The service was suspended.
    Resume(String),
    /// The rollout was paused.
    ResumeRollout(String),
    /// The revision is faulty, or its rollout has failed or was cancelled.
    Deploy(String),
    /// A consumer has gone back to a revision that uses the service; or, with `force`, no healthy
    /// task can run `unbind`.
    Remove { name: String, force: bool },
}

/// An error says what the mesh has yet to do by itself.
type Progress = Result<(), String>;

macro_rules! require {
    ($condition:expr, $($why:tt)+) => {
        if !$condition {
            return Err(format!($($why)+));
        }
    };
}

/// Nothing is needed once the mesh has converged.
pub fn needed_help(world: &World, healed_at: Timestamp) -> Result<BTreeSet<Help>, String> {
    let catalog = &*world.catalog();
    let mut diagnosis = Diagnosis {
        world,
        catalog,
        healed_at,
        hosted: BTreeSet::new(),
        running: BTreeMap::new(),
        needed: BTreeSet::new(),
        blocked: None,
    };
    diagnosis.check_hosts()?;
    catalog.nodes.values().try_for_each(|it| diagnosis.check_node(it))?;
    for service in catalog.services.values() {
        let name = &service.name.name;
        diagnosis.check_service(service).map_err(|why| format!("{name}: {why}"))?;
    }
    match diagnosis.blocked.filter(|_| diagnosis.needed.is_empty()) {
        Some(why) => Err(format!("{why}, but nothing needs a person")),
        None => Ok(diagnosis.needed),
    }
}

struct Diagnosis<'a> {
    world: &'a World,
    catalog: &'a Catalog,
    healed_at: Timestamp,
    /// The nodes that have a host. Any other is the former node of a wiped host.
    hosted: BTreeSet<NodeId>,
    running: BTreeMap<TaskId, (NodeId, RunningTask)>,
    needed: BTreeSet<Help>,
    /// Something that waits for a node or for another service. That must need a person in its turn.
    blocked: Option<String>,
}

impl Diagnosis<'_> {
    fn check_hosts(&mut self) -> Progress {
        require!(self.world.history.is_quiet(), "a command has no answer yet");
        for (number, host) in self.world.hosts.iter().enumerate() {
            let (name, keepers) = (&host.name, host.keepers.lock());
            require!(self.world.has_started(number), "{name} has not started");
            require!(host.replica().unwrap().catalog().index == self.catalog.index, "{name} lags");
            require!(keepers.one_offs.is_empty(), "a one-off task runs on {name}");
            let node = host.node().unwrap();
            self.hosted.insert(node);
            for running in keepers.running_tasks() {
                let (service, task) = (running.assignment.service, running.assignment.task);
                let record = self.catalog.services.get(&service).and_then(|it| it.tasks.get(&task));
                let is_wanted = record.is_some_and(|it| it.intent == Intent::Run);
                require!(is_wanted, "task {task} runs on {name}, and should not");
                let twin = self.running.insert(task, (node, running.clone()));
                require!(twin.is_none(), "task {task} runs on two hosts");
            }
        }
        for host in &self.world.hosts {
            let ended = host.gateway.tasks().into_iter().find(|it| !self.running.contains_key(it));
            require!(ended.is_none(), "{} routes to {ended:?}, which does not run", host.name);
        }
        Ok(())
    }

    fn check_node(&mut self, node: &Node) -> Progress {
        let name = node.name();
        require!(node.removal.is_none(), "node {name} is still being removed");
        if self.hosted.contains(&node.id) {
            require!(node.presence == Presence::Alive && node.has_engine, "{name} is not back");
            self.needed.extend(node.draining.then_some(Help::Activate(node.id)));
        } else {
            require!(node.is_fenced(), "the former {name} is not yet lost and fenced");
            self.needed.insert(Help::RemoveFormerNode(node.id));
        }
        Ok(())
    }

    fn block(&mut self, service: &Service, why: &str) {
        self.blocked = Some(format!("{} waits for {why}", service.name));
    }

    fn need(&mut self, service: &Service, help: fn(String) -> Help) {
        // A service that is being removed takes no other command.
        if service.removal.is_none() {
            self.needed.insert(help(service.name.name.clone()));
        }
    }

    fn is_on_former_node(&self, task: &Task) -> bool {
        task.node.is_some_and(|it| !self.hosted.contains(&it))
    }

    fn check_service(&mut self, service: &Service) -> Progress {
        require!(service.one_offs.is_empty(), "a one-off task is still recorded");
        self.check_bindings(service)?;
        if service.removal.is_some() && service.bindings.is_empty() {
            return self.check_removal(service);
        }
        self.check_rollout(service)?;
        if *service.is_suspended {
            self.need(service, Help::Resume);
        }
        // A service that is taken back stops only after its consumers.
        if *service.is_suspended || service.rollout.runs_nothing() && !service.rollout.is_gated() {
            let left = service.tasks.values().find(|it| !self.is_on_former_node(it));
            require!(left.is_none(), "it is to run nothing, and has {left:?}");
            return Ok(());
        }
        if service.is_scheduled() {
            return self.check_schedule(service);
        }
        self.check_slots(service)?;
        for task in service.tasks.values() {
            self.check_task(service, task).map_err(|why| format!("{why}: {task:?}"))?;
        }
        Ok(())
    }

    fn check_bindings(&mut self, service: &Service) -> Progress {
        let name = service.name.name.clone();
        let can_run_commands = service.tasks.values().any(|it| {
            let is_healthy = is_good(service, it.revision) && self.running.contains_key(&it.id);
            it.is(Role::Primary) && is_healthy && !self.is_on_former_node(it)
        });
        for (id, binding) in &service.bindings {
            let consumer = self.catalog.services.get(id);
            if matches!(binding.state, BindingState::Binding | BindingState::Unbinding) {
                require!(!can_run_commands, "a command for {} has not run", binding.consumer);
                self.block(service, "a healthy task to run `bind` or `unbind` in");
                match service.removal {
                    Some(_) => {
                        _ = self.needed.insert(Help::Remove { name: name.clone(), force: true })
                    }
                    None if service.scale == Scale::Replicas(0) => self.need(service, Help::Deploy),
                    None => {}
                }
            } else {
                let is_in_use = consumer.is_some_and(|it| {
                    it.removal.is_none() || !it.tasks.is_empty() || !it.bindings.is_empty()
                });
                require!(is_in_use, "{} has not been unbound", binding.consumer);
            }
        }
        if service.removal.is_some() && !service.bindings.is_empty() {
            self.block(service, "its consumers");
            if state::dependents(self.catalog, service).next().is_some() {
                self.needed.insert(Help::Remove { name, force: false });
            }
        }
        Ok(())
    }

    /// Of a service that has no consumers left.
    fn check_removal(&mut self, service: &Service) -> Progress {
        let left = service.tasks.values().find(|it| !self.is_on_former_node(it));
        require!(left.is_none(), "it is being removed, and has {left:?}");
        let is_bound = self.catalog.providers_of(service.id).next().is_some();
        require!(is_bound || !service.tasks.is_empty(), "its record is still there");
        self.block(service, "a lost node or a provider, to be removed");
        Ok(())
    }

    fn check_rollout(&mut self, service: &Service) -> Progress {
        let rollout = &service.rollout;
        let is_plain = is_good(service, rollout.target) && service.settings.policies.is_empty();
        match rollout.phase() {
            Phase::Running => return self.check_rollout_is_blocked(service),
            Phase::Paused if is_plain => self.need(service, Help::ResumeRollout),
            Phase::Completed
                if is_good(service, rollout.target)
                    && rollout.failed.is_empty()
                    && !rollout.runs_nothing() =>
            {
                let is_reached = |(slot, revision): (&u32, &RevisionNo)| {
                    let home = service.homes.get(slot);
                    *revision == rollout.target || home.is_some_and(|it| !self.hosted.contains(it))
                };
                // A run under way keeps its revision.
                let is_done = service.is_scheduled() || service.slots.iter().all(is_reached);
                require!(is_done, "its rollout has completed with a slot on another revision");
            }
            _ => self.need(service, Help::Deploy),
        }
        Ok(())
    }

    fn check_rollout_is_blocked(&mut self, service: &Service) -> Progress {
        let rollout = &service.rollout;
        // Consumers go back before their providers, and go forward after them.
        let goes_first = |other: &Service| match rollout.goes_back() {
            true => other.id != service.id && other.rollout.goes_back(),
            false => service.needs.contains_key(&other.id),
        };
        let mut others = self.catalog.services.values();
        if rollout.is_gated() && others.any(|it| goes_first(it) && it.rollout.is_active()) {
            self.block(service, "another service's rollout");
        } else if view::rollouts::has_interrupted_update(service) {
            self.block(service, "slots to try its update on");
            if service.scale == Scale::Replicas(0) {
                // A sidecar has as many replicas as its main service.
                let main = state::main_service(self.catalog, service, service.target());
                self.need(main.unwrap_or(service), Help::Deploy);
            }
        } else {
            let is_stranded = |it: &Task| it.is(Role::Primary) && self.is_on_former_node(it);
            let has_lost_home = service.homes.values().any(|it| !self.hosted.contains(it));
            let is_blocked = service.scale != Scale::Global
                && (has_lost_home || service.tasks.values().any(is_stranded));
            require!(is_blocked, "its rollout is still running");
            self.block(service, "a lost node");
        }
        Ok(())
    }

    fn check_schedule(&self, service: &Service) -> Progress {
        if has_never_started(service) || service.rollout.runs_nothing() {
            return Ok(());
        }
        let can_run = self.catalog.nodes.values().any(|it| it.is_available())
            && service.scale != Scale::Replicas(0);
        let mut runs = service.job.runs.iter().filter(|it| it.started_at >= self.healed_at);
        let has_run = runs.any(|run| {
            let is_kept = service.revisions.contains_key(&run.revision);
            let must_succeed = can_run && is_kept && is_good(service, run.revision);
            run.result == RunResult::Succeeded || run.ended_at.is_some() && !must_succeed
        });
        require!(has_run, "no run has ended as it should: {:?}", service.job.runs.last());
        Ok(())
    }

    fn check_slots(&self, service: &Service) -> Progress {
        if has_never_started(service) || service.rollout.runs_nothing() {
            return Ok(());
        }
        for slot in service.slots.keys() {
            let is_filled =
                service.tasks.values().any(|it| it.slot == *slot && it.is(Role::Primary));
            require!(is_filled, "slot {slot} has no task");
        }
        if let Some(main) = state::main_service(self.catalog, service, service.target()) {
            require!(service.scale == main.scale, "it has not followed its main service's scale");
        }
        match service.scale {
            Scale::Replicas(count) => {
                require!(service.slots.len() == count as usize, "it does not have {count} slots");
            }
            Scale::Global => {
                for node in self.catalog.nodes.values().filter(|it| !it.is_lost()) {
                    let has_task = service.tasks.values().any(|it| it.node == Some(node.id));
                    let is_right = has_task != node.draining || !has_task && self.is_full(node);
                    require!(is_right, "it has the wrong number of tasks on {}", node.name());
                }
            }
        }
        Ok(())
    }

    fn check_task(&mut self, service: &Service, task: &Task) -> Progress {
        let template = service.template(task.revision);
        if self.is_on_former_node(task) {
            let stays = task.reprieve == Some(Reprieve::Stay)
                || template.has_local_state()
                || service.scale == Scale::Global;
            require!(stays || !task.is(Role::Primary), "a lost task has not been rescheduled");
            return Ok(());
        }
        require!(task.intent != Intent::Stop, "a task has not stopped");
        let Some(node) = task.node.map(|it| &self.catalog.nodes[&it]) else {
            require!(!self.fits_somewhere(service, task), "a task has not been placed");
            self.block(service, "a node to place a task on");
            if template.sidecar().is_some()
                && state::main_service(self.catalog, service, template).is_none()
            {
                self.needed.insert(Help::Deploy("worker".into()));
            }
            return Ok(());
        };
        if let Some(main) = *task.main {
            let main = state::main_service(self.catalog, service, template)
                .and_then(|it| it.tasks.get(&main));
            let is_beside = main.is_some_and(|it| (it.node, it.slot) == (task.node, task.slot));
            require!(is_beside, "a sidecar is not beside its main task");
        }
        if task.is(Role::Extra) {
            self.needed.insert(Help::StopExtra(task.id));
        }
        if !is_good(service, task.revision) {
            // Its rollout has failed, or it is a revision that the service went back to.
            self.need(service, Help::Deploy);
            return Ok(());
        }
        match task.role {
            Role::Primary => return self.check_primary(service, task, node),
            Role::Candidate => {
                let rollout = &service.rollout;
                let is_judged = service.settings.policies.contains_key(&Hook::Judge);
                let may_wait = match task.rollout {
                    Some(_) => {
                        // A pause keeps the old tasks in their slots.
                        rollout.failed.contains(&task.slot)
                            || rollout.phase() == Phase::Paused
                            || rollout.is_active() && is_judged
                    }
                    // A sidecar takes over when its main task does.
                    None => task.main.is_some(),
                };
                require!(may_wait, "a new task has not taken over its slot");
            }
            Role::Superseded => {
                let is_replaced = service.tasks.values().any(|it| {
                    let is_up = is_good(service, it.revision) && self.running.contains_key(&it.id);
                    it.slot == task.slot && it.is(Role::Primary) && is_up
                });
                require!(!is_replaced, "a duplicate has not been settled");
            }
            Role::Extra => {}
        }
        self.block(service, "a slot to have one task");
        Ok(())
    }

    /// Of a good revision, on a node that has a host.
    fn check_primary(&self, service: &Service, task: &Task, node: &Node) -> Progress {
        let running = self.running.get(&task.id).filter(|(host, _)| *host == node.id);
        let (_, running) = running.ok_or("a task does not run")?;
        let is_alone = service.tasks.values().filter(|it| it.slot == task.slot).count() == 1;
        let must_leave = node.draining && is_alone && task.main.is_none();
        require!(!(must_leave && self.fits_somewhere(service, task)), "a drain has not finished");

        let rollout = &service.rollout;
        let is_rolled_out = rollout.phase() == Phase::Completed && task.revision == rollout.target;
        if is_rolled_out && service.name.name == "web" {
            let host = self.world.hosts.iter().find(|it| !it.gateway.tasks().contains(&task.id));
            require!(host.is_none(), "{} does not route to a task", host.unwrap().name);
        }
        // A rotation reaches the slots of a halted rollout too, one at a time while they work.
        let is_plain = service.settings.policies.is_empty()
            && service
                .tasks
                .values()
                .all(|it| is_good(service, it.revision) && self.running.contains_key(&it.id))
            && service.replacements.values().all(|it| is_good(service, *it));
        let is_due = service.replacements.contains_key(&task.slot);
        require!(!(is_plain && is_due), "a task has not been given the new secret");
        if is_rolled_out && !self.world.promises.features.may_have_old_secret(service.id) {
            let current = &self.catalog.contents[&(ContentKind::Secret, SECRET_NAME.into())].bytes;
            let is_current = running.secret.as_ref().is_none_or(|it| **it == **current);
            require!(is_current, "a task has an old secret");
        }
        Ok(())
    }

    fn is_full(&self, node: &Node) -> bool {
        let reserved = self.catalog.ledger().totals().get(&node.id).map(|it| it.reserved.millicpus);
        reserved >= Some(node.profile.capacity.millicpus)
    }

    fn fits_somewhere(&self, service: &Service, task: &Task) -> bool {
        let template = service.template(task.revision);
        let home = service.homes.get(&task.slot).copied();
        let only_node = if template.sidecar().is_some() {
            let main = state::main_service(self.catalog, service, template);
            let mut tasks = main.into_iter().flat_map(|it| it.tasks.values());
            let is_main = |it: &&Task| {
                it.slot == task.slot && it.is(Role::Primary) && it.intent == Intent::Run
            };
            let Some(main) = tasks.find(is_main) else { return false };
            main.node
        } else if template.has_local_state() {
            home.or(state::home_of(self.catalog, "data").ok())
        } else {
            home.filter(|_| service.scale == Scale::Global)
        };
        self.catalog.nodes.values().any(|node| {
            let has_task = service.tasks.values().any(|it| it.node == Some(node.id));
            node.is_available()
                && only_node.is_none_or(|it| it == node.id)
                && template.placement.constraints.iter().all(|it| it.admits(node))
                && (template.placement.max_per_node.is_none() || !has_task)
                && (template.reservations.millicpus == 0 || !self.is_full(node))
        })
    }
}

fn is_good(service: &Service, revision: RevisionNo) -> bool {
    Behaviour::of(service.template(revision)) == Behaviour::Good
}

/// Its first deployment has not got past its dependencies.
fn has_never_started(service: &Service) -> bool {
    let rollout = &service.rollout;
    rollout.is_gated() && !rollout.goes_back() && service.newest_stable(None).is_none()
}
