//! The gateway's lifecycle: taking over, applying tables, and exiting.

use std::{
    collections::BTreeSet,
    fs, io,
    os::unix::fs::MetadataExt,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::Result;
use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use mesh_core::{
    codec,
    ids::{Index, MeshId},
};
use mesh_os::{data_dir::DataDir, socket_path::SocketPath, this_program};
use mesh_wire::{
    framing,
    gateway::{Greeting, MAX_MESSAGE_BYTES, Request, Status, Table},
};
use tokio::{
    net::{UnixListener, UnixStream},
    runtime::Builder,
    sync::Mutex,
    task::AbortHandle,
    time::{sleep, timeout},
};
use tokio_util::codec::Framed;

use crate::{
    control::{self, Connection, SOCKET_NAME},
    limits::{self, CONNECTIONS},
    routing::Resources,
    server,
    shared::Shared,
    sockets::Sockets,
};

const TICK: Duration = Duration::from_millis(250);
/// Time for forwarded DNS queries to finish.
const TICKS_AFTER_RETIRING: u32 = 8;
const TICKS_BETWEEN_TRIMS: u32 = 40;
/// A predecessor that is slower than this keeps its old table.
const RELAY_TIMEOUT: Duration = Duration::from_secs(2);
/// Well below the time after which a daemon takes its gateway for frozen.
const DEMAND_TIMEOUT: Duration = Duration::from_secs(5);

struct Gateway {
    data: DataDir,
    shared: &'static Shared,
    resources: Resources,
    sockets: Sockets,
    /// The catalog that the current table came from. `None` until the first table.
    follows: Option<(MeshId, Index)>,
    /// The task that accepts on its control socket, and that socket's inode.
    control: Option<(AbortHandle, u64)>,
    /// The gateway that this one replaced. It is draining, and gets its tables through this one.
    predecessor: Option<Connection>,
    peers: usize,
}

type Handle = &'static Mutex<Gateway>;

/// Standard input is the first control connection.
pub fn main(data: DataDir) -> Result<()> {
    let first = this_program::become_helper(c"meshnode-gateway")?;
    this_program::allow_many_files();
    this_program::keep_freed_memory();
    // Half of the processors, as the tasks need the rest.
    let mut runtime = match std::thread::available_parallelism().map_or(1, |it| it.get() / 2) {
        ..=1 => Builder::new_current_thread(),
        threads => {
            let mut builder = Builder::new_multi_thread();
            builder.worker_threads(threads.min(8));
            builder
        }
    };
    let gateway = Gateway {
        resources: Resources::new(data.clone()),
        data,
        shared: Shared::new()?,
        sockets: Sockets::default(),
        follows: None,
        control: None,
        predecessor: None,
        peers: 0,
    };
    let gateway: Handle = Box::leak(Box::new(Mutex::new(gateway)));
    runtime.enable_all().build()?.block_on(async {
        tokio::spawn(serve_peer(gateway, UnixStream::from_std(first)?));
        maintain(gateway).await;
        // A look-up on the host may never return, and dropping the runtime would wait for it.
        std::process::exit(0)
    })
}

/// Returns once there is nothing left to serve.
async fn maintain(handle: Handle) {
    let mut ticks_retired = 0;
    for tick in 1u64.. {
        sleep(TICK).await;
        let mut gateway = handle.lock().await;
        let is_retiring = gateway.shared.is_retiring.load(Relaxed);
        let is_alone = gateway.peers == 0 && !is_retiring;
        ticks_retired += u32::from(is_retiring);
        if is_alone && gateway.has_lost_its_socket() {
            let _ = gateway.listen(handle);
        }
        gateway.open_sockets();
        gateway.resources.backends.tick();
        if tick % u64::from(TICKS_BETWEEN_TRIMS) == 0 {
            this_program::release_memory();
        }
        let is_waited_for = match is_retiring {
            true => ticks_retired < TICKS_AFTER_RETIRING,
            false => gateway.follows.is_none() && !is_alone,
        };
        if gateway.sockets.is_empty()
            && limits::open_connections() == 0
            && !is_waited_for
            && gateway.relay(&Request::Ping).await.is_none()
        {
            return;
        }
    }
}

async fn serve_peer(handle: Handle, stream: UnixStream) {
    let follows = {
        let mut gateway = handle.lock().await;
        gateway.peers += 1;
        gateway.follows.unwrap_or_default()
    };
    let mut stream = Framed::new(stream, framing(MAX_MESSAGE_BYTES));
    let mut message = codec::encode(&Greeting { program: this_program::identity(), follows });
    while stream.send(Bytes::from(message)).await.is_ok()
        && let Some(Ok(request)) = stream.next().await
        && let Ok(request) = codec::decode(&request)
    {
        if let Request::HandOver = request {
            let sockets = handle.lock().await.sockets.all().flat_map(|it| it.try_clone()).collect();
            let _ = control::give_sockets(stream.get_ref(), sockets).await;
        }
        message = codec::encode(&match request {
            Request::AwaitDemand(()) => await_demand(handle).await,
            _ => handle.lock().await.answer(&request, handle).await,
        });
    }
    handle.lock().await.peers -= 1;
}

async fn await_demand(handle: Handle) -> Status {
    let (demand, shared) = {
        let gateway = handle.lock().await;
        (gateway.resources.backends.demand.clone(), gateway.shared)
    };
    // Once it retires, the daemon is to ask its successor.
    let is_due = |all: &BTreeSet<_>| !all.is_empty() || shared.is_retiring.load(Relaxed);
    let _ = timeout(DEMAND_TIMEOUT, demand.subscribe().wait_for(is_due)).await;
    let mut status = Status::default();
    demand.send_modify(|all| *status.demanded = std::mem::take(all));
    status
}

impl Gateway {
    async fn answer(&mut self, request: &Request, handle: Handle) -> Status {
        match request {
            Request::HandOver | Request::Ping | Request::Report => {}
            Request::Count(_) | Request::CountRoutes(..) | Request::TakeActivity(()) => {}
            Request::ReadIdleness(_) | Request::ReadOpenRequests(_) | Request::AwaitDemand(()) => {}
            Request::Retire => self.retire().await,
            Request::Stop => {
                if let Some(predecessor) = self.predecessor.take() {
                    predecessor.stop().await;
                }
                std::process::exit(0)
            }
            Request::Certify(pairs) => self.shared.certificates.replace(pairs),
            Request::ChangeCertificates(pairs) => {
                self.shared.certificates.change(pairs.iter().map(|(host, it)| (host, it.as_ref())));
            }
            Request::Follow(version, table) => {
                let is_first = self.follows.replace(*version).is_none();
                if is_first {
                    self.take_sockets().await;
                }
                self.follow(table).await;
                if is_first {
                    let _ = self.listen(handle);
                    self.relay(&Request::Retire).await;
                }
                self.relay(request).await;
            }
            Request::Change(version, changes) => {
                self.follows = Some(*version);
                if !changes.names.is_empty() {
                    self.shared
                        .names
                        .send_modify(|names| changes.names.iter().for_each(|it| names.apply(it)));
                }
                self.resources.change(changes).await;
                self.relay(request).await;
            }
        }
        let (counts, routes) = match request {
            Request::Count(service) => (self.resources.counts(*service), None),
            Request::CountRoutes(service, query) => {
                self.resources.count_routes(*service, query).unzip()
            }
            _ => (None, None),
        };
        let mut status = Status {
            blocked: self.sockets.blocked.clone(),
            connections: limits::open_connections(),
            refused: CONNECTIONS.refused(),
            unrouted: self.shared.unrouted.load(Relaxed),
            responses: match request {
                Request::Report => self.resources.responses(),
                _ => Default::default(),
            },
            counts,
            routes: codec::Since(routes),
            ..Status::default()
        };
        if self.shared.is_retiring.load(Relaxed) {
            *status.demanded = self.resources.backends.demand.send_replace(BTreeSet::new());
        }
        // A predecessor may still have requests open.
        match request {
            Request::ReadIdleness(service) => {
                let earlier = self.relay(request).await.and_then(|it| it.idle_for.0);
                *status.idle_for =
                    earlier.into_iter().chain(self.resources.backends.idle_for(*service)).min();
            }
            Request::TakeActivity(()) => *status.activity = self.resources.take_activity(),
            Request::ReadOpenRequests(task) => {
                let earlier = self.relay(request).await.unwrap_or_default().open_requests.0;
                *status.open_requests =
                    [earlier, self.resources.backends.open_requests(*task)].into_iter().sum();
            }
            _ => {}
        }
        status
    }

    /// Both gateways accept on the sockets until the old one retires, so no connection is refused.
    async fn take_sockets(&mut self) {
        let Ok(mut other) = control::connect(&self.data).and_then(Connection::over) else { return };
        other.take_sockets().await.into_iter().flatten().for_each(|it| self.sockets.inherit(it));
        self.predecessor = Some(other);
    }

    async fn follow(&mut self, table: &Table) {
        let routing = self.resources.routing(table);
        let listeners = routing.listeners.keys().copied().collect();
        *self.shared.routing.write() = Arc::new(routing);
        self.shared.names.send_replace(table.names.clone());
        if !self.shared.is_retiring.load(Relaxed) {
            self.sockets.want(listeners).await;
            self.open_sockets();
        }
        self.resources.backends.withdraw_the_rest(&table.doubtful).await;
    }

    fn open_sockets(&mut self) {
        let shared = self.shared;
        self.sockets.open(|listener, socket| server::serve(shared, listener, socket));
    }

    async fn retire(&mut self) {
        self.control.take().inspect(|(accepting, _)| accepting.abort());
        self.sockets.want(BTreeSet::new()).await;
        self.shared.is_retiring.store(true, Relaxed);
        self.resources.backends.demand.send_modify(|_| {});
    }

    /// Passes `request` on to the predecessor. `None` if there is none any more.
    async fn relay(&mut self, request: &Request) -> Option<Status> {
        let answered = timeout(RELAY_TIMEOUT, self.predecessor.as_mut()?.call(request)).await;
        let status = answered.ok().and_then(Result::ok);
        self.predecessor.take_if(|_| status.is_none());
        let demanded = status.iter().flat_map(|it| it.demanded.iter().copied());
        demanded.for_each(|it| {
            _ = self.resources.backends.demand.send_if_modified(|all| all.insert(it))
        });
        status
    }

    /// This happens when the data directory is wiped, or restored from a copy.
    fn has_lost_its_socket(&self) -> bool {
        let inode = fs::metadata(self.data.path().join(SOCKET_NAME)).map(|it| it.ino()).ok();
        self.control.as_ref().map(|(_, own)| *own) != inode && control::connect(&self.data).is_err()
    }

    fn listen(&mut self, handle: Handle) -> io::Result<()> {
        let path = SocketPath::of(self.data.path(), SOCKET_NAME)?;
        let _ = fs::remove_file(path.path());
        let (listener, inode) =
            (UnixListener::bind(path.path())?, fs::metadata(path.path())?.ino());
        let accepting = tokio::spawn(accept_peers(handle, listener)).abort_handle();
        self.control.replace((accepting, inode)).inspect(|(earlier, _)| earlier.abort());
        Ok(())
    }
}

/// Not `async`, since the compiler cannot tell that futures which start each other are `Send`.
fn accept_peers(handle: Handle, listener: UnixListener) -> futures::future::BoxFuture<'static, ()> {
    Box::pin(async move {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(serve_peer(handle, stream))),
                Err(_) => sleep(TICK).await,
            }
        }
    })
}
