//! Finding a request's rule, and running the rule's steps before the request is forwarded.

mod auth;
mod header_names;
mod hosts;
mod login;
mod rate_limit;
mod spelling;
mod steps;

pub use hosts::{Hosts, NoRoute, Route};
pub use steps::{Answer, Effects, Origin, Setting, Step, rewrite_path, run};
