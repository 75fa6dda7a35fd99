//! One service's supervisor: a thin shell around the planner.
//!
//! An event only wakes it. It then plans from the current catalog and reports, and carries out the
//! outcome: it asks policies, runs commands and commits the plan.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use actix::{
    Actor, ActorContext, ActorFutureExt, ActorStreamExt, AsyncContext, Context, Handler, Message,
    SpawnHandle, WrapFuture, WrapStream,
};
use mesh_core::{
    catalog::{Catalog, Command, HealthCommand, Plan, Rejection, Subject},
    codec::Feature,
    health::Alarm,
    ids::{Index, ServiceId},
    model::{AlertKind, Scale, Service},
    policy::{Hook, Question, Topic},
    status::ServiceStatus,
};
use mesh_os::clock;
use mesh_planner::{Answers, AttemptId, BindingCommand, Input, Outcome, Premise, Sources, Waiting};
use mesh_wire::peer;
use tokio::time::timeout;

use super::{Dependencies, Inbox, idleness, requests, signals};
use crate::catalog::WriteError;

/// How long a plan is held back so that the policies' answers can go into the same write.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(100);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// In case a wake-up is lost, or the wall clock jumps.
const LONGEST_SLEEP: Duration = Duration::from_secs(30);

pub struct Supervisor {
    service: ServiceId,
    epoch: u64,
    dependencies: Dependencies,
    inbox: Arc<Inbox>,
    /// The service's version when it was last read.
    version: Index,
    answers: Answers,
    /// The unanswered questions, by hook, so that a slow policy delays no other hook.
    asking: BTreeMap<Hook, Box<Asking>>,
    running: BTreeSet<AttemptId>,
    results: BTreeMap<AttemptId, Result<String, String>>,
    committing: bool,
    gathering: bool,
    asking_idleness: bool,
    watching_requests: bool,
    alarm: Alarm,
    recording_problems: bool,
    timer: Option<SpawnHandle>,
    /// The outcome behind the last status, with its catalog index. Planning again drops it.
    inspected: Option<(Index, Outcome)>,
}

struct Asking {
    since: Instant,
    /// The first question's premise.
    premise: Premise,
    future: SpawnHandle,
}

impl Supervisor {
    pub fn new(service: &Service, dependencies: Dependencies, inbox: Arc<Inbox>) -> Self {
        Self {
            service: service.id,
            epoch: service.supervisor.epoch,
            dependencies,
            inbox,
            version: service.version,
            answers: Answers::default(),
            asking: BTreeMap::new(),
            running: BTreeSet::new(),
            results: BTreeMap::new(),
            committing: false,
            gathering: false,
            asking_idleness: false,
            watching_requests: false,
            alarm: Alarm::default(),
            recording_problems: false,
            timer: None,
            inspected: None,
        }
    }

    /// The catalog and the service's record, or `None` if a newer supervisor has taken over.
    fn state(&mut self) -> Option<(Arc<Catalog>, Arc<Service>)> {
        let catalog = self.dependencies.replica.catalog();
        let service = catalog.services.get(&self.service).cloned();
        let service = service.filter(|it| it.supervisor.epoch == self.epoch)?;
        self.answers.drop_outdated(&catalog, &service);
        let has_changed = std::mem::replace(&mut self.version, service.version) != service.version;
        if has_changed && !self.results.is_empty() {
            let current: BTreeSet<_> = service.bindings.values().map(AttemptId::of).collect();
            self.results.retain(|id, _| current.contains(id));
        }
        Some((catalog, service))
    }

    fn plan(&self, catalog: &Catalog, service: &Service) -> Outcome {
        let (reports, now) = (&self.inbox.reports.lock(), clock::wall());
        let (decisions, results) = (self.answers.decisions(), &self.results);
        mesh_planner::plan(&Input { catalog, service, reports, decisions, results, now })
    }

    fn act(&mut self, context: &mut Context<Self>) {
        self.inbox.is_woken.store(false, Ordering::Release);
        self.inspected = None;
        let Some((catalog, service)) = self.state() else { return context.stop() };
        if catalog.needs_signals(&service) && !std::mem::replace(&mut self.gathering, true) {
            let gathering =
                signals::gather(self.service, self.dependencies.clone(), self.inbox.clone());
            context.spawn(gathering.into_actor(self).map(|(), this, context| {
                this.gathering = false;
                this.act(context);
            }));
        }
        self.inbox.reports.lock().note_failures(&catalog, &service, clock::wall());
        if self.committing {
            return;
        }
        let outcome = self.plan(&catalog, &service);
        self.watch_requests(&catalog, context);
        self.review_health(&catalog, &service, &outcome, context);
        let Outcome { plan, questions, answered, commands, waiting, wants_idleness, .. } = outcome;
        let wake_at = outcome.wake_at.into_iter().chain(self.alarm.wake_at).min();
        if wants_idleness {
            self.ask_idleness(context);
        }
        let is_global = service.scale == Scale::Global;
        self.inbox.follows_everything.store(
            is_global || waiting.iter().any(Waiting::depends_on_any_service),
            Ordering::Release,
        );
        let mut sleep =
            wake_at.map_or(LONGEST_SLEEP, |at| at.since(clock::wall()).min(LONGEST_SLEEP));

        commands.into_iter().for_each(|command| self.run_command(command, context));
        let hold_for = self.ask(&catalog, &service, questions, context);
        match (plan, hold_for) {
            (Some(_), Some(left)) => sleep = sleep.min(left),
            (Some(plan), None) => self.commit(plan, answered, context),
            (None, _) => {}
        }
        self.timer.take().map(|timer| context.cancel_future(timer));
        self.timer = Some(context.notify_later(Wake, sleep));
        if !self.committing {
            self.inbox.changed.send_replace(());
        }
    }

    /// Sends the new questions. Returns how long a plan may wait for their answers.
    fn ask(
        &mut self,
        catalog: &Arc<Catalog>,
        service: &Arc<Service>,
        questions: Vec<(Topic, Question)>,
        context: &mut Context<Self>,
    ) -> Option<Duration> {
        // A question may be stuck on a module that no node has. Choosing another policy frees it.
        let outdated =
            self.asking.extract_if(.., |_, it| !it.premise.has_same_policies(catalog, service));
        outdated.for_each(|(_, it)| _ = context.cancel_future(it.future));
        let mut by_hook = BTreeMap::<Hook, Vec<_>>::new();
        for (topic, question) in questions {
            by_hook.entry(question.hook()).or_default().push((topic, question));
        }
        let mut hold_for = None;
        for (hook, questions) in by_hook {
            let is_awaited = !questions[0].0.is_periodic();
            if !self.asking.contains_key(&hook) {
                let asking =
                    self.ask_hook(catalog.clone(), service.clone(), hook, questions, context);
                self.asking.insert(hook, asking.into());
            }
            let left = ANSWER_TIMEOUT.checked_sub(self.asking[&hook].since.elapsed());
            hold_for = hold_for.max(left.filter(|left| is_awaited && !left.is_zero()));
        }
        hold_for
    }

    fn ask_hook(
        &self,
        catalog: Arc<Catalog>,
        service: Arc<Service>,
        hook: Hook,
        questions: Vec<(Topic, Question)>,
        context: &mut Context<Self>,
    ) -> Asking {
        let premise = Premise::of(questions[0].0, &catalog, &service);
        let questions = questions
            .into_iter()
            .map(|(topic, question)| ((topic, Premise::of(topic, &catalog, &service)), question));
        let questions = questions.collect();
        let decisions = self.dependencies.policies.clone().decide_all(catalog, service, questions);
        let each = decisions.into_actor(self).map(|((topic, premise), decision), this, context| {
            this.answers.insert(topic, premise, decision);
            // Answers that come close together go into one plan.
            if !this.inbox.is_woken.swap(true, Ordering::AcqRel) {
                context.notify_later(Wake, ANSWER_TIMEOUT);
            }
        });
        let future = context.spawn(each.finish().map(move |(), this, context| {
            this.asking.remove(&hook);
            this.act(context);
        }));
        Asking { since: Instant::now(), premise, future }
    }

    fn watch_requests(&mut self, catalog: &Catalog, context: &mut Context<Self>) {
        let recorded = catalog.problems.of(&Subject::Service(self.service));
        let is_inherited = recorded.contains_key(&AlertKind::RequestsFailing)
            && self.inbox.reports.lock().requests.is_none();
        let is_due = is_inherited || self.inbox.is_suspected.load(Ordering::Acquire);
        if is_due && !std::mem::replace(&mut self.watching_requests, true) {
            let watching =
                requests::watch(self.service, self.dependencies.clone(), self.inbox.clone());
            context.spawn(watching.into_actor(self).map(|(), this, context| {
                this.watching_requests = false;
                this.act(context);
            }));
        }
    }

    /// Records the problems that have lasted, which raises and ends their alerts.
    fn review_health(
        &mut self,
        catalog: &Catalog,
        service: &Service,
        outcome: &Outcome,
        context: &mut Context<Self>,
    ) {
        if self.recording_problems || !catalog.has(Feature::Health) {
            return;
        }
        let (now, recorded) = (clock::wall(), catalog.problems.of(&Subject::Service(service.id)));
        let health =
            Sources::new(catalog, service, &self.inbox.reports.lock(), outcome, now).health();
        let Some(problems) = self.alarm.review(&health.problems, recorded, now) else { return };
        let command = HealthCommand::OfService { service: service.id, epoch: self.epoch, problems };
        let replica = self.dependencies.replica.clone();
        let recording = async move {
            if replica.write_and_reach(Command::Health(command)).await.is_err() {
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        };
        self.recording_problems = true;
        context.spawn(recording.into_actor(self).map(|(), this, context| {
            this.recording_problems = false;
            this.act(context);
        }));
    }

    fn ask_idleness(&mut self, context: &mut Context<Self>) {
        if std::mem::replace(&mut self.asking_idleness, true) {
            return;
        }
        let gathering = idleness::gather(self.service, self.dependencies.clone());
        context.spawn(gathering.into_actor(self).map(|idleness, this, context| {
            this.inbox.reports.lock().idleness = Some(idleness);
            this.asking_idleness = false;
            this.act(context);
        }));
    }

    fn run_command(&mut self, command: BindingCommand, context: &mut Context<Self>) {
        let BindingCommand { id, node, task, command, environment, timeout } = command;
        if self.running.len() >= mesh_planner::COMMANDS_AT_ONCE || !self.running.insert(id) {
            return;
        }
        let (net, replica) = (self.dependencies.net.clone(), self.dependencies.replica.clone());
        let running = async move {
            let mut catalogs = replica.subscribe();
            let call = peer::Execute { task, command, environment, timeout };
            let reply = net.call(node, call, timeout.saturating_add(Duration::from_secs(5)));
            let lost =
                catalogs.wait_for(|it| it.catalog.nodes.get(&node).is_none_or(|it| it.is_lost()));
            let unreachable = |error| Err(format!("cannot reach the task's node: {error:#}"));
            tokio::select! {
                reply = reply => reply.unwrap_or_else(unreachable),
                _ = lost => Err("the task's node was lost".into()),
            }
        };
        context.spawn(running.into_actor(self).map(move |result, this, context| {
            this.running.remove(&id);
            this.results.insert(id, result);
            this.act(context);
        }));
    }

    fn commit(&mut self, plan: Plan, answered: Vec<Topic>, context: &mut Context<Self>) {
        self.committing = true;
        let (replica, service, version) =
            (self.dependencies.replica.clone(), plan.service, plan.version);
        let committing = async move {
            let mut catalogs = replica.subscribe();
            let written = replica.write(Command::Plan(Box::new(plan))).await;
            match &written {
                Ok(receipt) => drop(replica.reach(receipt.index).await),
                // Give the conflicting change time to reach this node's replica.
                Err(WriteError::Rejected(Rejection::Outdated(_))) => {
                    _ = timeout(RETRY_PAUSE, catalogs.changed()).await
                }
                // The same plan would be refused again, so wait until the service changes.
                Err(WriteError::Rejected(
                    Rejection::Invalid(fault) | Rejection::Refused(fault),
                )) => {
                    tracing::error!("the catalog refused a plan: {fault}");
                    let changed = catalogs.wait_for(|it| {
                        it.catalog.services.get(&service).is_none_or(|it| it.version != version)
                    });
                    _ = timeout(LONGEST_SLEEP, changed).await;
                }
                Err(_) => tokio::time::sleep(RETRY_PAUSE).await,
            }
            matches!(written, Ok(_) | Err(WriteError::Unknown(_)))
        };
        context.spawn(committing.into_actor(self).map(move |may_have_applied, this, context| {
            if may_have_applied {
                this.answers.remove(&answered);
            }
            this.committing = false;
            this.act(context);
        }));
    }
}

impl Actor for Supervisor {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        self.act(context);
    }

    fn stopped(&mut self, _: &mut Context<Self>) {
        self.inbox.changed.send_replace(());
    }
}

pub struct Wake;

impl Message for Wake {
    type Result = ();
}

impl Handler<Wake> for Supervisor {
    type Result = ();

    fn handle(&mut self, _: Wake, context: &mut Context<Self>) {
        self.act(context);
    }
}

pub struct Inspect;

impl Message for Inspect {
    type Result = Option<ServiceStatus>;
}

impl Handler<Inspect> for Supervisor {
    type Result = Option<ServiceStatus>;

    fn handle(&mut self, _: Inspect, _: &mut Context<Self>) -> Option<ServiceStatus> {
        let (catalog, service) = self.state()?;
        let now = clock::wall();
        let is_current = |(index, outcome): &(Index, Outcome)| {
            *index == catalog.index
                && !self.inbox.is_woken.load(Ordering::Acquire)
                && outcome.wake_at.is_none_or(|at| now < at)
        };
        let kept = self.inspected.take().filter(is_current);
        let inspected = kept.unwrap_or_else(|| (catalog.index, self.plan(&catalog, &service)));
        let (_, outcome) = self.inspected.insert(inspected);
        Some(Sources::new(&catalog, &service, &self.inbox.reports.lock(), outcome, now).status())
    }
}
