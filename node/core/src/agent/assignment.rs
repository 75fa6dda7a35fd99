//! One task as its agent sees it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::Duty;
use crate::{
    catalog::{Catalog, state, view::standby},
    codec::Since,
    ids::{NodeId, RevisionNo, ServiceId, ServiceName, SlotNo, TaskId},
    model::{Intent, Login, Mount, NetworkMode, OneOff, Role, Service, Task, Template},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Assignment {
    pub task: TaskId,
    pub service: ServiceId,
    pub name: ServiceName,
    pub slot: SlotNo,
    pub revision: RevisionNo,
    pub template: Arc<Template>,
    /// The output of its providers' `bind` commands.
    pub bound: BTreeMap<String, String>,
    /// The service's labels, for Swarm templates.
    pub labels: BTreeMap<String, String>,
    /// The login for the image's registry.
    pub login: Option<Login>,
    pub intent: Intent,
    pub standing: Disposition,
    pub monitor: Duration,
    pub start_timeout: Duration,
    pub drain_timeout: Duration,
    /// The task belongs to a `meshnode run`, and must not be reachable by the service's name.
    pub is_one_off: Since<2, bool>,
    /// For a sidecar, the task that it runs beside.
    pub main: Since<2, Option<TaskId>>,
    /// It uses a volume that may fail over.
    pub may_fail_over: Since<3, bool>,
    /// For a copy of a replicated service.
    pub duty: Since<3, Option<Duty>>,
}

/// Whether the catalog still has a use for a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Disposition {
    /// The slot depends on this task.
    Wanted,
    /// A duplicate: it may keep running, but is never restarted.
    Tolerated,
    /// The catalog has recorded how it ended.
    Finished,
    /// The catalog has dropped it.
    Dismissed,
}

impl Assignment {
    fn new(
        catalog: &Catalog,
        service: &Service,
        task: TaskId,
        slot: SlotNo,
        revision: RevisionNo,
    ) -> Self {
        let template = service.template(revision).clone();
        let bindings =
            catalog.providers_of(service.id).filter(|(it, _)| template.bound_to.contains(&it.name));
        Self {
            task,
            service: service.id,
            name: service.name.clone(),
            slot,
            revision,
            bound: bindings.flat_map(|(_, binding)| binding.environment.clone()).collect(),
            labels: service.settings.labels.clone(),
            login: template
                .container()
                .and_then(|it| service.logins.get(it.image.registry()))
                .cloned(),
            may_fail_over: Since(standby::is_fenced(catalog, service, &template, slot)),
            template,
            intent: Intent::Run,
            standing: Disposition::Wanted,
            monitor: service.monitor(),
            start_timeout: service.settings.start_timeout,
            drain_timeout: service.settings.drain_timeout,
            is_one_off: Since(false),
            main: Since(None),
            duty: Since(None),
        }
    }

    /// Whether the task may run only while its node has a lease.
    pub fn needs_lease(&self) -> bool {
        self.template.singleton || *self.may_fail_over || self.duty.iter().any(Duty::needs_lease)
    }

    /// Runs `command`, unless that is empty, without a replica's ports, ingress rules and hooks.
    pub fn of_one_off(
        catalog: &Catalog,
        service: &Service,
        task: TaskId,
        command: Vec<String>,
    ) -> Option<Self> {
        let OneOff { slot, revision, .. } = *service.one_offs.get(&task)?;
        let mut template = Template::clone(service.template(revision));
        if !command.is_empty() {
            template.command = command;
        }
        let networking = &mut template.networking;
        networking.expose = networking.targets().collect();
        (networking.ports, networking.ingress, template.post_start, template.pre_stop) =
            Default::default();
        *template.recipe = None;
        let assignment = Self::new(catalog, service, task, slot, revision);
        let main = Since(state::main_task(catalog, service, &template, slot).map(|it| it.id));
        Some(Self { template: Arc::new(template), is_one_off: Since(true), main, ..assignment })
    }

    /// A one-off task that runs `command` with no network, and with `mounts` for the service's.
    pub fn of_verification(
        catalog: &Catalog,
        service: &Service,
        (task, slot): (TaskId, SlotNo),
        command: Vec<String>,
        mounts: Vec<Mount>,
    ) -> Self {
        let revision = service.current_revision();
        let mut template = service.template(revision).as_deployed();
        (template.command, template.mounts) = (command, mounts);
        (template.networking, template.post_start, template.pre_stop) = Default::default();
        *template.recipe = None;
        if let Some(container) = template.container_mut() {
            (container.network_mode, container.sidecar) = (NetworkMode::None, Since(None));
        }
        let assignment = Self::new(catalog, service, task, slot, revision);
        Self { template: Arc::new(template), is_one_off: Since(true), ..assignment }
    }

    /// The task of the service `name` that this sidecar gets a network or volumes from on `node`.
    pub fn shared_task<'a>(
        &self,
        catalog: &'a Catalog,
        name: &str,
        node: NodeId,
    ) -> Option<(&'a Service, &'a Task)> {
        let service = catalog.service_named(&ServiceName::new(&self.name.project, name))?;
        if self.template.sidecar()?.of == name {
            return Some((service, service.tasks.get(&(*self.main)?)?));
        }
        let here =
            service.tasks.values().filter(|it| it.node == Some(node) && it.intent == Intent::Run);
        Some((service, here.max_by_key(|it| (it.slot == self.slot, it.role == Role::Primary))?))
    }

    /// The tasks of `service` on `node`.
    pub(super) fn all(catalog: &Catalog, service: &Service, node: NodeId) -> Vec<Self> {
        let assignment = |task: &Task| Self {
            intent: task.intent,
            main: task.main,
            duty: Since(Duty::of(catalog, service, task)),
            standing: match task.role {
                _ if task.end.is_some() => Disposition::Finished,
                Role::Primary | Role::Candidate => Disposition::Wanted,
                Role::Superseded | Role::Extra => Disposition::Tolerated,
            },
            ..Self::new(catalog, service, task.id, task.slot, task.revision)
        };
        service.tasks.values().filter(|task| task.node == Some(node)).map(assignment).collect()
    }
}
