//! Relocating running tasks: off drained nodes and failed container engines, and to rebalance.
//!
//! A relocation is a candidate of the same revision on another node. It belongs to no rollout.

mod evacuation;
mod give_way;
mod preview;

pub use evacuation::{evacuate, rebalance, watch};
pub use give_way::give_way;
pub use preview::{DrainPreview, preview_drain};
