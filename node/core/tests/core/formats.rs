//! When the catalog's format level rises, and how copies are compared.

use std::collections::{BTreeMap, BTreeSet};

use crate::common::*;
use mesh_core::{
    catalog::{
        Catalog, Command, Comparison, NodeCommand, Proposal, Rejection, RemovalMode,
        compare_digests,
    },
    codec::{self, Since},
    ids::{Digest, MeshId, NodeId, RequestId, ServiceName},
    model::{LifecycleHook, Mount, MountSource, Profile, ServiceSpec, Template},
};

fn of_release_1() -> Catalog {
    let mut catalog = Catalog::found(MeshId(1), "token", profile(1), NOW);
    catalog.format = 1;
    catalog
}

fn deploy(post_start: Vec<LifecycleHook>) -> Proposal {
    let template = Template {
        command: vec!["a".into()],
        post_start: Since(post_start),
        ..Template::default()
    };
    let spec = ServiceSpec { name: ServiceName::new("app", "web"), template, ..Default::default() };
    let command = Command::Deploy { services: vec![spec], prune: None };
    Proposal::new(RequestId(99), NOW, command)
}

fn hooked() -> Proposal {
    deploy(vec![LifecycleHook { command: vec!["b".into()], ..LifecycleHook::default() }])
}

fn admit_old_node(catalog: &mut Catalog) -> Result<(), Rejection> {
    let profile = Profile { version: "0.1.0".into(), max_format: 1, ..profile(2) };
    let id = profile.id();
    let admit = NodeCommand::Admit { profile, token: Digest::of(b"token") };
    apply(catalog, Command::Node(id, admit)).map(drop)
}

#[test]
fn the_level_rises_with_the_first_change_that_needs_it_and_then_shuts_older_nodes_out() {
    let (unraised, _) = of_release_1().preview(&deploy(Vec::new())).unwrap();
    assert_eq!((unraised.format, codec::format_of(&unraised)), (1, 1));

    let (mut raised, _) = of_release_1().preview(&hooked()).unwrap();
    assert_eq!((raised.format, codec::format_of(&raised)), (2, 2));
    assert!(admit_old_node(&mut raised).unwrap_err().to_string().contains("upgrade it"));
}

#[test]
fn a_new_mesh_starts_at_the_newest_level() {
    assert_eq!(deployed(Vec::new()).format, codec::FORMAT);
}

#[test]
fn a_supervisors_plan_never_raises_the_level() {
    let (catalog, _) = of_release_1().preview(&deploy(Vec::new())).unwrap();
    let mut plan = plan(&catalog, "web").unwrap();
    *plan.changes.replicas = Some(2);
    let refusal = catalog.preview(&Proposal::new(RequestId(100), NOW, Command::Plan(plan)));
    assert!(refusal.unwrap_err().to_string().contains("settings set format 2"));
}

#[test]
fn an_older_node_holds_the_level_down_and_is_named() {
    let mut catalog = of_release_1();
    admit_old_node(&mut catalog).unwrap();
    let Err(Rejection::Refused(why)) = catalog.preview(&hooked()) else { panic!() };
    assert!(why.contains("n2 runs an older meshnode"), "{why}");
    assert!(catalog.apply(&hooked().raising_format_to(2)).is_err());
    assert!(catalog.preview(&deploy(Vec::new())).is_ok());
}

#[test]
fn a_copy_is_given_up_only_for_one_that_a_majority_of_the_voters_has() {
    let voters = BTreeSet::from([1, 2, 3].map(NodeId));
    let compare = |own: &str, answers: &[&str]| {
        let digests = answers.iter().map(|it| Digest::of(it.as_bytes()));
        let answers: BTreeMap<_, _> = voters.iter().copied().zip(digests).collect();
        compare_digests(Digest::of(own.as_bytes()), &answers, &voters)
    };
    assert_eq!(compare("a", &["a", "a", "b"]), Comparison::Same);
    assert_eq!(compare("b", &["a", "a", "b"]), Comparison::Outvoted(vec![NodeId(1), NodeId(2)]));
    assert_eq!(compare("a", &["a", "b"]), Comparison::Disputed(vec![NodeId(2)]));
    assert_eq!(compare("a", &["a"]), Comparison::Unknown);
}

/// A dead node of release 1 with `template` placed on it, and a new one that has its name.
fn with_former_self(template: Template) -> (Catalog, NodeId) {
    let mut catalog = of_release_1();
    admit_old_node(&mut catalog).unwrap();
    apply(&mut catalog, Command::Node(profile(1).id(), NodeCommand::Drain(true))).unwrap();
    let spec = ServiceSpec { name: ServiceName::new("app", "db"), template, ..Default::default() };
    apply(&mut catalog, Command::Deploy { services: vec![spec], prune: None }).unwrap();
    let placement = plan(&catalog, "db").unwrap();
    apply(&mut catalog, Command::Plan(placement)).unwrap();
    let former = profile(2).id();
    let lose = NodeCommand::Lose { seen: catalog.nodes[&former].changed_at };
    apply(&mut catalog, Command::Node(former, lose)).unwrap();
    let profile = Profile { name: "n2".into(), ..profile(3) };
    let id = profile.id();
    apply(
        &mut catalog,
        Command::Node(id, NodeCommand::Admit { profile, token: Digest::of(b"token") }),
    )
    .unwrap();
    (catalog, former)
}

fn with_data() -> Template {
    let source = MountSource::Bind { path: "/data".into(), propagation: None, relabel: None };
    let mount = Mount { source, target: "/data".into(), read_only: false, shared: false };
    Template { command: vec!["a".into()], mounts: vec![mount], ..Template::default() }
}

#[test]
fn a_dead_older_node_does_not_hold_down_the_level_that_taking_over_from_it_needs() {
    let (catalog, former) = with_former_self(with_data());
    let removal = |has_paths| {
        catalog
            .removal_of(&catalog.nodes[&former], RemovalMode::Orderly, &BTreeSet::new(), has_paths)
            .unwrap()
    };
    let preview = |command| catalog.preview(&Proposal::new(RequestId(99), NOW, command));
    let (after, _) = preview(removal(true).remove(0)).unwrap();
    assert_eq!((after.format, after.nodes.contains_key(&former)), (2, false));
    assert!(
        preview(removal(false).pop().unwrap()).is_err(),
        "a namesake without the data gets nothing"
    );
}

#[test]
fn a_singleton_is_not_handed_to_a_namesake_while_its_lease_may_hold() {
    let (catalog, former) = with_former_self(Template { singleton: true, ..with_data() });
    let removal = |mode| catalog.removal_of(&catalog.nodes[&former], mode, &BTreeSet::new(), true);
    assert!(
        removal(RemovalMode::Orderly).unwrap_err().to_string().contains("lease")
            && removal(RemovalMode::Forced).is_ok()
    );
}
