//! Finding out afterwards that the mesh had no quorum, as nothing can be recorded meanwhile.
//!
//! A leader's own time without a quorum is the mesh's. Had the others gone on without it, they
//! would have recorded its loss, and it could not have been elected until it had heard of that.

use std::time::Duration;

use crate::time::Timestamp;

/// Longer than any election, and than the restart of a single node's daemon.
const SHORTEST_OUTAGE: Duration = Duration::from_secs(60);

/// When this node last had a sign of a quorum, on its monotonic clock.
pub struct LastQuorum {
    at: Timestamp,
    /// How much earlier it really was, as the clock may not reach back to the last daemon.
    earlier_by: Duration,
}

impl LastQuorum {
    pub fn at_start(now: Timestamp, earlier_by: Duration) -> Self {
        Self { at: now, earlier_by }
    }

    /// Call while this node leads a quorum, with the last heartbeat from an earlier leader.
    /// Returns the length of an outage that has just ended.
    pub fn renew(&mut self, now: Timestamp, last_beat: Option<Timestamp>) -> Option<Duration> {
        let without = match last_beat.filter(|it| *it >= self.at) {
            Some(beat) => now.since(beat),
            None => now.since(self.at) + self.earlier_by,
        };
        *self = Self { at: now, earlier_by: Duration::ZERO };
        (without >= SHORTEST_OUTAGE).then_some(without)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    fn second(number: u64) -> Timestamp {
        Timestamp(number * 1000)
    }

    #[test]
    fn a_power_cut_is_one_outage_and_so_is_a_leaders_time_alone() {
        let mut last = LastQuorum::at_start(second(10), HOUR);
        assert_eq!(last.renew(second(10), None), Some(HOUR));
        assert_eq!(last.renew(second(11), None), None);
        assert_eq!(last.renew(second(3611), None), Some(HOUR));
    }

    #[test]
    fn a_follower_counts_from_its_leaders_last_heartbeat_however_long_it_was_down_before() {
        let elected = |at| LastQuorum::at_start(second(10), HOUR).renew(at, Some(second(1000)));
        assert_eq!(elected(second(1003)), None);
        assert_eq!(elected(second(4600)), Some(HOUR));
    }
}
