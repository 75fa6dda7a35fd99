//! Backups: of the catalog to a file, and of everything to a restic repository.
//!
//! Each node backs up and verifies its own volumes, one job at a time. The leader backs up the
//! catalog, and raises the alert for a node that has not. Restores are with the agent's moves.

mod catalog;
pub mod file;
mod job;
pub mod rebuild;
mod replica;
mod retention;
mod scheduler;
mod verification;
mod volumes;
mod worker;

pub use job::open;
pub use scheduler::run;
pub use worker::Worker;
