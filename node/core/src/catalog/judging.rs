//! What a judged rollout means for a service's traffic.

use std::collections::BTreeSet;

use super::Catalog;
use crate::{
    ids::RevisionNo,
    model::{Judgement, Service},
    policy::Hook,
};

/// Traffic is taken off a revision only while the other tasks would get no more than this many times
/// their even part. Late in a rollout, all of it could otherwise fall on the first task that is back.
const MAX_OVERLOAD: usize = 4;

impl Catalog {
    /// Whether a `judge` has, or had, the last word on the service's latest rollout.
    pub fn is_judged(&self, service: &Service) -> bool {
        service.has_unproven_update() && self.policies.is_chosen(service, Hook::Judge)
    }

    /// Whether `judge` is asked about it now, if only as a shadow.
    pub fn is_being_judged(&self, service: &Service) -> bool {
        service.rollout.is_active()
            && service.has_unproven_update()
            && self.policies.is_consulted(service, Hook::Judge)
    }

    /// The revision that gets only a part of the requests, and that part, unless that is none at all.
    pub fn traffic_share(&self, service: &Service) -> Option<(RevisionNo, f64)> {
        self.judged_share(service).filter(|(_, share)| *share > 0.0)
    }

    /// Takes those that are to get no traffic out of `healthy`, which are all of a service's healthy tasks.
    pub fn withdraw<T>(
        &self,
        service: &Service,
        healthy: &mut Vec<T>,
        revision_of: impl Fn(&T) -> RevisionNo,
    ) {
        let judged = self.judged_share(service);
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

    /// What a rollout to `target` keeps from traffic. An undo or the next deploy must not give it back.
    pub(super) fn withdrawn_after(
        &self,
        service: &Service,
        target: RevisionNo,
    ) -> BTreeSet<RevisionNo> {
        let rollout = &service.rollout;
        let is_held = self.judged_share(service).is_some()
            || self.is_judged(service) && matches!(*rollout.judgement, Judgement::Waiting { .. });
        let revisions =
            rollout.withdrawn.iter().copied().chain(is_held.then_some(rollout.submitted));
        let has_tasks = |revision| service.tasks.values().any(|it| it.revision == revision);
        revisions.filter(|it| *it != target && has_tasks(*it)).collect()
    }

    /// It outlasts an abort.
    fn judged_share(&self, service: &Service) -> Option<(RevisionNo, f64)> {
        let share = match *service.rollout.judgement {
            Judgement::Withdrawing { .. } | Judgement::Withdrawn => 0.0,
            _ if service.rollout.went_through() || !self.is_judged(service) => return None,
            Judgement::Unasked => 0.0,
            Judgement::Waiting { share } => share?,
            Judgement::Passed => return None,
        };
        Some((service.rollout.submitted, share))
    }
}
