//! Adapters between blocking code, such as `tar`, and streams.

use std::io::{self, PipeReader, PipeWriter};

use anyhow::Result;
use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use tokio::{io::AsyncWriteExt, net::unix::pipe, task::spawn_blocking};
use tokio_util::io::ReaderStream;

/// Runs `write` on its own thread, and streams its output, followed by its error if it fails.
pub fn written_by<F: FnOnce(PipeWriter) -> io::Result<()> + Send + 'static>(
    write: F,
) -> io::Result<impl Stream<Item = io::Result<Bytes>> + use<F>> {
    let (reader, writer) = io::pipe()?;
    let bytes = ReaderStream::with_capacity(pipe::Receiver::from_owned_fd(reader.into())?, 1 << 16);
    let writing = spawn_blocking(move || write(writer));
    let failure = stream::once(async { writing.await?.map(|()| None) });
    Ok(bytes.chain(failure.try_filter_map(async |nothing| Ok(nothing))))
}

/// Runs `read` on its own thread, with `bytes` as its input.
pub async fn read_by<T: Send + 'static>(
    bytes: impl Stream<Item = Result<Bytes>>,
    read: impl FnOnce(PipeReader) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (reader, writer) = io::pipe()?;
    let reading = spawn_blocking(move || read(reader));
    let (mut bytes, mut writer) =
        (std::pin::pin!(bytes), pipe::Sender::from_owned_fd(writer.into())?);
    // If the reader has stopped, its result says why.
    while let Some(piece) = bytes.try_next().await?
        && writer.write_all(&piece).await.is_ok()
    {}
    drop(writer);
    reading.await?
}
