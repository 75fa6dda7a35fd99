//! A lock between the nodes of one machine. It is an abstract socket, and so leaves nothing behind.

use std::{
    io,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
};

use mesh_core::ids::Digest;

#[derive(Debug)]
pub struct HostLock(#[expect(dead_code, reason = "it is held by being open")] UnixDatagram);

impl HostLock {
    /// `None` if the lock is already held.
    pub fn try_take(name: &str) -> io::Result<Option<Self>> {
        let address = SocketAddr::from_abstract_name(format!(
            "meshnode-{}",
            Digest::of(name.as_bytes()).short()
        ))?;
        match UnixDatagram::bind_addr(&address) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => Ok(None),
            bound => bound.map(|socket| Some(Self(socket))),
        }
    }

    pub async fn take(name: &str) -> io::Result<Self> {
        loop {
            match Self::try_take(name)? {
                Some(lock) => return Ok(lock),
                None => tokio::time::sleep(std::time::Duration::from_millis(5)).await,
            }
        }
    }
}
