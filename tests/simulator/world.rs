//! The history of the catalog, the network between the hosts, the leader, and the faults.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    time::Duration,
};

use fastrand::Rng;
use mesh_core::{
    agent::Lease,
    catalog::{Catalog, Command, NodeCommand, Plan, Proposal, Verdict},
    ids::{Digest, MeshId, NodeId, RequestId},
    report::Report,
    steward::{FailureDetector, Observations},
    time::Timestamp,
};

use crate::{TICK, host::Host, promises};

pub enum Message {
    Plan { from: NodeId, plan: Box<Plan> },
    Report { from: NodeId, to: NodeId, report: Report },
    Lease { to: NodeId, generation: u64, lease: Lease },
}

pub struct World {
    pub random: Rng,
    pub now: Timestamp,
    /// Faults have stopped, and policies answer sensibly.
    pub is_calm: bool,
    pub catalog: Rc<Catalog>,
    pub hosts: BTreeMap<NodeId, Host>,
    pub versions_made: u32,
    in_flight: Vec<(Timestamp, Message)>,
    detector: Option<(NodeId, FailureDetector)>,
    heard: BTreeMap<NodeId, Timestamp>,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let (mut random, now) = (Rng::with_seed(seed), Timestamp(1_000_000));
        let hosts: Vec<_> = (1..=random.u8(3..=5)).map(Host::new).collect();
        let mut world = Self {
            catalog: Catalog::found(MeshId(1), "token", hosts[0].profile.clone(), now).into(),
            random,
            now,
            is_calm: false,
            hosts: BTreeMap::new(),
            versions_made: 0,
            in_flight: Vec::new(),
            detector: None,
            heard: BTreeMap::new(),
        };
        world.commit(Command::RaiseFormat(mesh_core::codec::FORMAT)).unwrap();
        for mut host in hosts {
            let admit =
                NodeCommand::Admit { profile: host.profile.clone(), token: Digest::of(b"token") };
            world.commit(Command::Node(host.id, admit)).unwrap();
            host.start_daemon(now);
            world.hosts.insert(host.id, host);
        }
        world
    }

    pub fn commit(&mut self, command: Command) -> Verdict {
        let mut next = Catalog::clone(&self.catalog);
        let verdict = next.apply(&Proposal::new(RequestId(self.random.u64(..)), self.now, command));
        promises::between(&self.catalog, &next, &self.hosts);
        self.catalog = next.into();
        verdict
    }

    pub fn chance(&mut self, one_in: u32) -> bool {
        !self.is_calm && self.random.u32(..one_in) == 0
    }

    pub fn has_quorum(&self) -> bool {
        self.hosts.values().filter(|host| host.is_reachable()).count() * 2 > self.hosts.len()
    }

    /// Most messages take a tick, and some take many seconds.
    pub fn send(&mut self, message: Message) {
        let delay = if self.chance(10) { self.random.u64(..12_000) } else { 0 };
        self.in_flight.push((self.now + Duration::from_millis(delay), message));
    }

    pub fn inject_fault(&mut self) {
        if !self.chance(12) {
            return;
        }
        let (which, fault, now) =
            (self.random.usize(..self.hosts.len()), self.random.u8(..14), self.now);
        let host = self.hosts.values_mut().nth(which).unwrap();
        match fault {
            0 | 1 => host.is_cut = true,
            2 => host.is_frozen = true,
            3 => host.daemon = None,
            4 => host.lose_power(),
            5 => self.detector = None,
            6 => {
                host.daemon = None;
                host.start_daemon(now);
            }
            _ => host.heal(now),
        }
    }

    pub fn heal(&mut self) {
        self.is_calm = true;
        self.hosts.values_mut().for_each(|host| host.heal(self.now));
    }

    pub fn tick(&mut self) {
        self.now = self.now + TICK;
        self.deliver();
        self.judge_liveness();
        for id in self.hosts.keys().copied().collect::<Vec<_>>() {
            self.run_host(id);
            self.run_supervisors(id);
        }
        promises::singletons_never_overlap(&self.hosts);
    }

    fn deliver(&mut self) {
        let (due, later) =
            std::mem::take(&mut self.in_flight).into_iter().partition(|(at, _)| *at <= self.now);
        self.in_flight = later;
        for (_, message) in due as Vec<_> {
            match message {
                Message::Plan { from, plan } if self.has_quorum() => {
                    let (supervisor, epoch) = (
                        self.catalog.services.get(&plan.service).map(|it| it.supervisor),
                        plan.epoch,
                    );
                    let verdict = self.commit(Command::Plan(plan));
                    promises::plan_was_judged_rightly(&verdict, supervisor, from, epoch);
                }
                Message::Plan { .. } => {}
                Message::Report { from, to, report } => {
                    if self.hosts[&to].is_reachable() && !self.chance(8) {
                        self.hosts.get_mut(&from).unwrap().acknowledge(to, &report);
                        self.hosts.get_mut(&to).unwrap().receive(from, report);
                    }
                }
                Message::Lease { to, generation, lease } => {
                    let host = self
                        .hosts
                        .get_mut(&to)
                        .filter(|it| it.is_reachable() && it.profile.generation == generation);
                    host.and_then(|it| it.daemon.as_mut())
                        .into_iter()
                        .for_each(|it| it.agent.grant(lease));
                }
            }
        }
    }

    fn judge_liveness(&mut self) {
        let reachable: BTreeSet<_> =
            self.hosts.values().filter(|it| it.is_reachable()).map(|it| it.id).collect();
        let has_quorum = self.has_quorum();
        self.detector.take_if(|(leader, _)| !has_quorum || !reachable.contains(leader));
        let Some(candidate) = self.random.choice(&reachable).filter(|_| has_quorum) else { return };
        self.heard.extend(reachable.iter().map(|id| (*id, self.now)));
        let (me, detector) =
            self.detector.get_or_insert_with(|| (*candidate, FailureDetector::new(self.now, None)));
        let seen =
            Observations { me: *me, now: self.now, heard: &self.heard, vouched_for: &reachable };
        for (node, finding) in detector.review(&self.catalog, &seen) {
            self.commit(Command::Node(node, finding)).unwrap();
        }
    }
}
