//! A small synchronously replicated log that obeys a recipe, and the judge of its commits.
//!
//! It behaves as PostgreSQL does under the shipped recipe. It knows nothing of the catalog: a
//! primary commits for as long as a replica that it counts keeps receiving from it.

use std::{
    collections::BTreeMap,
    fs,
    net::IpAddr,
    path::{Path, PathBuf},
};

use fastrand::Rng;
use mesh_core::{ids::TaskId, model::Exit};
use mesh_wire::session::Output;

use super::{
    clock,
    host::Host,
    keepers::{RecipeCommand, RunningTask},
    network::Network,
};

/// In a volume. It holds the number of the log, so that a copy goes wherever its volume does.
const FILE: &str = "log";
const WRITE_EVERY: u64 = 100;

/// Each record has a number of its own.
type Log = Vec<u64>;

pub struct Database {
    random: Rng,
    copies: Vec<Copy>,
    /// By task and run.
    servers: BTreeMap<(TaskId, u32), Server>,
    /// Each with the time at which it takes effect.
    commands: Vec<(u64, RecipeCommand)>,
    records: u64,
    /// Up to the latest commit that a client was told of.
    pub acknowledged: Log,
    pub promotions: u32,
    pub rewinds: u32,
}

/// What outlasts a task.
#[derive(Default)]
struct Copy {
    term: u64,
    log: Log,
    is_replica: bool,
    /// A primary that did not shut down cannot say where its log ends.
    has_crashed: bool,
}

struct Server {
    host: IpAddr,
    /// It names the server, as a mesh on loopback gives every task the same address.
    port: u16,
    volume: PathBuf,
    copy: Option<usize>,
    mode: Mode,
    sequence: u64,
    /// It receives nothing until then.
    lags_until: u64,
}

enum Mode {
    Started,
    Fenced,
    /// Commits wait for one of the replicas, if there is a list.
    Leading(Option<Vec<String>>),
    Following {
        primary: u16,
        name: String,
        is_connected: bool,
    },
    Copying {
        primary: u16,
        term: u64,
        until: u64,
    },
}

impl Database {
    pub fn new(random: Rng) -> Self {
        let (copies, servers, commands, records, acknowledged, promotions, rewinds) =
            Default::default();
        Self { random, copies, servers, commands, records, acknowledged, promotions, rewinds }
    }

    pub fn tick(&mut self, hosts: &[Host], network: &Network) {
        self.follow_tasks(hosts);
        let due = Vec::from_iter(self.commands.extract_if(.., |(at, _)| *at <= clock::now()));
        for (_, command) in due {
            let printed = self.run(&command, network);
            let status = Exit::Code(printed.is_none().into());
            let stdout = Output::Stdout(printed.unwrap_or_default().into_bytes().into());
            // The daemon may have died since.
            let _ = command.output.try_send(stdout);
            let _ = command.output.try_send(Output::Exit(status));
        }
        for id in Vec::from_iter(self.servers.keys().copied()) {
            if clock::now().is_multiple_of(WRITE_EVERY) {
                self.write(id);
            }
            self.receive(id, network);
        }
    }

    /// Empties the host's volumes, unless they hold the only record of a commit.
    pub fn wipe(&mut self, host: &Host, hosts: &[Host]) -> bool {
        let mut others = hosts.iter().filter(|it| it.name != host.name).flat_map(volumes);
        let is_spare = others.any(|it| self.is_complete(&it));
        for volume in volumes(host).filter(|_| is_spare) {
            let _ = fs::remove_file(volume.join(FILE));
        }
        is_spare
    }

    /// How many volumes have every acknowledged commit.
    pub fn complete_copies(&self, hosts: &[Host]) -> usize {
        hosts.iter().flat_map(volumes).filter(|it| self.is_complete(it)).count()
    }

    fn is_complete(&self, volume: &Path) -> bool {
        copy_in(volume).is_some_and(|it| self.copies[it].log.starts_with(&self.acknowledged))
    }

    fn follow_tasks(&mut self, hosts: &[Host]) {
        let mut before = std::mem::take(&mut self.servers);
        for host in hosts {
            let mut keepers = host.keepers.lock();
            for command in keepers.recipe_commands.drain(..) {
                let longest = if self.random.u8(..20) == 0 { 3000 } else { 100 };
                self.commands.push((clock::now() + self.random.u64(..longest), command));
            }
            for task in keepers.running_tasks().filter(|it| it.assignment.duty.is_some()) {
                let id = (task.assignment.task, task.run);
                self.servers.insert(id, before.remove(&id).unwrap_or_else(|| start(host, task)));
            }
        }
    }

    /// Returns what the command prints, unless it fails.
    fn run(&mut self, command: &RecipeCommand, network: &Network) -> Option<String> {
        let RecipeCommand { id, step, environment, .. } = command;
        let server = self.servers.get_mut(id)?;
        if step == "position" {
            return Some(position(server, server.copy.map(|it| &self.copies[it])));
        }
        let [sequence, term] =
            ["MESH_SEQUENCE", "MESH_TERM"].map(|it| environment[it].parse::<u64>().unwrap());
        server.sequence = Some(sequence).filter(|it| *it >= server.sequence)?;
        let primary = || environment["MESH_PRIMARY_PORT"].parse().unwrap();
        match &**step {
            "fence" => self.fence(*id, network),
            "promote" => self.promote(*id, term, environment)?,
            "follow" => {
                let (copy, name) =
                    (&mut self.copies[server.copy?], environment["MESH_COPY"].clone());
                (copy.term, copy.is_replica) = (term, true);
                server.mode = Mode::Following { primary: primary(), name, is_connected: false };
                self.receive(*id, network);
            }
            _rejoin => {
                self.rewinds += u32::from(environment["MESH_REJOIN"] == "rewind");
                self.begin_copy(*id, primary(), term, network);
            }
        }
        Some(String::new())
    }

    /// A primary's last record goes to the replicas that are receiving.
    fn fence(&mut self, id: (TaskId, u32), network: &Network) {
        if let Server { mode: Mode::Leading(_), copy: Some(copy), .. } = self.servers[&id] {
            self.write(id);
            for replica in Vec::from_iter(self.servers.keys().copied()) {
                self.receive(replica, network);
            }
            self.copies[copy].has_crashed = false;
        }
        self.servers.get_mut(&id).unwrap().mode = Mode::Fenced;
    }

    fn promote(
        &mut self,
        id: (TaskId, u32),
        term: u64,
        environment: &BTreeMap<String, String>,
    ) -> Option<()> {
        let server = self.servers.get_mut(&id)?;
        if server.copy.is_none() && environment["MESH_INITIALIZE"] == "true" {
            store(server, &mut self.copies, Copy::default());
        }
        let copy = &mut self.copies[server.copy?];
        self.promotions += u32::from(copy.is_replica);
        (copy.term, copy.is_replica, copy.has_crashed) = (term, false, true);
        let replicas = environment["MESH_REPLICAS"].split(',').map(String::from).collect();
        let waits = environment["MESH_WAIT_FOR_REPLICA"] == "true";
        server.mode = Mode::Leading(waits.then_some(replicas));
        self.write(id);
        Some(())
    }

    /// A rewind is taken to be as destructive as a clone.
    fn begin_copy(&mut self, id: (TaskId, u32), primary: u16, term: u64, net: &Network) {
        let source = self.primary_at(primary, &self.servers[&id], net);
        let has_source = source.is_some_and(|(_, copy)| self.copies[copy].term == term);
        let server = self.servers.get_mut(&id).unwrap();
        server.mode = Mode::Started;
        if has_source {
            let _ = fs::remove_file(server.volume.join(FILE));
            let until = clock::now() + self.random.u64(..3000);
            (server.copy, server.mode) = (None, Mode::Copying { primary, term, until });
        }
    }

    /// The replicas that the primary counts, and its copy.
    fn primary_at(
        &self,
        port: u16,
        from: &Server,
        network: &Network,
    ) -> Option<(&Option<Vec<String>>, usize)> {
        let mut servers = self.servers.values().filter(|it| it.port == port);
        let is_open = |to| network.is_open(from.host, to) && network.is_open(to, from.host);
        servers.find_map(|it| match &it.mode {
            Mode::Leading(replicas) if is_open(it.host) => Some((replicas, it.copy?)),
            _ => None,
        })
    }

    fn write(&mut self, id: (TaskId, u32)) {
        let Server { mode: Mode::Leading(replicas), copy: Some(copy), .. } = &self.servers[&id]
        else {
            return;
        };
        self.records += 1;
        self.copies[*copy].log.push(self.records);
        if replicas.is_none() {
            self.acknowledge(*copy);
        }
    }

    fn receive(&mut self, id: (TaskId, u32), network: &Network) {
        let server = &self.servers[&id];
        match server.mode {
            Mode::Following { primary, ref name, .. } => {
                let own = server.copy.unwrap();
                let source = self.primary_at(primary, server, network);
                // A replica that has diverged cannot follow.
                let source = source
                    .filter(|(_, it)| self.copies[*it].log.starts_with(&self.copies[own].log));
                let source =
                    source.map(|(counted, it)| (counted.iter().flatten().any(|it| it == name), it));
                let server = self.servers.get_mut(&id).unwrap();
                if let Mode::Following { is_connected, .. } = &mut server.mode {
                    *is_connected = source.is_some();
                }
                if self.random.u16(..150) == 0 {
                    server.lags_until = clock::now() + self.random.u64(..1500);
                }
                let is_receiving = server.lags_until <= clock::now();
                let Some((is_counted, source)) = source.filter(|_| is_receiving) else { return };
                self.copies[own].log = self.copies[source].log.clone();
                if is_counted {
                    self.acknowledge(source);
                }
            }
            Mode::Copying { primary, term, until } if until <= clock::now() => {
                let source = self.primary_at(primary, server, network);
                let log = source.map(|(_, it)| self.copies[it].log.clone());
                let server = self.servers.get_mut(&id).unwrap();
                server.mode = Mode::Started;
                if let Some(log) = log {
                    let copy = Copy { term, log, is_replica: true, has_crashed: false };
                    store(server, &mut self.copies, copy);
                }
            }
            _ => {}
        }
    }

    /// Promise 19. A second primary that can commit fails this too, as the two logs differ.
    fn acknowledge(&mut self, primary: usize) {
        let Copy { log, term, .. } = &self.copies[primary];
        let kept = log.iter().zip(&self.acknowledged).take_while(|(a, b)| a == b).count();
        let lost = self.acknowledged.len() - kept;
        assert!(
            lost == 0,
            "the primary of term {term} commits without {lost} acknowledged records"
        );
        self.acknowledged.clone_from(log);
    }
}

fn volumes(host: &Host) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(host.data.volumes()).unwrap().map(|it| it.unwrap().path())
}

fn copy_in(volume: &Path) -> Option<usize> {
    fs::read_to_string(volume.join(FILE)).ok().map(|it| it.parse().unwrap())
}

fn start(host: &Host, task: &RunningTask) -> Server {
    let name = task.assignment.template.local_volumes().next().unwrap();
    let volume = host.data.volumes().join(name.name_in(task.assignment.slot));
    Server {
        host: host.ip(),
        port: task.replication_port.unwrap(),
        copy: copy_in(&volume),
        volume,
        mode: Mode::Started,
        sequence: 0,
        lags_until: 0,
    }
}

fn store(server: &mut Server, copies: &mut Vec<Copy>, copy: Copy) {
    fs::write(server.volume.join(FILE), copies.len().to_string()).unwrap();
    server.copy = Some(copies.len());
    copies.push(copy);
}

fn position(server: &Server, copy: Option<&Copy>) -> String {
    let Some(Copy { term, log, is_replica, has_crashed }) = copy else {
        return if matches!(server.mode, Mode::Copying { .. }) { "copying" } else { "empty" }
            .into();
    };
    let state = match server.mode {
        Mode::Leading(_) => "primary",
        _ if !is_replica && *has_crashed => return format!("fenced {term}"),
        _ if !is_replica => "fenced",
        Mode::Fenced => "fenced",
        Mode::Following { is_connected: true, .. } => "following",
        _ => "waiting",
    };
    format!("{state} {term} {}", log.len())
}
