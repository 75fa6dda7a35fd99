//! Carrying TCP connections.

use std::{
    io,
    mem::MaybeUninit,
    pin::Pin,
    sync::{Arc, LazyLock},
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{Buf, Bytes};
use nix::sys::resource::{Resource, getrlimit};
use socket2::{SockRef, Socket, TcpKeepalive};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{TcpListener, TcpStream},
    sync::{Semaphore, watch},
    time::{sleep, timeout},
};

use super::{Backend, Pool};

/// Of a node. Each takes two descriptors, and a quarter of them is kept for the rest of the daemon.
static MAX_CONNECTIONS: LazyLock<usize> = LazyLock::new(|| {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft, _)| soft.min(1 << 20) as usize) * 3 / 8
});
static CONNECTIONS: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(*MAX_CONNECTIONS));
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a connection waits for a task, as while a single replica is being replaced.
const HOLD: Duration = Duration::from_secs(15);
const RETRY_PAUSE: Duration = Duration::from_millis(50);
const CHUNK_BYTES: usize = 64 << 10;

pub fn connections() -> usize {
    *MAX_CONNECTIONS - CONNECTIONS.available_permits()
}

pub(super) fn tune(socket: &Socket) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    // So that an idle connection whose other end has vanished does not stay for good.
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(60)))
}

pub(super) async fn serve(
    listener: std::net::TcpListener,
    pool: watch::Receiver<Pool>,
) -> io::Result<()> {
    let listener = TcpListener::from_std(listener)?;
    for turn in rand::random::<u16>().into().. {
        let Ok((client, _)) = listener.accept().await else {
            // Out of descriptors, most likely. The backlog holds the clients meanwhile.
            sleep(RETRY_PAUSE).await;
            continue;
        };
        let permit = CONNECTIONS.acquire().await;
        // Boxed, so that an idle connection does not keep the room that connecting took.
        let connecting = Box::pin(timeout(HOLD, connect(pool.clone(), turn)));
        tokio::spawn(async move {
            if let Ok(Some((server, backend))) = connecting.await {
                carry(client, server, &backend).await;
            }
            drop(permit);
        });
    }
    Ok(())
}

/// Tries each task in turn, until one accepts.
async fn connect(
    mut pool: watch::Receiver<Pool>,
    first: usize,
) -> Option<(TcpStream, Arc<Backend>)> {
    let mut failures = 0;
    loop {
        let (picked, count, are_expected) = {
            let pool = pool.borrow_and_update();
            let backend = (first + failures)
                .checked_rem(pool.backends.len())
                .map(|it| pool.backends[it].clone());
            // Within the borrow, so that a withdrawal sees this attempt or this attempt sees it.
            let picked =
                backend.and_then(|it| Some((it.connecting.clone().try_read_owned().ok()?, it)));
            (picked, pool.backends.len(), pool.are_expected)
        };
        if let Some((_attempt, backend)) = picked
            && let Ok(Ok(server)) =
                timeout(CONNECT_TIMEOUT, TcpStream::connect(backend.address)).await
        {
            let _ = tune(&SockRef::from(&server));
            return Some((server, backend));
        }
        failures += 1;
        if failures >= count
            && (!are_expected || matches!(timeout(RETRY_PAUSE, pool.changed()).await, Ok(Err(_))))
        {
            return None;
        }
    }
}

/// A silent node may only have lost its daemon. A task that does not even refuse has lost its host.
pub(super) async fn end_connections_if_dead(backend: Arc<Backend>) {
    match timeout(CONNECT_TIMEOUT * 2, TcpStream::connect(backend.address)).await {
        Ok(Ok(_)) => {}
        Ok(Err(error)) if error.kind() == io::ErrorKind::ConnectionRefused => {}
        _ => backend.is_dead.notify_waiters(),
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
        () = backend.is_dead.notified() => false,
    };
    if !is_whole {
        // A reset, or a cut-off stream would pass for a whole one.
        for stream in [&client, &server] {
            let _ = SockRef::from(stream).set_linger(Some(Duration::ZERO));
        }
    }
}

/// It has no buffer of its own, and keeps only what its receiver has not taken yet.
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
