//! The network under the connections between nodes. The simulator provides its own.

use std::{io::ErrorKind, net::SocketAddr};

use anyhow::Result;
use futures::{FutureExt, future::BoxFuture};
use libp2p_identity::Keypair;
use mesh_transport::Transport;
use tokio::net::TcpStream;

/// Each method must be called on the runtime that will poll the sockets.
pub trait Network: Send + Sync {
    fn listen(&self, key: &Keypair, address: SocketAddr) -> Result<Listener>;

    fn dialler(&self, key: &Keypair) -> Result<Transport>;

    /// Whether a connection to `address` is refused. The future may never complete.
    fn is_refused(&self, address: SocketAddr) -> BoxFuture<'static, bool>;
}

/// A bound port, on which nothing is answered yet.
pub struct Listener {
    pub transport: Transport,
    pub address: SocketAddr,
}

pub struct Tcp;

impl Network for Tcp {
    fn listen(&self, key: &Keypair, address: SocketAddr) -> Result<Listener> {
        let mut transport = mesh_transport::new(key)?;
        let address = mesh_transport::listen(&mut transport, address)?;
        Ok(Listener { transport, address })
    }

    fn dialler(&self, key: &Keypair) -> Result<Transport> {
        mesh_transport::new(key)
    }

    fn is_refused(&self, address: SocketAddr) -> BoxFuture<'static, bool> {
        TcpStream::connect(address)
            .map(|connected| connected.is_err_and(|it| it.kind() == ErrorKind::ConnectionRefused))
            .boxed()
    }
}
