//! One port of one task, and the gateway's connections to it.

use std::{
    io,
    net::SocketAddr,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use hyper::client::conn::http2;
use mesh_core::{routes::BackendTask, signals::OpenRequests};
use parking_lot::Mutex;
use socket2::SockRef;
use tokio::{
    io::AsyncWriteExt,
    net::TcpStream,
    sync::{Notify, RwLock, futures::Notified},
    time::{sleep, timeout},
};

use super::{hang::Hang, http1::Http1, progress::Progress, request_body::RequestBody};
use crate::{proxy_protocol, sockets};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const PROBE_INTERVAL: Duration = Duration::from_millis(250);
/// Shorter than any common server's keep-alive. A request sent just as the server closes is lost,
/// and we cannot tell whether it took effect.
const MAX_IDLE: Duration = Duration::from_secs(1);
/// Some servers, such as uWSGI, close after each response without saying so. A server that leaves a
/// connection open this long is not one of them.
const KEEP_ALIVE_PROOF: Duration = Duration::from_millis(250);
/// A task with no health check is offered before it listens. For this long, that is no failure.
const TIME_TO_LISTEN: Duration = Duration::from_secs(10);

pub struct Backend {
    pub address: SocketAddr,
    pub task: BackendTask,
    pub(super) known_since: Instant,
    /// The number of requests in flight.
    pub(super) busy: AtomicU32,
    pub(super) hang: Hang,
    pub(super) progress: Arc<Progress>,
    is_down: AtomicBool,
    is_offered: AtomicBool,
    /// Whether it has ever accepted a connection, and whether its host refused the last.
    has_accepted: AtomicBool,
    is_refusing: AtomicBool,
    /// Each connection attempt holds a read lock, so that a withdrawal can wait for them all.
    connecting: RwLock<()>,
    /// Notified when the host is gone, which ends all connections.
    pub(super) is_dead: Arc<Notify>,
    /// Oldest first.
    idle: Mutex<Vec<(Http1, Instant)>>,
    /// No connection is reused until the server has shown that it keeps them open.
    pub(super) keeps_alive: AtomicBool,
    is_proving: AtomicBool,
    /// The connections that belong to one client each.
    logins: Mutex<Vec<Weak<Reserved>>>,
    pub(super) http2: tokio::sync::Mutex<Vec<Http2>>,
}

/// A connection that belongs to one client. It is `None` while a request uses it.
#[derive(Default)]
pub struct Reserved(pub(super) Mutex<Option<Http1>>);

#[derive(Clone)]
pub(super) struct Http2 {
    pub sender: http2::SendRequest<RequestBody>,
    /// Each open request holds a clone.
    pub streams: Arc<()>,
    pub is_reused: bool,
}

impl Backend {
    pub(super) fn new(address: SocketAddr, task: BackendTask) -> Self {
        Self {
            address,
            task,
            known_since: Instant::now(),
            busy: AtomicU32::new(0),
            hang: Hang::default(),
            progress: Arc::default(),
            is_down: AtomicBool::new(false),
            is_offered: AtomicBool::new(true),
            has_accepted: AtomicBool::new(false),
            is_refusing: AtomicBool::new(false),
            connecting: RwLock::default(),
            is_dead: Arc::default(),
            idle: Mutex::default(),
            keeps_alive: AtomicBool::new(false),
            is_proving: AtomicBool::new(false),
            logins: Mutex::default(),
            http2: tokio::sync::Mutex::default(),
        }
    }

    /// Whether the last connection attempt failed, and no probe has succeeded since.
    pub fn is_down(&self) -> bool {
        self.is_down.load(Relaxed)
    }

    pub fn is_starting(&self) -> bool {
        !self.has_accepted.load(Relaxed) && self.known_since.elapsed() < TIME_TO_LISTEN
    }

    pub(super) fn has_never_listened(&self) -> bool {
        !self.has_accepted.load(Relaxed) && self.is_refusing.load(Relaxed) && !self.is_starting()
    }

    /// Returns the previous value.
    pub(super) fn set_offered(&self, is_offered: bool) -> bool {
        let mut idle = self.idle.lock();
        if !is_offered {
            idle.clear();
            self.close_logins(|_| true);
        }
        self.is_offered.swap(is_offered, Relaxed)
    }

    /// Call once the backend is no longer offered. Afterwards the task can see every remaining
    /// connection, and each ends with its current request.
    pub(super) async fn finish_withdrawal(&self) {
        drop(self.connecting.write().await);
        self.http2.lock().await.clear();
        if *self.task.is_primary && !self.is_offered.load(Relaxed) {
            self.is_dead.notify_waiters();
        }
    }

    /// `None` if the task does not accept, or has been withdrawn.
    pub async fn connect(self: &Arc<Self>, client: Option<&TcpStream>) -> Option<TcpStream> {
        let _attempt = self.connecting.try_read().ok().filter(|_| self.is_offered.load(Relaxed))?;
        let connected = self.open(client, CONNECT_TIMEOUT).await;
        let was_down = self.is_down.swap(connected.is_err(), Relaxed);
        if connected.is_err() && !was_down {
            tokio::spawn(probe(Arc::downgrade(self)));
        }
        connected.ok()
    }

    async fn open(&self, client: Option<&TcpStream>, limit: Duration) -> io::Result<TcpStream> {
        let connected = timeout(limit, TcpStream::connect(self.address)).await;
        let is_refused =
            matches!(&connected, Ok(Err(it)) if it.kind() == io::ErrorKind::ConnectionRefused);
        self.is_refusing.store(is_refused, Relaxed);
        let mut stream = connected??;
        self.has_accepted.store(true, Relaxed);
        let _ = sockets::tune(&SockRef::from(&stream));
        if let Some(version) = self.task.proxy_protocol {
            let addresses = client.and_then(|it| it.peer_addr().ok().zip(it.local_addr().ok()));
            stream.write_all(&proxy_protocol::header(version, addresses)?).await?;
        }
        Ok(stream)
    }

    pub fn until_dead(&self) -> Notified<'_> {
        self.is_dead.notified()
    }

    /// A silent node may only have lost its daemon. If the task is silent too, its host is gone.
    pub(super) async fn end_connections_if_dead(self: Arc<Self>) {
        let opened = self.open(None, CONNECT_TIMEOUT * 2).await;
        if opened.is_err_and(|error| error.kind() != io::ErrorKind::ConnectionRefused) {
            self.idle.lock().clear();
            self.close_logins(|_| true);
            self.http2.lock().await.clear();
            self.is_dead.notify_waiters();
        }
    }

    pub(super) fn take_idle(&self) -> Option<Http1> {
        loop {
            let (mut connection, since) = self.idle.lock().pop()?;
            if since.elapsed() < MAX_IDLE && connection.is_reusable() {
                return Some(connection);
            }
        }
    }

    /// Keeps a connection for the next request, from `owner` or else from anyone.
    pub(super) fn put_idle(self: &Arc<Self>, connection: Http1, owner: Option<&Reserved>) {
        let mut idle = self.idle.lock();
        match owner {
            _ if !self.is_offered.load(Relaxed) => {}
            Some(login) => *login.0.lock() = Some(connection),
            None if self.keeps_alive.load(Relaxed) => idle.push((connection, Instant::now())),
            None if self.is_proving.swap(true, Relaxed) => {}
            None => drop(tokio::spawn(self.clone().prove_keep_alive(connection))),
        }
    }

    async fn prove_keep_alive(self: Arc<Self>, mut connection: Http1) {
        sleep(KEEP_ALIVE_PROOF).await;
        self.keeps_alive.store(connection.is_reusable(), Relaxed);
        self.is_proving.store(false, Relaxed);
    }

    pub(super) fn reserve(&self) -> Arc<Reserved> {
        let reserved = Arc::default();
        self.logins.lock().push(Arc::downgrade(&reserved));
        reserved
    }

    fn close_logins(&self, is_due: impl Fn(&mut Http1) -> bool) {
        self.logins.lock().retain(|login| {
            login.upgrade().inspect(|it| _ = it.0.lock().take_if(&is_due)).is_some()
        });
    }

    pub(super) fn tick(&self) {
        self.idle.lock().retain(|(_, since)| since.elapsed() < MAX_IDLE);
        self.close_logins(|it| !it.is_reusable());
        self.progress.tick();
    }

    pub(super) fn open_requests(&self) -> OpenRequests {
        OpenRequests { count: self.busy.load(Relaxed), is_progressing: self.progress.is_made() }
    }
}

/// Probes a backend that is down, so that no client has to find out whether it is back.
async fn probe(backend: Weak<Backend>) {
    loop {
        sleep(PROBE_INTERVAL).await;
        let Some(backend) = backend.upgrade().filter(|it| it.is_down()) else { return };
        if backend.open(None, CONNECT_TIMEOUT).await.is_ok() {
            return backend.is_down.store(false, Relaxed);
        }
    }
}
