//! Refusing a standby that could never take over.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    catalog::{Catalog, Rejection, Result, state, view::standby::redeployed},
    ids::ServiceId,
    model::Service,
    policy::Reschedule,
};

/// Services that share volumes, directly or through others, and so fail over together.
type Group<'a> = BTreeMap<ServiceId, &'a Service>;

/// For a deploy. It covers every service that a changed one is tied to.
pub fn check_effect(before: &Catalog, after: &Catalog) -> Result<()> {
    let changed = BTreeSet::from_iter(redeployed(before, after).map(|it| it.id));
    let staying = after.services.values().map(|it| &**it).filter(|it| it.removal.is_none());
    let (with_data, mut seen) = (Vec::from_iter(staying.filter(|it| has_data(it))), Group::new());
    for service in &with_data {
        let Some(volume) = service.settings.standbys.keys().next() else { continue };
        if seen.contains_key(&service.id) {
            continue;
        }
        let group = group_of(service, &with_data);
        let refusal = |it: &Service, why| {
            Rejection::invalid(&it.name, format!("volume {volume} cannot have a standby: {why}"))
        };
        let is_changed = |it: &Service| changed.contains(&it.id);
        for user in group.values() {
            if group.values().any(|it| is_changed(it)) {
                check_user(after, user).map_err(|why| refusal(user, why))?;
            }
            let mut others = with_data.iter().filter(|it| !group.contains_key(&it.id));
            let is_tied =
                |it: &Service| runs_beside(after, it, user) || runs_beside(after, user, it);
            if let Some(other) =
                others.find(|it| (is_changed(it) || is_changed(user)) && is_tied(it))
            {
                let why = format!(
                    "{} must run on the same node, and has data of its own; keep that in a named \
                     volume that both services mount, or list it under `x-mesh.disposable`",
                    other.name
                );
                return Err(refusal(user, why));
            }
        }
        seen.extend(group);
    }
    Ok(())
}

fn has_data(service: &Service) -> bool {
    let template = service.target();
    template.local_volumes().next().is_some() || template.data_paths().next().is_some()
}

fn group_of<'a>(first: &'a Service, all: &[&'a Service]) -> Group<'a> {
    let (mut group, mut pending) = (Group::from([(first.id, first)]), vec![first]);
    while let Some(service) = pending.pop() {
        let is_own = |name: &str| {
            service.target().local_volumes().any(|it| state::may_be_equal(&it.name, name))
        };
        let sharing =
            all.iter().filter(|it| it.target().local_volumes().any(|it| is_own(&it.name)));
        pending.extend(sharing.filter(|it| group.insert(it.id, it).is_none()));
    }
    group
}

fn runs_beside(catalog: &Catalog, service: &Service, other: &Service) -> bool {
    let template = service.target();
    let shares =
        template.sidecar().is_some_and(|it| it.shares_network || !it.volumes_from.is_empty());
    template.placement.with.contains(&other.name)
        || shares
            && state::main_service(catalog, service, template).is_some_and(|it| it.id == other.id)
}

fn check_user(catalog: &Catalog, service: &Service) -> Result<(), String> {
    let lease = catalog.nodes.values().map(|it| it.profile.lease()).max().unwrap_or_default();
    for policy in service.settings.standbys.values() {
        policy.check().and_then(|()| policy.check_against(lease))?;
    }
    if service.settings.reschedule == Reschedule::Always {
        return Err(
            "`reschedule: always` would start the service without its data; remove that".into()
        );
    }
    if let Some(volume) = service.target().local_volumes().find(|it| it.has_driver()) {
        return Err(format!(
            "volume {} has a driver or options, so it cannot be copied",
            volume.name
        ));
    }
    state::check_movable(service, service.target()).map_err(|it| it.to_string())
}
