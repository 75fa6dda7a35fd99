//! The keeper: a small process that is a task's parent, so that the task outlives the daemon.
//!
//! It holds the task's exit status, writes its logs, runs its hooks, enforces its lease and its
//! grace period, and adopts every orphan below it so that stopping leaves no descendant. The daemon
//! knows a task by its keeper's socket and never by a PID, so it cannot mistake another process for
//! it.
//!
//! A container's parent is the engine, and its keeper does the same through that.

pub mod cgroup;
pub mod client;
mod container;
pub mod discovery;
pub mod engine;
mod event;
pub mod freezer;
pub mod leftovers;
mod log_writer;
mod process_tree;
mod run;
pub mod session;
mod socket;
mod spawn;
mod watch;
pub mod watchdog;
pub mod zygote;

pub use process_tree::{usage, usages};
