//! Finding a request's rule, and doing what it says short of passing the request on.

mod auth;
mod hosts;
mod spelling;
mod steps;

pub use hosts::{Hosts, NoRoute, Route};
pub use steps::{Effects, Origin, Step, run};
