//! What openraft's messages and records carry.

use std::io::Cursor;

use mesh_core::{catalog::Verdict, ids::NodeId};
use openraft::EmptyNode;
use serde_bytes::ByteBuf;

openraft::declare_raft_types!(
    /// An entry is a batch of encoded proposals, so Raft can store and forward a command that
    /// this build cannot apply.
    pub Types:
        D = Vec<ByteBuf>,
        R = Vec<Verdict>,
        NodeId = NodeId,
        Node = EmptyNode,
);
