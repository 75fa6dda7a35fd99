//! Short ways to make each hook's answers.

use std::time::Duration;

use crate::{on_delete, on_node_lost, pace};

impl on_node_lost::Answer {
    pub fn reschedule(reason: impl Into<String>) -> Self {
        Self { action: on_node_lost::Action::Reschedule, seconds: None, reason: reason.into() }
    }

    pub fn wait(time: Duration, reason: impl Into<String>) -> Self {
        let seconds = Some(time.as_secs_f64());
        Self { action: on_node_lost::Action::Wait, seconds, reason: reason.into() }
    }

    pub fn stay(reason: impl Into<String>) -> Self {
        Self { action: on_node_lost::Action::Stay, seconds: None, reason: reason.into() }
    }
}

impl pace::Answer {
    pub fn advance(slots: u32, reason: impl Into<String>) -> Self {
        Self { action: pace::Action::Advance, slots: Some(slots), ..Self::pause(reason) }
    }

    pub fn hold(time: Duration, reason: impl Into<String>) -> Self {
        Self {
            action: pace::Action::Hold,
            seconds: Some(time.as_secs_f64()),
            ..Self::pause(reason)
        }
    }

    pub fn pause(reason: impl Into<String>) -> Self {
        Self { action: pace::Action::Pause, slots: None, seconds: None, reason: reason.into() }
    }
}

impl pace::Question {
    /// The step that the file's `parallelism` and `delay` call for, for a policy that only
    /// wants to hold or narrow it.
    pub fn configured_step(&self) -> pace::Answer {
        match (self.since_last_step_ms, self.parallelism) {
            (Some(idle), _) if idle < self.delay_ms => pace::Answer::hold(
                Duration::from_millis(self.delay_ms - idle),
                "`delay` between steps",
            ),
            (_, 0) => {
                pace::Answer::advance(self.remaining.max(1), "`parallelism` is 0: all at once")
            }
            (_, slots) => pace::Answer::advance(slots, format!("`parallelism` is {slots}")),
        }
    }
}

impl on_delete::Question {
    /// The answer that `--cascade` and the file's `on_delete` call for.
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
