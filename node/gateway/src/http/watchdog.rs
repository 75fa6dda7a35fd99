//! Closing idle and stalled connections. Time is counted in ticks, so a request touches no timer.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    time::{Sleep, sleep},
};

pub const TICK: Duration = Duration::from_secs(2);
/// For the TLS handshake, and again for the head of the first request.
pub const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// Until the next request's head is complete. A load balancer in front keeps connections 60 s.
const IDLE_TIMEOUT: Duration = Duration::from_secs(76);
const CROWDED_TIMEOUT: Duration = Duration::from_secs(4);
/// For a connection that has been asked to close.
const CLOSING_TIMEOUT: Duration = Duration::from_secs(2);
/// For the rest of a body that was answered without being read.
const LINGER_TIMEOUT: Duration = Duration::from_secs(30);

/// For a client that reads nothing of its response. One that reads slowly can seem to for minutes,
/// because its kernel asks for more only when much of its buffer is free.
pub fn stall_timeout(is_crowded: bool) -> Duration {
    Duration::from_secs(if is_crowded { 60 } else { 900 })
}

#[derive(Default)]
pub struct Activity {
    open_requests: AtomicU32,
    has_had_request: AtomicBool,
    is_write_blocked: AtomicBool,
    /// The last request had a body, which the client may still be sending.
    may_be_uploading: AtomicBool,
    /// Ticks since a request ended, or the client read part of a response.
    quiet_ticks: AtomicU32,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Keep,
    Close,
    Abort,
}

impl Activity {
    /// Returns how many requests were already open.
    pub fn begin_request(&self) -> u32 {
        self.has_had_request.store(true, Relaxed);
        self.open_requests.fetch_add(1, Relaxed)
    }

    pub fn end_request(&self) {
        self.quiet_ticks.store(0, Relaxed);
        self.open_requests.fetch_sub(1, Relaxed);
    }

    pub fn note_upload(&self, has_body: bool) {
        self.may_be_uploading.store(has_body, Relaxed);
    }

    pub fn tick(&self, is_crowded: bool) -> Verdict {
        let quiet = TICK * (self.quiet_ticks.fetch_add(1, Relaxed) + 1);
        let is_blocked = self.is_write_blocked.load(Relaxed);
        let limit = match self.open_requests.load(Relaxed) {
            _ if is_blocked => stall_timeout(is_crowded),
            1.. => return Verdict::Keep,
            0 if is_crowded => CROWDED_TIMEOUT,
            0 if self.has_had_request.load(Relaxed) => IDLE_TIMEOUT,
            0 => FIRST_REQUEST_TIMEOUT,
        };
        match quiet {
            _ if quiet < limit => Verdict::Keep,
            _ if quiet < limit + CLOSING_TIMEOUT && !is_blocked => Verdict::Close,
            _ => Verdict::Abort,
        }
    }

    fn note_write<T>(&self, written: Poll<T>) -> Poll<T> {
        let was_blocked = self.is_write_blocked.swap(written.is_pending(), Relaxed);
        // Not every write counts as activity, because the reply to a ping is one too.
        if written.is_pending() != was_blocked && self.has_had_request.load(Relaxed) {
            self.quiet_ticks.store(0, Relaxed);
        }
        written
    }
}

/// A client's socket, which records whether writes are blocked.
pub struct Watched {
    stream: TcpStream,
    activity: Arc<Activity>,
    /// After we close the write side, the time left for the client to close its own.
    linger: Option<Pin<Box<Sleep>>>,
}

impl Watched {
    pub fn new(stream: TcpStream, activity: Arc<Activity>) -> Self {
        Self { stream, activity, linger: None }
    }
}

impl AsyncRead for Watched {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Watched {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write(context, bytes);
        self.activity.note_write(written)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write_vectored(context, parts);
        self.activity.note_write(written)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// Closing with a body unread resets the connection, and a client that sends all before it
    /// reads would never see its answer, such as a 413. So the rest is read and dropped first.
    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        let Self { stream, activity, linger } = &mut *self;
        if linger.is_none() {
            ready!(Pin::new(&mut *stream).poll_shutdown(context))?;
            if !activity.may_be_uploading.load(Relaxed) {
                return Poll::Ready(Ok(()));
            }
        }
        let deadline = linger.get_or_insert_with(|| Box::pin(sleep(LINGER_TIMEOUT)));
        let mut space = [0; 16 << 10];
        while deadline.as_mut().poll(context).is_pending() {
            let mut rest = ReadBuf::new(&mut space);
            let read = ready!(Pin::new(&mut *stream).poll_read(context, &mut rest));
            if read.is_err() || rest.filled().is_empty() {
                break;
            }
        }
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ended_after(activity: &Activity, is_crowded: bool) -> Option<u64> {
        (1..1000).find(|_| activity.tick(is_crowded) != Verdict::Keep).map(|it| it * TICK.as_secs())
    }

    #[test]
    fn only_a_client_that_is_waiting_for_a_task_may_take_any_time() {
        let activity = Activity::default();
        assert_eq!(ended_after(&activity, false), Some(10));
        activity.begin_request();
        assert_eq!(ended_after(&activity, true), None);
        let _ = activity.note_write(Poll::<()>::Pending);
        assert_eq!(ended_after(&activity, false), Some(900));
        let _ = activity.note_write(Poll::Ready(()));
        let _ = activity.note_write(Poll::<()>::Pending);
        assert_eq!(ended_after(&activity, true), Some(60));
        let _ = activity.note_write(Poll::Ready(()));
        activity.end_request();
        activity.tick(false);
        let _ = activity.note_write(Poll::Ready(()));
        assert_eq!(ended_after(&activity, false), Some(74));
        activity.begin_request();
        activity.end_request();
        assert_eq!(ended_after(&activity, true), Some(4));
    }
}
