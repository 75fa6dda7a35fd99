//! A keeper's socket.

use std::{
    fs, io,
    io::{Read, Write},
    os::unix::net::{UnixListener, UnixStream},
    path::Path,
};

use bytes::BytesMut;
use mesh_core::codec;
use mesh_os::{data_dir::create_private, socket_path::SocketPath};
use mesh_wire::{
    MAX_MESSAGE_BYTES, framing,
    keeper::{DesiredState, KeeperMessage},
};
use nix::sys::signal::Signal;
use tokio_util::codec::{Decoder, Encoder, LengthDelimitedCodec};

pub const SOCKET_NAME: &str = "keeper.sock";

/// Sent by a daemon that cannot find the keeper's socket. By default a process ignores it.
pub const LISTEN_AGAIN: Signal = Signal::SIGURG;

pub struct Listener {
    pub socket: UnixListener,
    path: SocketPath,
}

impl Listener {
    pub fn bind(task_dir: &Path) -> io::Result<Self> {
        let path = SocketPath::of(task_dir, SOCKET_NAME)?;
        let _ = fs::remove_file(path.path());
        let socket = UnixListener::bind(path.path())?;
        socket.set_nonblocking(true)?;
        Ok(Self { socket, path })
    }

    /// Binds again after the task's directory was deleted or replaced.
    pub fn restore(&mut self, task_dir: &Path) -> io::Result<()> {
        create_private(task_dir)?;
        *self = Self::bind(task_dir)?;
        Ok(())
    }

    /// A socket that is left behind shows that its keeper was killed.
    pub fn remove(self) {
        let _ = fs::remove_file(self.path.path());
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
