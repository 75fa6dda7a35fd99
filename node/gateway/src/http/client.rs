//! The state of a client connection that its requests share.

use std::{
    net::IpAddr,
    pin::Pin,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use http::HeaderValue;
use mesh_core::routes::Listener;
use tokio::time::{Instant, Sleep, sleep};

use super::watchdog::{Activity, TICK, Verdict};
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

/// Tells a connection when to close.
pub struct Alarm {
    tick: Pin<Box<Sleep>>,
    is_http2: bool,
    has_said_close: bool,
}

impl Alarm {
    pub fn new(is_http2: bool) -> Self {
        Self { tick: Box::pin(sleep(TICK)), is_http2, has_said_close: false }
    }

    /// [`Verdict::Close`] at most once, or [`Verdict::Abort`]. Safe to cancel.
    pub async fn next(&mut self, client: &Client) -> Verdict {
        loop {
            self.tick.as_mut().await;
            self.tick.as_mut().reset(Instant::now() + TICK);
            // Closing an idle HTTP/1 connection could lose a request, so a retiring gateway sends
            // `Connection: close` with the next response instead.
            let is_unwanted = client.shared.is_retiring.load(Relaxed) && self.is_http2
                || !client.shared.routing().listeners.contains_key(&client.listener);
            match client.activity.tick(CONNECTIONS.is_nearly_full()) {
                Verdict::Abort => return Verdict::Abort,
                Verdict::Keep if !is_unwanted => {}
                _ if std::mem::replace(&mut self.has_said_close, true) => {}
                _ => return Verdict::Close,
            }
        }
    }
}
