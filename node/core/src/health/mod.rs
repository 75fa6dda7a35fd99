//! The one verdict on whether a service or a node is well.
//!
//! Every listing, metric and page shows a [`Health`] as it is at that moment. An [`Alarm`] picks
//! the problems that last, and recording those in the catalog raises their alerts. A service's
//! rules are in `mesh-planner`, because they depend on what its plan waits for.

mod alarm;
mod node;

pub use alarm::Alarm;
pub use node::{Disk, of_host, of_node};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{catalog::RecordedProblems, model::AlertKind, text, time::Timestamp, words::words};

const MESSAGE_BYTES: usize = 512;

words! {
    /// From best to worst.
    #[derive(Default)]
    HealthState {
        Ok = "ok",
        /// Some of its tasks are new, and nothing has failed.
        Starting = "starting",
        /// A node that would know has not answered.
        #[default]
        Unknown = "unknown",
        Degraded = "degraded",
        Down = "down",
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Health {
    pub state: HealthState,
    /// The worst first.
    pub problems: Vec<HealthProblem>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HealthProblem {
    pub kind: AlertKind,
    pub message: String,
    /// When it began. Null until it has raised its alert.
    pub since: Option<Timestamp>,
}

impl HealthProblem {
    pub fn new(kind: AlertKind, message: impl AsRef<str>) -> Self {
        let message = text::clip(&text::one_line(message.as_ref()), MESSAGE_BYTES);
        Self { kind, message, since: None }
    }

    /// For a problem that cannot be observed just now, and so is taken to go on.
    pub fn as_recorded(kind: AlertKind, recorded: &RecordedProblems) -> Option<Self> {
        recorded.get(&kind).map(|it| Self::new(kind, &it.message))
    }

    pub fn state(&self) -> HealthState {
        use AlertKind::{NodeLost, RequestsFailing, ScheduleBlocked, ServiceDown};
        match self.kind {
            ServiceDown | RequestsFailing | ScheduleBlocked | NodeLost => HealthState::Down,
            _ => HealthState::Degraded,
        }
    }
}

impl Health {
    /// `otherwise` is the state if there is no problem.
    pub fn new(
        problems: impl IntoIterator<Item = HealthProblem>,
        otherwise: HealthState,
        recorded: &RecordedProblems,
    ) -> Self {
        let mut problems = Vec::from_iter(problems);
        for problem in &mut problems {
            problem.since = problem.since.or(recorded.get(&problem.kind).map(|it| it.since));
        }
        problems.sort_by_key(|it| std::cmp::Reverse(it.state()));
        Self { state: problems.first().map_or(otherwise, HealthProblem::state), problems }
    }
}
