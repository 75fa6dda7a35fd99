//! What the agent asks of one task's driver.

use std::sync::Arc;

use anyhow::{Context, Result};
use mesh_core::{
    agent::{Assignment, Findings, Runner},
    model::RecipeStep,
};
use mesh_keeper::session::Session;
use mesh_wire::{
    keeper::{DesiredState, Workload},
    session::Invocation,
};

use super::{
    executor::{Executor, PortLock},
    side_commands::SideCommands,
};

pub const NOT_RUNNING: &str = "the task is not running";

/// What the agent wants of a task. It is a state and not a queue, so it cannot back up.
#[derive(Clone)]
pub struct DriverInput {
    pub assignment: Assignment,
    pub findings: Findings,
    /// Excludes the memo.
    pub desired: DesiredState,
    /// Encoded only when sent, so that until then it shares its template.
    pub memo: Arc<Runner>,
    /// How many checks and probes have been asked for.
    pub checks: u32,
    pub probes: u32,
    /// The next check is to set the task's volumes aside.
    pub sets_aside: bool,
    /// How many recipe steps have been asked for, and the last one.
    pub recipe_step: (u64, RecipeStep),
    /// How often the gate has been turned, and whether it was last opened.
    pub gate: (u32, bool),
    /// The PID of the current run.
    pub pid: Option<u32>,
    pub side_commands: Arc<SideCommands>,
    pub locks: Arc<[PortLock]>,
}

impl DriverInput {
    pub fn new(runner: &Runner, desired: DesiredState) -> Self {
        let (assignment, findings) = (runner.assignment.clone(), runner.findings.clone());
        Self {
            assignment,
            findings,
            desired,
            memo: Arc::new(runner.clone()),
            checks: 0,
            probes: 0,
            sets_aside: false,
            recipe_step: (0, RecipeStep::Position),
            gate: (0, false),
            pid: None,
            side_commands: Arc::default(),
            locks: Arc::default(),
        }
    }

    pub fn workload(&self) -> Option<&Workload> {
        self.desired.launch.as_ref().map(|launch| &launch.workload)
    }

    /// Starts a command that ends with the current run.
    pub async fn start_beside(
        &self,
        executor: &dyn Executor,
        invocation: Invocation,
    ) -> Result<Session> {
        let workload = self.workload().context(NOT_RUNNING)?;
        let start = executor.start_session(workload, invocation);
        match workload {
            Workload::Process(_) => {
                self.side_commands.start(self.desired.run, start).await.context(NOT_RUNNING)?
            }
            // A container's commands end with it, and a hung engine must not delay its exit report.
            Workload::Container { .. } => start.await,
        }
    }
}
