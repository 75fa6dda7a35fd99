//! The hosts that `ingress add` has given the rules of another.

use std::{net::IpAddr, sync::Arc, time::Duration};

use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use crate::time::Timestamp;

pub const MAX_DOMAINS: usize = 10_000;
const LOOKUP_INTERVAL: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(600));

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Domains {
    #[serde(deserialize_with = "crate::codec::collected")]
    pub by_host: OrdMap<String, Arc<Domain>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Domain {
    /// The host whose rules it has.
    pub like: String,
    /// It is served only while this project has that host.
    pub project: String,
    pub added_at: Timestamp,
    pub dns: DnsState,
}

/// Where a host's name led when the leader last looked it up.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum DnsState {
    Unchecked,
    NoAddress,
    Elsewhere(IpAddr),
    Here,
}

impl DnsState {
    /// From a host's addresses, and those that are known to lead to the mesh.
    pub fn of(found: &[IpAddr], own: &[IpAddr]) -> Self {
        match found.iter().min() {
            None => Self::NoAddress,
            Some(_) if found.iter().any(|it| own.contains(it)) => Self::Here,
            Some(lowest) => Self::Elsewhere(*lowest),
        }
    }

    /// A host behind a CDN leads to another address each time, which is not worth a write.
    pub fn is_like(self, other: Self) -> bool {
        std::mem::discriminant(&self) == std::mem::discriminant(&other)
    }
}

impl Domain {
    /// When to look it up again, while it leads elsewhere. Its owner is most likely to change its
    /// DNS soon after it was added.
    pub fn next_lookup(&self, last: Timestamp) -> Timestamp {
        let (shortest, longest) = LOOKUP_INTERVAL;
        match self.dns {
            DnsState::Unchecked => last,
            _ => last + (last.since(self.added_at) / 10).clamp(shortest, longest),
        }
    }
}
