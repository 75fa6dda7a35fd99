//! The tasks that use volumes with standby copies.

use std::collections::BTreeSet;

use crate::{
    catalog::{Catalog, Claim, StandbySet},
    ids::{NodeId, ServiceName, SlotNo},
    model::{Service, Template},
};

/// The set of the volumes that a task of `template` mounts in `slot`.
pub fn set_of<'a>(
    catalog: &'a Catalog,
    template: &Template,
    slot: SlotNo,
) -> Option<&'a StandbySet> {
    let mut mounted = template.local_volumes().take_while(|_| !catalog.standbys.is_empty());
    mounted.find_map(|it| Some(&**catalog.standbys.of_volume(&it.name_in(slot))?))
}

/// Whether a task uses a volume that may fail over, and so may run only while it has a lease.
pub fn is_fenced(catalog: &Catalog, service: &Service, template: &Template, slot: SlotNo) -> bool {
    if catalog.standbys.is_empty() {
        return false;
    }
    // A sidecar gets its lenders' volumes, and may lend them on.
    let (mut borrowers, mut lenders) = (vec![template], BTreeSet::new());
    while let Some(borrower) = borrowers.pop() {
        let names = borrower.sidecar().into_iter().flat_map(|it| &it.volumes_from);
        for (name, _) in names.filter(|(name, _)| lenders.insert(name)) {
            let name = ServiceName::new(&service.name.project, name);
            let Some(lender) = catalog.service_named(&name) else { continue };
            for template in lender.templates_in_use() {
                if lender.homes.keys().any(|slot| set_of(catalog, template, *slot).is_some()) {
                    return true;
                }
                borrowers.push(template);
            }
        }
    }
    set_of(catalog, template, slot).is_some()
}

/// What the tasks of lost homes would use on their standby `node`.
pub fn awaited_claim(catalog: &Catalog, node: NodeId) -> Claim {
    let mut claim = Claim::default();
    let sets = catalog.standbys.in_use().filter(|it| it.nodes.contains(&node));
    for set in sets.filter(|it| catalog.is_out_of_reach(it.home)) {
        for service in catalog.services_on(set.home) {
            let tasks = service.tasks.values().filter(|task| {
                let own = set_of(catalog, service.template(task.revision), task.slot);
                task.node == Some(set.home) && own.is_some_and(|it| it.id == set.id)
            });
            tasks.for_each(|it| claim.add(&Claim::of_slot(service, [it])));
        }
    }
    claim
}
