//! Storing images as files, and copying them into and out of a container engine.
//!
//! An image is a manifest, which names a configuration and layers by their digests. Each of these
//! is a *blob*. None is unpacked here: a layer stays as its engine sent it, compressed or not.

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

/// An engine may be silent until it has processed a whole image.
pub const TRANSFER_TIMEOUT: Duration = Duration::from_secs(3600);
