//! An HTTP/1 connection to a task.
//!
//! The request that holds the connection drives it, instead of a Tokio task. A response's head and
//! body are then ready together, and reach the client in one write.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    task::{Context, Waker},
};

use http::{Request, Response};
use hyper::{
    body::Incoming,
    client::conn::{TrySendError, http1},
};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpStream, task::coop::unconstrained};

use super::request_body::RequestBody;

const BUFFER_BYTES: usize = 128 << 10;

pub struct Http1 {
    sender: http1::SendRequest<RequestBody>,
    /// `None` once the connection has closed.
    driver: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
}

/// For polling futures that only [`Http1::drive`] makes ready, where a wake-up is redundant.
pub fn without_waking() -> Context<'static> {
    Context::from_waker(Waker::noop())
}

impl Http1 {
    pub async fn over(stream: TcpStream) -> Option<Self> {
        let mut builder = http1::Builder::new();
        let handshake = builder.max_buf_size(BUFFER_BYTES).handshake(TokioIo::new(stream));
        let (sender, connection) = handshake.await.ok()?;
        // It must not yield to the runtime, as it may be polled with no waker.
        let driver = unconstrained(async move { drop(connection.with_upgrades().await) });
        Some(Self { sender, driver: Some(Box::pin(driver)) })
    }

    pub fn drive(&mut self, context: &mut Context) {
        self.driver.take_if(|driver| driver.as_mut().poll(context).is_ready());
    }

    pub fn is_reusable(&mut self) -> bool {
        self.drive(&mut without_waking());
        self.driver.is_some() && self.sender.is_ready()
    }

    pub async fn send(
        &mut self,
        request: Request<RequestBody>,
    ) -> Result<Response<Incoming>, TrySendError<Request<RequestBody>>> {
        let mut response = pin!(unconstrained(self.sender.try_send_request(request)));
        poll_fn(|context| {
            self.drive(context);
            response.as_mut().poll(&mut without_waking())
        })
        .await
    }
}
