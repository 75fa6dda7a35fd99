//! What a node says of its host, for `node upgrade` and `node reboot`.

use mesh_core::ids::Digest;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HostStatus {
    /// It changes with each boot.
    pub boot_id: String,
    /// The digest of the binary that the daemon runs.
    pub program: Digest,
    /// Such as `x86_64`.
    pub architecture: String,
    /// Why the node cannot upgrade itself or reboot its host.
    pub obstacle: Option<String>,
    /// Its unit is enabled.
    pub starts_at_boot: bool,
    pub is_upgrading: bool,
    /// Why the last upgrade failed.
    pub upgrade_failure: Option<String>,
}
