//! The promises on data, judged by the files on the hosts and not by the catalog.
//!
//! Tasks write to two volumes in turn. Each write has its own number, so the two numbers that a
//! copy holds say which instant it shows, if it shows one.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use mesh_core::{
    agent::Assignment,
    catalog::{Catalog, Command, StandbyCommand},
    time::millis,
};

use crate::simulator::{clock, host::Host};

pub const VOLUMES: [&str; 2] = ["rows", "uploads"];
pub const MAX_LOSS: Duration = Duration::from_secs(20);
const FILE: &str = "last-write";
const WRITE_EVERY: u64 = 100;
const INSPECT_EVERY: u64 = 500;

/// The last write to each volume, or 0.
type State = [u64; 2];

#[derive(Default)]
pub struct Data {
    /// Each state that has existed, with the one before it and the time of its write.
    history: BTreeMap<State, (State, u64)>,
    /// What a task has last seen or written.
    current: State,
    /// What the last failover said that it might lose, until a task has started on its copy.
    accepted_loss: Option<u64>,
    /// The states that failovers have left behind.
    abandoned: Vec<State>,
    pub writes: u64,
    pub failovers: u32,
    pub moves: u32,
}

pub fn is_writer(task: &Assignment) -> bool {
    task.template.local_volumes().any(|it| VOLUMES.contains(&&*it.name))
}

fn last_write(volume: &Path) -> u64 {
    fs::read_to_string(volume.join(FILE)).map_or(0, |it| it.parse().unwrap())
}

fn state_in(parent: &Path) -> State {
    VOLUMES.map(|it| last_write(&parent.join(it)))
}

fn directories(host: &Host) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(host.data.volumes()).unwrap().map(|it| it.unwrap().path())
}

impl Data {
    pub fn check_command(&mut self, command: &Command, before: &Catalog) {
        match command {
            Command::Standby(id, StandbyCommand::FailOver { offer, by_hand }) => {
                // The same request may be in the log twice.
                let offers = before.standbys.get(id).into_iter().flat_map(|it| it.offers.values());
                let Some(copy) = offers.filter(|it| it.id == *offer).find_map(|it| it.copy) else {
                    return;
                };
                assert!(*by_hand || copy.loss <= MAX_LOSS, "a failover exceeds `max_loss`");
                self.accepted_loss = self.accepted_loss.max(Some(millis(copy.loss)));
                self.failovers += 1;
            }
            Command::Standby(_, StandbyCommand::FinishMove { .. }) => self.moves += 1,
            _ => {}
        }
    }

    /// A task never starts on older data than a failover said it would.
    pub fn check_start(&mut self, host: &Host, task: &Assignment) {
        if !is_writer(task) {
            return;
        }
        let found = state_in(&host.data.volumes());
        self.check_instant(found, &host.name);
        if found == self.current {
            return;
        }
        let kept = Vec::from_iter(self.lineage(found));
        let missing = self.lineage(self.current).take_while(|it| !kept.contains(it));
        let times = Vec::from_iter(missing.map(|it| self.history[&it].1));
        let (lost, accepted) = (times.first().zip(times.last()), self.accepted_loss.take());
        let lost = lost.map_or(0, |(last, first)| last - first);
        assert!(
            accepted.is_some_and(|it| lost <= it),
            "{} starts on {found:?} after {:?}: {lost} ms are lost, and {accepted:?} were accepted",
            host.name,
            self.current
        );
        self.abandoned.push(std::mem::replace(&mut self.current, found));
    }

    pub fn tick(&mut self, hosts: &[Host]) {
        let has_writer = |host: &&Host| host.keepers.lock().running().any(is_writer);
        let writing = Vec::from_iter(hosts.iter().filter(has_writer));
        assert!(writing.len() <= 1, "two copies of a volume are in use");
        // Some seconds are quiet, so that some rounds find no change.
        let is_due = clock::now().is_multiple_of(WRITE_EVERY) && clock::now() % 17_000 < 13_000;
        if let Some(host) = writing.first().filter(|_| is_due) {
            self.write(host);
        }
        if self.writes > 0 && clock::now().is_multiple_of(INSPECT_EVERY) {
            self.inspect(hosts);
        }
    }

    fn write(&mut self, host: &Host) {
        let (keepers, volume) = (host.keepers.lock(), self.writes as usize % VOLUMES.len());
        let mounts =
            |it: &&Assignment| it.template.local_volumes().any(|it| it.name == VOLUMES[volume]);
        if keepers.running().filter(mounts).all(|it| keepers.is_paused(it.task)) {
            return;
        }
        let parent = host.data.volumes();
        assert_eq!(state_in(&parent), self.current, "the files have changed under a task");
        (self.writes, self.accepted_loss) = (self.writes + 1, None);
        fs::write(parent.join(VOLUMES[volume]).join(FILE), self.writes.to_string()).unwrap();
        let before = self.current;
        self.current[volume] = self.writes;
        self.history.insert(self.current, (before, clock::now()));
    }

    /// Every standby copy shows one instant, and no write is gone from every disk.
    fn inspect(&self, hosts: &[Host]) {
        let mut found = Vec::new();
        for (host, directory) in
            hosts.iter().flat_map(|it| directories(it).map(move |dir| (it, dir)))
        {
            let (files, is_whole) = (directory.join("files"), directory.join("record").exists());
            if is_whole && VOLUMES.iter().all(|it| files.join(it).exists()) {
                self.check_instant(state_in(&files), &host.name);
            }
            found.extend(state_in(&files).into_iter().chain([last_write(&directory)]));
        }
        for state in self.abandoned.iter().chain([&self.current]) {
            let is_kept = state.iter().all(|it| *it == 0 || found.contains(it));
            assert!(is_kept, "no host has the writes {state:?} any more");
        }
    }

    fn check_instant(&self, state: State, host: &str) {
        let has_existed = state == State::default() || self.history.contains_key(&state);
        assert!(has_existed, "{host} has the writes {state:?}, which never existed together");
    }

    /// From `state` back to the first write.
    fn lineage(&self, state: State) -> impl Iterator<Item = State> {
        let all = std::iter::successors(Some(state), |it| Some(self.history.get(it)?.0));
        all.filter(|it| *it != State::default())
    }
}
