//! The requests of a rollout's new and stable revision, side by side.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use super::{
    counts::Traffic,
    replay::Replay,
    route_meter::RouteKey,
    sides::{ByAge, ByRoute, Side},
    tally::Tally,
};
use crate::{
    ids::{Index, RevisionNo, TaskId},
    model::{Intent, Judgement, Phase, Service},
    time::Timestamp,
};

const PERIODS: usize = 32;
/// A period also ends once it is this long and the new revision has had this many requests in it.
const FULL_PERIOD: (Duration, u64) = (Duration::from_secs(30), 100);

#[derive(Clone, Debug)]
pub struct Trial {
    pub rollout: Index,
    pub began_at: Timestamp,
    /// When the judge was first found to have answered.
    pub answered_at: Option<Timestamp>,
    /// When there was last something that the judge should hear at once, such as a failure.
    pub news_at: Option<Timestamp>,
    pub routes: ByRoute,
    pub by_age: ByAge,
    /// With `x-mesh.replay_requests`, until the revision has passed.
    pub replay: Option<Replay>,
    pub periods: VecDeque<Period>,
    /// The new and the stable revision's requests in the periods that are no longer kept.
    earlier: (Traffic, Traffic),
    /// How many requests each new task has answered.
    answered: BTreeMap<TaskId, u64>,
    pub(super) new: RevisionNo,
    pub(super) stable: Option<RevisionNo>,
}

#[derive(Clone, Debug)]
pub struct Period {
    pub from: Timestamp,
    pub until: Timestamp,
    pub new: Traffic,
    pub stable: Traffic,
    pub routes: ByRoute,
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
        let (answered_at, news_at, routes, by_age, replay) = Default::default();
        let (periods, earlier, answered) = Default::default();
        Self {
            rollout,
            began_at: now,
            answered_at,
            news_at,
            routes,
            by_age,
            replay,
            periods,
            earlier,
            answered,
            new,
            stable,
        }
    }

    /// Of the new and of the stable revision.
    pub fn totals(&self) -> (Traffic, Traffic) {
        let mut totals = self.earlier.clone();
        self.periods.iter().for_each(|period| period.add_to(&mut totals));
        totals
    }

    pub(super) fn follow(&mut self, service: &Service, now: Timestamp) {
        let judgement = service.rollout.judgement;
        if judgement != Judgement::Unasked {
            self.answered_at.get_or_insert(now);
        }
        // After a pause it begins anew.
        let is_due = judgement != Judgement::Passed && service.rollout.phase() == Phase::Running;
        let settings = service.settings.replay.as_ref().filter(|_| is_due);
        if settings != self.replay.as_ref().map(|it| &it.settings) {
            self.replay = settings.cloned().map(Replay::new);
        }
        self.advance_replay(now);
        self.answered.retain(|task, _| service.tasks.contains_key(task));
        self.begin_period_if_due(service, now);
    }

    /// Returns whether the judge should be asked at once.
    pub(super) fn advance_replay(&mut self, now: Timestamp) -> bool {
        let has_answer = self.answered_at.is_some();
        let is_covered = self.replay.as_mut().is_some_and(|it| it.advance(has_answer, now));
        self.note_news(is_covered, now)
    }

    fn begin_period_if_due(&mut self, service: &Service, now: Timestamp) {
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
        let (new, stable, routes) = Default::default();
        self.periods.push_back(Period { from: now, until: now, new, stable, routes, split });
    }

    fn side_of(&self, revision: RevisionNo) -> Option<Side> {
        Side::of(revision, (self.new, self.stable))
    }

    /// Returns whether the judge should hear of it at once.
    pub(super) fn add(
        &mut self,
        task: TaskId,
        revision: RevisionNo,
        traffic: &Traffic,
        now: Timestamp,
    ) -> bool {
        let side = self.side_of(revision);
        match (self.periods.back_mut(), side) {
            (Some(period), Some(Side::New)) => {
                period.new.add(traffic);
                self.by_age.add(self.answered.entry(task).or_default(), traffic);
            }
            (Some(period), Some(Side::Stable)) => period.stable.add(traffic),
            _ => {}
        }
        self.note_news(side == Some(Side::New) && traffic.errors > 0, now)
    }

    /// Like [`Self::add`].
    pub(super) fn add_route(&mut self, key: &RouteKey, tally: &Tally, now: Timestamp) -> bool {
        let Some(side) = self.side_of(key.revision) else { return false };
        if key.is_replay {
            self.replay.iter_mut().for_each(|it| it.add(&key.route, side, tally));
        } else if let Some(period) = self.periods.back_mut() {
            period.routes.add(&key.route, side, tally);
            self.routes.add(&key.route, side, tally);
        }
        self.note_news(side == Side::New && tally.notable() > 0, now)
    }

    fn note_news(&mut self, is_news: bool, now: Timestamp) -> bool {
        self.news_at = self.news_at.max(is_news.then_some(now));
        is_news
    }
}
