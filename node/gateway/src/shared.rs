//! What all connections share. It lasts as long as the process.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64},
};

use mesh_core::routes::Names;
use parking_lot::RwLock;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use crate::{routing::Routing, tls::Certificates};

pub struct Shared {
    pub routing: RwLock<Arc<Routing>>,
    pub names: watch::Sender<Names>,
    pub certificates: Arc<Certificates>,
    pub tls: TlsAcceptor,
    /// Another process has the listeners, and clients should reconnect to it.
    pub is_retiring: AtomicBool,
    pub unrouted: AtomicU64,
}

impl Shared {
    pub fn new() -> anyhow::Result<&'static Self> {
        let certificates = Arc::new(Certificates::new()?);
        Ok(Box::leak(Box::new(Self {
            routing: RwLock::default(),
            names: watch::Sender::default(),
            tls: certificates.clone().acceptor()?,
            certificates,
            is_retiring: AtomicBool::new(false),
            unrouted: AtomicU64::new(0),
        })))
    }

    pub fn routing(&self) -> Arc<Routing> {
        self.routing.read().clone()
    }
}
