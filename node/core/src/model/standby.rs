//! What a file says about a volume's standby copies, and the times that follow from that.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Node;
use crate::text;

const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_INTERVAL: Duration = Duration::from_secs(24 * 3600);
const MAX_COPIES: u32 = 4;
/// For a round to arrive, and for a loss to be recorded.
const ALLOWANCE: Duration = Duration::from_secs(3);

/// The `standby` under a volume's `x-mesh`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct StandbyPolicy {
    pub every: Duration,
    /// Without it, only a person fails over.
    pub max_loss: Option<Duration>,
    pub copies: u32,
}

impl Default for StandbyPolicy {
    fn default() -> Self {
        Self { every: Duration::from_secs(15), max_loss: None, copies: 1 }
    }
}

impl StandbyPolicy {
    pub fn check(&self) -> Result<(), String> {
        if !(SHORTEST_INTERVAL..=LONGEST_INTERVAL).contains(&self.every) {
            return Err("`every` must be from 1s to 24h".into());
        }
        if !(1..=MAX_COPIES).contains(&self.copies) {
            return Err(format!("`copies` must be from 1 to {MAX_COPIES}"));
        }
        Ok(())
    }

    /// Refuses a `max_loss` that no failover could be sure to meet.
    pub fn check_against(&self, lease: Duration) -> Result<(), String> {
        let least = self.every.saturating_add(lease);
        let Some(max_loss) = self.max_loss.filter(|it| *it < least) else { return Ok(()) };
        let [max_loss, least, every, lease] =
            [max_loss, least, self.every, lease].map(text::duration);
        Err(format!(
            "`max_loss` is {max_loss}, and must be at least {least}: a copy can be {every} old \
             (`every`), and a task that is cut off can write for {lease} more (its lease). Raise \
             `max_loss`, or lower `every`"
        ))
    }

    /// For volumes that fail over together.
    #[must_use]
    pub fn strictest(self, other: Self) -> Self {
        Self {
            every: self.every.min(other.every),
            max_loss: self.max_loss.min(other.max_loss),
            copies: self.copies.max(other.copies),
        }
    }

    /// The age above which a copy would exceed `max_loss`, if `home` fell silent now.
    fn greatest_useful_age(&self, home: &Node) -> Duration {
        let until_fenced = home.profile.failure_timeout.saturating_add(home.lease);
        self.max_loss.map_or(Duration::MAX, |it| it.saturating_sub(until_fenced))
    }

    /// The least `max_loss` that the most frequent rounds could meet.
    pub fn least_useful_loss(home: &Node) -> Duration {
        home.profile
            .failure_timeout
            .saturating_add(home.lease)
            .saturating_add(SHORTEST_INTERVAL * 2)
    }

    /// Whether a copy of this `age` would be within `max_loss`, if `home` fell silent now.
    pub fn allows_failover(&self, home: &Node, age: Duration) -> bool {
        self.max_loss.is_some() && age <= self.greatest_useful_age(home)
    }

    /// The time between rounds: `every`, or less if `max_loss` needs that.
    pub fn interval(&self, home: &Node) -> Duration {
        let needed = self.greatest_useful_age(home).saturating_sub(ALLOWANCE);
        self.every.min(needed).max(SHORTEST_INTERVAL)
    }

    /// The age above which a copy is behind: it has missed two rounds, or is too old to be used.
    pub fn age_limit(&self, home: &Node) -> Duration {
        let interval = self.interval(home);
        let useful = self.greatest_useful_age(home).max(interval + ALLOWANCE * 2);
        useful.min(interval * 3 + ALLOWANCE)
    }
}
