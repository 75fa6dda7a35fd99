//! Relaying raw TCP and UDP.

pub mod tcp;
pub mod udp;
