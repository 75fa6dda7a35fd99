//! One host: its disk, its keepers and its gateway, and a daemon that init keeps running.

use std::{
    cell::OnceCell,
    fs, io,
    net::{IpAddr, SocketAddr},
    path::Path,
    rc::Rc,
    sync::Arc,
};

use clap::Parser;
use fastrand::Rng;
use http::StatusCode;
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use mesh_core::{ids::NodeId, model::Resources};
use mesh_os::data_dir::DataDir;
use mesh_wire::peer::Load;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::{runtime::Handle, sync::oneshot};

use super::{
    clock, disk::Disk, gateway::Gateway, keepers::Keepers, network::Interface, policy,
    process::Process, seeds,
};
use crate::{
    agent::executor::Executor,
    api,
    catalog::{store::Store, store_key::StoreKeys},
    daemon::{Daemon, Ending, Member, Options, platform::Platform},
    net,
    traffic::launcher::Launcher,
};

pub const PORT: u16 = 7421;

pub struct Host {
    pub name: String,
    pub flags: Vec<String>,
    pub data: DataDir,
    pub disk: Disk,
    pub interface: Interface,
    pub keepers: Keepers,
    pub gateway: Gateway,
    pub wall_offset: u64,
    pub is_frozen: bool,
    /// Its node has moved to another host, and cannot stop the tasks on this one.
    pub is_abandoned: bool,
    pub disk_stalls_until: u64,
    /// When init starts the daemon next.
    pub start_at: Option<u64>,
    /// The error with which its last daemon exited.
    pub exit_error: Option<String>,
    random: Rng,
    running: Option<Running>,
}

struct Running {
    process: Process,
    platform: Arc<Simulated>,
    daemon: Rc<OnceCell<(Arc<Daemon>, axum::Router)>>,
    stop: Option<oneshot::Sender<()>>,
    ending: oneshot::Receiver<anyhow::Result<Ending>>,
}

#[derive(Debug)]
pub struct Reply {
    pub status: StatusCode,
    pub is_stale: bool,
    pub body: Value,
}

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    options: Options,
}

impl Host {
    pub fn new(name: String, interface: Interface, mut random: Rng) -> Self {
        let data = DataDir::at(&seeds::directory().join(interface.ip.to_string())).unwrap();
        prepare_directory(&data);
        Self {
            name,
            flags: Vec::new(),
            disk: Disk::new(),
            keepers: Keepers::new(data.clone(), random.fork()),
            gateway: Gateway::new(interface.clone()),
            data,
            interface,
            wall_offset: random.u64(..500),
            is_frozen: false,
            is_abandoned: false,
            disk_stalls_until: 0,
            start_at: None,
            exit_error: None,
            random,
            running: None,
        }
    }

    pub fn ip(&self) -> IpAddr {
        self.interface.ip
    }

    pub fn address(&self) -> SocketAddr {
        (self.ip(), PORT).into()
    }

    pub fn handles(&self) -> Option<api::Handles> {
        Some(self.running.as_ref()?.daemon.get()?.0.handles.clone())
    }

    /// Nothing while its daemon is down.
    pub fn node(&self) -> Option<NodeId> {
        Some(self.running.as_ref()?.daemon.get()?.0.handles.net.me)
    }

    pub fn replica(&self) -> Option<Arc<crate::catalog::Replica>> {
        Some(self.running.as_ref()?.daemon.get()?.0.handles.replica.clone())
    }

    pub fn store(&self) -> Option<Store> {
        self.running.as_ref()?.platform.store.lock().clone()
    }

    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    fn start(&mut self) {
        self.interface.set_powered(true);
        let (platform, data) = (Arc::new(Simulated::of(self)), self.data.clone());
        let own = format!(
            "start --name {} --listen {} --docker-host unix:///absent",
            self.name,
            self.address()
        );
        let options =
            Flags::parse_from(own.split(' ').chain(self.flags.iter().map(|it| &**it))).options;
        let ((stop, stopped), (ended, ending)) = (oneshot::channel(), oneshot::channel());
        let daemon = Rc::new(OnceCell::new());
        let (own_platform, started) = (platform.clone(), daemon.clone());
        let main = async move {
            let member = Member::start(own_platform.clone(), data, options).await?;
            let daemon = Daemon::start(own_platform, member, false).await?;
            started.get_or_init(|| (daemon.clone(), api::service(daemon.handles.clone())));
            daemon.run(stopped).await
        };
        let process = Process::start(async { drop(ended.send(main.await)) });
        self.running = Some(Running { process, platform, daemon, stop: Some(stop), ending });
        (self.start_at, self.exit_error) = (None, None);
    }

    /// As with SIGTERM.
    pub fn stop_daemon(&mut self) {
        self.running.as_mut().and_then(|it| it.stop.take()).map(|it| it.send(()));
    }

    pub fn kill_daemon(&mut self) {
        self.disk.close();
        // They are the daemon's children.
        self.keepers.lock().one_offs.clear();
        (self.running, self.is_frozen, self.start_at) = (None, false, None);
    }

    pub fn kill_every_process(&mut self) {
        self.kill_daemon();
        self.keepers.lock().kill_all();
        self.gateway.kill();
    }

    pub fn lose_power(&mut self) {
        self.interface.set_powered(false);
        self.kill_every_process();
        self.disk.lose_unsynced_writes(&mut self.random);
    }

    pub fn start_within(&mut self, most: u64) {
        if self.running.is_none() && self.start_at.is_none() {
            self.start_at = Some(clock::now() + self.random.u64(..=most));
        }
    }

    /// Its daemon must not be running.
    pub fn replace_store(&mut self, disk: Disk) {
        // Sometimes the whole directory goes, with the volumes.
        if self.random.bool() {
            fs::remove_dir_all(self.data.path()).unwrap();
            prepare_directory(&self.data);
        }
        self.disk = disk;
    }

    pub fn run_daemon(&mut self) {
        clock::set_wall_offset(self.wall_offset);
        if self.start_at.is_some_and(|it| it <= clock::now()) {
            self.start();
        }
        let Some(running) = self.running.as_mut().filter(|_| !self.is_frozen) else { return };
        running.process.run();
        // Most blocking work is disk I/O, which now and then takes a tick.
        while self.disk_stalls_until <= clock::now()
            && self.random.u8(..4) > 0
            && running.process.run_blocking_work()
        {
            if self.disk.has_lost_power() {
                tracing::info!("loses power in a write");
                self.lose_power();
                return self.start_within(5000);
            }
            running.process.run();
        }
    }

    pub fn notice_exit(&mut self) {
        let Some(Ok(ending)) = self.running.as_mut().map(|it| it.ending.try_recv()) else { return };
        self.kill_daemon();
        match ending {
            Ok(Ending::Repaired) => {
                panic!("the catalog of {} differed from the others'", self.name)
            }
            Ok(Ending::Stop | Ending::Restart) => self.start_within(1000),
            Err(error) => {
                tracing::info!("exits: {error:#}");
                self.exit_error = Some(format!("{error:#}"));
            }
        }
    }

    pub fn spawn(&self, work: impl Future<Output: Send> + Send + 'static) {
        self.running.as_ref().unwrap().process.spawn(work);
    }

    /// Nothing if there is no socket to connect to. `route` is as in `POST deploy`.
    pub fn request(&self, route: &str, body: Vec<u8>) -> Option<oneshot::Receiver<Reply>> {
        let (_, router) = self.running.as_ref()?.daemon.get()?.clone();
        let (method, path) = route.split_once(' ').unwrap();
        let mut request = http::Request::builder().method(method).uri(format!("/v1/{path}"));
        if !body.is_empty() {
            request = request.header("content-type", "application/json");
        }
        let (request, (sender, reply)) =
            (request.body(axum::body::Body::from(body)).unwrap(), oneshot::channel());
        self.spawn(async move {
            let (head, body) =
                TowerToHyperService::new(router).call(request).await.unwrap().into_parts();
            let body =
                serde_json::from_slice(&axum::body::to_bytes(body, usize::MAX).await.unwrap())
                    .unwrap();
            sender.send(Reply {
                status: head.status,
                is_stale: head.headers.contains_key("mesh-stale"),
                body,
            })
        });
        Some(reply)
    }
}

fn prepare_directory(data: &DataDir) {
    // Taking the lock creates the directories.
    data.lock().unwrap();
    let compiled = seeds::directory().parent().map(|it: &Path| it.join(policy::COMPILED)).unwrap();
    for file in fs::read_dir(compiled).unwrap().flatten() {
        fs::hard_link(file.path(), data.compiled().join(file.file_name())).unwrap();
    }
}

struct Simulated {
    disk: Disk,
    interface: Interface,
    keepers: Keepers,
    gateway: Gateway,
    store: Mutex<Option<Store>>,
}

impl Simulated {
    fn of(Host { disk, interface, keepers, gateway, .. }: &Host) -> Self {
        let (disk, interface, keepers, gateway) =
            (disk.clone(), interface.clone(), keepers.clone(), gateway.clone());
        Self { disk, interface, keepers, gateway, store: Mutex::default() }
    }
}

impl Platform for Simulated {
    fn open_store(&self, _: StoreKeys) -> anyhow::Result<Store> {
        Ok(self.store.lock().insert(self.disk.open()?).clone())
    }

    fn network(&self) -> Arc<dyn net::Network> {
        Arc::new(self.interface.clone())
    }

    fn capacity(&self) -> Resources {
        Resources { millicpus: 1000, memory: 1 << 30 }
    }

    fn load(&self) -> Option<Load> {
        Some(Load { load_average: 0.5, available_memory_bytes: 1 << 29 })
    }

    fn socket(&self) -> std::path::PathBuf {
        Default::default()
    }

    fn executor(&self) -> Arc<dyn Executor> {
        Arc::new(self.keepers.clone())
    }

    fn gateway_launcher(&self) -> Arc<dyn Launcher> {
        Arc::new(self.gateway.clone())
    }

    fn runtime(&self, _: &str) -> io::Result<Handle> {
        Ok(Handle::current())
    }

    fn spawn_actors(&self, start: Box<dyn FnOnce() + Send>) {
        start();
    }
}
