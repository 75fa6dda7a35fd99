//! SWIM, by foca, over [`Net`]. It only suspects nodes: the leader decides which are lost.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, BinaryHeap},
    num::{NonZeroU32, NonZeroUsize},
    sync::Arc,
    time::Duration,
};

use foca::{AccumulatingRuntime, Config, Foca, NoCustomBroadcast, OwnedNotification, State, Timer};
use futures::future::OptionFuture;
use mesh_core::{
    ids::NodeId,
    membership::{GossipHops, is_large},
};
use mesh_wire::{
    gossip::{Codec, Identity},
    peer,
};
use rand::{rngs::StdRng, seq::IndexedRandom};
use serde_bytes::ByteBuf;
use tokio::{
    sync::{Semaphore, mpsc, watch},
    time::{Instant, sleep_until},
};

use super::suspicions::Suspicions;
use crate::net::{Alive, Net};

/// Beyond these limits packets are dropped, like datagrams.
const QUEUED: usize = 256;
const IN_FLIGHT: usize = 256;
const ANNOUNCEMENTS: usize = 3;
/// Roughly how many nodes announce themselves to a missing one. Gossip tells the others.
const ANNOUNCERS: f64 = 8.0;

pub struct Gossip {
    inbox: mpsc::Sender<Vec<u8>>,
    outbox: Outbox,
    /// The peers that are neither suspected nor down.
    pub alive: Alive,
}

impl Gossip {
    pub fn start(net: Arc<Net>, generation: u64, failure_timeout: Duration) -> Self {
        let (inbox, packets) = mpsc::channel(QUEUED);
        let (publisher, alive) = watch::channel(BTreeSet::new());
        let period = (failure_timeout / 10).min(Duration::from_secs(1));
        let me = Identity { node: net.me, life: (generation, 0) };
        let [in_flight, bypass] = [IN_FLIGHT, 1].map(|it| Arc::new(Semaphore::new(it)));
        let outbox = Outbox { net, in_flight, bypass, period };
        let swim = Swim {
            foca: Foca::new(me, config(period, failure_timeout), rand::make_rng(), Codec),
            output: AccumulatingRuntime::new(),
            timers: BinaryHeap::new(),
            paused: None,
            suspicions: Suspicions::new(failure_timeout),
            hops: GossipHops::default(),
            outbox: outbox.clone(),
            alive: publisher,
            listed: Vec::new(),
            may_miss_members: true,
        };
        tokio::spawn(swim.run(packets));
        Self { inbox, outbox, alive }
    }

    pub fn receive(&self, packet: Vec<u8>) {
        let _ = self.inbox.try_send(packet);
    }

    pub fn forward(&self, to: NodeId, packet: ByteBuf) {
        self.outbox.send(None, to, packet);
    }
}

#[derive(Clone)]
struct Outbox {
    net: Arc<Net>,
    in_flight: Arc<Semaphore>,
    /// Limits bypassing a hop, which needs a new connection: under load every hop is slow.
    bypass: Arc<Semaphore>,
    period: Duration,
}

impl Outbox {
    /// Sends through `hop`, or directly if the hop is too slow.
    fn send(&self, hop: Option<NodeId>, to: NodeId, packet: ByteBuf) {
        let Ok(permit) = self.in_flight.clone().try_acquire_owned() else { return };
        let Self { net, period, bypass, .. } = self.clone();
        tokio::spawn(async move {
            let mut permits = vec![permit];
            if let Some(hop) = hop {
                let forward = peer::ForwardGossip { to, packet: packet.clone() };
                let Err(_) = net.call(hop, forward, period).await else { return };
                let Ok(turn) = bypass.try_acquire_owned() else { return };
                permits.push(turn);
            }
            let _ = net.call(to, peer::Gossip { packet }, period * 4).await;
        });
    }
}

fn probe_timeout(period: Duration) -> Duration {
    period * 2 / 5
}

fn config(period: Duration, failure_timeout: Duration) -> Config {
    // Retransmissions grow with the logarithm of the size, so one setting serves every mesh.
    const TYPICAL_SIZE: NonZeroU32 = NonZeroU32::new(100).unwrap();
    Config {
        probe_period: period,
        probe_rtt: probe_timeout(period),
        suspect_to_down_after: failure_timeout,
        max_packet_size: const { NonZeroUsize::new(4096).unwrap() },
        // The catalog knows the members, so `announce` replaces foca's own search for them.
        periodic_announce: None,
        periodic_announce_to_down_members: None,
        periodic_gossip: Some(foca::PeriodicParams {
            frequency: period,
            num_members: const { NonZeroUsize::new(2).unwrap() },
        }),
        ..Config::new_lan(TYPICAL_SIZE)
    }
}

struct Swim {
    foca: Foca<Identity, Codec, StdRng, NoCustomBroadcast>,
    output: AccumulatingRuntime<Identity>,
    timers: BinaryHeap<Reverse<(Instant, Timer<Identity>)>>,
    /// The periodic gossip timer, parked here while there is nothing to spread.
    paused: Option<Timer<Identity>>,
    suspicions: Suspicions,
    hops: GossipHops,
    outbox: Outbox,
    alive: watch::Sender<BTreeSet<NodeId>>,
    /// `alive` in foca's order, which makes changes cheap to detect.
    listed: Vec<NodeId>,
    may_miss_members: bool,
}

impl Swim {
    async fn run(mut self, mut packets: mpsc::Receiver<Vec<u8>>) {
        let Outbox { net, period, .. } = self.outbox.clone();
        let mut members_changed = net.members_changed();
        let mut announcements = tokio::time::interval(period * 2);
        announcements.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let next_timer = self.timers.peek().map(|Reverse((at, _))| sleep_until(*at));
            let next_expiry = self.suspicions.next_deadline().map(sleep_until);
            let handled = tokio::select! {
                // After a stall, the acknowledgements that came meanwhile count before any timeout.
                biased;
                Some(packet) = packets.recv() => self.foca.handle_data(&packet, &mut self.output),
                Some(()) = OptionFuture::from(next_timer) => self.fire_timer(),
                Some(()) = OptionFuture::from(next_expiry) => self.expire_suspicions(),
                _ = announcements.tick(), if self.may_miss_members => self.announce(),
                Ok(()) = members_changed.changed() => self.announce(),
            };
            if let Err(error) = handled {
                tracing::debug!("gossip: {error}");
            }
            while let Some(notification) = self.output.to_notify() {
                self.may_miss_members |= matches!(notification, OwnedNotification::MemberDown(_));
            }
            self.suspicions.follow(self.foca.iter_members(), Instant::now());
            self.publish_alive();
            self.schedule_timers();
            self.send_packets();
        }
    }

    fn fire_timer(&mut self) -> Result<(), foca::Error> {
        match self.timers.pop().map(|Reverse((_, timer))| timer) {
            Some(timer @ Timer::PeriodicGossip(_)) if self.foca.updates_backlog() == 0 => {
                self.paused = Some(timer);
                Ok(())
            }
            Some(timer) => self.foca.handle_timer(timer, &mut self.output),
            None => Ok(()),
        }
    }

    /// Does not tell the other nodes, which may still hear those members.
    fn expire_suspicions(&mut self) -> Result<(), foca::Error> {
        self.foca.apply_many(self.suspicions.expired(Instant::now()), false, &mut self.output)
    }

    fn publish_alive(&mut self) {
        let alive = || {
            let alive = self.foca.iter_members().filter(|member| member.state() == State::Alive);
            alive.map(|member| member.id().node)
        };
        if !alive().eq(self.listed.iter().copied()) {
            self.listed = alive().collect();
            let alive = alive().collect();
            self.alive.send_if_modified(|held| std::mem::replace(held, alive) != *held);
        }
    }

    /// Contacts a few members that gossip has lost track of. An isolated foca never would.
    fn announce(&mut self) -> Result<(), foca::Error> {
        let known: BTreeSet<_> = self.foca.iter_members().map(|member| member.id().node).collect();
        let mut missing = self.outbox.net.peers();
        missing.retain(|node| !known.contains(node));
        self.may_miss_members = !missing.is_empty();
        if !rand::random_bool((ANNOUNCERS / known.len() as f64).min(1.0)) {
            return Ok(());
        }
        missing.sample(&mut rand::rng(), ANNOUNCEMENTS).try_for_each(|&node| {
            self.foca.announce(Identity { node, life: (0, 0) }, &mut self.output)
        })
    }

    fn schedule_timers(&mut self) {
        // foca's own probe times are fixed, and would have every distant node suspected.
        let wanted = self.outbox.net.round_trip().as_secs_f64() * 1.5;
        let stretch = (wanted / probe_timeout(self.outbox.period).as_secs_f64()).max(1.0);
        // A packet may take two hops.
        let stretch = if is_large(self.listed.len()) { stretch * 2.0 } else { stretch };
        while let Some((delay, timer)) = self.output.to_schedule() {
            let is_probe =
                matches!(timer, Timer::ProbeRandomMember(_) | Timer::SendIndirectProbe { .. });
            let delay = if is_probe { delay.mul_f64(stretch) } else { delay };
            self.timers.push(Reverse((Instant::now() + delay, timer)));
        }
        let resumed = self.paused.take_if(|_| self.foca.updates_backlog() > 0);
        self.timers.extend(resumed.map(|timer| Reverse((Instant::now(), timer))));
    }

    fn send_packets(&mut self) {
        let (net, alive) = (&self.outbox.net, self.alive.borrow());
        while let Some((to, packet)) = self.output.to_send() {
            let hop = self.hops.choose(net.me, to.node, &alive);
            let hop = hop.filter(|_| !net.is_connected::<peer::Gossip>(to.node));
            self.outbox.send(hop, to.node, packet.to_vec().into());
        }
    }
}
