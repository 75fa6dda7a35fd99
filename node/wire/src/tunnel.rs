//! Between a daemon and its process for WireGuard, which may be of an earlier release.

use std::{collections::BTreeMap, net::IpAddr};

use serde::{Deserialize, Serialize};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Keys {
    pub private_key: [u8; 32],
    /// Each host, by its public key.
    pub peers: BTreeMap<[u8; 32], IpAddr>,
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    Follow(Keys),
    Stop,
}

/// What tells its binary from another, or why it cannot encrypt.
pub type Reply = Result<String, String>;
