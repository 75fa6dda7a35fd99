//! Standby copies: where they go, what each node does about them, and what users are told.

mod advice;
mod duty;
mod manual;
mod placement;
mod users;

pub use self::{advice::*, duty::*, manual::*, placement::*, users::*};
