//! One message on a stream.

use std::io;

use futures::{AsyncRead, AsyncWrite, StreamExt, stream};
use mesh_wire::{MAX_MESSAGE_BYTES, framing};
use tokio_util::{
    bytes::Bytes,
    codec::{FramedRead, FramedWrite},
    compat::{FuturesAsyncReadCompatExt, FuturesAsyncWriteCompatExt},
};

/// Enough for a join request.
pub const UNKNOWN_PEER_LIMIT: usize = 64 << 10;
/// Most messages fit, and the buffer grows for the others.
const BUFFER_BYTES: usize = 512;

/// Writes the message, and closes this side of the stream.
pub async fn write(stream: impl AsyncWrite + Unpin, message: Vec<u8>) -> io::Result<()> {
    let frames =
        FramedWrite::with_capacity(stream.compat_write(), framing(MAX_MESSAGE_BYTES), BUFFER_BYTES);
    stream::iter([Ok(Bytes::from(message))]).forward(frames).await
}

pub async fn read(stream: impl AsyncRead + Unpin, limit: usize) -> io::Result<Vec<u8>> {
    let frame =
        FramedRead::with_capacity(stream.compat(), framing(limit), BUFFER_BYTES).next().await;
    frame.ok_or(io::ErrorKind::UnexpectedEof)?.map(Vec::from)
}

#[cfg(test)]
mod tests {
    use futures::executor::block_on;

    use super::*;

    #[test]
    fn a_frame_over_the_limit_is_refused_from_its_header_alone() {
        let error = block_on(read(&[0xff; 4][..], MAX_MESSAGE_BYTES)).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::InvalidData);
    }

    #[test]
    fn a_frame_is_its_length_and_its_bytes_and_a_truncated_one_is_an_error() {
        let mut bytes = Vec::new();
        block_on(write(&mut bytes, b"hello".into())).unwrap();
        assert_eq!(bytes, b"\0\0\0\x05hello");
        assert_eq!(block_on(read(&bytes[..], 5)).unwrap(), b"hello");
        assert!(block_on(read(&bytes[..7], 5)).is_err());
    }
}
