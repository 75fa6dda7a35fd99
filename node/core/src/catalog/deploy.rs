//! Applying Compose files: all of their services in one write.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use imbl::OrdMap;

use super::{Effect, Rejection, RemovalOrder, Submission, Write};
use crate::{
    codec::{FIRST_FORMAT, Feature, Since},
    ids::{RevisionNo, ServiceId, ServiceName, mix},
    model::{
        Binding, Condition, Course, EventKind, History, MAX_REVISIONS, Phase, RestartCondition,
        Revision, Role, Rollout, Scale, Service, ServiceSpec, Settings, Supervisor, TaskState,
        Template,
    },
    text,
};

/// A spec with its references resolved.
struct Resolved<'a> {
    id: ServiceId,
    spec: &'a ServiceSpec,
    template: Template,
    needs: BTreeMap<ServiceId, Condition>,
    /// The providers that have a `bind` command.
    binders: Vec<ServiceId>,
}

impl Write {
    pub(super) fn deploy(
        &mut self,
        specs: &[ServiceSpec],
        prune: Option<&RemovalOrder>,
    ) -> Result<Vec<Submission>, Rejection> {
        let (mut resolved, before) = (self.resolve(specs)?, self.catalog.clone());
        if specs.iter().any(|spec| spec.template.is_networked()) {
            self.choose_subnet()?;
        }
        specs.iter().try_for_each(|spec| self.note_volumes(spec))?;
        let mut supervised = self.supervisor_counts();
        let mut submissions = Vec::new();
        for service in &mut resolved {
            self.catalog.choose_ports(&service.spec.name, &mut service.template)?;
            submissions.push(match self.service(service.id) {
                Ok(existing) => self.update(existing, service)?,
                Err(_) => self.create(service, supervised.assign(service.id))?,
            });
        }
        self.refuse_cycles(resolved.iter().map(|service| service.id))?;
        resolved.iter().for_each(|service| self.declare_bindings(service));
        prune.map_or(Ok(()), |order| self.remove(order))?;
        let together: BTreeSet<_> = resolved.iter().map(|service| service.id).collect();
        let is_pruned = |other: &Service| {
            prune.is_some()
                && !together.contains(&other.id)
                && specs.iter().all(|it| it.name.project == other.name.project)
        };
        for id in &together {
            self.catalog.refuse_clashes(&self.catalog.services[id], &together, is_pruned)?;
        }
        self.record_deploy(&before, &submissions)?;
        Ok(submissions)
    }

    fn resolve<'a>(&self, specs: &'a [ServiceSpec]) -> Result<Vec<Resolved<'a>>, Rejection> {
        let mut batch = BTreeMap::new();
        for (position, spec) in (0..).zip(specs) {
            let invalid = |why| Rejection::Invalid(format!("{}: {why}", spec.name));
            spec.check_form().map_err(invalid)?;
            let fresh = ServiceId(mix(&[self.request.0, position]));
            let id = self.catalog.service_named(&spec.name).map_or(fresh, |service| service.id);
            if batch.insert(&spec.name, (id, spec)).is_some() {
                return Err(invalid("it is given twice".into()));
            }
        }
        let removing = |name: &&ServiceName| {
            self.catalog.service_named(name).is_some_and(|service| service.removal.is_some())
        };
        let removing: Vec<_> = batch.keys().copied().filter(removing).cloned().collect();
        if !removing.is_empty() {
            return Err(Rejection::Removing(removing));
        }
        specs.iter().map(|spec| self.resolve_needs(spec, &batch)).collect()
    }

    fn resolve_needs<'a>(
        &self,
        spec: &'a ServiceSpec,
        batch: &BTreeMap<&ServiceName, (ServiceId, &ServiceSpec)>,
    ) -> Result<Resolved<'a>, Rejection> {
        let mut template = Template { bound_to: BTreeSet::new(), ..spec.template.as_deployed() };
        self.catalog.fill_in(&spec.name, &mut template, |_| true)?;
        if spec.settings.schedule.is_some()
            && template.restart.condition == RestartCondition::Always
        {
            // Or no run would ever end.
            template.restart.condition = RestartCondition::Never;
        }
        let running = self.catalog.service_named(&spec.name).and_then(|it| it.target().container());
        if let Some((new, old)) = template.container_mut().zip(running) {
            new.image.keep_pin_of(&old.image);
        }
        let (mut needs, mut binders) = (BTreeMap::new(), Vec::new());
        for (name, condition) in &spec.needs {
            let (id, settings) = match (batch.get(name), self.catalog.service_named(name)) {
                (Some((id, provider)), _) => (*id, &provider.settings),
                (None, Some(provider)) if provider.removal.is_none() => {
                    (provider.id, &*provider.settings)
                }
                (None, Some(_)) => {
                    return Err(Rejection::Refused(format!(
                        "{} cannot bind to {name}, which is being removed",
                        spec.name
                    )));
                }
                (None, None) => {
                    return Err(Rejection::Invalid(format!(
                        "{} binds to {name}, which does not exist; deploy that first",
                        spec.name
                    )));
                }
            };
            if settings.bindings.bind.is_some() {
                template.bound_to.insert(name.clone());
                binders.push(id);
            }
            let strictest = needs.entry(id).or_insert(*condition);
            *strictest = (*strictest).max(*condition);
        }
        Ok(Resolved { id: batch[&spec.name].0, spec, template, needs, binders })
    }

    fn create(&mut self, new: &Resolved, supervisor: Supervisor) -> Result<Submission, Rejection> {
        let mut service = Service {
            id: new.id,
            name: new.spec.name.clone(),
            version: 0,
            supervisor,
            scale: new.spec.scale_from(None),
            settings: Arc::new(new.spec.settings.clone()),
            needs: new.needs.clone(),
            logins: Arc::new(new.spec.logins.clone()),
            equipped: new.spec.found.equipped.clone(),
            removal: None,
            last_revision: 0,
            past_rollouts: History::default(),
            revisions: OrdMap::new(),
            rollout: self.new_rollout(1, Course::Initial),
            rebalancing: false,
            bindings: OrdMap::new(),
            slots: OrdMap::new(),
            homes: OrdMap::new(),
            tasks: OrdMap::new(),
            ended: History::default(),
            decisions: History::default(),
            is_suspended: Since::default(),
            replacements: Since::default(),
            job: Since::default(),
            one_offs: Since::default(),
        };
        service.skip_ticks_until(self.now);
        service.rollout.gated = !service.needs.is_empty();
        self.add_revision(&mut service, Arc::new(new.template.clone()));
        self.record_labels(&mut service, &new.spec.settings.labels);
        check_scale(&service)?;
        self.event(EventKind::Service, Some(&service.name), "created at revision 1");
        let changes = vec![describe(service.scale)];
        Ok(self.submit(service, Effect::Create, changes))
    }

    fn update(&mut self, mut service: Service, new: &Resolved) -> Result<Submission, Rejection> {
        let mut changes = new.template.differences(service.target());
        let labels_before = service.labels_of(service.rollout.target).clone();
        self.record_labels(&mut service, &labels_before);
        // A provider of the same name made anew binds anew, and the tasks must get its output.
        let is_rebound =
            changes.is_empty() && new.binders.iter().any(|id| !service.needs.contains_key(id));
        changes.extend(is_rebound.then(|| "bindings".into()));
        let template_changed = !changes.is_empty();
        if (new.spec.scale == Some(Scale::Global)) != (service.scale == Scale::Global) {
            return Err(Rejection::Refused(format!(
                "{} cannot change between global and replicated; remove it first",
                service.name
            )));
        }
        let scale = new.spec.scale_from(Some(service.scale));
        if scale != service.scale {
            changes.push(format!("from {} to {}", describe(service.scale), describe(scale)));
            service.scale = scale;
        }
        let is_relabelled = labels_before != new.spec.settings.labels;
        changes.extend(
            (is_relabelled || new.spec.settings != *service.settings).then(|| "settings".into()),
        );
        changes.extend((new.needs != service.needs).then(|| "dependencies".into()));
        let mut logins = BTreeMap::clone(&service.logins);
        logins.extend(new.spec.logins.clone());
        changes.extend((logins != *service.logins).then(|| "registry login".into()));
        service.logins = Arc::new(logins);
        service.equipped.clone_from(&new.spec.found.equipped);
        if service.scale != Scale::Global && service.newest_stable(None).is_none() {
            // Its task could not start there, and so has left no data.
            let homes = std::mem::take(&mut service.homes).into_iter();
            service.homes =
                homes.filter(|(_, node)| !new.spec.found.lacking.contains(node)).collect();
        }
        // New settings may call for another pace.
        service.rollout.steps.hold_until = None;
        let before = std::mem::replace(&mut service.settings, Arc::new(new.spec.settings.clone()));
        let cron = |it: &Settings| it.schedule.as_ref().map(|it| it.cron.clone());
        if cron(&before) != cron(&service.settings) {
            service.skip_ticks_until(self.now);
        }
        service.needs = new.needs.clone();
        service.refresh_image_volumes();
        if before.disposable != service.settings.disposable {
            self.record_volumes_in_use(&service, &service);
        }
        if self.catalog.has(Feature::VolumeSafety) && before != service.settings {
            // They may now let a slot leave its lost node, so `on-node-lost` is asked again.
            for (id, _) in service.tasks.clone().into_iter().filter(|(_, it)| it.reprieve.is_some())
            {
                service.tasks[&id].reprieve = None;
            }
        }

        let effect = if template_changed {
            // Reusing an equal revision leaves alone the slots that still run it.
            let equal = service
                .revisions
                .iter()
                .rev()
                .find(|(_, it)| it.template.as_deployed() == new.template);
            let revision = match equal.filter(|_| !is_rebound) {
                Some((number, _)) => *number,
                None => self.add_revision(&mut service, Arc::new(new.template.clone())),
            };
            self.roll_forward(&mut service, revision);
            Effect::Update
        } else if needs_retry(&service) {
            let revision = service.rollout.target;
            self.roll_forward(&mut service, revision);
            Effect::Retry
        } else if changes.is_empty() {
            return Ok(service.submission(Effect::Nothing, changes));
        } else {
            let message = format!("reconfigured: {}", text::list(&changes));
            self.event(EventKind::Service, Some(&service.name), message);
            Effect::Reconfigure
        };
        check_scale(&service)?;
        self.record_labels(&mut service, &new.spec.settings.labels);
        Ok(self.submit(service, effect, changes))
    }

    /// On the revision that `service` is heading for.
    fn record_labels(&self, service: &mut Service, labels: &BTreeMap<String, String>) {
        let wanted = (self.catalog.format > FIRST_FORMAT).then(|| Arc::new(labels.clone()));
        if *service.revisions[&service.rollout.target].labels != wanted {
            *service.revisions[&service.rollout.target].labels = wanted;
        }
    }

    pub(super) fn add_revision(
        &self,
        service: &mut Service,
        template: Arc<Template>,
    ) -> RevisionNo {
        if service.revisions.len() >= MAX_REVISIONS {
            let protected = service.protected_revisions();
            let oldest = service.revisions.keys().copied().find(|it| !protected.contains(it));
            oldest.into_iter().for_each(|number| service.delete_revision(number));
        }
        service.last_revision += 1;
        let revision = Revision {
            template,
            created_at: self.now,
            stable_at: None,
            ran_to_completion: false,
            actor: Since(self.actor.clone()),
            labels: service
                .revisions
                .get(&service.rollout.target)
                .map(|it| it.labels.clone())
                .unwrap_or_default(),
        };
        service.revisions.insert(service.last_revision, revision);
        service.refresh_image_volumes();
        service.last_revision
    }

    pub(super) fn new_rollout(&self, revision: RevisionNo, course: Course) -> Rollout {
        Rollout {
            actor: Since(self.actor.clone()),
            ..Rollout::new(self.catalog.index, revision, course, self.now)
        }
    }

    pub(super) fn begin_rollout(
        &self,
        service: &mut Service,
        revision: RevisionNo,
        course: Course,
    ) {
        // By the stored record: this command may already have changed the policies in `service`.
        let stored = self.catalog.services.get(&service.id);
        let withdrawn =
            stored.map(|it| self.catalog.withdrawn_after(it, revision)).unwrap_or_default();
        service
            .begin(Rollout { withdrawn: Since(withdrawn), ..self.new_rollout(revision, course) });
    }

    pub(super) fn roll_forward(&mut self, service: &mut Service, revision: RevisionNo) {
        let nothing_to_protect = service.newest_stable(None).is_none()
            && service.slots.values().all(|it| *it == revision);
        let course = if nothing_to_protect { Course::Initial } else { Course::Update };
        self.begin_rollout(service, revision, course);
        service.rollout.gated = !service.needs.is_empty();
        self.event(
            EventKind::Rollout,
            Some(&service.name),
            format!("rolling out revision {revision}"),
        );
    }

    pub(super) fn submit(
        &mut self,
        service: Service,
        effect: Effect,
        changes: Vec<String>,
    ) -> Submission {
        let submission = service.submission(effect, changes);
        self.put(service);
        submission
    }

    fn declare_bindings(&mut self, consumer: &Resolved) {
        for provider in consumer.needs.keys() {
            if self.catalog.services[provider].bindings.contains_key(&consumer.id) {
                continue;
            }
            let id = mix(&[self.request.0, provider.0, consumer.id.0]).into();
            let binding = Binding::new(id, consumer.spec.name.clone());
            self.edit(*provider, |provider| drop(provider.bindings.insert(consumer.id, binding)));
        }
    }

    /// It follows bindings on their way out too, since a removal waits for those as well.
    fn refuse_cycles(&self, roots: impl Iterator<Item = ServiceId>) -> Result<(), Rejection> {
        let services = &self.catalog.services;
        let providers = |id: &ServiceId| {
            let declared = services.get(id).into_iter().flat_map(|it| it.needs.keys().copied());
            let held = self.catalog.providers_of(*id).filter(|(_, binding)| binding.has_effect());
            declared.chain(held.map(|(provider, _)| provider.id)).collect()
        };
        let Some(cycle) = crate::graph::find_cycle(roots, providers) else { return Ok(()) };
        let names: Vec<_> = cycle.iter().map(|id| services[id].name.to_string()).collect();
        let names = names.join(" -> ");
        Err(Rejection::Invalid(format!("dependency cycle: {names}; drop one of these first")))
    }
}

/// Whether deploying the current template again has anything to do. A paused rollout stays
/// paused: a repeated CI job must not pass a gate that waits for a person.
fn needs_retry(service: &Service) -> bool {
    let gave_up = service.tasks.values().any(|task| {
        task.is(Role::Primary)
            && task.end.as_ref().is_some_and(|end| end.state == TaskState::Failed)
    });
    let rollout = &service.rollout;
    let straggles = service.slots.values().any(|revision| *revision != rollout.target);
    match rollout.phase {
        _ if rollout.course == Course::Rollback || *rollout.runs_nothing => true,
        Phase::Running | Phase::Paused => false,
        Phase::Completed if service.is_scheduled() => false,
        Phase::Completed => gave_up || straggles && !rollout.failed.is_empty(),
        _ => true,
    }
}

pub(super) fn check_scale(service: &Service) -> Result<(), Rejection> {
    let checked = service.scale.check(service.target());
    checked.map_err(|why| Rejection::Invalid(format!("{}: {why}", service.name)))
}

pub(super) fn describe(scale: Scale) -> String {
    match scale {
        Scale::Replicas(count) => text::count(count as usize, "replica"),
        Scale::Global => "one task a node".into(),
    }
}

impl Service {
    pub fn submission(&self, effect: Effect, changes: Vec<String>) -> Submission {
        Submission {
            id: self.id,
            name: self.name.clone(),
            effect,
            rollout: self.rollout.id,
            revision: self.rollout.target,
            changes,
        }
    }
}
