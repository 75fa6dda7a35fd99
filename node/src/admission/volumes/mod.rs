//! Commands on volumes.

pub mod choice;
pub mod deletion;
pub mod failover;
pub mod import;
pub mod moves;
