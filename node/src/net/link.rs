//! One dialled connection, and what has been seen of its health.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use libp2p_core::muxing::{StreamMuxerBox, SubstreamBox};
use libp2p_identity::PeerId;
use mesh_transport::frame;
use mesh_wire::MAX_MESSAGE_BYTES;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc, oneshot};

/// Half of yamux's limit, beyond which it would end the connection.
pub const STREAMS: usize = 256;
/// TCP takes minutes to notice a silent partition, and as long to resume after one.
const SILENCE: Duration = Duration::from_secs(2);
/// The dialler closes first, so that no call races with the other side's close.
pub const IDLE: Duration = Duration::from_secs(240);

pub struct Link {
    pub key: Vec<u8>,
    opener: mpsc::Sender<oneshot::Sender<SubstreamBox>>,
    streams: Semaphore,
    health: Mutex<Health>,
}

struct Health {
    last_reply: Instant,
    /// When the first abandoned call began, if there has been no reply since.
    unanswered_since: Option<Instant>,
}

impl Link {
    pub fn spawn(peer: PeerId, muxer: StreamMuxerBox) -> Self {
        let (opener, requests) = mpsc::channel(STREAMS);
        tokio::spawn(mesh_transport::drive_outbound(muxer, requests));
        let health = Mutex::new(Health { last_reply: Instant::now(), unanswered_since: None });
        Self { key: peer.to_bytes(), opener, streams: Semaphore::new(STREAMS), health }
    }

    pub fn is_usable(&self) -> bool {
        let health = self.health.lock();
        let silent = health.unanswered_since.is_some_and(|since| since.elapsed() > SILENCE);
        !self.opener.is_closed() && !silent && health.last_reply.elapsed() < IDLE
    }

    pub async fn exchange(&self, request: Vec<u8>) -> Result<Vec<u8>> {
        let _permit = self.streams.acquire().await?;
        let attempt = Attempt { link: self, began: Instant::now() };
        let (sender, stream) = oneshot::channel();
        self.opener.send(sender).await.ok().context("the connection is closed")?;
        let mut stream = stream.await.ok().context("the connection is closed")?;
        frame::write(&mut stream, request).await?;
        let reply = frame::read(&mut stream, MAX_MESSAGE_BYTES).await.context("no reply came")?;
        *self.health.lock() = Health { last_reply: Instant::now(), unanswered_since: None };
        drop(attempt);
        Ok(reply)
    }
}

/// Records a call that ends unanswered, including one that its caller drops.
struct Attempt<'a> {
    link: &'a Link,
    began: Instant,
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        let mut health = self.link.health.lock();
        if health.last_reply < self.began {
            health.unanswered_since.get_or_insert(self.began);
        }
    }
}
