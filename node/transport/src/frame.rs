//! One message on a stream: its length in four bytes, and then its bytes.
//!
//! Tokio's codec does the same, but would copy each message, and clear its whole buffer for each
//! piece that arrives.

use std::io;

use futures::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use mesh_wire::MAX_MESSAGE_BYTES;

/// Enough for a join request.
pub const UNKNOWN_PEER_LIMIT: usize = 64 << 10;
/// This much of a message is sent with its length, so that most take one write.
const HEAD_BYTES: usize = 4096;

fn checked(length: usize, limit: usize) -> io::Result<u32> {
    let length = u32::try_from(length).ok().filter(|_| length <= limit);
    length.ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "the message is too large"))
}

/// Writes the message, and closes this side of the stream.
pub async fn write(mut stream: impl AsyncWrite + Unpin, message: Vec<u8>) -> io::Result<()> {
    let length = checked(message.len(), MAX_MESSAGE_BYTES)?.to_be_bytes();
    let (head, rest) = message.split_at(message.len().min(HEAD_BYTES));
    stream.write_all(&[&length, head].concat()).await?;
    stream.write_all(rest).await?;
    stream.close().await
}

pub async fn read(mut stream: impl AsyncRead + Unpin, limit: usize) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    stream.read_exact(&mut length).await?;
    let mut message = vec![0; checked(u32::from_be_bytes(length) as usize, limit)? as usize];
    stream.read_exact(&mut message).await.map(|()| message)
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
