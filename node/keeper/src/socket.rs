//! A keeper's socket.

use std::{
    fs::File,
    io,
    io::{Read, Write},
    os::{fd::AsRawFd, unix::net::UnixStream},
    path::{Path, PathBuf},
};

use bytes::BytesMut;
use mesh_core::codec;
use mesh_wire::{
    MAX_MESSAGE_BYTES, framing,
    keeper::{DesiredState, KeeperMessage},
};
use tokio_util::codec::{Decoder, Encoder, LengthDelimitedCodec};

/// A socket's path is limited to 108 bytes, which a data directory may exceed. So this names it
/// through an open descriptor of its directory.
pub struct SocketPath {
    directory: File,
}

impl SocketPath {
    pub fn of(task_dir: &Path) -> io::Result<Self> {
        File::open(task_dir).map(|directory| Self { directory })
    }

    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}/keeper.sock", self.directory.as_raw_fd()).into()
    }
}

/// The keeper's end of a connection. It blocks, as a keeper has no runtime.
pub struct DaemonConnection {
    pub stream: UnixStream,
    framing: LengthDelimitedCodec,
    received: BytesMut,
}

impl DaemonConnection {
    pub fn new(stream: UnixStream) -> Self {
        Self { stream, framing: framing(MAX_MESSAGE_BYTES), received: BytesMut::new() }
    }

    pub fn send(&mut self, message: &KeeperMessage) -> io::Result<()> {
        let mut frame = BytesMut::new();
        self.framing.encode(&codec::encode(message)[..], &mut frame)?;
        self.stream.write_all(&frame)
    }

    /// Reads once, and puts the last whole message, if there is one, in `latest`.
    pub fn receive(&mut self, latest: &mut DesiredState) -> io::Result<()> {
        let mut chunk = [0; 8192];
        match self.stream.read(&mut chunk)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => self.received.extend_from_slice(&chunk[..count]),
        }
        while let Some(frame) = self.framing.decode(&mut self.received)? {
            *latest = codec::decode(&frame).map_err(io::Error::other)?;
        }
        Ok(())
    }
}
