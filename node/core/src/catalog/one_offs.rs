//! The tasks of `run`. They are recorded so that each has an address and its revision is kept, and so
//! that what a dead daemon has left of one can be found.

use super::{Catalog, Claim, Holder, NodeCapacity, Rejection, Unfit, Write};
use crate::{
    ids::{NodeId, ServiceId, ServiceName, SlotNo, TaskId},
    model::{EventKind, Intent, Node, OneOff, Role, Service, Task},
    text,
    time::Timestamp,
};

const MAX_PER_SERVICE: usize = 64;

impl OneOff {
    /// For the rules that place a slot's tasks.
    fn as_task(&self) -> Task {
        Task {
            id: TaskId(0),
            slot: self.slot,
            revision: self.revision,
            node: Some(self.node),
            role: Role::Extra,
            intent: Intent::Run,
            created_at: Timestamp::default(),
            rollout: None,
            judged: 0,
            reprieve: None,
            end: None,
            main: Default::default(),
        }
    }
}

impl Catalog {
    /// Beside the task of `slot` if that can be, as the image is there. The error has each node's name,
    /// and why it will not do.
    pub fn place_one_off(
        &self,
        service: &Service,
        slot: Option<SlotNo>,
    ) -> Result<OneOff, Vec<(String, Unfit)>> {
        let slot = slot.or(service.slots.get_min().map(|(slot, _)| *slot)).unwrap_or(1);
        let is_scheduled = service.is_scheduled();
        let revision =
            if is_scheduled { service.rollout.target } else { service.current_revision() };
        let on = |node: &Node| OneOff {
            node: node.id,
            generation: node.profile.generation,
            revision,
            slot,
        };
        let rank = |node: &Node| {
            let lacks_files = !service.equipped.is_empty() && !service.equipped.contains(&node.id);
            let has_slot =
                service.tasks.values().any(|it| (it.slot, it.node) == (slot, Some(node.id)));
            (
                lacks_files,
                !has_slot,
                self.ledger().claim(service.id, node.id).is_none(),
                self.ledger().tasks_on(node.id),
            )
        };
        let best = self
            .nodes
            .values()
            .filter(|it| self.fit_one_off(service, &on(it), it).is_ok())
            .min_by_key(|it| rank(it));
        best.map(|it| on(it)).ok_or_else(|| {
            let why = |node: &Node| {
                Some((node.name().into(), self.fit_one_off(service, &on(node), node).err()?))
            };
            self.nodes.values().filter_map(|it| why(it)).collect()
        })
    }

    /// With no command of its own, a one-off task is a second copy of the service.
    pub fn refuse_second_copy(&self, service: &Service, one_off: &OneOff) -> Result<(), Rejection> {
        let is_live = |it: &&Task| it.intent != Intent::Prepare && it.end.is_none();
        let data = service.exclusive_data(one_off.revision);
        // A one-off task has its own volumes where only the image declares them.
        let of_image = |name| {
            service.template(one_off.revision).image_volumes.kept().any(|(_, it)| it.name == name)
        };
        let data = text::list(data.iter().map(|(name, _)| *name).filter(|it| !of_image(*it)));
        let conflict =
            match service.tasks.values().filter(is_live).find(|it| it.slot == one_off.slot) {
                Some(task) if service.template(task.revision).singleton => {
                    "is a singleton, and is running".into()
                }
                Some(_) if !data.is_empty() => format!("is running and writes to {data}"),
                _ => return Ok(()),
            };
        Err(Rejection::Refused(format!(
            "{} {conflict}, so its own command cannot run a second time; give another command, use \
             `meshnode exec`, or suspend the service first",
            service.name
        )))
    }

    fn fit_one_off(&self, service: &Service, one_off: &OneOff, node: &Node) -> Result<(), Unfit> {
        let template = service.template(one_off.revision);
        // Even where the service's own tasks may leave their data: an empty volume would take its place.
        let is_pinned_elsewhere = template.has_local_state()
            && service.pin(one_off.slot, one_off.revision).is_some_and(|it| it != node.id);
        if is_pinned_elsewhere || !self.volumes.are_on(service, &one_off.as_task(), node) {
            return Err(Unfit::AwayFromData);
        }
        if let Some(sidecar) = template.sidecar()
            && self
                .main_task(service, template, one_off.slot)
                .is_none_or(|it| it.node != Some(node.id))
        {
            return Err(Unfit::Without(ServiceName::new(&service.name.project, &sidecar.of)));
        }
        let room = NodeCapacity::new(self, service, node);
        room.admits(template)?;
        let reserved =
            self.ledger().claim(service.id, node.id).map(|it| it.reserved).unwrap_or_default();
        match room.holds_beside_others(
            template,
            &Claim { reserved: reserved + template.reservations, ..Claim::default() },
        ) {
            // It publishes none.
            Ok(()) | Err(Unfit::Port(_)) => self.volumes.admit(service, &one_off.as_task(), node),
            Err(unfit) => Err(unfit),
        }
    }
}

impl Write {
    pub(super) fn begin_one_off(
        &mut self,
        id: ServiceId,
        task: TaskId,
        one_off: &OneOff,
    ) -> Result<(), Rejection> {
        let mut service = self.open_service(id)?;
        if service.one_offs.len() >= MAX_PER_SERVICE {
            return Err(Rejection::Refused(format!(
                "{} already has {MAX_PER_SERVICE} one-off tasks",
                service.name
            )));
        }
        let is_fit = |node: &Node| {
            node.profile.generation == one_off.generation
                && service.revisions.contains_key(&one_off.revision)
                && self.catalog.fit_one_off(&service, one_off, node).is_ok()
        };
        let node = self.catalog.nodes.get(&one_off.node).filter(|it| is_fit(it)).cloned();
        let node = node.ok_or_else(|| {
            Rejection::Outdated("the service or its node has just changed; try again".into())
        })?;
        let mut volumes = self.catalog.volumes.clone();
        volumes.settle(&self.catalog, &service, &one_off.as_task(), &node);
        self.catalog.volumes = volumes;
        if service.template(one_off.revision).is_networked() {
            self.catalog.addresses.grant(Holder::Task(task));
        }
        service.one_offs.insert(task, one_off.clone());
        let message = self.by_actor(&format!(
            "one-off task {task} of revision {} was started on {}",
            one_off.revision,
            node.name()
        ));
        self.event(EventKind::Task, Some(&service.name), message);
        self.put(service);
        Ok(())
    }

    pub(super) fn end_one_off(&mut self, id: ServiceId, task: TaskId, ending: &str) {
        let Ok(mut service) = self.service(id) else { return };
        if service.one_offs.remove(&task).is_some() {
            self.event(
                EventKind::Task,
                Some(&service.name),
                format!("one-off task {task} {}", text::one_line(ending)),
            );
            self.put(service);
        }
    }

    /// If the node returns, its agent ends them for that.
    pub(super) fn drop_one_offs_if_gone(&mut self, node: NodeId) {
        if self.catalog.nodes.get(&node).is_some_and(|it| !it.is_lost()) {
            return;
        }
        for (id, service) in self.catalog.services.clone() {
            for (task, _) in service.one_offs.iter().filter(|(_, it)| it.node == node) {
                self.end_one_off(id, *task, "was lost with its node");
            }
        }
    }
}
