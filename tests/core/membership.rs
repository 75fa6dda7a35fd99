//! When nodes are lost, and which of them vote.

use std::{collections::BTreeSet, time::Duration};

use crate::common::{NOW, apply, profile};
use mesh_core::{
    catalog::{Catalog, Command, NodeCommand},
    ids::{Digest, MeshId, NodeId, ServiceName},
    membership::{FailureDetector, GossipHops, Observations, Probe, choose_voters},
    model::{Flaps, Port, PortMode, Protocol, ServiceSpec, Template},
};

fn mesh_of(size: u8) -> Catalog {
    let mut catalog = Catalog::found(MeshId(1), "token", profile(1), NOW);
    for profile in (2..=size).map(profile) {
        apply(
            &mut catalog,
            Command::Node(
                profile.id(),
                NodeCommand::Admit { profile, token: Digest::of(b"token") },
            ),
        )
        .unwrap();
    }
    catalog
}

fn ids(numbers: impl IntoIterator<Item = u8>) -> BTreeSet<NodeId> {
    numbers.into_iter().map(|number| profile(number).id()).collect()
}

/// The seconds at which nodes are lost, if all but `answering` fall silent at second 0.
fn losses(catalog: &mut Catalog, answering: u8) -> Vec<u64> {
    losses_with(catalog, answering, |_| false)
}

fn losses_with(catalog: &mut Catalog, answering: u8, refuses: fn(&Probe) -> bool) -> Vec<u64> {
    let (mut judge, vouched_for, mut lost_at) =
        (FailureDetector::new(NOW, None), ids(1..=answering), Vec::new());
    for second in 0..70 {
        let now = NOW + Duration::from_secs(second);
        let heard = vouched_for.iter().map(|id| (*id, now)).collect();
        let seen =
            Observations { me: profile(1).id(), now, heard: &heard, vouched_for: &vouched_for };
        for (node, finding) in judge.review(catalog, &seen) {
            lost_at.extend(matches!(finding, NodeCommand::Lose { .. }).then_some(second));
            apply(catalog, Command::Node(node, finding)).unwrap();
        }
        let probes = judge.probes(catalog, &seen);
        assert_eq!(judge.probes(catalog, &seen), []);
        probes.into_iter().filter(refuses).for_each(|it| judge.note_refusal(it.node));
    }
    lost_at
}

#[test]
fn a_third_of_the_nodes_is_lost_at_the_timeout_and_more_later_and_gradually() {
    assert_eq!(losses(&mut mesh_of(9), 6), [5, 5, 5]);
    assert_eq!(losses(&mut mesh_of(9), 5)[..2], [15, 20]);
}

#[test]
fn a_host_that_refuses_for_its_daemon_and_its_gateway_is_lost_sooner() {
    let serving = |size, protocol, mode, host_ip| {
        let (mut catalog, mut template) = (mesh_of(size), Template::default());
        template.command = vec!["run".into()];
        let port = Port { published: Some(8080), target: 80, protocol, host_ip, mode };
        template.networking.ports.push(port);
        let name = ServiceName::new("app", "web");
        let services = vec![ServiceSpec { name, template, ..ServiceSpec::default() }];
        apply(&mut catalog, Command::Deploy { services, prune: None }).unwrap();
        catalog
    };
    let site = |size| serving(size, Protocol::Tcp, PortMode::Ingress, None);
    let is_right =
        |it: &Probe| it.daemon == profile(3).address && it.gateway == ([127, 0, 0, 3], 8080).into();
    // The first review after half the timeout probes, and the next has the answer.
    assert_eq!(losses_with(&mut site(3), 2, is_right), [4]);
    assert_eq!(losses_with(&mut site(3), 2, |_| false), [5]);
    // So many at once may be a firewall's doing.
    assert_eq!(losses_with(&mut site(9), 5, |_| true)[0], 15);
    let (catalog, mut judge) = (site(5), FailureDetector::new(NOW, None));
    let mut review = |millis, silent: [u64; 2]| {
        let now = NOW + Duration::from_millis(millis);
        let at = |number: u8| silent.get(usize::from(5 - number)).map_or(millis, |it| millis - it);
        let heard = (1..=5).map(|it| (profile(it).id(), NOW + Duration::from_millis(at(it))));
        let (heard, vouched_for) = (&heard.collect(), &ids(1..=3));
        judge.note_refusal(profile(5).id());
        judge.review(&catalog, &Observations { me: profile(1).id(), now, heard, vouched_for }).len()
    };
    // Even if they do not all begin at once.
    assert_eq!([review(0, [0, 0]), review(3000, [3000, 2000]), review(3000, [3000, 0])], [0, 0, 1]);
    for mut unprobed in [
        mesh_of(3),
        serving(3, Protocol::Udp, PortMode::Ingress, None),
        serving(3, Protocol::Tcp, PortMode::Host, None),
        serving(3, Protocol::Tcp, PortMode::Ingress, Some([127, 0, 0, 1].into())),
    ] {
        assert_eq!(losses_with(&mut unprobed, 2, |_| true), [5]);
    }
    let (mut catalog, leave) = (site(3), NodeCommand::Leave { generation: 1 });
    apply(&mut catalog, Command::Node(profile(3).id(), leave)).unwrap();
    assert_eq!(losses_with(&mut catalog, 2, |_| true), [60]);
}

#[test]
fn a_node_that_stopped_cleanly_gets_a_minute() {
    let mut catalog = mesh_of(3);
    apply(&mut catalog, Command::Node(profile(3).id(), NodeCommand::Leave { generation: 1 }))
        .unwrap();
    assert_eq!(losses(&mut catalog, 2), [60]);
}

#[test]
fn voters_grow_with_caught_up_nodes_and_never_shrink_for_a_loss() {
    let choose = |catalog: &Catalog, current, caught_up| {
        choose_voters(catalog, &ids(1..=current), &ids(1..=caught_up), profile(1).id(), NOW)
    };
    assert_eq!(choose(&mesh_of(2), 1, 2), ids([1]));
    assert_eq!(choose(&mesh_of(3), 1, 2), ids([1]));
    assert_eq!(choose(&mesh_of(3), 1, 3), ids(1..=3));
    assert_eq!(choose(&mesh_of(9), 3, 9).len(), 5);
    let mut catalog = mesh_of(3);
    losses(&mut catalog, 2);
    assert_eq!(choose(&catalog, 3, 2), ids(1..=3));
}

#[test]
fn a_node_that_keeps_flapping_is_shunned_for_a_growing_time() {
    let mut flaps = Flaps::default();
    let quarantines = [(); 5].map(|()| {
        flaps.returned(NOW);
        flaps.quarantined_until().since(NOW).as_secs()
    });
    assert_eq!(quarantines, [0, 0, 30, 60, 120]);
}

#[test]
fn no_zone_has_a_majority_of_the_voters_where_that_can_be_helped() {
    for (zones, size, most) in
        [("aaabc", 3, 1), ("aaaabbcc", 5, 2), ("aaab", 3, 2), ("aaaaa", 5, 5)]
    {
        let mut catalog = mesh_of(zones.len() as u8);
        for (number, zone) in (1..).zip(zones.chars()) {
            let label = NodeCommand::Label([("zone".into(), Some(zone.into()))].into());
            apply(&mut catalog, Command::Node(profile(number).id(), label)).unwrap();
        }
        let choose = |current| {
            choose_voters(&catalog, current, &ids(1..=zones.len() as u8), profile(1).id(), NOW)
        };
        let (first, leader) = (ids(1..=3), profile(1).id());
        let chosen = choose(&first);
        let in_zone =
            |zone| chosen.iter().filter(|id| catalog.nodes[*id].labels["zone"] == zone).count();
        assert_eq!(
            (chosen.len(), ["a", "b", "c"].map(in_zone).into_iter().max()),
            (size, Some(most)),
            "{zones}"
        );
        assert!(chosen.contains(&leader) && choose(&chosen) == chosen);
    }
}

#[test]
fn reviews_may_be_rare_only_while_every_node_has_just_been_heard() {
    let (catalog, mut detector) = (mesh_of(3), FailureDetector::new(NOW, None));
    let (heard, vouched_for) = (ids(1..=3).into_iter().map(|id| (id, NOW)).collect(), ids(1..=3));
    let verdicts = [0, 900, 1100].map(|millis| {
        let now = NOW + Duration::from_millis(millis);
        let seen =
            Observations { me: profile(1).id(), now, heard: &heard, vouched_for: &vouched_for };
        assert!(detector.review(&catalog, &seen).is_empty());
        detector.has_heard_all(&catalog, &seen)
    });
    assert_eq!(verdicts, [true, true, false]);
}

#[test]
fn gossip_keeps_its_hops_as_the_mesh_grows_and_leaves_one_that_is_suspected() {
    let (me, mut hops) = (NodeId(0), GossipHops::default());
    let mut connections = |alive: &BTreeSet<NodeId>| {
        BTreeSet::from_iter(alive.iter().map(|to| hops.choose(me, *to, alive).unwrap_or(*to)))
    };
    let up_to = |size| BTreeSet::from_iter((1..size).map(NodeId));
    assert_eq!(connections(&up_to(32)), up_to(32));

    let (early, mut alive) = (connections(&up_to(48)), up_to(256));
    let late = connections(&alive);
    assert!(late.is_superset(&early) && late.len() == 30, "{late:?}");

    let hop = *late.iter().find(|it| it.0 % 16 == 1).unwrap();
    alive.remove(&hop);
    let after = connections(&alive);
    assert!(!after.contains(&hop) && after.len() == 30);
}
