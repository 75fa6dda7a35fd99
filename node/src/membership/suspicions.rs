//! Expiring the suspicions that foca learned from other nodes.
//!
//! foca times only the suspicions that its own probes raise. If the node that raised one stops
//! before the suspect hears of it, nobody refutes or confirms it. A member that is declared down,
//! however, is told so when it next speaks, and comes back.

use std::time::Duration;

use foca::{Member, State};
use mesh_wire::gossip::Identity;
use tokio::time::Instant;

pub struct Suspicions {
    limit: Duration,
    deadlines: Vec<(Member<Identity>, Instant)>,
}

impl Suspicions {
    pub fn new(failure_timeout: Duration) -> Self {
        // Twice the timeout, so that the node that raised a suspicion resolves it first.
        Self { limit: failure_timeout * 2, deadlines: Vec::new() }
    }

    pub fn follow<'a>(
        &mut self,
        members: impl Iterator<Item = &'a Member<Identity>>,
        now: Instant,
    ) {
        let with_deadline = |suspect: &Member<Identity>| {
            let known = self.deadlines.iter().find(|(it, _)| it == suspect);
            known.cloned().unwrap_or((suspect.clone(), now + self.limit))
        };
        let suspects = members.filter(|it| it.state() == State::Suspect);
        self.deadlines = suspects.map(with_deadline).collect();
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.iter().map(|(_, deadline)| *deadline).min()
    }

    /// The expired suspects, marked as down.
    pub fn expired(&self, now: Instant) -> impl Iterator<Item = Member<Identity>> {
        let expired = self.deadlines.iter().filter(move |(_, deadline)| *deadline <= now);
        expired.map(|(suspect, _)| Member::down(*suspect.id()))
    }
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroU32;

    use foca::{AccumulatingRuntime, Config, Foca, NoCustomBroadcast};
    use mesh_core::ids::NodeId;
    use mesh_wire::gossip::Codec;
    use rand::rngs::StdRng;

    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(5);

    type Node = Foca<Identity, Codec, StdRng, NoCustomBroadcast>;

    /// The second greets the first, and all that follows is delivered.
    fn talk(nodes: &mut [Node; 2]) {
        let (mut output, first) = (AccumulatingRuntime::new(), *nodes[0].identity());
        nodes[1].announce(first, &mut output).unwrap();
        while let Some((to, packet)) = output.to_send() {
            nodes[to.node.0 as usize].handle_data(&packet, &mut output).unwrap();
        }
    }

    #[test]
    fn a_live_member_that_never_hears_of_its_suspicion_is_alive_again_once_that_expires() {
        let mut nodes = [0, 1].map(|number| {
            let identity = Identity { node: NodeId(number), life: (1, 0) };
            Node::new(identity, Config::new_lan(NonZeroU32::MIN), rand::make_rng(), Codec)
        });
        let states = |node: &Node| Vec::from_iter(node.iter_members().map(Member::state));
        let hearsay = Member::new(*nodes[1].identity(), 0, State::Suspect);
        nodes[0].apply_many([hearsay].into_iter(), false, AccumulatingRuntime::new()).unwrap();
        let (mut suspicions, start) = (Suspicions::new(TIMEOUT), Instant::now());
        for now in [start, start + TIMEOUT] {
            talk(&mut nodes);
            assert_eq!(states(&nodes[0]), [State::Suspect]);
            suspicions.follow(nodes[0].iter_members(), now);
            assert_eq!(suspicions.expired(now).count(), 0);
        }

        let deadline = suspicions.next_deadline().unwrap();
        assert_eq!(deadline, start + TIMEOUT * 2);
        let expired = suspicions.expired(deadline);
        nodes[0].apply_many(expired, false, AccumulatingRuntime::new()).unwrap();
        talk(&mut nodes);
        assert_eq!(states(&nodes[0]), [State::Alive]);
        suspicions.follow(nodes[0].iter_members(), deadline);
        assert_eq!(suspicions.next_deadline(), None);
    }
}
