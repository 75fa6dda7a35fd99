//! SWIM, by foca, over [`Net`]. It only nominates: the leader decides who is lost.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, BinaryHeap},
    num::{NonZeroU32, NonZeroUsize},
    sync::Arc,
    time::Duration,
};

use foca::{AccumulatingRuntime, Config, Foca, NoCustomBroadcast, State, Timer};
use mesh_core::ids::NodeId;
use mesh_wire::{
    gossip::{Codec, Identity},
    peer,
};
use rand::{rngs::StdRng, seq::SliceRandom};
use tokio::{
    sync::{Semaphore, mpsc, watch},
    time::Instant,
};

use crate::net::{Alive, Net};

/// Like datagrams, packets are dropped beyond these.
const QUEUED: usize = 256;
const IN_FLIGHT: usize = 256;
const ANNOUNCEMENTS: usize = 3;

pub struct Gossip {
    inbox: mpsc::Sender<Vec<u8>>,
    /// The peers that are neither suspected nor down.
    pub alive: Alive,
}

impl Gossip {
    pub fn start(net: Arc<Net>, generation: u64, failure_timeout: Duration) -> Self {
        let (inbox, packets) = mpsc::channel(QUEUED);
        let (publisher, alive) = watch::channel(BTreeSet::new());
        let period = (failure_timeout / 10).min(Duration::from_secs(1));
        let me = Identity { node: net.me, life: (generation, 0) };
        let swim = Swim {
            foca: Foca::new(me, config(period, failure_timeout), rand::make_rng(), Codec),
            output: AccumulatingRuntime::new(),
            timers: BinaryHeap::new(),
            in_flight: Arc::new(Semaphore::new(IN_FLIGHT)),
            net,
            period,
        };
        tokio::spawn(swim.run(packets, publisher));
        Self { inbox, alive }
    }

    pub fn receive(&self, packet: Vec<u8>) {
        let _ = self.inbox.try_send(packet);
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
    in_flight: Arc<Semaphore>,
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
            self.flush();
            let alive = self.alive();
            publisher.send_if_modified(|held| std::mem::replace(held, alive) != *held);
        }
    }

    fn alive(&self) -> BTreeSet<NodeId> {
        let alive = self.foca.iter_members().filter(|member| member.state() == State::Alive);
        alive.map(|member| member.id().node).collect()
    }

    /// Greets a few members that gossip has lost track of. An isolated foca never would.
    fn announce(&mut self) -> Result<(), foca::Error> {
        let known: BTreeSet<_> = self.foca.iter_members().map(|member| member.id().node).collect();
        let mut missing = self.net.peers();
        missing.retain(|node| !known.contains(node));
        missing.shuffle(&mut rand::rng());
        missing.truncate(ANNOUNCEMENTS);
        missing.into_iter().try_for_each(|node| {
            self.foca.announce(Identity { node, life: (0, 0) }, &mut self.output)
        })
    }

    fn flush(&mut self) {
        while self.output.to_notify().is_some() {}
        // foca's own probe times are fixed, and would have every distant node suspected.
        let wanted = self.net.round_trip().as_secs_f64() * 1.5;
        let stretch = (wanted / probe_timeout(self.period).as_secs_f64()).max(1.0);
        while let Some((delay, timer)) = self.output.to_schedule() {
            let is_probe =
                matches!(timer, Timer::ProbeRandomMember(_) | Timer::SendIndirectProbe { .. });
            let delay = if is_probe { delay.mul_f64(stretch) } else { delay };
            self.timers.push(Reverse((Instant::now() + delay, timer)));
        }
        while let Some((to, packet)) = self.output.to_send() {
            let Ok(permit) = self.in_flight.clone().try_acquire_owned() else { continue };
            let (net, limit) = (self.net.clone(), self.period * 4);
            tokio::spawn(async move {
                let _ =
                    net.call(to.node, peer::Gossip { packet: packet.to_vec().into() }, limit).await;
                drop(permit);
            });
        }
    }
}
