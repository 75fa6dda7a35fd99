//! Telling that a task hangs, long before its health check does.
//!
//! A task with unanswered requests counts as busy, and gets no more. But once their clients give
//! up it looks idle, and would get its full share again. So it is passed over until it answers a
//! ping, and for longer each time, in case a ping is all that it can answer.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use http::Request;
use tokio::time::{Instant, sleep, timeout};

use super::{Backend, RequestBody, SendError, SendOptions};

/// A client that gives up sooner says nothing about the task.
const SHORTEST_WAIT: Duration = Duration::from_millis(200);
const PING_TIMEOUT: Duration = Duration::from_secs(1);
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(16);

#[derive(Default)]
pub(super) struct Hang {
    /// How many requests the task has answered. It wraps.
    answers: AtomicU32,
    is_suspected: AtomicBool,
    /// How often it has been suspected since its last answer.
    suspicions: AtomicU32,
}

/// A request that has no answer yet.
pub(super) struct Unanswered {
    since: Instant,
    answers: u32,
}

impl Hang {
    pub fn is_suspected(&self) -> bool {
        self.is_suspected.load(Relaxed)
    }

    pub fn note_request(&self) -> Unanswered {
        Unanswered { since: Instant::now(), answers: self.answers.load(Relaxed) }
    }

    pub fn note_answer(&self) {
        self.answers.fetch_add(1, Relaxed);
        self.is_suspected.store(false, Relaxed);
        self.suspicions.store(0, Relaxed);
    }
}

impl Unanswered {
    /// The client has given up. That counts against `backend` if it has answered nobody meanwhile.
    pub fn abandon(self, backend: &Arc<Backend>) {
        let hang = &backend.hang;
        if self.since.elapsed() >= SHORTEST_WAIT
            && hang.answers.load(Relaxed) == self.answers
            && !hang.is_suspected.swap(true, Relaxed)
        {
            let doublings = hang.suspicions.fetch_add(1, Relaxed).min(16);
            let pause = (FIRST_PAUSE * (1 << doublings)).min(LONGEST_PAUSE);
            tokio::spawn(await_recovery(Arc::downgrade(backend), pause));
        }
    }
}

async fn await_recovery(backend: Weak<Backend>, mut pause: Duration) {
    loop {
        sleep(pause).await;
        let Some(backend) = backend.upgrade().filter(|it| it.hang.is_suspected()) else { return };
        let Ok(ping) = Request::options("*").body(RequestBody::empty()) else { return };
        let options = SendOptions { is_ping: true, ..SendOptions::default() };
        // Even a server that hangs up on a ping has read it.
        if let Ok(Ok(_) | Err(SendError::Failed(_))) =
            timeout(PING_TIMEOUT, backend.send(ping, options)).await
        {
            return backend.hang.is_suspected.store(false, Relaxed);
        }
        // Each ping stays in the queue of a task that accepts nothing.
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}
