//! Numbers about tasks, on their way from gateways and agents to a policy.
//!
//! A gateway keeps a [`Meter`] and a [`RouteMeter`] for each service. A supervisor whose policies
//! need them asks the nodes for a [`Sample`] round after round, and makes [`Signals`] of those.
//! None of it is stored, so a successor begins anew.

mod counts;
mod evidence;
mod exposition;
mod gathering;
mod outcome;
mod replay;
mod route;
mod route_meter;
mod sides;
mod tally;
mod trial;
mod usage;

pub use self::{
    counts::*, evidence::*, exposition::*, gathering::*, outcome::*, replay::*, route::*,
    route_meter::*, sides::*, tally::*, trial::*, usage::*,
};
