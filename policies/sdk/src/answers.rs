//! Short ways to read a question and to make an answer, which both versions of the contract have.

macro_rules! helpers {
    () => {
        impl on_node_lost::Answer {
            pub fn reschedule(reason: impl Into<String>) -> Self {
                Self::new(on_node_lost::Action::Reschedule, reason)
            }

            pub fn wait(time: std::time::Duration, reason: impl Into<String>) -> Self {
                Self {
                    seconds: Some(time.as_secs_f64()),
                    ..Self::new(on_node_lost::Action::Wait, reason)
                }
            }

            pub fn stay(reason: impl Into<String>) -> Self {
                Self::new(on_node_lost::Action::Stay, reason)
            }
        }

        impl pace::Answer {
            pub fn advance(slots: u32, reason: impl Into<String>) -> Self {
                Self { action: pace::Action::Advance, slots: Some(slots), ..Self::pause(reason) }
            }

            pub fn hold(time: std::time::Duration, reason: impl Into<String>) -> Self {
                Self {
                    action: pace::Action::Hold,
                    seconds: Some(time.as_secs_f64()),
                    ..Self::pause(reason)
                }
            }

            pub fn pause(reason: impl Into<String>) -> Self {
                Self::new(pace::Action::Pause, reason)
            }
        }

        impl pace::Question {
            /// The step that the file's `parallelism` and `delay` call for, for a policy that only
            /// wants to hold or narrow it.
            pub fn configured_step(&self) -> pace::Answer {
                match (self.since_last_step_ms, self.parallelism) {
                    (Some(idle), _) if idle < self.delay_ms => pace::Answer::hold(
                        std::time::Duration::from_millis(self.delay_ms - idle),
                        "`delay` between steps",
                    ),
                    (_, 0) => pace::Answer::advance(
                        self.remaining.max(1),
                        "`parallelism` is 0: all at once",
                    ),
                    (_, slots) => pace::Answer::advance(slots, format!("`parallelism` is {slots}")),
                }
            }
        }

        impl on_delete::Question {
            /// The answer that `--cascade` and the file's `on_delete` call for.
            pub fn configured_answer(&self) -> on_delete::Answer {
                use on_delete::{Action, Answer};
                match self.on_delete {
                    _ if self.cascade_requested => {
                        Answer::new(Action::Cascade, "--cascade was given")
                    }
                    Action::Refuse => Answer::new(Action::Refuse, "`on_delete` is refuse"),
                    Action::Unbind => Answer::new(Action::Unbind, "`on_delete` is unbind"),
                    Action::Cascade => Answer::new(Action::Cascade, "`on_delete` is cascade"),
                }
            }
        }

        impl Context {
            /// The `settings` that were given with this policy.
            pub fn settings<T: serde::de::DeserializeOwned>(&self) -> Result<T, serde_json::Error> {
                serde_json::from_str(if self.settings.is_empty() { "{}" } else { &self.settings })
            }

            /// Milliseconds since 1970 as the mesh's wall clocks show them.
            pub fn local_ms(&self) -> u64 {
                self.now_ms.saturating_add_signed(i64::from(self.utc_offset_seconds) * 1000)
            }
        }

        /// The value of the label `key`.
        pub fn label<'a>(labels: &'a [Label], key: &str) -> Option<&'a str> {
            labels.iter().find(|label| label.key == key).map(|label| label.value.as_str())
        }
    };
}
