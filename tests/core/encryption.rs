//! When a mesh encrypts, and whom it then lets join.

use crate::common::{NOW, apply, profile};
use mesh_core::{
    catalog::{Catalog, Command, NodeCommand, Rejection, Setting},
    ids::{Digest, MeshId},
    model::{Profile, Underlay},
    routes::{
        Tunnel, Unencrypted, check_newcomer_can_encrypt, is_ready_for_encryption,
        nodes_without_encryption, why_unencrypted,
    },
};

fn host(number: u8) -> Profile {
    let underlay = Some(Underlay { mtu: 1500, subnets: Vec::new() });
    Profile { address: ([192, 0, 2, number], 1).into(), underlay, ..profile(number) }
}

fn unprivileged(number: u8) -> Profile {
    Profile { underlay: None, ..host(number) }
}

fn admit(catalog: &mut Catalog, profile: Profile) {
    let token = Digest::of(b"token");
    apply(catalog, Command::Node(profile.id(), NodeCommand::Admit { profile, token })).unwrap();
}

fn founded_by(founder: Profile) -> Catalog {
    let mut catalog = Catalog::found(MeshId(1), "token", founder, NOW);
    set(&mut catalog, true);
    catalog
}

/// Two hosts, at the format of release 2.
fn upgraded() -> Catalog {
    let mut catalog = Catalog::found(MeshId(1), "token", host(1), NOW);
    catalog.format = 2;
    admit(&mut catalog, host(2));
    catalog
}

fn set(catalog: &mut Catalog, is_on: bool) {
    apply(catalog, Command::Set(Setting::EncryptTraffic(is_on))).unwrap();
}

fn passed_trial(catalog: &Catalog) -> Command {
    Command::Set(Setting::EncryptByDefault { tested_at: catalog.index })
}

#[test]
fn only_turning_it_off_at_the_new_format_keeps_an_upgraded_mesh_from_encrypting() {
    let mut catalog = upgraded();
    set(&mut catalog, false);
    assert_eq!(why_unencrypted(&catalog), Some(Unencrypted::OldFormat));
    assert!(!is_ready_for_encryption(&catalog));
    apply(&mut catalog, Command::RaiseFormat(3)).unwrap();
    assert_eq!(why_unencrypted(&catalog), Some(Unencrypted::Untested));
    assert!(is_ready_for_encryption(&catalog));

    let (mut declined, finding) = (catalog.clone(), passed_trial(&catalog));
    apply(&mut catalog, finding.clone()).unwrap();
    assert!(catalog.encrypts_traffic() && why_unencrypted(&catalog).is_none());

    set(&mut declined, false);
    assert!(matches!(apply(&mut declined, finding), Err(Rejection::Outdated(_))));
    assert_eq!(why_unencrypted(&declined), Some(Unencrypted::TurnedOff));
    assert!(!is_ready_for_encryption(&declined));
}

#[test]
fn a_node_that_was_not_tested_or_cannot_encrypt_holds_it_back() {
    let mut catalog = upgraded();
    apply(&mut catalog, Command::RaiseFormat(3)).unwrap();
    let finding = passed_trial(&catalog);
    admit(&mut catalog, unprivileged(3));
    assert!(matches!(apply(&mut catalog, finding), Err(Rejection::Outdated(_))));
    assert_eq!(why_unencrypted(&catalog), Some(Unencrypted::UnableNodes(vec!["n3".into()])));
    assert!(!is_ready_for_encryption(&catalog));
}

#[test]
fn a_newcomer_is_refused_only_if_it_could_reach_no_other_host() {
    let refusal = |catalog: &Catalog, newcomer| {
        check_newcomer_can_encrypt(catalog, &newcomer).err().map(|it| it.to_string())
    };
    let mut catalog = founded_by(host(1));
    assert_eq!(refusal(&catalog, host(2)), None);
    assert!(refusal(&catalog, unprivileged(2)).unwrap().contains("this node cannot encrypt"));
    let over_ipv6 = Profile { address: "[2001:db8::2]:1".parse().unwrap(), ..host(2) };
    assert!(refusal(&catalog, over_ipv6).unwrap().contains("an IPv4 address"));
    assert!(refusal(&founded_by(unprivileged(1)), host(2)).unwrap().contains("n1 cannot encrypt"));
    set(&mut catalog, false);
    assert_eq!(refusal(&catalog, unprivileged(2)), None);
}

#[test]
fn one_host_needs_nothing() {
    let beside = Profile { address: host(1).address, ..unprivileged(2) };
    for (founder, second) in [(profile(1), profile(2)), (host(1), beside)] {
        let mut catalog = founded_by(founder.clone());
        assert_eq!(check_newcomer_can_encrypt(&catalog, &second), Ok(()));
        admit(&mut catalog, second);
        assert_eq!(Tunnel::plan(&catalog, founder.id()), None);
        assert_eq!(nodes_without_encryption(&catalog).count(), 0);
        set(&mut catalog, false);
        assert_eq!(why_unencrypted(&catalog), None);
    }
}
