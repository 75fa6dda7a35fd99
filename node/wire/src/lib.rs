//! Every message that meshnode sends, and every record that it stores besides the catalog.
//!
//! All are written by [`mesh_core::codec`], and read by other releases. What may change in them is
//! said there, and `tests/formats` holds them to it.

pub mod gateway;
pub mod gossip;
pub mod keeper;
pub mod log;
pub mod peer;
pub mod raft;
pub mod session;
pub mod stored;
pub mod tunnel;
pub mod volume;

use tokio_util::codec::LengthDelimitedCodec;

/// Of one message between members, or between a daemon and a keeper.
pub const MAX_MESSAGE_BYTES: usize = 16 << 20;

/// A message goes after its length, in four bytes. One over `limit` is refused by its length alone.
pub fn framing(limit: usize) -> LengthDelimitedCodec {
    LengthDelimitedCodec::builder().max_frame_length(limit).new_codec()
}
