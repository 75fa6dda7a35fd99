//! Bringing a service's slots to the target revision, from whichever revisions they are on.
//!
//! A step gives each of its slots a candidate. With stop-first, the candidate is only prepared, and
//! takes over when its agent reports that it could start. With start-first, it takes over when it
//! is healthy. Until then the slot and its task are untouched, so giving up costs nothing.

pub mod candidates;
pub mod cleanup;
pub mod dependencies;
pub mod failures;
pub mod judge;
pub mod pace;
pub mod progress;
pub mod steps;
