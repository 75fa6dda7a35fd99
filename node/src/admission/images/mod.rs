//! Images that no registry has: which ones a deploy needs, whose they are, and their copies.

pub mod needs;
pub mod ownership;
pub(super) mod replication;

const IMAGES_AT_ONCE: usize = 4;
