//! Whether a task that has ended is restarted in place, and after how long.

use std::time::Duration;

use crate::model::RestartCondition;

/// A run this long ends a crash loop.
pub const STEADY_RUN: Duration = Duration::from_secs(10);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);

pub fn is_wanted(condition: RestartCondition, succeeded: bool) -> bool {
    match condition {
        RestartCondition::Never => false,
        RestartCondition::OnFailure => !succeeded,
        RestartCondition::Always => true,
    }
}

/// The file's `delay`, doubled for each short run in a row.
pub fn backoff(delay: Duration, short_runs: u32) -> Duration {
    let doubled = delay.max(Duration::from_millis(50)).saturating_mul(1 << short_runs.min(16));
    if short_runs == 0 { delay } else { doubled.min(LONGEST_BACKOFF.max(delay)) }
}
