//! The JSON of meshnode's HTTP API, and a client for it.

mod backups;
pub mod client;
mod early_answer;
mod failure;
mod history;
mod hosts;
mod json;
mod standbys;
mod types;

pub use backups::*;
pub use failure::*;
pub use history::*;
pub use hosts::*;
pub use standbys::*;
pub use types::*;
