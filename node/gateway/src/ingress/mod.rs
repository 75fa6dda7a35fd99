//! Finding a request's rule, and running the rule's steps before the request is forwarded.

mod auth;
mod hosts;
mod spelling;
mod steps;

pub use hosts::{Hosts, NoRoute, Route};
pub use steps::{Effects, Origin, Step, rewrite_path, run};
