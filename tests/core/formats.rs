//! When the catalog's format level rises, and how copies are compared.

use std::collections::{BTreeMap, BTreeSet};

use crate::common::*;
use mesh_core::{
    catalog::{
        Catalog, Command, NodeCommand, Proposal, Rejection, ServiceCommand,
        view::{
            consistency::{Comparison, compare_digests},
            contents::feature_to_rotate,
            node_removal::{RemovalMode, removal_of},
        },
    },
    codec::{self, Feature, Since},
    ids::{Digest, MeshId, NodeId, RequestId, ServiceName},
    model::{
        CatalogEvent, ContentKind, EventData, File, LifecycleHook, Message, Mount, MountSource,
        Profile, ServiceSpec, Template,
    },
};

fn at_level_1() -> Catalog {
    let mut catalog = Catalog::found(MeshId(1), "token", profile(1), NOW);
    // The founding events are stored as data, which level 1 cannot hold.
    (catalog.format, catalog.events) = (1, Default::default());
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
    let unraised = checked(&at_level_1(), &deploy(Vec::new())).unwrap();
    assert_eq!((unraised.format, codec::format_of(&unraised)), (1, 1));

    let mut raised = checked(&at_level_1(), &hooked()).unwrap();
    assert_eq!((raised.format, codec::format_of(&raised)), (2, 2));
    assert!(admit_old_node(&mut raised).unwrap_err().to_string().contains("upgrade it"));
}

#[test]
fn a_new_mesh_starts_at_the_newest_level() {
    assert_eq!(deployed(Vec::new()).format, codec::FORMAT);
}

#[test]
fn an_event_is_stored_as_frozen_text_until_the_mesh_stores_events_as_data() {
    let undone = |format| {
        let mut catalog = checked(&at_level_1(), &deploy(Vec::new())).unwrap();
        apply(&mut catalog, Command::RaiseFormat(format)).unwrap();
        let id = service(&catalog, "web").id;
        apply(&mut catalog, Command::Service(id, ServiceCommand::Undo { to: Some(1) })).unwrap();
        catalog.events.last().unwrap().message.clone()
    };
    assert_eq!(undone(2), Message::text("rolling back to revision 1, as an operator asked"));
    assert_eq!(undone(3), Message::typed(EventData::Catalog(CatalogEvent::Undoing(1))));
    assert_eq!(undone(3).to_string(), "rolling back to revision 1 at an operator's request");
}

#[test]
fn a_plan_carries_its_events_at_the_level_of_its_mesh() {
    for format in codec::FIRST_FORMAT..=codec::FORMAT {
        let mut catalog = checked(&at_level_1(), &deploy(Vec::new())).unwrap();
        apply(&mut catalog, Command::RaiseFormat(format)).unwrap();
        let events = plan(&catalog, "web").unwrap().changes.events;
        assert_eq!(events[0].1.to_string(), "placed web.1 on n1 at revision 1");
        assert_eq!(codec::format_of(&events) == 1, !catalog.has(Feature::TypedEvents));
    }
}

#[test]
fn a_supervisors_plan_never_raises_the_level() {
    let catalog = checked(&at_level_1(), &deploy(Vec::new())).unwrap();
    let mut plan = plan(&catalog, "web").unwrap();
    *plan.changes.replicas = Some(2);
    let refusal = checked(&catalog, &Proposal::new(RequestId(100), NOW, Command::Plan(plan)));
    assert!(refusal.unwrap_err().to_string().contains("settings set format 2"));
}

#[test]
fn an_older_node_holds_the_level_down_and_is_named() {
    let mut catalog = at_level_1();
    admit_old_node(&mut catalog).unwrap();
    let Err(Rejection::Refused(why)) = checked(&catalog, &hooked()) else { panic!() };
    assert!(why.contains("n2 runs an older meshnode"), "{why}");
    assert!(apply(&mut catalog, Command::RaiseFormat(2)).is_err());
    assert!(checked(&catalog, &deploy(Vec::new())).is_ok());
}

#[test]
fn a_secret_of_a_halted_rollout_raises_the_level_unless_an_older_node_would_block_its_rotation() {
    let (mut catalog, key) = (at_level_1(), (ContentKind::Secret, String::from("key")));
    let set = |bytes: &[u8]| Command::SetContent {
        kind: key.0,
        name: key.1.clone(),
        bytes: bytes.into(),
    };
    apply(&mut catalog, set(b"old")).unwrap();
    let files = vec![File { target: "key".into(), stored: Some(key.clone()), ..File::default() }];
    let template = Template { command: vec!["a".into()], files, ..Template::default() };
    let spec = ServiceSpec { name: ServiceName::new("app", "web"), template, ..Default::default() };
    apply(&mut catalog, Command::Deploy { services: vec![spec], prune: None }).unwrap();
    let level_after_rotation = |catalog: &Catalog| {
        let proposal = Proposal::new(RequestId(99), NOW, set(b"new"));
        let proposal =
            feature_to_rotate(catalog, &key).into_iter().fold(proposal, Proposal::needing);
        checked(catalog, &proposal).map(|it| it.format)
    };
    assert_eq!(level_after_rotation(&catalog), Ok(1));
    let id = service(&catalog, "web").id;
    apply(&mut catalog, Command::Service(id, ServiceCommand::Pause)).unwrap();
    assert_eq!(level_after_rotation(&catalog), Ok(2));
    admit_old_node(&mut catalog).unwrap();
    assert_eq!(level_after_rotation(&catalog), Ok(1));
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

/// A dead node of version 0.1 with `template` placed on it, and a new one that has its name.
fn with_former_self(template: Template) -> (Catalog, NodeId) {
    let mut catalog = at_level_1();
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
        removal_of(
            &catalog,
            &catalog.nodes[&former],
            RemovalMode::Orderly,
            &BTreeSet::new(),
            has_paths,
        )
        .unwrap()
    };
    let preview = |command| checked(&catalog, &Proposal::new(RequestId(99), NOW, command));
    let after = preview(removal(true).remove(0)).unwrap();
    assert_eq!((after.format, after.nodes.contains_key(&former)), (2, false));
    assert!(
        preview(removal(false).pop().unwrap()).is_err(),
        "a namesake without the data gets nothing"
    );
}

#[test]
fn a_singleton_is_not_handed_to_a_namesake_while_its_lease_may_hold() {
    let (catalog, former) = with_former_self(Template { singleton: true, ..with_data() });
    let removal =
        |mode| removal_of(&catalog, &catalog.nodes[&former], mode, &BTreeSet::new(), true);
    assert!(
        removal(RemovalMode::Orderly).unwrap_err().to_string().contains("lease")
            && removal(RemovalMode::Forced).is_ok()
    );
}
