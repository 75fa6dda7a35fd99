//! meshnode's decisions as plain functions, except a supervisor's, which are in `mesh-planner`.
//!
//! Nothing here does I/O, reads a clock or is async: state and `now` go in, and intent comes
//! out. The daemon and the simulator are two shells around this same code.
//!
//! - [`catalog`] is the replicated record of intent, and the state machine that changes it.
//! - [`status`] is a service as users see it.
//! - [`health`] is whether a service or a node is well, and [`history`] what it used.
//! - [`agent`] decides for a node's agent.
//! - [`ingress`] makes HTTP rules from services' files and labels.
//! - [`routes`] is where a node sends traffic.
//! - [`membership`] decides for the leader: which nodes are lost, and which vote.

pub mod agent;
pub mod catalog;
pub mod codec;
pub mod graph;
pub mod health;
pub mod history;
pub mod ids;
pub mod ingress;
pub mod membership;
pub mod model;
pub mod policy;
pub mod report;
pub mod routes;
pub mod signals;
pub mod status;
pub mod text;
pub mod time;
mod words;
