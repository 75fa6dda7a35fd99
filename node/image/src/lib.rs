//! Images as files, and their way into and out of a container engine.
//!
//! An image is a manifest, which names a configuration and layers by their digests. Each of these is a
//! *blob*, and none is ever unpacked here: a layer stays as its engine gave it, compressed or not.

mod load;
mod locks;
mod manifest;
mod push;
mod save;
mod store;
mod stream;

use std::time::Duration;

pub use load::load;
pub use locks::Locks;
pub use manifest::{Blob, Manifest};
pub use push::push;
pub use save::save;
pub use store::{CHUNK_BYTES, Mismatch, Store, verify};
pub use stream::written_by;

/// An engine may say nothing until it has gone through a whole image.
pub const TRANSFER_TIMEOUT: Duration = Duration::from_secs(3600);
