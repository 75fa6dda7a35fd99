//! The planner's decisions, from a command to its outcome, on a simulated clock.

mod dependencies;
mod failover;
mod health;
mod mesh;
mod policies;
mod releases;
mod secrets;
mod suspension;
mod tasks;
mod updates;
