//! Which problems have lasted long enough to raise an alert, and which have been gone long enough
//! to end it.

use std::{collections::BTreeMap, time::Duration};

use super::HealthProblem;
use crate::{catalog::RecordedProblems, model::AlertKind, time::Timestamp};

/// How long a problem must be gone. This doubles each time that it comes back soon after its end.
const QUIET: Duration = Duration::from_secs(10);
const LONGEST_QUIET: Duration = Duration::from_secs(640);

/// The timers of one service or node. A successor starts them again, which only delays an alert.
#[derive(Debug, Default)]
pub struct Alarm {
    /// Whether each kind is present, and since when that is so.
    states: BTreeMap<AlertKind, (bool, Timestamp)>,
    /// How long each kind that has ended had to be gone, and when it ended.
    endings: BTreeMap<AlertKind, (Duration, Timestamp)>,
    /// When to review again even if nothing has changed.
    pub wake_at: Option<Timestamp>,
}

impl Alarm {
    /// Returns the problems to record, if they differ from those that are.
    pub fn review(
        &mut self,
        present: &[HealthProblem],
        recorded: &RecordedProblems,
        now: Timestamp,
    ) -> Option<BTreeMap<AlertKind, String>> {
        let mut all = BTreeMap::from_iter(recorded.iter().map(|(kind, it)| (*kind, &it.message)));
        all.extend(present.iter().map(|it| (it.kind, &it.message)));
        self.states.retain(|kind, _| all.contains_key(kind));
        self.wake_at = None;

        all.retain(|kind, _| {
            let is_present = present.iter().any(|it| it.kind == *kind);
            self.is_lasting(*kind, is_present, recorded.get(kind).map(|it| it.since), now)
        });
        let lasting = all.iter().map(|(kind, message)| (*kind, String::clone(message)));
        all.keys().ne(recorded.keys()).then(|| lasting.collect())
    }

    fn is_lasting(
        &mut self,
        kind: AlertKind,
        is_present: bool,
        recorded_at: Option<Timestamp>,
        now: Timestamp,
    ) -> bool {
        let state = self.states.entry(kind).or_insert((is_present, now));
        if state.0 != is_present {
            *state = (is_present, now);
        }
        let since = state.1;
        match (is_present, recorded_at) {
            (true, Some(_)) => true,
            (_, None) => kind.delay().is_some_and(|it| self.has_passed(since + it, now)),
            (false, Some(recorded_at)) => {
                let quiet = match self.endings.get(&kind) {
                    // Its end has been decided, and is yet to be recorded.
                    Some((_, at)) if *at >= since => return false,
                    Some((quiet, at)) if recorded_at.since(*at) < LONGEST_QUIET => *quiet * 2,
                    _ => QUIET,
                };
                let quiet = quiet.min(LONGEST_QUIET);
                let has_ended = self.has_passed(since + quiet, now);
                self.endings.extend(has_ended.then_some((kind, (quiet, now))));
                !has_ended
            }
        }
    }

    fn has_passed(&mut self, deadline: Timestamp, now: Timestamp) -> bool {
        if now < deadline {
            self.wake_at = Some(self.wake_at.map_or(deadline, |it| it.min(deadline)));
        }
        deadline <= now
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::RecordedProblem;

    /// The seconds at which the record changes, for a service that is down whenever `is_down`.
    fn changes(seconds: u64, is_down: impl Fn(u64) -> bool) -> Vec<u64> {
        let (mut alarm, mut recorded) = (Alarm::default(), RecordedProblems::new());
        let is_change = |second: &u64| {
            let (down, now) =
                (HealthProblem::new(AlertKind::ServiceDown, ""), Timestamp(second * 1000));
            let present = Vec::from_iter(is_down(*second).then_some(down));
            let Some(lasting) = alarm.review(&present, &recorded, now) else { return false };
            let record = |(kind, message)| (kind, RecordedProblem { since: now, message });
            recorded = lasting.into_iter().map(record).collect();
            true
        };
        (0..seconds).filter(is_change).collect()
    }

    #[test]
    fn a_short_outage_raises_nothing_and_a_short_recovery_ends_nothing() {
        assert!(changes(100, |it| it % 10 < 8).is_empty());
        assert_eq!(changes(200, |it| it < 100 && it % 30 < 25), [10, 110]);
    }

    #[test]
    fn a_flapping_service_alerts_a_few_times_and_not_all_night() {
        assert_eq!(changes(36_000, |it| it % 50 < 20), [10, 30, 60, 90, 110]);
    }
}
