//! Helpers for reading questions and building answers.

use std::time::Duration;

use crate::v2::{Bucket, Context, Traffic, elect, judge, on_delete, on_node_lost, pace, scale};

impl on_node_lost::Answer {
    pub fn reschedule(reason: impl Into<String>) -> Self {
        Self::new(on_node_lost::Action::Reschedule, reason)
    }

    pub fn wait(time: Duration, reason: impl Into<String>) -> Self {
        Self { seconds: Some(time.as_secs_f64()), ..Self::new(on_node_lost::Action::Wait, reason) }
    }

    pub fn stay(reason: impl Into<String>) -> Self {
        Self::new(on_node_lost::Action::Stay, reason)
    }
}

impl pace::Answer {
    pub fn advance(slots: u32, reason: impl Into<String>) -> Self {
        Self { slots: Some(slots), ..Self::new(pace::Action::Advance, reason) }
    }

    pub fn hold(time: Duration, reason: impl Into<String>) -> Self {
        Self { seconds: Some(time.as_secs_f64()), ..Self::new(pace::Action::Hold, reason) }
    }

    pub fn pause(reason: impl Into<String>) -> Self {
        Self::new(pace::Action::Pause, reason)
    }
}

impl pace::Question {
    /// The step that the Compose file's `parallelism` and `delay` ask for. Start from it if your
    /// policy only delays steps or makes them smaller.
    pub fn configured_step(&self) -> pace::Answer {
        use pace::Answer;
        match (self.since_last_step_ms, self.parallelism) {
            (Some(idle), _) if idle < self.delay_ms => {
                let left = Duration::from_millis(self.delay_ms - idle);
                Answer::hold(left, "Waiting for the `delay` between steps")
            }
            (_, 0) => Answer::advance(self.remaining.max(1), "`parallelism` is 0: all at once"),
            (_, slots) => Answer::advance(slots, format!("`parallelism` is {slots}")),
        }
    }
}

impl on_delete::Question {
    /// The answer that `--cascade` and the Compose file's `on_delete` ask for.
    pub fn configured_answer(&self) -> on_delete::Answer {
        use on_delete::{Action, Answer};
        match self.on_delete {
            _ if self.cascade_requested => Answer::new(Action::Cascade, "--cascade was given"),
            Action::Refuse => Answer::new(Action::Refuse, "`on_delete` is refuse"),
            Action::Unbind => Answer::new(Action::Unbind, "`on_delete` is unbind"),
            Action::Cascade => Answer::new(Action::Cascade, "`on_delete` is cascade"),
        }
    }
}

impl judge::Answer {
    /// Waits, and meanwhile sends `share` of the requests to the new revision.
    pub fn wait(share: f64, reason: impl Into<String>) -> Self {
        Self { share: Some(share), ..Self::new(judge::Action::Wait, reason) }
    }
}

impl scale::Answer {
    pub fn set(replicas: u32, reason: impl Into<String>) -> Self {
        Self { replicas: Some(replicas), ..Self::new(scale::Action::Set, reason) }
    }

    pub fn hold(reason: impl Into<String>) -> Self {
        Self::new(scale::Action::Hold, reason)
    }
}

impl elect::Answer {
    pub fn promote(slot: u32, reason: impl Into<String>) -> Self {
        Self { slot: Some(slot), ..Self::new(elect::Action::Promote, reason) }
    }

    pub fn wait(time: Duration, reason: impl Into<String>) -> Self {
        Self { seconds: Some(time.as_secs_f64()), ..Self::new(elect::Action::Wait, reason) }
    }
}

impl Context {
    /// The `settings` that were given with this policy.
    pub fn settings<T: serde::de::DeserializeOwned>(&self) -> Result<T, serde_json::Error> {
        crate::extras::read_settings(&self.settings)
    }

    /// Milliseconds since 1970, in the mesh's time zone.
    pub fn local_ms(&self) -> u64 {
        self.now_ms.saturating_add_signed(i64::from(self.utc_offset_seconds) * 1000)
    }
}

impl Traffic {
    /// The latency in milliseconds at quantile `part`: 0.5 gives the median.
    pub fn quantile(&self, part: f64) -> Option<f64> {
        let mut left = (self.slower_than(0.0) as f64 * part).ceil() as u64;
        let is_reached = |bucket: &&Bucket| {
            left = left.saturating_sub(bucket.count);
            left == 0
        };
        self.latency.iter().find(is_reached).map(|bucket| bucket.up_to_ms)
    }

    /// The number of requests in the buckets that end after `ms`.
    pub fn slower_than(&self, ms: f64) -> u64 {
        self.latency.iter().filter(|bucket| bucket.up_to_ms > ms).map(|bucket| bucket.count).sum()
    }

    pub fn add(&mut self, other: &Self) {
        self.requests += other.requests;
        self.errors += other.errors;
        for bucket in &other.latency {
            match self.latency.binary_search_by(|own| own.up_to_ms.total_cmp(&bucket.up_to_ms)) {
                Ok(at) => self.latency[at].count += bucket.count,
                Err(at) => self.latency.insert(at, *bucket),
            }
        }
    }
}
