//! Applying Compose files: all of their services in one write.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use imbl::OrdMap;

use super::{
    Write, backups, expiries, ports, releases, removal, revisions, settings, supervisors, volumes,
    webhooks,
};
use crate::{
    catalog::{Catalog, Effect, Rejection, RemovalOrder, Result, Submission, refuse, reject},
    codec::{Feature, Since},
    ids::{ServiceId, ServiceName, mix},
    model::AlertKind,
    model::{
        Binding, CatalogEvent, Condition, Course, Gate, History, Phase, RestartCondition, Role,
        Scale, Service, ServiceSpec, Settings, Supervisor, TaskState, Template,
    },
    policy::{APPROVAL, Hook},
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

pub fn deploy(
    write: &mut Write,
    specs: &[ServiceSpec],
    prune: Option<&RemovalOrder>,
) -> Result<Vec<Submission>> {
    let (mut resolved, before) = (resolve(write, specs)?, write.catalog.clone());
    let projects = BTreeSet::from_iter(specs.iter().map(|it| &it.name.project));
    projects.into_iter().try_for_each(|it| expiries::renew(write, it, specs))?;
    if specs.iter().any(|spec| spec.template.is_networked()) {
        settings::choose_subnet(write)?;
    }
    specs.iter().try_for_each(|spec| volumes::note_volumes(write, spec))?;
    let mut pace = specs.iter().flat_map(|it| it.settings.policies_for(Hook::Pace));
    if write.catalog.has(Feature::TeamPolicies) && pace.any(|it| it.is_named(APPROVAL)) {
        webhooks::extend_full_subscriptions(write, AlertKind::ApprovalNeeded);
    }
    let mut supervised = supervisors::counts(&write.catalog);
    let mut submissions = Vec::new();
    for service in &mut resolved {
        ports::choose(&write.catalog, &service.spec.name, &mut service.template)?;
        submissions.push(match write.service(service.id) {
            Ok(existing) => update(write, existing, service)?,
            Err(_) => create(write, service, supervised.assign(service.id))?,
        });
    }
    refuse_cycles(&write.catalog, resolved.iter().map(|service| service.id))?;
    resolved.iter().for_each(|service| declare_bindings(write, service));
    prune.map_or(Ok(()), |order| removal::remove(write, order))?;
    let together: BTreeSet<_> = resolved.iter().map(|service| service.id).collect();
    let is_pruned = |other: &Service| {
        prune.is_some()
            && !together.contains(&other.id)
            && specs.iter().all(|it| it.name.project == other.name.project)
    };
    for id in &together {
        ports::refuse_clashes(&write.catalog, &write.catalog.services[id], &together, is_pruned)?;
    }
    releases::record_deploy(write, &before, &submissions)?;
    Ok(submissions)
}

fn resolve<'a>(write: &Write, specs: &'a [ServiceSpec]) -> Result<Vec<Resolved<'a>>> {
    let mut batch = BTreeMap::new();
    for (position, spec) in (0..).zip(specs) {
        spec.check_form().map_err(|why| Rejection::invalid(&spec.name, why))?;
        let fresh = ServiceId(mix(&[write.request.0, position]));
        let id = write.catalog.service_named(&spec.name).map_or(fresh, |service| service.id);
        if batch.insert(&spec.name, (id, spec)).is_some() {
            return Err(Rejection::invalid(&spec.name, "the service is given twice"));
        }
    }
    let removing = |name: &&ServiceName| {
        write.catalog.service_named(name).is_some_and(|service| service.removal.is_some())
    };
    let removing: Vec<_> = batch.keys().copied().filter(removing).cloned().collect();
    if !removing.is_empty() {
        return Err(Rejection::Removing(removing));
    }
    specs.iter().map(|spec| resolve_needs(&write.catalog, spec, &batch)).collect()
}

fn resolve_needs<'a>(
    catalog: &Catalog,
    spec: &'a ServiceSpec,
    batch: &BTreeMap<&ServiceName, (ServiceId, &ServiceSpec)>,
) -> Result<Resolved<'a>> {
    let mut template = Template { bound_to: BTreeSet::new(), ..spec.template.as_deployed() };
    revisions::fill_in_contents(catalog, &spec.name, &mut template, |_| true)?;
    if spec.settings.schedule.is_some() && template.restart.condition == RestartCondition::Always {
        // Otherwise no run would ever end.
        template.restart.condition = RestartCondition::Never;
    }
    let running = catalog.service_named(&spec.name).and_then(|it| it.target().container());
    if let Some((new, old)) = template.container_mut().zip(running) {
        new.image.keep_pin_of(&old.image);
    }
    let (mut needs, mut binders) = (BTreeMap::new(), Vec::new());
    for (name, condition) in &spec.needs {
        let (id, settings) = match (batch.get(name), catalog.service_named(name)) {
            (Some((id, provider)), _) => (*id, &provider.settings),
            (None, Some(provider)) if provider.removal.is_none() => {
                (provider.id, &*provider.settings)
            }
            (None, Some(_)) => {
                refuse!("{} cannot bind to {name}, which is being removed", spec.name)
            }
            (None, None) => {
                let consumer = &spec.name;
                reject!(
                    Invalid,
                    "{consumer} binds to {name}, which does not exist; deploy that first"
                );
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

fn create(write: &mut Write, new: &Resolved, supervisor: Supervisor) -> Result<Submission> {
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
        rollout: revisions::new_rollout(write, 1, Course::Initial),
        rebalancing: false,
        rebalanced_at: Default::default(),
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
        replication: Since::default(),
        maintenance: Since::default(),
        sleep: Since::default(),
    };
    service.skip_ticks_until(write.now);
    if !service.needs.is_empty() {
        service.rollout.set_gate(Gate::Closed);
    }
    revisions::add(write, &mut service, Arc::new(new.template.clone()));
    revisions::await_required_pace(write, &mut service);
    record_labels(&write.catalog, &mut service, &new.spec.settings.labels);
    revisions::check_scale(&service)?;
    write.event(Some(&service.name), CatalogEvent::ServiceCreated);
    let changes = vec![revisions::describe_scale(service.scale)];
    Ok(write.submit(service, Effect::Create, changes))
}

fn update(write: &mut Write, mut service: Service, new: &Resolved) -> Result<Submission> {
    backups::keep_policies_of(write, &service);
    let mut changes = new.template.differences(service.target());
    let labels_before = service.labels_of(service.rollout.target).clone();
    record_labels(&write.catalog, &mut service, &labels_before);
    // A provider that was recreated under the same name binds again, and the tasks need its output.
    let is_rebound =
        changes.is_empty() && new.binders.iter().any(|id| !service.needs.contains_key(id));
    changes.extend(is_rebound.then(|| "bindings".into()));
    let template_changed = !changes.is_empty();
    changes.extend(reconfigure(write, &mut service, new, &labels_before)?);
    let effect = if template_changed {
        // Reusing an equal revision leaves alone the slots that still run it.
        let mut newest_first = service.revisions.iter().rev();
        let equal = newest_first.find(|(_, it)| it.template.as_deployed() == new.template);
        let revision = match equal.filter(|_| !is_rebound) {
            Some((number, _)) => *number,
            None => revisions::add(write, &mut service, Arc::new(new.template.clone())),
        };
        revisions::roll_forward(write, &mut service, revision);
        Effect::Update
    } else if needs_retry(&service) {
        let revision = service.rollout.target;
        revisions::roll_forward(write, &mut service, revision);
        Effect::Retry
    } else if changes.is_empty() {
        return Ok(service.submission(Effect::Nothing, changes));
    } else {
        write.event(Some(&service.name), CatalogEvent::Reconfigured(text::list(&changes).into()));
        Effect::Reconfigure
    };
    revisions::check_scale(&service)?;
    record_labels(&write.catalog, &mut service, &new.spec.settings.labels);
    Ok(write.submit(service, effect, changes))
}

/// Updates everything that is not in the template, and lists what changed.
fn reconfigure(
    write: &mut Write,
    service: &mut Service,
    new: &Resolved,
    labels_before: &BTreeMap<String, String>,
) -> Result<Vec<String>> {
    let mut changes = Vec::new();
    if (new.spec.scale == Some(Scale::Global)) != (service.scale == Scale::Global) {
        refuse!("{} cannot change between global and replicated; remove it first", service.name);
    }
    let scale = new.spec.scale_from(Some(service.scale));
    if scale != service.scale {
        changes.push(revisions::describe_scaling(service.scale, scale));
        service.scale = scale;
    }
    let is_relabelled = *labels_before != new.spec.settings.labels;
    let has_new_settings = is_relabelled || new.spec.settings != *service.settings;
    changes.extend(has_new_settings.then(|| "settings".into()));
    changes.extend((new.needs != service.needs).then(|| "dependencies".into()));
    let mut logins = BTreeMap::clone(&service.logins);
    logins.extend(new.spec.logins.clone());
    changes.extend((logins != *service.logins).then(|| "registry login".into()));
    service.logins = Arc::new(logins);
    service.equipped.clone_from(&new.spec.found.equipped);
    if service.scale != Scale::Global && service.newest_stable(None).is_none() {
        // Its task could not start there, and so has left no data.
        let homes = std::mem::take(&mut service.homes).into_iter();
        service.homes = homes.filter(|(_, node)| !new.spec.found.lacking.contains(node)).collect();
    }
    // New settings may call for another pace.
    service.rollout.steps.hold_until = None;
    let before = std::mem::replace(&mut service.settings, Arc::new(new.spec.settings.clone()));
    let cron = |it: &Settings| it.schedule.as_ref().map(|it| it.cron.clone());
    if cron(&before) != cron(&service.settings) {
        service.skip_ticks_until(write.now);
    }
    service.needs = new.needs.clone();
    service.refresh_image_volumes();
    if before.disposable != service.settings.disposable {
        volumes::record_volumes_in_use(write, service, service);
    }
    if write.catalog.has(Feature::VolumeSafety) && before != service.settings {
        // The new settings may let a slot leave its lost node, so ask `on-node-lost` again.
        for (id, _) in service.tasks.clone().into_iter().filter(|(_, it)| it.reprieve.is_some()) {
            service.tasks[&id].reprieve = None;
        }
    }
    Ok(changes)
}

/// Records `labels` on the service's target revision.
fn record_labels(catalog: &Catalog, service: &mut Service, labels: &BTreeMap<String, String>) {
    let wanted = catalog.has(Feature::Releases).then(|| Arc::new(labels.clone()));
    if *service.revisions[&service.rollout.target].labels != wanted {
        *service.revisions[&service.rollout.target].labels = wanted;
    }
}

fn declare_bindings(write: &mut Write, consumer: &Resolved) {
    for provider in consumer.needs.keys() {
        if write.catalog.services[provider].bindings.contains_key(&consumer.id) {
            continue;
        }
        let id = mix(&[write.request.0, provider.0, consumer.id.0]).into();
        let binding = Binding::new(id, consumer.spec.name.clone());
        write.edit(*provider, |provider| drop(provider.bindings.insert(consumer.id, binding)));
    }
}

/// Bindings that are being removed count too, since a removal also waits for those.
fn refuse_cycles(catalog: &Catalog, roots: impl Iterator<Item = ServiceId>) -> Result<()> {
    let services = &catalog.services;
    let providers = |id: &ServiceId| {
        let declared = services.get(id).into_iter().flat_map(|it| it.needs.keys().copied());
        let held = catalog.providers_of(*id).filter(|(_, binding)| binding.has_effect());
        declared.chain(held.map(|(provider, _)| provider.id)).collect()
    };
    let Some(cycle) = crate::graph::find_cycle(roots, providers) else { return Ok(()) };
    let names: Vec<_> = cycle.iter().map(|id| services[id].name.to_string()).collect();
    reject!(Invalid, "dependency cycle: {}; drop one of these first", names.join(" -> "))
}

/// Whether deploying the current template again has anything to do. A paused rollout stays
/// paused: a repeated CI job must not pass a gate that waits for a person.
fn needs_retry(service: &Service) -> bool {
    let gave_up = service.tasks.values().any(|task| {
        task.is(Role::Primary)
            && task.end.as_ref().is_some_and(|end| end.state == TaskState::Failed)
    });
    let rollout = &service.rollout;
    let has_stragglers = service.slots.values().any(|revision| *revision != rollout.target);
    match rollout.phase() {
        _ if rollout.is_rollback() || rollout.runs_nothing() => true,
        Phase::Running | Phase::Paused => false,
        Phase::Completed if service.is_scheduled() => false,
        Phase::Completed => gave_up || has_stragglers && !rollout.failed.is_empty(),
        _ => true,
    }
}
