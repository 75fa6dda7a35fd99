//! What `deploy` and `why` say about standby copies.

use std::collections::BTreeSet;

use super::users::set_of;
use crate::{
    catalog::{Catalog, Failover, NodeCapacity, StandbySet, state},
    ids::NodeId,
    model::{Scale, Service, StandbyPolicy},
    text,
};

/// The services whose revision, settings or scale a deploy has changed.
pub fn redeployed<'a>(
    before: &'a Catalog,
    after: &'a Catalog,
) -> impl Iterator<Item = &'a Service> {
    let differs = |old: &Service, new: &Service| {
        (old.target(), &old.settings, old.scale) != (new.target(), &new.settings, new.scale)
    };
    after.services_changed_since(before).filter_map(move |(old, new)| {
        new.filter(|new| new.removal.is_none() && old.is_none_or(|it| differs(it, new)))
    })
}

/// For a service that a deploy has changed.
pub fn deploy_warnings(catalog: &Catalog, service: &Service, voters: usize) -> Vec<String> {
    let (name, template, mut warnings) = (&service.name, service.target(), Vec::new());
    let mut pinning = template.local_volumes().filter(|it| it.is_fixed());
    if let Scale::Replicas(count @ 2..) = service.scale
        && let Some(volume) = pinning.find(|it| state::copies_wanted(service, it) == 1)
    {
        warnings.push(format!(
            "all {count} replicas of {name} run on one host, because they share volume {}; to \
             spread them, use shared storage, or put {{{{.Task.Slot}}}} in the volume's name",
            volume.name
        ));
    }
    let Some(copies) = service.settings.standbys.values().map(|it| it.copies as usize).max() else {
        return warnings;
    };
    if voters < 3 {
        warnings.push(format!(
            "{name} runs only while its node has a lease, because its volume has a standby. The \
             mesh has {}, so losing one stops the service, and nothing can fail over; use three \
             nodes",
            text::count(voters, "voter")
        ));
    }
    let policies = service.settings.standbys.values();
    let least = catalog.nodes.values().map(|it| StandbyPolicy::least_useful_loss(it)).max();
    if let Some(least) =
        least.filter(|it| policies.filter_map(|it| it.max_loss).any(|most| most < *it))
    {
        warnings.push(format!(
            "{name} may not fail over by itself with a `max_loss` below {}, because a loss counts \
             the failure timeout as well as the lease; raise `max_loss`",
            text::duration(least)
        ));
    }
    let nodes = catalog.nodes.values().map(|it| NodeCapacity::new(catalog, service, it));
    let fitting = nodes.filter(|it| it.admits(template).is_ok()).count();
    if fitting <= copies && template.placement.with.is_empty() {
        warnings.push(format!(
            "{name} needs {} for its volume and the standby copies, and can run on {fitting}",
            text::count(copies + 1, "node")
        ));
    }
    let others = template.local_volumes().map(|it| &it.name);
    let others = text::list(others.filter(|it| !service.settings.standbys.contains_key(*it)));
    if !others.is_empty() {
        warnings.push(format!(
            "{name} also mounts volume {others}, so that is copied too, and fails over with the \
             same loss"
        ));
    }
    warnings
}

/// What is wrong with the standby copies of a service's volumes, if their home is running.
pub fn problems_of(catalog: &Catalog, service: &Service) -> BTreeSet<String> {
    let slots = service.homes.keys().take_while(|_| !catalog.standbys.is_empty());
    let sets = slots.filter_map(|slot| set_of(catalog, service.target(), *slot));
    let describe = |set: &StandbySet| {
        let why = set.behind.as_ref().filter(|_| !catalog.is_out_of_reach(set.home))?;
        Some(format!("the standby copies of volume {} are behind: {why}", text::list(&set.volumes)))
    };
    sets.filter_map(describe).collect()
}

/// For a command on a volume whose home is lost, if a failover may be the better choice.
pub fn failover_hint(catalog: &Catalog, name: &str) -> Option<String> {
    let set = catalog.standbys.of_volume(name).filter(|it| catalog.is_out_of_reach(it.home))?;
    let has_copy = |it: &&NodeId| set.may_have_copy(**it);
    let nodes = text::list(set.nodes.iter().filter(has_copy).map(|it| catalog.node_name(*it)));
    (!nodes.is_empty()).then(|| {
        format!(
            "its node is lost, and you can use its standby copy on {nodes} with `meshnode volume \
             failover {name}`"
        )
    })
}

/// For a set whose home is lost.
pub fn failover_advice(catalog: &Catalog, set: &StandbySet) -> Vec<String> {
    let (volumes, first) = (text::list(&set.volumes), set.volumes.first());
    let failover = match Failover::of(catalog.whole(), set) {
        Ok(failover) => failover,
        Err(why) => return vec![format!("volume {volumes} cannot fail over: {why}")],
    };
    let usable = failover.copies.iter().map(|it| {
        let limit = match failover.max_loss {
            Some(most) if it.copy.loss > most => {
                format!(", which is more than `max_loss` ({})", text::duration(most))
            }
            _ => String::new(),
        };
        format!(
            "volume {volumes} has a standby copy on {node} from {}, which is missing up to {} of \
             writes{limit}; use it with `meshnode volume failover {} {node}`",
            it.copy.at,
            text::seconds(it.copy.loss),
            first.map_or("", String::as_str),
            node = catalog.node_name(it.node),
        )
    });
    let unusable = failover.unusable.iter().map(|(node, why)| {
        let node = catalog.node_name(*node);
        format!("volume {volumes} cannot fail over to its standby {node}, which {why}")
    });
    usable.chain(unusable).collect()
}
