//! Whether a task can keep running through a change of its service's ingress rules.

use std::collections::BTreeSet;

use crate::{
    catalog::Catalog,
    ids::RevisionNo,
    ingress::{routes_to_lowest_port, traefik_ports},
    model::{Service, Task, Template},
};

/// Whether `task` would be no different had it been made from the rollout's target. A port that has
/// had no requests is as untried as new code, and so is left to a judge if there is one.
pub fn can_keep_running(
    catalog: &Catalog,
    service: &Service,
    task: &Task,
    is_judged: bool,
) -> bool {
    let (old, new) = (service.template(task.revision), service.target());
    let node = task.node.and_then(|it| catalog.nodes.get(&it));
    // A container with an address of its own is reached on any port. Other tasks were given theirs.
    let has_every_port = new.is_networked() && node.is_some_and(|it| it.profile.underlay.is_some());
    let [ports, wanted] = [old, new].map(|it| routed_ports(it));
    let [main, wanted_main] = [old, new].map(|it| it.networking.targets().next());
    let has_ports = match has_every_port && !is_judged {
        true => wanted_main.is_some() || main.is_none(),
        false => wanted.is_subset(&ports) && main == wanted_main,
    };
    let needs_lowest_port =
        |it: &Template| it.container().is_some_and(|it| routes_to_lowest_port(&it.labels));

    old.as_deployed() != new.as_deployed()
        && without_rules(catalog, old) == without_rules(catalog, new)
        && has_ports
        && needs_lowest_port(old) >= needs_lowest_port(new)
        && !has_missed_restart(service, task.revision)
}

/// `rollout restart` adds a revision that is equal to the one before.
fn has_missed_restart(service: &Service, revision: RevisionNo) -> bool {
    let own = service.template(revision).as_deployed();
    let later = service.revisions.range(revision + 1..);
    let mut skipped = later.take_while(|(number, _)| **number < service.rollout.target);
    skipped.any(|(_, it)| it.template.as_deployed() == own)
}

fn routed_ports(template: &Template) -> BTreeSet<u16> {
    let labelled = template.container().map(|it| traefik_ports(&it.labels));
    template.networking.targets().chain(labelled.into_iter().flatten()).collect()
}

fn without_rules(catalog: &Catalog, template: &Template) -> Template {
    let mut rest = template.as_deployed();
    rest.networking.ingress.clear();
    // Unless the mesh serves these labels, a real Traefik may read them from the container.
    if let Some(it) = rest.container_mut().filter(|_| catalog.settings.ingress.traefik_labels) {
        it.labels.retain(|key, _| !key.to_ascii_lowercase().starts_with("traefik."));
    }
    rest
}
