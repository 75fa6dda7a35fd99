//! The membership controller's decisions: which nodes are lost, and which vote.

mod fanout;
mod liveness;
mod voters;

pub use fanout::*;
pub use liveness::*;
pub use voters::*;
