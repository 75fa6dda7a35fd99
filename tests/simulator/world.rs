//! The hosts together, and the passing of time.

use std::{fs, net::Ipv4Addr, sync::Arc};

use fastrand::Rng;
use mesh_core::{catalog::Catalog, ids::NodeId};
use serde_json::Value;
use tokio::sync::oneshot::error::TryRecvError;

use super::{
    clock,
    database::Database,
    disk::Disk,
    history::History,
    host::{Host, Reply},
    network::Network,
    promises::Promises,
    seeds,
};

const TICK: u64 = 10;

pub struct World {
    pub random: Rng,
    pub network: Network,
    pub hosts: Vec<Host>,
    pub promises: Promises,
    pub history: History,
    pub database: Database,
    /// Copies of the hosts' disks from earlier times, by place in `hosts`.
    pub backups: Vec<(usize, Disk)>,
    hosts_made: u8,
    /// The flags of a node that joins.
    flags: Vec<String>,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let (hosts, promises, history, backups, flags) = Default::default();
        let network = Network::new(random.fork());
        let database = Database::new(Rng::with_seed(seed));
        Self { random, network, hosts, promises, history, database, backups, hosts_made: 0, flags }
    }

    /// Its daemon is not started yet.
    pub fn add_host(&mut self, name: String) -> usize {
        self.hosts_made += 1;
        // On loopback, where a daemon leaves the kernel's network alone.
        let interface = self.network.interface(Ipv4Addr::new(127, 0, 0, self.hosts_made).into());
        self.hosts.push(Host::new(name, interface, self.random.fork()));
        self.hosts.len() - 1
    }

    pub fn form(&mut self, size: usize, failure_timeout: &str) {
        self.flags = vec![format!("--failure-timeout={failure_timeout}")];
        self.add_host("n0".into());
        self.hosts[0].flags = self.flags.clone();
        self.hosts[0].start_within(0);
        self.until("the mesh is founded", 5000, |it| it.has_started(0));
        let token = seeds::directory().join("token");
        fs::write(&token, &*self.catalog().token).unwrap();
        self.flags.push(format!("--token-file={}", token.display()));
        for number in 1..size {
            self.add_host(format!("n{number}"));
            self.join_through(number, 0);
            self.hosts[number].start_within(500);
        }
        self.until("all have joined", 60_000, |it| (0..size).all(|host| it.has_started(host)));
        self.until("the voters are chosen", 60_000, |it| {
            it.hosts[0].replica().unwrap().voters().len() >= 3
        });
    }

    pub fn join_through(&mut self, host: usize, seed: usize) {
        self.hosts[host].flags.clone_from(&self.flags);
        let flags = [
            format!("--join={}", self.hosts[seed].address()),
            format!("--label=zone={}", host % 2),
        ];
        self.hosts[host].flags.extend(flags);
    }

    pub fn has_started(&self, host: usize) -> bool {
        self.hosts[host].replica().is_some_and(|it| *it.registered.borrow())
    }

    /// The latest that any node has.
    pub fn catalog(&self) -> Arc<Catalog> {
        self.promises.latest.catalog.clone()
    }

    pub fn host_of(&self, node: NodeId) -> usize {
        let name = self.catalog().node_name(node);
        self.hosts.iter().position(|it| it.name == name).unwrap()
    }

    pub fn chance(&mut self, one_in: u32) -> bool {
        self.random.u32(..one_in) == 0
    }

    pub fn any_host(&mut self) -> usize {
        self.random.usize(..self.hosts.len())
    }

    pub fn tick(&mut self) {
        clock::advance(TICK);
        self.network.deliver();
        for number in 0..self.hosts.len() {
            let name = &self.hosts[number].name;
            let _span =
                seeds::is_one_seed().then(|| tracing::info_span!("", message = %name).entered());
            self.hosts[number].run_daemon();
            // A daemon that is exiting may be the only one to have applied what it just acted on.
            self.promises.follow_catalog(&self.hosts, number);
            self.hosts[number].notice_exit();
            let events = self.hosts[number].keepers.lock().tick();
            events.into_iter().for_each(|it| self.promises.check_event(&self.hosts, number, it));
        }
        self.promises.check_singletons(&self.hosts);
        self.promises.data.tick(&self.hosts);
        self.database.tick(&self.hosts, &self.network);
        self.history.collect_replies(&self.hosts);
    }

    pub fn run_for(&mut self, time: u64) {
        (0..time / TICK).for_each(|_| self.tick());
    }

    pub fn until(&mut self, what: &str, limit: u64, is_done: impl Fn(&Self) -> bool) {
        let deadline = clock::now() + limit;
        while !is_done(self) {
            assert!(clock::now() < deadline, "timed out waiting until {what}");
            self.tick();
        }
    }

    /// Waits for the reply.
    pub fn call(&mut self, host: usize, route: &str, body: Vec<u8>) -> Reply {
        self.try_call(host, route, body).unwrap_or_else(|| panic!("{route} found no daemon"))
    }

    /// Nothing if the daemon is down, or exits meanwhile.
    pub fn try_call(&mut self, host: usize, route: &str, body: Vec<u8>) -> Option<Reply> {
        let mut reply = self.hosts[host].request(route, body)?;
        for _ in 0..60_000 / TICK {
            self.tick();
            let received = reply.try_recv();
            if !matches!(received, Err(TryRecvError::Empty)) {
                let reply = received.ok()?;
                tracing::info!(
                    "{route}: {} {}",
                    reply.status,
                    reply.body["error"].as_str().unwrap_or("")
                );
                return Some(reply);
            }
        }
        panic!("{route} got no reply")
    }

    /// A daemon whose disk was full restarts at its next write, even after a storm.
    pub fn call_until_done(&mut self, route: &str, body: Vec<u8>) -> Value {
        let deadline = clock::now() + 120_000;
        loop {
            let reply = self.try_call(0, route, body.clone());
            if let Some(reply) = reply.filter(|it| it.status.is_success()) {
                return reply.body;
            }
            assert!(clock::now() < deadline, "{route} keeps failing");
            self.run_for(500);
        }
    }

    /// Through any host, without waiting. A refusal is an answer too.
    pub fn command(&mut self, route: &str, body: Value) {
        let host = self.any_host();
        self.history.command(&self.hosts, host, route, body);
    }
}
