//! The requests of a rollout's new and stable revision, side by side.

use std::{collections::VecDeque, time::Duration};

use super::counts::Traffic;
use crate::{
    ids::{Index, RevisionNo},
    model::{Intent, Judgement, Service},
    time::Timestamp,
};

const PERIODS: usize = 32;
/// A period also ends once it is this long and the new revision has had this many requests in it.
const FULL_PERIOD: (Duration, u64) = (Duration::from_secs(30), 100);

#[derive(Clone, Debug)]
pub struct Trial {
    pub rollout: Index,
    pub began_at: Timestamp,
    /// When a request of the new revision was last found to have failed.
    pub last_error_at: Option<Timestamp>,
    pub periods: VecDeque<Period>,
    /// The new and the stable revision's requests in the periods that are no longer kept.
    earlier: (Traffic, Traffic),
    new: RevisionNo,
    stable: Option<RevisionNo>,
}

#[derive(Clone, Debug)]
pub struct Period {
    pub from: Timestamp,
    pub until: Timestamp,
    pub new: Traffic,
    pub stable: Traffic,
    /// What the split between the two depends on: the share, and how many tasks each has.
    split: (Judgement, usize, usize),
}

impl Period {
    fn add_to(&self, (new, stable): &mut (Traffic, Traffic)) {
        new.add(&self.new);
        stable.add(&self.stable);
    }
}

impl Trial {
    pub(super) fn new(service: &Service, now: Timestamp) -> Self {
        let (rollout, new) = (service.rollout.id, service.rollout.target);
        let stable = service.newest_stable(Some(new));
        let (periods, earlier) = Default::default();
        Self { rollout, began_at: now, last_error_at: None, periods, earlier, new, stable }
    }

    /// Of the new and of the stable revision.
    pub fn totals(&self) -> (Traffic, Traffic) {
        let mut totals = self.earlier.clone();
        self.periods.iter().for_each(|period| period.add_to(&mut totals));
        totals
    }

    /// Begins a period, if one is due.
    pub(super) fn follow(&mut self, service: &Service, now: Timestamp) {
        let started = || service.tasks.values().filter(|it| it.intent == Intent::Run);
        let running = |revision| started().filter(|it| Some(it.revision) == revision).count();
        let split = (service.rollout.judgement, running(Some(self.new)), running(self.stable));
        if let Some(last) = self.periods.back_mut() {
            last.until = now;
            let is_full =
                now.since(last.from) >= FULL_PERIOD.0 && last.new.requests >= FULL_PERIOD.1;
            if last.split == split && !is_full {
                return;
            }
        }
        // One in which the new revision had no request has nothing to compare.
        self.periods.retain(|it| it.new.requests > 0);
        let surplus = self.periods.len().saturating_sub(PERIODS - 1);
        self.periods.drain(..surplus).for_each(|period| period.add_to(&mut self.earlier));
        let (new, stable) = Default::default();
        self.periods.push_back(Period { from: now, until: now, new, stable, split });
    }

    /// Returns whether the new revision has failed a request.
    pub(super) fn add(&mut self, revision: RevisionNo, traffic: &Traffic, now: Timestamp) -> bool {
        match self.periods.back_mut() {
            Some(period) if revision == self.new => period.new.add(traffic),
            Some(period) if Some(revision) == self.stable => period.stable.add(traffic),
            _ => {}
        }
        let has_failed = revision == self.new && traffic.errors > 0;
        self.last_error_at = self.last_error_at.max(has_failed.then_some(now));
        has_failed
    }
}
