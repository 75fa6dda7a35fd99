//! Who is in the mesh, and who is alive.

pub mod comeback;
pub mod controller;
pub mod gossip;
pub mod join;
pub mod outages;
mod own;
mod recovery;
mod suspicions;
pub mod versions;

pub use own::{Membership, STATES};
