//! A volume's files on their way to another node.

use std::collections::BTreeMap;

use mesh_core::time::Timestamp;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// What a session with a node's volumes is for.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Transfer {
    /// Each input is a [`Round`], and each output a list of [`Change`]s.
    Changes,
    Export,
    Import,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Round {
    /// By its position in the call.
    pub volume: u32,
    /// Nothing uses the volume any more.
    pub is_last: bool,
}

/// One step from what the receiver has to what the sender has. A path is relative to the volume.
#[derive(Debug, Serialize, Deserialize)]
pub enum Change {
    Remove(ByteBuf),
    MakeDirectory(ByteBuf),
    /// After all changes in it, as those set its times.
    FinishDirectory(ByteBuf, Attributes),
    /// The next three are of this file.
    Open {
        path: ByteBuf,
        is_new: bool,
    },
    Write {
        offset: u64,
        bytes: ByteBuf,
    },
    Punch {
        offset: u64,
        length: u64,
    },
    Close {
        size: u64,
        attributes: Attributes,
    },
    Symlink {
        path: ByteBuf,
        target: ByteBuf,
        attributes: Attributes,
    },
    HardLink {
        path: ByteBuf,
        original: ByteBuf,
    },
    /// A pipe, a socket or a device, as the mode says.
    Special {
        path: ByteBuf,
        device: u64,
        attributes: Attributes,
    },
    /// Of a round.
    End,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Attributes {
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// Seconds and nanoseconds.
    pub accessed: (i64, u32),
    pub modified: (i64, u32),
    pub extended: BTreeMap<ByteBuf, ByteBuf>,
}

/// What a tree takes on disk, or what a file system has left.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Space {
    pub bytes: u64,
    pub files: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Measures {
    /// Of those that the node has.
    pub used: BTreeMap<String, Space>,
    pub free: Space,
}

/// What a person tells two copies of a volume apart by.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Contents {
    pub space: Space,
    /// When anything in it was last modified.
    pub written_at: Timestamp,
}
