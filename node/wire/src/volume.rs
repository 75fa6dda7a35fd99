//! The protocol for copying a volume's files to another node.

use std::collections::BTreeMap;

use mesh_core::{codec, time::Timestamp};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// What a session with a node's volumes is for.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Transfer {
    /// Each input is a [`Round`], and each output a list of [`Change`]s.
    Changes,
    /// From a snapshot, on a node that supports level 3.
    Export,
    Import,
    /// The files as they are when each is read.
    ExportWithoutSnapshot(#[serde(serialize_with = "codec::needs::<3, _, _>")] ()),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Round {
    /// The volume's position in the call that opened the session.
    pub volume: u32,
    /// Nothing uses the volume any more.
    pub is_last: bool,
}

/// One step from what the receiver has to what the sender has. A path is relative to the volume.
#[derive(Debug, Serialize, Deserialize)]
pub enum Change {
    Remove(ByteBuf),
    MakeDirectory(ByteBuf),
    /// Comes after all changes in the directory, since those alter its times.
    FinishDirectory(ByteBuf, Attributes),
    /// The following `Write`, `Punch` and `Close` apply to this file.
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
    /// The end of a round.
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
    /// The size of each requested volume that the node has.
    pub used: BTreeMap<String, Space>,
    pub free: Space,
}

/// A summary that helps a person tell two copies of a volume apart.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Contents {
    pub space: Space,
    /// When anything in it was last modified.
    pub written_at: Timestamp,
}
