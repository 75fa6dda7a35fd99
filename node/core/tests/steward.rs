//! When nodes are lost, and which of them vote.

mod common;

use std::{collections::BTreeSet, time::Duration};

use common::{NOW, apply, profile};
use mesh_core::{
    catalog::{Catalog, Command, NodeCommand},
    ids::{Digest, MeshId, NodeId},
    model::Flaps,
    steward::{FailureDetector, Observations, choose_voters},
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
    }
    lost_at
}

#[test]
fn a_third_of_the_nodes_is_lost_at_the_timeout_and_more_later_and_gradually() {
    assert_eq!(losses(&mut mesh_of(9), 6), [5, 5, 5]);
    assert_eq!(losses(&mut mesh_of(9), 5)[..2], [15, 20]);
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
