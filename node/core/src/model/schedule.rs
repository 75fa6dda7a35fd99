//! A service that runs as a job, at the ticks of a schedule.

use std::time::Duration;

use croner::{
    Cron,
    parser::{CronParser, FixedTimeRule, Seconds, Year},
};
use jiff::tz::TimeZone;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    ids::{Index, RevisionNo},
    text,
    time::{Timestamp, millis},
    words::words,
};

/// How many runs are kept, with their tasks' logs.
pub const RUNS_KEPT: usize = 20;
const MAX_BYTES: usize = 256;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Schedule {
    pub cron: String,
    pub overlap: Overlap,
    pub missed: Missed,
    /// A run that takes longer is stopped, and has failed.
    pub timeout: Option<Duration>,
    /// Overrides the service's replica count. Only swarm-cronjob's labels set it.
    pub replicas: Option<u32>,
}

words! {
    /// What to do with a tick while the previous run is still in progress.
    Overlap {
        Skip = "skip",
        /// Run once afterwards, however many ticks have passed.
        Queue = "queue",
        Replace = "replace",
    }
}

words! {
    /// What to do with the ticks that were missed during an outage.
    Missed {
        RunOnce = "run-once",
        Skip = "skip",
    }
}

/// The progress of a service's schedule.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobState {
    /// Every tick up to here has been run or skipped.
    pub handled_until: Timestamp,
    /// A run was requested at this index, and starts once none is in progress.
    pub queued: Option<Index>,
    /// Oldest first. Only the last can be under way.
    pub runs: Vec<Run>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Run {
    pub number: u64,
    pub revision: RevisionNo,
    /// The tick that started it. `None` for a queued or triggered run.
    pub tick: Option<Timestamp>,
    /// The index at which it was queued or triggered.
    pub request: Option<Index>,
    pub started_at: Timestamp,
    pub ended_at: Option<Timestamp>,
    pub result: RunResult,
    pub error: Option<String>,
    /// The ticks that were skipped while it ran.
    pub skipped: u32,
}

words! {
    RunResult {
        Running = "running",
        Succeeded = "succeeded",
        Failed = "failed",
        /// Stopped by `suspend`, or replaced by the next tick's run.
        Stopped = "stopped",
    }
}

impl JobState {
    /// The last run that failed, unless one has succeeded since.
    pub fn standing_failure(&self) -> Option<&Run> {
        let is_decided = |it: &&Run| matches!(it.result, RunResult::Failed | RunResult::Succeeded);
        self.runs.iter().rfind(is_decided).filter(|it| it.result == RunResult::Failed)
    }

    pub fn running(&self) -> Option<&Run> {
        self.runs.last().filter(|it| it.result == RunResult::Running)
    }
}

/// The instants that a schedule stands for.
pub enum Ticks {
    Cron(Box<Cron>, TimeZone),
    /// Counted from 1970, so that no restart shifts them.
    Every(Duration),
}

impl Schedule {
    pub fn new(cron: &str) -> Self {
        let (overlap, missed) = (Overlap::Skip, Missed::RunOnce);
        Self { cron: cron.trim().into(), overlap, missed, timeout: None, replicas: None }
    }

    pub fn check(&self) -> Result<(), String> {
        // A time shortly before a leap day, so that 29 February is found.
        const SOME_TIME: Timestamp = Timestamp(1_700_000_000_000);
        let next = self.ticks(None)?.after(SOME_TIME);
        next.map(drop)
            .ok_or_else(|| format!("the schedule `{}` matches no day that exists", self.cron))
    }

    /// Uses `zone`, unless the schedule names its own.
    pub fn ticks(&self, zone: Option<&str>) -> Result<Ticks, String> {
        let invalid = |why: &dyn std::fmt::Display| {
            format!(
                "`{}` is not a valid schedule: {}; use five fields such as \"30 2 * * *\", or \
                 six with seconds first",
                text::clip(&self.cron, 80),
                why.to_string().trim_start_matches("Component error: ").trim_end_matches('.')
            )
        };
        if self.cron.len() > MAX_BYTES {
            return Err(invalid(&"the expression is too long"));
        }
        let own_zone =
            ["CRON_TZ=", "TZ="].iter().find_map(|it| self.cron.strip_prefix(it)?.split_once(' '));
        let (zone, pattern) =
            own_zone.map_or((zone, &*self.cron), |(zone, rest)| (Some(zone), rest.trim()));
        if let Some(period) = pattern.strip_prefix("@every ") {
            let period = humantime::parse_duration(period.trim()).map_err(|it| invalid(&it))?;
            return Ok(Ticks::Every(period.max(Duration::from_secs(1))));
        }
        let zone = zone.map_or(Ok(TimeZone::UTC), TimeZone::get).map_err(|it| invalid(&it))?;
        // As in Vixie cron, a job at fixed times runs once on the days that the clocks change.
        let parser = CronParser::builder()
            .seconds(Seconds::Optional)
            .year(Year::Disallowed)
            .sloppy_ranges(true)
            .fixed_time_rule(FixedTimeRule::NoWildcard);
        Ok(Ticks::Cron(Box::new(parser.build().parse(pattern).map_err(|it| invalid(&it))?), zone))
    }
}

impl Ticks {
    pub fn after(&self, time: Timestamp) -> Option<Timestamp> {
        match self {
            Self::Every(period) => {
                (time.0 / millis(*period) + 1).checked_mul(millis(*period)).map(Timestamp)
            }
            Self::Cron(cron, zone) => {
                let second = jiff::Timestamp::from_second((time.0 / 1000).try_into().ok()?).ok()?;
                let local = second.to_zoned_datetime(zone.clone());
                let next = cron.find_next_occurrence(&local, false).ok()?;
                next.timestamp().as_millisecond().try_into().ok().map(Timestamp)
            }
        }
    }

    /// The last tick after `since` and not after `now`. It only searches forwards, so it always
    /// agrees with [`Self::after`] about daylight saving changes.
    pub fn latest(&self, since: Timestamp, now: Timestamp) -> Option<Timestamp> {
        let is_due = |it: &Timestamp| *it <= now;
        let (mut latest, mut end) = (self.after(since).filter(is_due)?, now);
        while latest < end {
            let middle = Timestamp(latest.0.midpoint(end.0));
            match self.after(middle).filter(is_due) {
                Some(tick) => latest = tick,
                None => end = middle,
            }
        }
        Some(latest)
    }
}
