//! Messages between a daemon and its WireGuard process, which may be of an earlier version.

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

/// An identifier of the process's binary, or the reason why it cannot encrypt.
pub type Reply = Result<String, String>;
