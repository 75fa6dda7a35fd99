//! A gateway's counts by route, and how a supervisor reads them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{
    counts::Attempt,
    outcome::Outcome,
    route::{MAX_ROUTES, OTHER_ROUTES, Route, RouteTable, section_of},
    tally::Tally,
};
use crate::{ids::RevisionNo, model::ReplaySettings, time::Timestamp};

const REVISIONS_PER_ROUTE: usize = 4;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReplayOrder {
    pub new: RevisionNo,
    pub stable: Option<RevisionNo>,
    pub settings: ReplaySettings,
    pub wants_list: bool,
    /// For each, one request goes to both revisions.
    pub routes: Vec<Route>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RouteQuery {
    /// The `at` of the last report. Counts that have not changed since are left out.
    pub after: Timestamp,
    pub replay: Option<ReplayOrder>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RouteReport {
    /// By the gateway's clock.
    pub at: Timestamp,
    pub counts: Vec<(RouteKey, RouteCount)>,
    /// The routes that it can replay, if it was asked and knows of a new task.
    pub replayable: Option<Vec<Route>>,
    /// How many earlier replays have not ended.
    pub replaying: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RouteKey {
    pub route: Route,
    pub revision: RevisionNo,
    pub is_replay: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RouteCount {
    /// It tells a count that began anew from one that went on.
    pub since: Timestamp,
    pub changed_at: Timestamp,
    pub tally: Tally,
}

#[derive(Default)]
pub struct RouteMeter {
    live: RouteTable<ByRevision>,
    other: ByRevision,
    replayed: RouteTable<ByRevision>,
}

#[derive(Default)]
struct ByRevision(BTreeMap<RevisionNo, RouteCount>);

impl ByRevision {
    fn record(&mut self, revision: RevisionNo, attempt: Attempt, now: Timestamp) {
        if self.0.len() >= REVISIONS_PER_ROUTE && !self.0.contains_key(&revision) {
            let oldest = self.0.iter().min_by_key(|(_, it)| it.changed_at).map(|(it, _)| *it);
            self.0.retain(|it, _| Some(*it) != oldest);
        }
        let first = || RouteCount { since: now, changed_at: now, tally: Tally::default() };
        let count = self.0.entry(revision).or_insert_with(first);
        count.tally.record(attempt);
        count.changed_at = now;
    }
}

impl RouteMeter {
    /// A route gets counts of its own once it is known to exist, so scanners take up no room. Until
    /// then it counts for its section whatever its outcome, which keeps revisions comparable.
    pub fn record(&mut self, route: &str, revision: RevisionNo, attempt: Attempt, now: Timestamp) {
        if let Some(own) = self.live.get_mut(route, now) {
            return own.record(revision, attempt, now);
        }
        let section = section_of(route);
        let known = section.as_ref().and_then(|it| self.live.get_mut(it, now));
        known.unwrap_or(&mut self.other).record(revision, attempt, now);
        if attempt.outcome.is_some_and(|it| it != Outcome::ClientError) {
            section.iter().for_each(|it| _ = self.live.admit(it, now));
            self.live.admit(route, now);
        }
    }

    pub fn record_replay(
        &mut self,
        route: &str,
        revision: RevisionNo,
        attempt: Attempt,
        now: Timestamp,
    ) {
        self.replayed
            .admit(route, now)
            .into_iter()
            .for_each(|it| it.record(revision, attempt, now));
    }

    /// So that one rollout's replays take no room from the next one's.
    pub fn forget_replays(&mut self) {
        self.replayed = RouteTable::default();
    }

    pub fn report(&self, after: Timestamp, now: Timestamp) -> RouteReport {
        let live = self.live.iter().map(|(route, it)| (&**route, false, it));
        let replayed = self.replayed.iter().map(|(route, it)| (&**route, true, it));
        let mut counts = Vec::new();
        for (route, is_replay, all) in
            live.chain([(OTHER_ROUTES, false, &self.other)]).chain(replayed)
        {
            for (&revision, count) in all.0.iter().filter(|(_, it)| it.changed_at >= after) {
                counts.push((RouteKey { route: route.into(), revision, is_replay }, count.clone()));
            }
        }
        RouteReport { at: now, counts, ..RouteReport::default() }
    }
}

/// A supervisor's copy of one gateway's counts.
#[derive(Clone, Debug, Default)]
pub(super) struct RouteReader {
    pub read_at: Timestamp,
    counts: BTreeMap<RouteKey, RouteCount>,
    has_begun: bool,
}

impl RouteReader {
    /// Returns what has been added. A first report has only totals, so it adds nothing.
    pub fn read(&mut self, report: RouteReport) -> Vec<(RouteKey, Tally)> {
        let mut added = Vec::new();
        for (key, count) in report.counts {
            let earlier = self.counts.get(&key).filter(|it| it.since == count.since);
            let tally = match earlier {
                Some(earlier) => count.tally.since(&earlier.tally),
                None if self.has_begun && count.since >= self.read_at => count.tally.clone(),
                None => Tally::default(),
            };
            added.extend((tally != Tally::default()).then(|| (key.clone(), tally)));
            self.counts.insert(key, count);
        }
        // The gateway evicts routes without saying so.
        if self.counts.len() > 3 * MAX_ROUTES * REVISIONS_PER_ROUTE {
            let mut times = Vec::from_iter(self.counts.values().map(|it| it.changed_at));
            let middle = times.len() / 2;
            let median = *times.select_nth_unstable(middle).1;
            self.counts.retain(|_, it| it.changed_at > median);
        }
        (self.read_at, self.has_begun) = (report.at, true);
        added
    }

    /// All that the gateway has counted of a revision's visitors.
    pub fn totals(&self, revision: RevisionNo) -> impl Iterator<Item = (&Route, &Tally)> {
        let own =
            self.counts.iter().filter(move |(it, _)| it.revision == revision && !it.is_replay);
        own.map(|(key, count)| (&key.route, &count.tally))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scanners_take_no_room_and_each_request_is_read_once() {
        let (mut meter, mut reader) = (RouteMeter::default(), RouteReader::default());
        let mut read = BTreeMap::<Route, u64>::new();
        reader.read(meter.report(reader.read_at, Timestamp(0)));
        for number in 0..3000 {
            let now = Timestamp(number / 7);
            let (route, outcome) = match number % 3 {
                0 => ("GET /cart".into(), Outcome::Ok),
                _ => (format!("GET /wp-{number}/admin"), Outcome::ClientError),
            };
            meter.record(&route, 1, Attempt { outcome: Some(outcome), ..Attempt::default() }, now);
            for (key, tally) in reader.read(meter.report(reader.read_at, now)) {
                *read.entry(key.route).or_default() += tally.requests;
            }
        }
        assert_eq!(read, [("*".into(), 2001), ("GET /cart".into(), 999)].into());
    }
}
