//! Carrying TCP and UDP as they are.

pub mod tcp;
pub mod udp;
