//! What is backed up and when, which backup a request means, and where it is restored.

mod choice;
mod restores;
mod schedule;
mod sources;

pub use self::{choice::*, restores::*, schedule::*, sources::*};
