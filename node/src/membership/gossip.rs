//! SWIM, by foca, over [`Net`]. It only nominates: the leader decides who is lost.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, BinaryHeap},
    num::{NonZeroU32, NonZeroUsize},
    sync::Arc,
    time::Duration,
};

use foca::{AccumulatingRuntime, Config, Foca, NoCustomBroadcast, State, Timer};
use mesh_core::{
    ids::NodeId,
    steward::{gossip_hop, is_large},
};
use mesh_wire::{
    gossip::{Codec, Identity},
    peer,
};
use rand::{rngs::StdRng, seq::SliceRandom};
use serde_bytes::ByteBuf;
use tokio::{
    sync::{Semaphore, mpsc, watch},
    time::Instant,
};

use crate::net::{Alive, Net};

/// Like datagrams, packets are dropped beyond these.
const QUEUED: usize = 256;
const IN_FLIGHT: usize = 256;
const ANNOUNCEMENTS: usize = 3;
/// About how many nodes greet one that is missing. Gossip tells the others.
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
        let outbox =
            Outbox { net: net.clone(), in_flight: Arc::new(Semaphore::new(IN_FLIGHT)), period };
        let swim = Swim {
            foca: Foca::new(me, config(period, failure_timeout), rand::make_rng(), Codec),
            output: AccumulatingRuntime::new(),
            timers: BinaryHeap::new(),
            outbox: outbox.clone(),
            net,
            period,
        };
        tokio::spawn(swim.run(packets, publisher));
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
    period: Duration,
}

impl Outbox {
    /// Through `hop`, unless that is slow to take it.
    fn send(&self, hop: Option<NodeId>, to: NodeId, packet: ByteBuf) {
        let Ok(permit) = self.in_flight.clone().try_acquire_owned() else { return };
        let (net, period) = (self.net.clone(), self.period);
        tokio::spawn(async move {
            let (_permit, forward) = (permit, |packet| peer::ForwardGossip { to, packet });
            if let Some(hop) = hop
                && net.call(hop, forward(packet.clone()), probe_timeout(period)).await.is_ok()
            {
                return;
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
    outbox: Outbox,
    net: Arc<Net>,
    period: Duration,
}

impl Swim {
    async fn run(
        mut self,
        mut packets: mpsc::Receiver<Vec<u8>>,
        publisher: watch::Sender<BTreeSet<NodeId>>,
    ) {
        let mut members_changed = self.net.members_changed();
        let mut announcements = tokio::time::interval(self.period * 2);
        announcements.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let next_timer =
                self.timers.peek().map_or(Instant::now() + self.period, |Reverse((at, _))| *at);
            let handled = tokio::select! {
                // After a stall, the acknowledgements that came meanwhile count before any timeout.
                biased;
                Some(packet) = packets.recv() => self.foca.handle_data(&packet, &mut self.output),
                () = tokio::time::sleep_until(next_timer) => match self.timers.pop() {
                    Some(Reverse((_, timer))) => self.foca.handle_timer(timer, &mut self.output),
                    None => Ok(()),
                },
                _ = announcements.tick() => self.announce(),
                Ok(()) = members_changed.changed() => self.announce(),
            };
            if let Err(error) = handled {
                tracing::debug!("gossip: {error}");
            }
            let alive = self.alive();
            self.flush(&alive);
            publisher.send_if_modified(|held| std::mem::replace(held, alive) != *held);
        }
    }

    fn alive(&self) -> BTreeSet<NodeId> {
        let alive = self.foca.iter_members().filter(|member| member.state() == State::Alive);
        alive.map(|member| member.id().node).collect()
    }

    /// Greets a few members that gossip has lost track of. An isolated foca never would.
    fn announce(&mut self) -> Result<(), foca::Error> {
        if !rand::random_bool((ANNOUNCERS / self.foca.num_members() as f64).min(1.0)) {
            return Ok(());
        }
        let known: BTreeSet<_> = self.foca.iter_members().map(|member| member.id().node).collect();
        let mut missing = self.net.peers();
        missing.retain(|node| !known.contains(node));
        missing.shuffle(&mut rand::rng());
        missing.truncate(ANNOUNCEMENTS);
        missing.into_iter().try_for_each(|node| {
            self.foca.announce(Identity { node, life: (0, 0) }, &mut self.output)
        })
    }

    fn flush(&mut self, alive: &BTreeSet<NodeId>) {
        while self.output.to_notify().is_some() {}
        // foca's own probe times are fixed, and would have every distant node suspected.
        let wanted = self.net.round_trip().as_secs_f64() * 1.5;
        let stretch = (wanted / probe_timeout(self.period).as_secs_f64()).max(1.0);
        // A packet may take two hops.
        let stretch = if is_large(alive.len()) { stretch * 2.0 } else { stretch };
        while let Some((delay, timer)) = self.output.to_schedule() {
            let is_probe =
                matches!(timer, Timer::ProbeRandomMember(_) | Timer::SendIndirectProbe { .. });
            let delay = if is_probe { delay.mul_f64(stretch) } else { delay };
            self.timers.push(Reverse((Instant::now() + delay, timer)));
        }
        while let Some((to, packet)) = self.output.to_send() {
            let hop = gossip_hop(self.net.me, to.node, alive).filter(|hop| {
                self.net.knows_format(*hop, 2) && !self.net.is_connected::<peer::Gossip>(to.node)
            });
            self.outbox.send(hop, to.node, packet.to_vec().into());
        }
    }
}
