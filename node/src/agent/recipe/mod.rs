//! Running a recipe's commands beside a replicated task.

use std::{sync::Arc, time::Duration};

use mesh_core::{
    agent::{Duty, Observation},
    model::{Position, Recipe, RecipeStep},
};
use mesh_wire::{keeper::Workload, session::Invocation};
use tokio::time::Instant;

use super::{driver_input::DriverInput, host::Host, side_commands};

pub const POSITION_TIMEOUT: Duration = Duration::from_secs(10);
/// Long enough for a checkpoint. A clone runs in the task itself, and has no limit.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(120);

pub fn script(recipe: &Recipe) -> Option<&'static str> {
    match recipe {
        Recipe::Postgres => Some(include_str!("postgres.sh")),
        Recipe::Redis => Some(include_str!("redis.sh")),
        Recipe::Custom(_) => None,
    }
}

/// Runs `step`, and then reads the position.
pub async fn replicate(host: Arc<Host>, input: DriverInput, step: RecipeStep) -> Observation {
    let assignment = &input.assignment;
    let (Some(recipe), Some(duty), Some(workload)) =
        (&*assignment.template.recipe, &*assignment.duty, input.workload())
    else {
        return std::future::pending().await;
    };
    let commands = Commands { host: &host, input: &input, recipe, duty, workload };
    let running = async {
        if step != RecipeStep::Position {
            commands.run(step, COMMAND_TIMEOUT).await?;
        }
        let output = commands.run(RecipeStep::Position, POSITION_TIMEOUT).await?;
        output.parse::<Position>().map_err(|why| format!("has a `position` command that {why}"))
    };
    let result = running.await;
    if let Err(error) = &result {
        let _ = mesh_log::note(&host.data.task(assignment.task), &format!("the task {error}"));
    }
    Observation::Replicated { run: input.desired.run, result }
}

struct Commands<'a> {
    host: &'a Host,
    input: &'a DriverInput,
    recipe: &'a Recipe,
    duty: &'a Duty,
    workload: &'a Workload,
}

impl Commands<'_> {
    /// Returns the standard output. A snapshot's freeze or an unreachable engine is no failure.
    async fn run(&self, step: RecipeStep, timeout: Duration) -> Result<String, String> {
        let Self { host, input, recipe, duty, workload } = *self;
        let (task, command) = (input.assignment.task, recipe.command(step));
        let invocation =
            Invocation { command, environment: duty.environment(step), terminal: None };
        loop {
            host.freezes.until_thawed(task).await;
            let began = Instant::now().into_std();
            let start = input.start_beside(&*host.executor, invocation.clone());
            let finished = side_commands::finish(start, timeout).await;
            let Some(failure) = &finished.failure else { return Ok(finished.stdout) };
            if !host.freezes.was_frozen_since(task, began)
                && !side_commands::await_engine(workload).await
            {
                let output = finished.last_lines(|_| true);
                let separator = if output.is_empty() { "" } else { ": " };
                return Err(format!("has a `{step}` command that {failure}{separator}{output}"));
            }
        }
    }
}
