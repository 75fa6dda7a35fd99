//! The membership controller's decisions: which nodes are lost, which vote, and when the mesh had
//! no quorum.

mod fanout;
mod liveness;
mod outage;
mod voters;

pub use fanout::*;
pub use liveness::*;
pub use outage::*;
pub use voters::*;
