//! Every message that meshnode sends, and every record that it stores besides the catalog.
//!
//! All are encoded by [`mesh_core::codec`] and read by other versions. That module says how they
//! may change, and `tests/formats` enforces it.

pub mod backup;
pub mod gateway;
pub mod gossip;
pub mod host;
pub mod keeper;
pub mod log;
pub mod peer;
pub mod raft;
pub mod session;
pub mod standby;
pub mod stored;
pub mod tunnel;
pub mod volume;

use tokio_util::codec::LengthDelimitedCodec;

/// The limit for one message between members, or between a daemon and a keeper.
pub const MAX_MESSAGE_BYTES: usize = 16 << 20;

/// Each message has a four-byte length prefix. One over `limit` is rejected before it is read.
pub fn framing(limit: usize) -> LengthDelimitedCodec {
    LengthDelimitedCodec::builder().max_frame_length(limit).new_codec()
}
