//! The state of a client connection that its requests share.

use std::{
    net::IpAddr,
    sync::{Arc, atomic::AtomicBool},
};

use http::HeaderValue;
use mesh_core::routes::Listener;

use super::watchdog::Activity;
use crate::{
    backend::Logins,
    limits::{CONNECTIONS, Permit},
    shared::Shared,
};

pub struct Client {
    pub shared: &'static Shared,
    pub listener: Listener,
    pub address: IpAddr,
    /// `address`, formatted once.
    pub address_header: HeaderValue,
    pub is_tls: bool,
    pub is_http2: AtomicBool,
    pub activity: Arc<Activity>,
    pub logins: Logins,
    pub _permit: Permit,
}

/// Lives from a request's head to the end of its response, or of the tunnel that it opens.
pub struct OpenRequest {
    pub client: Arc<Client>,
    permit: Option<Permit>,
    is_first: bool,
}

impl OpenRequest {
    pub fn new(client: Arc<Client>) -> Self {
        // Each request needs a connection to a task, so the client's permit covers only one.
        let is_first = client.activity.begin_request() == 0;
        let counted = || Some(client.address).filter(|it| !client.shared.routing().trusts(*it));
        let permit = if is_first { None } else { CONNECTIONS.admit(counted()) };
        Self { client, permit, is_first }
    }

    pub fn is_admitted(&self) -> bool {
        self.is_first || self.permit.is_some()
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        self.client.activity.end_request();
    }
}
