//! Compiles WASM policies, and runs them in a sandbox.

pub mod cache;
mod contract;
mod decide;
mod link;
pub mod program;
pub mod sandbox;
pub mod values;

pub use cache::{Cache, LoadError};
pub use decide::{Failures, Modules, decide};
pub use program::{Program, Run};
