//! Runs services and their policies through a scenario, with no node.
//!
//! The catalog, the planner, the agents' decisions and the policies are the real ones. Time, tasks
//! and requests are simulated, and are the same on every run.

mod copies;
mod gateway;
mod host;
mod load;
mod run;
mod scenario;
mod standbys;
mod world;

pub use run::{Report, Setup, run};
pub use scenario::{BUILT_IN_SCENARIOS, Scenario};
pub use world::Line;
