//! What a judged rollout means for a service's traffic.

use super::Catalog;
use crate::{
    ids::RevisionNo,
    model::{Judgement, Service},
    policy::Hook,
};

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

    /// The revision that is held to a part of the requests, and that part. It outlasts an abort.
    pub fn traffic_share(&self, service: &Service) -> Option<(RevisionNo, f64)> {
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
