//! One multiplexed connection to a node.

use std::time::Duration;

use libp2p_core::muxing::{StreamMuxerBox, SubstreamBox};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    sync::{mpsc, oneshot},
    time::{sleep, timeout},
};
use tokio_util::compat::{Compat, FuturesAsyncReadCompatExt};

const PING_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Connection {
    opener: mpsc::Sender<oneshot::Sender<SubstreamBox>>,
    driver: tokio::task::AbortHandle,
}

impl Connection {
    pub fn spawn(muxer: StreamMuxerBox) -> Self {
        let (opener, requests) = mpsc::channel(1);
        Self {
            opener,
            driver: tokio::spawn(mesh_transport::drive_outbound(muxer, requests)).abort_handle(),
        }
    }

    /// `None` once the connection has closed.
    pub async fn open(&self) -> Option<Compat<SubstreamBox>> {
        let (sender, stream) = oneshot::channel();
        self.opener.send(sender).await.ok()?;
        Some(stream.await.ok()?.compat())
    }

    /// Whether the node's API answers. It does so with or without a quorum.
    pub async fn ping(&self) -> bool {
        let exchange = async {
            let mut stream = self.open().await?;
            stream.write_all(b"HEAD / HTTP/1.0\r\n\r\n").await.ok()?;
            stream.flush().await.ok()?;
            stream.read_u8().await.ok()
        };
        exchange.await.is_some()
    }

    /// A host that loses power closes nothing, so a long poll would wait forever.
    pub async fn end_after(self, silence: Duration) {
        while timeout(silence, self.ping()).await == Ok(true) {
            sleep(PING_INTERVAL).await;
        }
        self.driver.abort();
    }
}
