//! What a judged rollout means for a service's traffic.

use crate::{
    catalog::{Catalog, state},
    ids::RevisionNo,
    model::Service,
};

/// Traffic is withdrawn from a revision only while the other tasks would get at most this many
/// times their even share. Late in a rollback, all of it could otherwise fall on the first task
/// that is back.
const MAX_OVERLOAD: usize = 4;

/// The revision that gets only a share of the requests, and that share, unless it is zero.
pub fn traffic_share(catalog: &Catalog, service: &Service) -> Option<(RevisionNo, f64)> {
    state::judged_share(catalog, service).filter(|(_, share)| *share > 0.0)
}

/// Removes the tasks that should get no traffic from `healthy`, all of a service's healthy tasks.
pub fn withdraw_tasks<T>(
    catalog: &Catalog,
    service: &Service,
    healthy: &mut Vec<T>,
    revision_of: impl Fn(&T) -> RevisionNo,
) {
    let judged = state::judged_share(catalog, service);
    let is_served = |task: &T| {
        let revision = revision_of(task);
        judged != Some((revision, 0.0)) && !service.rollout.withdrawn.contains(&revision)
    };
    if judged.is_none() && service.rollout.withdrawn.is_empty() {
        return;
    }
    let others = healthy.iter().filter(|it| is_served(it)).count();
    if others > 0 && others * MAX_OVERLOAD >= healthy.len().min(service.slots.len()) {
        healthy.retain(is_served);
    }
}
