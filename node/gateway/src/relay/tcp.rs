//! Relaying TCP connections.

use std::{
    io,
    mem::MaybeUninit,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{Buf, Bytes};
use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};

use crate::backend::{Backend, Pool, Search};

const CHUNK_BYTES: usize = 64 << 10;

pub async fn relay(client: TcpStream, pool: Arc<Pool>) {
    let _in_use = pool.begin_use();
    // Boxed, so that an idle connection does not keep the memory that connecting needed.
    if let Some((server, backend)) = Box::pin(connect(&client, &pool)).await {
        carry(client, server, &backend).await;
    }
}

/// Tries each task in turn, until one accepts.
async fn connect(client: &TcpStream, pool: &Pool) -> Option<(TcpStream, Arc<Backend>)> {
    let mut search = Search::new(pool, None);
    loop {
        let backend = search.next().await?;
        match backend.connect(Some(client)).await {
            Some(server) => return Some((server, backend)),
            None => search.failed(backend),
        }
    }
}

async fn carry(mut client: TcpStream, mut server: TcpStream, backend: &Backend) {
    let (mut up, mut down) = (Direction::default(), Direction::default());
    let copying = std::future::poll_fn(|context| {
        let sent = up.poll(context, &mut client, &mut server)?;
        let received = down.poll(context, &mut server, &mut client)?;
        if sent.is_ready() && received.is_ready() {
            Poll::Ready(io::Result::Ok(()))
        } else {
            Poll::Pending
        }
    });
    let is_whole = tokio::select! {
        biased;
        copied = copying => copied.is_ok(),
        () = backend.until_dead() => false,
    };
    if !is_whole {
        // Send a reset, or a truncated stream would look complete.
        for stream in [&client, &server] {
            let _ = SockRef::from(stream).set_linger(Some(Duration::ZERO));
        }
    }
}

/// One direction of a relay. It buffers only what the receiver has not yet accepted.
#[derive(Default)]
struct Direction {
    backlog: Bytes,
    has_ended: bool,
}

impl Direction {
    fn poll(
        &mut self,
        context: &mut Context,
        from: &mut TcpStream,
        to: &mut TcpStream,
    ) -> Poll<io::Result<()>> {
        let mut space = [MaybeUninit::uninit(); CHUNK_BYTES];
        while !self.has_ended {
            while !self.backlog.is_empty() {
                let written = ready!(Pin::new(&mut *to).poll_write(context, &self.backlog))?;
                self.backlog.advance(written);
            }
            self.backlog = Bytes::new();
            let mut chunk = ReadBuf::uninit(&mut space);
            ready!(Pin::new(&mut *from).poll_read(context, &mut chunk))?;
            if chunk.filled().is_empty() {
                ready!(Pin::new(&mut *to).poll_shutdown(context))?;
                self.has_ended = true;
            } else {
                let written = Pin::new(&mut *to).poll_write(context, chunk.filled())?;
                let written = if let Poll::Ready(count) = written { count } else { 0 };
                self.backlog = Bytes::copy_from_slice(&chunk.filled()[written..]);
            }
        }
        Poll::Ready(Ok(()))
    }
}
