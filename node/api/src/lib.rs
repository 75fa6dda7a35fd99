//! The JSON of meshnode's HTTP API, and a client for it.

pub mod client;
mod early_answer;
mod failure;
mod types;

pub use failure::*;
pub use types::*;
