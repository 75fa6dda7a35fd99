//! Upgrading and rebooting hosts.

use mesh_core::ids::Digest;
pub use mesh_wire::host::HostStatus;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::json::json;

json! {
    UpgradeNode {
        /// The binary, uploaded to `images/blobs`.
        program: Digest,
        /// The node goes back to its old binary unless it is healthy by then.
        patience_seconds: u32,
    }

    RebootNode {
        /// The host's current one. With any other, it has rebooted already and nothing is done.
        boot_id: String,
        /// End the node's drain when it is back.
        #[serde(default)]
        activate: bool,
        /// Only check that it would be allowed.
        #[serde(default)]
        dry_run: bool,
    }
}
