//! The node's container engine, through the Docker Engine API.

pub mod bridges;
pub mod containers;
pub mod flaws;
pub mod images;
pub mod logins;
pub(crate) mod pidfd;
pub mod request;
pub mod volumes;

use std::collections::HashMap;

use mesh_core::ids::NodeId;

/// The label, with the node's id, on everything that a node creates in its engine.
const OWNER_LABEL: &str = "meshnode.node";

/// The filter for a listing of what `node` has made.
fn made_by(node: NodeId) -> Option<HashMap<String, Vec<String>>> {
    Some([("label".into(), vec![format!("{OWNER_LABEL}={node}")])].into())
}
