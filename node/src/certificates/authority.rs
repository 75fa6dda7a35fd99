//! HTTPS to an ACME authority.

use std::{pin::Pin, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http::{Request, Response, uri::Scheme};
use http_body_util::{BodyExt, Full};
use instant_acme::{BodyWrapper, BytesResponse, Error, HttpClient};
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::http_client;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
/// Let's Encrypt's longest rate limit lasts a week.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(7 * 86_400);

/// Each order has its own, so that it knows the `Retry-After` that it was given.
#[derive(Clone, Default)]
pub struct Authority {
    client: http_client::Client,
    retry_after: Arc<Mutex<Duration>>,
}

impl Authority {
    /// The delay that the authority's last error response asked for.
    pub fn retry_after(&self) -> Duration {
        *self.retry_after.lock()
    }

    async fn send(self, request: Request<BodyWrapper<Bytes>>) -> Result<Response<Full<Bytes>>> {
        let (head, body) = request.into_parts();
        ensure!(head.uri.scheme() == Some(&Scheme::HTTPS), "{} is not an HTTPS URL", head.uri);
        let response =
            self.client.send(Request::from_parts(head, body.collect().await?.to_bytes())).await?;
        if let Some(pause) =
            http_client::retry_after(response.headers()).filter(|_| !response.status().is_success())
        {
            *self.retry_after.lock() = pause.min(MAX_RETRY_AFTER);
        }
        Ok(http_client::read_body(response).await?.map(Full::new))
    }
}

impl HttpClient for Authority {
    fn request(
        &self,
        request: Request<BodyWrapper<Bytes>>,
    ) -> Pin<Box<dyn Future<Output = Result<BytesResponse, Error>> + Send>> {
        let sending = timeout(REQUEST_TIMEOUT, self.clone().send(request));
        Box::pin(async move {
            let response =
                sending.await.context("the certificate authority does not answer").flatten();
            response
                .map(BytesResponse::from)
                .map_err(|error| Error::Other(format!("{error:#}").into()))
        })
    }
}
