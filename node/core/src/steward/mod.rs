//! The leader's duties towards the membership, as decisions.

mod fanout;
mod liveness;
mod voters;

pub use fanout::*;
pub use liveness::*;
pub use voters::*;

pub use crate::catalog::can_be_forgotten;
