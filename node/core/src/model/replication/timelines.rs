//! The history of the primary's log: which slot wrote each part, and in which terms.
//!
//! As with Kafka's leader epochs, it tells from a copy's term and offset alone how new that copy
//! is, and whether it has records that the primary does not.

use serde::{Deserialize, Serialize};

use super::Position;
use crate::ids::SlotNo;

/// A copy from before these is set aside and cloned again.
const KEPT: usize = 32;

/// The part of the log that one primary wrote.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Timeline {
    primary: SlotNo,
    /// A primary that is elected again, with no other in between, continues its timeline.
    first_term: u64,
    last_term: u64,
    starts_at: u64,
    /// It may have begun without some acknowledged commits.
    may_lose: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Timelines {
    /// The database acknowledges a commit only once a replica has it.
    pub is_synchronous: bool,
    /// Oldest first.
    all: Vec<Timeline>,
}

/// Orders copies by the term of their last record, and then by offset. A former primary may have a
/// longer log than its successor, and a wrong one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub term: u64,
    offset: u64,
}

/// What a copy has to do before it can follow the primary.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Repair {
    None,
    /// It has records that were never acknowledged, and that the primary does not have.
    Rewind,
    Clone,
    /// It may hold the only record of an acknowledged commit.
    SetAside,
}

impl Timelines {
    pub fn new(is_synchronous: bool) -> Self {
        Self { is_synchronous, all: Vec::new() }
    }

    /// The current term.
    pub fn term(&self) -> u64 {
        self.all.last().map_or(0, |it| it.last_term)
    }

    fn find(&self, term: u64) -> Option<usize> {
        self.all.iter().position(|it| (it.first_term..=it.last_term).contains(&term))
    }

    /// Whether a copy of `term` has a prefix of the primary's log, whatever its offset.
    pub fn is_current(&self, term: u64) -> bool {
        self.find(term).is_some_and(|at| at + 1 == self.all.len())
    }

    /// The timeline of the copy's last record. One that has only just begun to follow a primary
    /// still ends in an earlier timeline. An asynchronous database's offsets may restart from zero.
    fn of_last_record(&self, copy: &Position) -> Option<usize> {
        let followed = self.find(copy.term).or_else(|| self.before_dropped(copy));
        let followed = followed.filter(|_| !copy.is_empty())?;
        let Some(offset) = copy.offset.filter(|_| self.is_synchronous) else {
            return Some(followed);
        };
        self.all[..=followed].iter().rposition(|it| it.starts_at < offset)
    }

    /// A timeline is dropped when its successor has no record from it. A copy that followed it, and
    /// is no longer than that successor was, has none either.
    fn before_dropped(&self, copy: &Position) -> Option<usize> {
        let next = self.all.iter().position(|it| it.first_term > copy.term)?;
        let is_prefix = self.is_synchronous && copy.offset? <= self.all[next].starts_at;
        next.checked_sub(1).filter(|_| is_prefix)
    }

    /// `None` if the copy is empty, or no part of this history.
    pub fn rank(&self, copy: &Position) -> Option<Rank> {
        let term = self.all[self.of_last_record(copy)?].first_term;
        // Only a former primary has no offset, and no replica is ahead of that.
        Some(Rank { term, offset: copy.offset.unwrap_or(u64::MAX) })
    }

    /// `copy` must be fenced, unless it is empty or [current](Self::is_current).
    pub fn repair(&self, slot: SlotNo, copy: &Position) -> Repair {
        let mut later = self.all.iter().filter(|it| it.first_term > copy.term);
        let or_set_aside = |repair| match later.clone().any(|it| it.may_lose) {
            true => Repair::SetAside,
            false => repair,
        };
        match self.find(copy.term).map(|at| self.all[at]) {
            _ if copy.is_empty() => Repair::Clone,
            // The primary of its term was replaced before any other copy had a record from it.
            None if self.all.first().is_some_and(|it| it.first_term < copy.term)
                && copy.term < self.term() =>
            {
                or_set_aside(Repair::Clone)
            }
            None => Repair::SetAside,
            Some(own) => {
                let rewind = or_set_aside(Repair::Rewind);
                let has_diverged = later.next().is_some_and(|next| {
                    copy.offset.is_none_or(|it| it > next.starts_at)
                        || !self.is_synchronous && own.primary == slot && next.may_lose
                });
                if has_diverged { rewind } else { Repair::None }
            }
        }
    }

    /// Begins a new term, with the log of `copy`. Returns false if the history had to restart.
    pub fn elect(&mut self, primary: SlotNo, copy: &Position, may_lose: bool) -> bool {
        let (term, is_current) = (self.term().max(copy.term) + 1, self.is_current(copy.term));
        if let Some(last) = self.all.last_mut().filter(|it| it.primary == primary && is_current) {
            last.last_term = term;
            return true;
        }
        let Some((parent, starts_at)) = self.of_last_record(copy).zip(copy.offset) else {
            self.restart(primary, term);
            return false;
        };
        // The loss of a timeline that is dropped passes to the new one.
        let may_lose = may_lose || self.all[parent + 1..].iter().any(|it| it.may_lose);
        self.all.truncate(parent + 1);
        self.all.push(Timeline { primary, first_term: term, last_term: term, starts_at, may_lose });
        self.all.drain(..self.all.len().saturating_sub(KEPT));
        true
    }

    /// Forgets the history, so that no other copy belongs to it.
    pub fn restart(&mut self, primary: SlotNo, term: u64) {
        let (first_term, last_term) = (term, term);
        self.all = vec![Timeline { primary, first_term, last_term, starts_at: 0, may_lose: true }];
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(text: &str) -> Position {
        text.parse().unwrap()
    }

    /// Slot 1 led in term 5, and slot 2 took over at offset 100.
    fn after_failover(may_lose: bool) -> Timelines {
        let mut timelines = Timelines::new(true);
        timelines.restart(1, 5);
        timelines.elect(2, &at("fenced 5 100"), may_lose);
        timelines
    }

    #[test]
    fn a_copy_ranks_by_its_last_record_and_not_by_the_primary_that_it_follows() {
        let rank = |text| after_failover(false).rank(&at(text));
        assert!(rank("fenced 6 101") > rank("fenced 5 900"));
        assert!(rank("fenced 6 90") < rank("fenced 5 95"));
        assert!(rank("fenced 5") > rank("fenced 5 900"));
        assert_eq!([rank("empty"), rank("fenced 4 900"), rank("fenced 7 900")], [None; 3]);
    }

    #[test]
    fn only_a_copy_that_may_hold_acknowledged_commits_is_set_aside() {
        let repair = |may_lose, text| after_failover(may_lose).repair(1, &at(text));
        assert_eq!(repair(false, "fenced 5 100"), Repair::None);
        assert_eq!(repair(false, "fenced 5 101"), Repair::Rewind);
        assert_eq!(repair(false, "fenced 5"), Repair::Rewind);
        assert_eq!(repair(true, "fenced 5 100"), Repair::None);
        assert_eq!(repair(true, "fenced 5 101"), Repair::SetAside);
        assert_eq!(repair(false, "fenced 0 50"), Repair::SetAside);
        assert_eq!(repair(true, "empty"), Repair::Clone);
    }

    #[test]
    fn a_primary_that_no_copy_received_from_is_cloned_because_its_timeline_may_be_reused() {
        let mut timelines = after_failover(false);
        timelines.elect(3, &at("fenced 6 100"), false);
        assert_eq!(timelines.term(), 7);
        assert_eq!(timelines.repair(2, &at("fenced 6 120")), Repair::Clone);
    }

    #[test]
    fn a_copy_that_followed_a_dropped_timeline_can_be_elected_unless_it_has_records_from_it() {
        let mut timelines = after_failover(false);
        timelines.elect(3, &at("fenced 6 100"), false);
        assert_eq!(timelines.rank(&at("fenced 6 100")), timelines.rank(&at("fenced 5 100")));
        assert_eq!(["fenced 6 101", "fenced 6"].map(|it| timelines.rank(&at(it))), [None; 2]);
        assert!(timelines.elect(3, &at("fenced 6 100"), false));
    }

    #[test]
    fn a_primary_that_is_elected_again_keeps_its_replicas() {
        let mut timelines = after_failover(false);
        timelines.elect(2, &at("fenced 6"), false);
        assert_eq!(timelines.term(), 7);
        assert_eq!(timelines.repair(3, &at("fenced 6 500")), Repair::None);
    }
}
