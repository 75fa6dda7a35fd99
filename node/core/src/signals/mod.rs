//! Numbers about tasks, on their way from gateways and agents to a policy.
//!
//! A gateway keeps a [`Meter`] for each service. A supervisor whose policies need them asks the
//! nodes for a [`Sample`] round after round, and makes [`Signals`] of those. None of it is stored,
//! so a successor begins anew.

mod counts;
mod exposition;
mod gathering;
mod trial;
mod usage;

pub use self::{counts::*, exposition::*, gathering::*, trial::*, usage::*};
