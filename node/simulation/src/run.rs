//! Deploying a project, and taking it through a scenario's steps.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result, ensure};
use mesh_core::{
    catalog::{
        Authority, Effect, FactKey, MeshPolicy, PolicyCommand, Setting,
        view::cascade::{Cascade, Outcome},
    },
    catalog::{
        Catalog, Command, NodeCommand, PolicyModule, Proposal, ServiceCommand, Submission, check,
        view,
    },
    codec,
    codec::Since,
    ids::{Digest, MeshId, NodeId, RequestId, ServiceName},
    membership::fencing_delay,
    model::{ContentKind, MountSource, Profile, Resources, RolloutState, Service, ServiceSpec},
    policy::{Action, Hook},
    text,
};
use mesh_policy_host::{Failures, Modules, decide};
use serde::Serialize;

use crate::{
    scenario::{Expectation, Release, Scenario, Step},
    world::{ACTOR, Line, World},
};

const DENIED: &str = "denied";
const FAILURE_TIMEOUT: Duration = Duration::from_secs(5);
/// The wait for a command ends after this many moments with no change: five minutes for a judge.
const QUIET_MOMENTS: u32 = 3000;
const MAX_MOMENTS: u32 = 200_000;

pub struct Setup {
    pub services: Vec<ServiceSpec>,
    /// The service that the steps apply to, unless the scenario names one.
    pub service: Option<String>,
    /// As after `policy add`.
    pub policies: BTreeMap<String, PolicyModule>,
    /// As after `policy default` with `--add`.
    pub defaults: Vec<(Hook, MeshPolicy)>,
}

impl Setup {
    pub fn suits(&self, scenario: &Scenario) -> bool {
        let has_routes =
            scenario.steps.iter().any(|(_, it)| matches!(it, Step::Load { paths: Some(_), .. }));
        (scenario.standby_age.is_none() || self.services.iter().any(has_standby))
            && (!has_routes || self.services.iter().any(|it| self.is_judged(it)))
    }

    fn set_defaults(&self, are_required: bool) -> impl Iterator<Item = Command> {
        let defaults =
            self.defaults.iter().filter(move |(_, it)| it.is_required == are_required).cloned();
        defaults.map(|(hook, policy)| {
            Command::Policy(PolicyCommand::SetDefault { hook, policy, keeps_others: true })
        })
    }

    fn is_judged(&self, spec: &ServiceSpec) -> bool {
        spec.settings.choices().any(|(hook, _)| *hook == Hook::Judge)
            || self.defaults.iter().any(|it| it.0 == Hook::Judge)
    }
}

fn has_standby(spec: &ServiceSpec) -> bool {
    !spec.settings.standbys.is_empty()
}

#[derive(Serialize)]
pub struct Report {
    pub scenario: String,
    pub service: String,
    /// The state of the last command's rollout, `denied` or `waiting`. With no command, it is the
    /// service's state.
    pub outcome: String,
    pub healthy: u32,
    pub replicas: u32,
    pub failed_requests: u64,
    pub timeline: Vec<Line>,
    /// The expectations that were not met.
    pub unmet: Vec<String>,
}

struct Run<'a, M> {
    world: World<'a, M>,
    specs: Vec<ServiceSpec>,
    subject: ServiceName,
    outcome: Option<String>,
    /// The timeline's length at the last expectation.
    checked: usize,
}

pub async fn run(setup: &Setup, scenario: &Scenario, modules: &impl Modules) -> Result<Report> {
    let specs = Vec::from_iter(setup.services.iter().map(|it| runnable(it.clone(), scenario)));
    let named = scenario.service.as_ref().or(setup.service.as_ref());
    let subject = subject(&specs, named, scenario.standby_age.is_some())?;
    ensure!(setup.suits(scenario), "no volume in the files has `x-mesh.standby`");
    let mut world = World::new(found(setup, scenario)?, modules, scenario.start);
    world.standby_age = scenario.standby_age;

    let mut run = Run { world, specs: specs.clone(), subject, outcome: None, checked: 0 };
    run.command(Command::Deploy { services: specs, prune: None }).await?;
    let is_deployed = run.outcome.take_if(|it| it == RolloutState::Completed.word()).is_some();
    // Otherwise a required `approval` would keep every step from running.
    for command in setup.set_defaults(true) {
        run.world.commit(command)?;
    }
    // A test of `admit` may expect a denial. Any other failure would be blamed on the steps.
    let failure = run.outcome.iter().filter(|it| *it != DENIED);
    let mut unmet = Vec::from_iter(failure.map(|outcome| {
        format!("{}: no step ran, because the first deploy ended {outcome:?}", scenario.name)
    }));
    for (at, step) in &scenario.steps {
        match step {
            Step::Expect(expectation) => {
                unmet.extend(run.check(expectation).into_iter().map(|why| format!("{at}: {why}")))
            }
            _ if is_deployed => run.take(step).await.with_context(|| at.to_string())?,
            _ => {}
        }
    }
    let (outcome, healthy, replicas) = run.state();
    let World { timeline, load, .. } = run.world;
    let (scenario, service) = (scenario.name.clone(), run.subject.name);
    let failed_requests = load.failed;
    Ok(Report { scenario, service, outcome, healthy, replicas, failed_requests, timeline, unmet })
}

/// Whether the rollout waits for something that may take a later step, such as a fact.
fn is_held_indefinitely(service: &Service) -> bool {
    let holds = service
        .decisions_on(Hook::Pace)
        .take_while(|it| it.policy == "rules" && it.answer.action == Action::Hold);
    let is_held = service.rollout.is_active() && service.rollout.steps.hold_until.is_some();
    service.awaited_approval().is_some() || is_held && holds.count() > 1
}

/// Drops the requirements that only real hosts could meet.
fn runnable(mut spec: ServiceSpec, scenario: &Scenario) -> ServiceSpec {
    spec.template.placement.constraints.retain(|_| !scenario.nodes.is_empty());
    for mount in &mut spec.template.mounts {
        if let MountSource::Volume(volume) = &mut mount.source {
            volume.external = false;
        }
    }
    spec
}

/// By default, the first service with the most policies, preferring one that is not a job.
fn subject(
    specs: &[ServiceSpec],
    named: Option<&String>,
    needs_standby: bool,
) -> Result<ServiceName> {
    let rank = |it: &&ServiceSpec| {
        (
            needs_standby && has_standby(it),
            it.settings.choices().count(),
            !it.settings.must_complete,
        )
    };
    let chosen = match named {
        Some(name) => specs.iter().find(|it| it.name.name == *name),
        None => specs.iter().rev().max_by_key(rank),
    };
    let names = text::list(specs.iter().map(|it| &it.name.name));
    Ok(chosen.context(format!("no such service; the files define {names}"))?.name.clone())
}

fn found(setup: &Setup, scenario: &Scenario) -> Result<Catalog> {
    let usual = (1..=3).map(|number| (format!("node-{number}"), BTreeMap::new())).collect();
    let nodes = if scenario.nodes.is_empty() { &usual } else { &scenario.nodes };
    let mut profiles =
        (1..).zip(nodes).map(|(number, (name, labels))| profile(number, name, labels));
    let founder = profiles.next().context("the scenario has no nodes")?;
    let mut catalog = Catalog::found(MeshId(1), "", founder, scenario.start);
    let joins = profiles.map(|profile| {
        Command::Node(profile.id(), NodeCommand::Admit { profile, token: Digest::of(b"") })
    });
    let policies = setup.policies.clone().into_iter();
    let policies = policies.map(|(name, module)| Command::AddPolicy { name, module });
    let defaults = setup.set_defaults(false);
    let zone = scenario.time_zone.clone().map(|it| Command::Set(Setting::TimeZone(it)));
    let files =
        setup.services.iter().flat_map(|it| &it.template.files).filter_map(|it| it.stored.clone());
    let contents = files.map(|(kind, name)| Command::SetContent { kind, name, bytes: Vec::new() });
    for command in joins.chain(policies).chain(defaults).chain(zone).chain(contents) {
        let proposal = Proposal::new(RequestId(catalog.index), scenario.start, command);
        catalog = check::check(&catalog, &proposal)?.after;
    }
    Ok(catalog)
}

fn profile(number: u32, name: &str, labels: &BTreeMap<String, String>) -> Profile {
    Profile {
        key: number.to_be_bytes().into(),
        name: name.into(),
        address: (std::net::Ipv4Addr::from(0xc612_0000 + number), 7421).into(),
        generation: 1,
        version: "simulated".into(),
        max_format: codec::FORMAT,
        os: "linux".into(),
        arch: "x86_64".into(),
        has_engine: true,
        underlay: None,
        capacity: Resources { millicpus: 16_000, memory: 64 << 30 },
        labels: labels.clone(),
        failure_timeout: FAILURE_TIMEOUT,
    }
}

impl<M: Modules> Run<'_, M> {
    fn service(&self) -> Result<&Service> {
        Ok(self.world.catalog.service_named(&self.subject).context("the service was removed")?)
    }

    async fn take(&mut self, step: &Step) -> Result<()> {
        let id = self.service()?.id;
        match step {
            Step::Deploy(release) => self.deploy(release).await,
            Step::Undo => {
                self.command(Command::Service(id, ServiceCommand::Undo { to: None })).await
            }
            Step::Resume => self.command(Command::Service(id, ServiceCommand::Resume)).await,
            Step::Approve(user) => {
                let proposal =
                    self.world.proposal(Command::Service(id, ServiceCommand::Approve(())));
                let actor = Since(Some(format!("{user}@simulation")));
                let submitted = self.world.apply(&Proposal { actor, ..proposal })?.services;
                self.await_outcome(&submitted).await
            }
            Step::Facts(facts) => self.set_facts(facts).await,
            Step::Remove(cascade) => self.remove(*cascade).await,
            Step::Scale(count) => self.command(Command::Scale(vec![(id, *count)])).await,
            Step::Secret(name) => {
                let (kind, name) = (ContentKind::Secret, name.clone());
                let is_used = self.world.catalog.contents.contains_key(&(kind, name.clone()));
                ensure!(is_used, "no service uses an external secret `{name}`");
                let bytes = self.world.catalog.index.to_string().into();
                self.command(Command::SetContent { kind, name, bytes }).await
            }
            Step::Wait(time) => {
                self.wait(*time).await?;
                let rollout =
                    self.service().ok().map(|it| &it.rollout).filter(|it| !it.is_active());
                if let Some(state) = rollout.map(|it| it.state())
                    && self.outcome.as_deref() == Some("waiting")
                {
                    self.outcome = Some(state.to_string());
                }
                Ok(())
            }
            Step::Lose(name) => self.lose(name.as_deref()).await,
            Step::Return => self.bring_back().await,
            Step::Load { requests, paths, scanners, signals } => {
                let load = &mut self.world.load;
                load.requests = requests.unwrap_or(load.requests);
                load.scanners = scanners.unwrap_or(load.scanners);
                paths.iter().for_each(|it| load.paths.clone_from(it));
                load.signals.extend(signals.clone());
                let text = format!("the load is now {} requests a second", load.requests);
                self.world.note(
                    signals.iter().fold(text, |text, (name, sum)| format!("{text}, {name} {sum}")),
                );
                Ok(())
            }
            Step::Expect(_) => Ok(()),
        }
    }

    /// Each release starts from the Compose files, not from the previous release.
    async fn deploy(&mut self, release: &Release) -> Result<()> {
        let (id, revision) = self.service().map(|it| (it.id, it.last_revision + 1))?;
        let mut services = Vec::new();
        for name in [&self.subject.name].into_iter().chain(&release.with) {
            let spec = self.specs.iter().find(|it| it.name.name == *name);
            let mut spec = spec.with_context(|| format!("there is no service `{name}`"))?.clone();
            let (is_subject, template) = (spec.name == self.subject, &mut spec.template);
            match template.container_mut().filter(|it| !it.image.name.contains('@')) {
                _ if is_subject && !release.environment.is_empty() => {
                    template.environment.extend(release.environment.clone())
                }
                Some(container) => {
                    container.image.name = format!("{}-{revision}", container.image.reference())
                }
                None => drop(template.environment.insert("RELEASE".into(), revision.to_string())),
            }
            spec.settings.labels.extend(release.labels.clone().into_iter().filter(|_| is_subject));
            services.push(spec);
        }
        let command = Command::Deploy { services, prune: None };
        let receipt =
            check::check(&self.world.catalog, &self.world.proposal(command.clone()))?.receipt;
        self.world.behaviours.insert((id, receipt.services[0].revision), release.behaviour.clone());
        self.command(command).await
    }

    /// Commits the command, and waits for its outcome as the command line does.
    async fn command(&mut self, command: Command) -> Result<()> {
        if !self.is_admitted(&command).await? {
            self.outcome = Some(DENIED.into());
            return Ok(());
        }
        let submitted = self.world.commit(command)?.services;
        self.await_outcome(&submitted).await
    }

    async fn set_facts(&mut self, facts: &BTreeMap<String, String>) -> Result<()> {
        for (name, value) in facts.clone() {
            let key = FactKey { project: None, name };
            self.world.commit(Command::Policy(match value.is_empty() {
                true => PolicyCommand::RemoveFact(key),
                false => PolicyCommand::SetFact {
                    key,
                    value,
                    expires_at: None,
                    authority: Authority::Admin,
                },
            }))?;
        }
        let service = self.service()?;
        match service.rollout.is_active() {
            true => self.await_outcome(&[service.submission(Effect::Nothing, Vec::new())]).await,
            false => self.world.settle().await,
        }
    }

    async fn remove(&mut self, is_cascading: bool) -> Result<()> {
        let catalog = self.world.catalog.clone();
        let mut cascade = Cascade::new(&catalog, [self.service()?.id].into(), is_cascading, false);
        while let questions @ [_, ..] = &cascade.questions(self.world.now)[..] {
            for (link, question) in questions.iter().cloned() {
                let provider = &catalog.services[&link.0];
                let decision =
                    decide(self.world.modules, &catalog, provider, question, Failures::default())
                        .await;
                self.world.note_decision(provider, &decision);
                cascade.answer(link, decision);
            }
        }
        let Outcome { order, refusals } = cascade.finish();
        let command = Command::Remove(order);
        let outcome = if !refusals.is_empty() {
            "refused"
        } else if self.is_admitted(&command).await? {
            self.world.commit(command)?;
            self.world.settle().await?;
            self.wait(Duration::from_secs(60)).await?;
            if self.service().is_ok() { "waiting" } else { "removed" }
        } else {
            DENIED
        };
        self.outcome = Some(outcome.into());
        Ok(())
    }

    async fn await_outcome(&mut self, submitted: &[Submission]) -> Result<()> {
        self.world.settle().await?;
        let (mut quiet, mut index) = (0, self.world.catalog.index);
        for _ in 0..MAX_MOMENTS {
            let has_changed = std::mem::replace(&mut index, self.world.catalog.index) != index;
            let is_watched = self.service()?.rollout.is_active()
                && self.service()?.rollout.replaced_at.is_some();
            quiet = if has_changed || is_watched { 0 } else { quiet + 1 };
            if submitted.iter().all(|it| self.has_ended(it))
                || quiet > QUIET_MOMENTS
                || is_held_indefinitely(self.service()?)
                || !self.world.advance(None).await?
            {
                break;
            }
        }
        let status = self.world.status(self.service()?);
        let is_waiting =
            self.service()?.rollout.is_active() && status.rollout.state != RolloutState::Paused;
        for reason in status.waiting_for.iter().filter(|_| is_waiting) {
            self.world.note(format!("{}: still waiting for {reason}", status.name));
        }
        self.outcome =
            Some(if is_waiting { "waiting".into() } else { status.rollout.state.to_string() });
        // In a real mesh, no two commands have the same timestamp.
        self.wait(Duration::from_secs(3)).await
    }

    fn has_ended(&self, submitted: &Submission) -> bool {
        let service = self.world.catalog.services.get(&submitted.id);
        let is_judged = |it: &Service| {
            view::rollouts::is_being_judged(&self.world.catalog, it)
                && it.rollout.state() != RolloutState::Paused
        };
        service.is_none_or(|it| {
            !is_judged(it) && self.world.status(it).rollout_ended(submitted.rollout).is_some()
        })
    }

    async fn is_admitted(&mut self, command: &Command) -> Result<bool> {
        let before = self.world.catalog.clone();
        let after = check::check(&before, &self.world.proposal(command.clone()))?.after;
        let Some(kind) = view::admit::kind(&before, command) else { return Ok(true) };
        let (mut is_admitted, mut decisions) = (true, Vec::new());
        for (service, question) in
            view::admit::questions(&before, &after, kind, ACTOR, false, self.world.now)
        {
            let decision =
                decide(self.world.modules, &before, &service, question, Failures::default()).await;
            self.world.note_decision(&service, &decision);
            is_admitted &= decision.answer.action != Action::Deny;
            decisions.push((service.id, decision));
        }
        self.world.commit(Command::Record(decisions))?;
        Ok(is_admitted)
    }

    async fn wait(&mut self, time: Duration) -> Result<()> {
        let until = self.world.now + time;
        for _ in 0..MAX_MOMENTS {
            if self.world.now >= until {
                return Ok(());
            }
            self.world.advance(Some(until)).await?;
        }
        anyhow::bail!("too much happens during this wait to simulate; use a shorter one")
    }

    /// By default the node of the service's primary, or else of its first slot.
    async fn lose(&mut self, name: Option<&str>) -> Result<()> {
        let catalog = &self.world.catalog;
        let is_connected = |node: &NodeId| !self.world.hosts[node].is_cut_off();
        let primary = self.service()?.replication.as_ref().map(|it| it.primary);
        let tasks =
            self.service()?.tasks.values().filter(|it| primary.is_none_or(|slot| slot == it.slot));
        let first = tasks.filter_map(|it| Some((it.slot, it.node.filter(is_connected)?))).min();
        let id = match name {
            Some(name) => catalog.nodes.values().find(|it| it.name() == name).map(|it| it.id),
            None => first.map(|(_, node)| node).or(self.service()?.homes.values().next().copied()),
        };
        let id = id.filter(is_connected).context("no such node, or it is already lost")?;
        let connected = catalog.nodes.keys().filter(|it| is_connected(it)).count();
        ensure!(connected > 1, "cannot lose the last node");
        let (delay, name) = (fencing_delay(&catalog.nodes[&id]), catalog.node_name(id));
        self.world.note(format!("{name} is cut off"));
        self.world.hosts.entry(id).and_modify(|it| it.cut_off_at = Some(self.world.now));
        self.wait(FAILURE_TIMEOUT).await?;
        self.observe(id, |seen| NodeCommand::Lose { seen }).await?;
        self.wait(delay).await?;
        self.observe(id, |seen| NodeCommand::Fence { seen }).await
    }

    async fn bring_back(&mut self) -> Result<()> {
        let hosts = self.world.hosts.iter_mut();
        let lost = hosts.filter_map(|(id, it)| it.cut_off_at.take().map(|_| *id));
        for id in Vec::from_iter(lost) {
            self.observe(id, |seen| NodeCommand::Return { seen }).await?;
        }
        Ok(())
    }

    /// Records a change in a node's liveness, as the leader would.
    async fn observe(&mut self, node: NodeId, finding: fn(u64) -> NodeCommand) -> Result<()> {
        let seen = self.world.catalog.nodes[&node].changed_at;
        self.world.commit(Command::Node(node, finding(seen)))?;
        self.world.settle().await
    }

    /// The outcome, and the healthy and the wanted replicas.
    fn state(&self) -> (String, u32, u32) {
        let status = self.service().ok().map(|it| self.world.status(it));
        let outcome = self.outcome.clone().or_else(|| Some(status.as_ref()?.state.to_string()));
        let (healthy, replicas) = status.map(|it| (it.healthy, it.replicas)).unwrap_or_default();
        (outcome.unwrap_or_default(), healthy, replicas)
    }

    fn check(&mut self, expected: &Expectation) -> Vec<String> {
        fn differs<T: PartialEq + std::fmt::Debug>(
            what: &str,
            expected: &Option<T>,
            found: T,
        ) -> Option<String> {
            let expected = expected.as_ref().filter(|it| **it != found)?;
            Some(format!("expected {what} {expected:?}, found {found:?}"))
        }
        let (outcome, healthy, replicas) = self.state();
        let revisions =
            self.service().map(|it| it.revisions.keys().copied().collect()).unwrap_or_default();
        let lines =
            &self.world.timeline[std::mem::replace(&mut self.checked, self.world.timeline.len())..];
        let unsaid =
            expected.says.as_ref().filter(|text| !lines.iter().any(|it| it.text.contains(*text)));
        let all = [
            differs("outcome", &expected.outcome, outcome),
            differs("revisions", &expected.revisions, revisions),
            differs("healthy", &expected.healthy, healthy),
            differs("replicas", &expected.replicas, replicas),
            unsaid.map(|text| format!("expected a line with {text:?}, found none")),
        ];
        all.into_iter().flatten().collect()
    }
}
