//! No plan places a slot away from its data, whichever way that data's node went.

use std::collections::{BTreeMap, BTreeSet};

use crate::common::*;
use mesh_core::{
    catalog::{
        Catalog, Changes, Command, DataCommand, MoveCommand, NodeCommand, Plan, Proposal,
        VolumeCopy, state,
        view::{self, node_removal::RemovalMode},
    },
    codec::{self, Since},
    ids::{Digest, NodeId, RequestId, ServiceName},
    model::{
        Ending, Mount, MountSource, NamedVolume, Profile, Role, Runtime, Scale, Service,
        ServiceSpec, Task, TaskState, Template,
    },
    report::{Report, Reports, TaskReport},
};
use mesh_planner::Input;

pub fn spec(template: Template) -> ServiceSpec {
    let template = Template { command: vec!["a".into()], ..template };
    ServiceSpec { name: ServiceName::new("app", "db"), template, ..ServiceSpec::default() }
}

pub fn with_volumes(names: &[&str]) -> Template {
    let mount = |name: &&str| Mount {
        source: MountSource::Volume(NamedVolume { name: (*name).into(), ..NamedVolume::default() }),
        target: (*name).into(),
        read_only: false,
        shared: false,
    };
    Template { mounts: names.iter().map(mount).collect(), ..Template::default() }
}

fn container() -> Template {
    Template { runtime: Runtime::Container(Box::default()), ..Template::default() }
}

fn deploy(catalog: &mut Catalog, spec: ServiceSpec) {
    apply(catalog, Command::Deploy { services: vec![spec], prune: None }).unwrap();
}

pub fn three_nodes(format: u8, spec: ServiceSpec) -> Catalog {
    let mut catalog = deployed(Vec::new());
    catalog.format = format;
    for profile in [profile(2), profile(3)] {
        let id = profile.id();
        let admit = NodeCommand::Admit { profile, token: Digest::of(b"token") };
        apply(&mut catalog, Command::Node(id, admit)).unwrap();
    }
    for number in 1..=3 {
        apply(&mut catalog, Command::Node(profile(number).id(), NodeCommand::Engine(true)))
            .unwrap();
    }
    deploy(&mut catalog, spec);
    settle(&mut catalog, &[]);
    catalog
}

/// Plans until nothing changes, with each placed task reporting `image_volumes`.
pub fn settle(catalog: &mut Catalog, image_volumes: &[&str]) {
    for _ in 0..20 {
        let (db, mut reports) = (service(catalog, "db"), Reports::default());
        let paths = BTreeSet::from_iter(image_volumes.iter().map(|it| it.to_string()));
        let report = TaskReport {
            state: TaskState::Running,
            image_volumes: Since(Some(paths).filter(|it| !it.is_empty())),
            progress: None,
            ..TaskReport::unknown("")
        };
        for node in catalog.nodes.keys() {
            let there = db.tasks.values().filter(|it| it.node == Some(*node));
            let tasks = there.map(|it| (it.id, report.clone())).collect();
            reports.receive(
                *node,
                Report { service: db.id, stamp: catalog.index, sequence: (1, 1), tasks },
            );
        }
        let (decisions, results) = (&BTreeMap::new(), &BTreeMap::new());
        let input = Input { catalog, service: db, reports: &reports, decisions, results, now: NOW };
        let Some(plan) = mesh_planner::plan(&input).plan else { return };
        // As the leader does, which refuses a plan that the mesh's format cannot hold.
        let proposal = Proposal::new(RequestId(catalog.index), NOW, Command::Plan(plan.into()));
        *catalog = checked(catalog, &proposal).unwrap();
    }
    panic!("the plans do not end");
}

pub fn node_of_db(catalog: &Catalog) -> Option<NodeId> {
    service(catalog, "db").tasks.values().find(|it| it.is(Role::Primary))?.node
}

fn remove(catalog: &mut Catalog, node: NodeId, mode: RemovalMode) {
    let commands = view::node_removal::removal_of(
        catalog,
        &catalog.nodes[&node],
        mode,
        &BTreeSet::new(),
        false,
    )
    .unwrap();
    for command in commands.into_iter().chain([Command::Node(node, NodeCommand::Forget)]) {
        apply(catalog, command).unwrap();
    }
    settle(catalog, &[]);
}

#[test]
fn a_slot_waits_until_each_of_its_volumes_has_been_given_another_home() {
    let mut catalog = three_nodes(codec::FORMAT, spec(with_volumes(&["a", "b"])));
    let home = node_of_db(&catalog).unwrap();
    remove(&mut catalog, home, RemovalMode::Forced);
    let node = *catalog.nodes.keys().next().unwrap();
    for name in ["a", "b"] {
        assert_eq!(node_of_db(&catalog), None, "before {name}");
        let advice = view::data::data_advice(&catalog, service(&catalog, "db")).join("\n");
        assert!(advice.contains(&format!("volume import {name}")), "{advice}");
        let copy = VolumeCopy { name: name.into(), in_engine: false, node };
        apply(&mut catalog, Command::Data(DataCommand::UseCopy { copy, replacing: Some(home) }))
            .unwrap();
        settle(&mut catalog, &[]);
    }
    assert_eq!(node_of_db(&catalog), Some(node));
    assert!(catalog.former_nodes.is_empty() && catalog.volumes.0["a"].nodes().eq([node]));
}

#[test]
fn a_slot_that_is_scaled_away_and_back_still_waits_for_a_removed_nodes_data() {
    let mut catalog = three_nodes(codec::FORMAT, spec(with_volumes(&["a"])));
    let (home, id) = (node_of_db(&catalog).unwrap(), service(&catalog, "db").id);
    remove(&mut catalog, home, RemovalMode::Forced);
    for count in [0, 1] {
        apply(&mut catalog, Command::Scale(vec![(id, count)])).unwrap();
        settle(&mut catalog, &[]);
        assert_eq!(node_of_db(&catalog), None);
    }
    apply(&mut catalog, Command::Data(DataCommand::Discard(home))).unwrap();
    settle(&mut catalog, &[]);
    assert!(node_of_db(&catalog).is_some());
}

#[test]
fn a_global_service_does_not_wait_for_the_data_of_a_removed_node() {
    let global = ServiceSpec { scale: Some(Scale::Global), ..spec(with_volumes(&["a"])) };
    let mut catalog = three_nodes(codec::FORMAT, global);
    remove(&mut catalog, profile(2).id(), RemovalMode::Forced);
    assert!(catalog.former_nodes.is_empty() && service(&catalog, "db").tasks.len() == 2);
}

#[test]
fn an_images_volume_holds_its_slot_through_a_drain_at_every_level() {
    for format in 1..=codec::FORMAT {
        let mut catalog = three_nodes(format, spec(container()));
        settle(&mut catalog, &["/data"]);
        let home = node_of_db(&catalog).unwrap();
        apply(&mut catalog, Command::Node(home, NodeCommand::Drain(true))).unwrap();
        settle(&mut catalog, &["/data"]);
        assert!(
            service(&catalog, "db").tasks.values().all(|it| it.node == Some(home)),
            "level {format}"
        );
        assert_eq!(catalog.format, format);
    }
}

#[test]
fn a_new_revision_has_its_images_volumes_before_any_task_reports_them_and_a_deploy_cannot_name_any()
{
    let mut catalog = three_nodes(codec::FORMAT, spec(container()));
    settle(&mut catalog, &["/data", "/cache"]);
    let mut next = spec(Template { user: Some("1".into()), ..container() });
    next.settings.disposable.insert("/cache".into());
    next.template.image_volumes = service(&catalog, "db").target().image_volumes.clone();
    next.template
        .image_volumes
        .by_path
        .values_mut()
        .for_each(|it| it.volume.name = "theirs".into());
    deploy(&mut catalog, next);
    let db = service(&catalog, "db");
    let expected = NamedVolume::of_image(db.id, &db.name, "/data");
    assert_eq!(
        (db.rollout.target, Vec::from_iter(db.target().local_volumes())),
        (2, vec![&expected])
    );
}

#[test]
fn a_revision_has_the_volumes_of_an_earlier_image_though_the_one_between_had_none() {
    let mut catalog = three_nodes(codec::FORMAT, spec(container()));
    settle(&mut catalog, &["/data"]);
    deploy(&mut catalog, spec(Template { user: Some("2".into()), ..container() }));
    let Service { id, supervisor, version, .. } = service(&catalog, "db");
    let changes =
        Changes { image_volumes: Since([(2, BTreeSet::new())].into()), ..Changes::default() };
    let confirmation = Plan { service: *id, epoch: supervisor.epoch, version: *version, changes };
    apply(&mut catalog, Command::Plan(confirmation.into())).unwrap();
    deploy(&mut catalog, spec(Template { user: Some("3".into()), ..container() }));
    let has_data = [1, 2, 3].map(|it| service(&catalog, "db").template(it).has_local_state());
    assert_eq!(has_data, [true, false, true]);
}

#[test]
fn an_images_volume_that_is_no_longer_disposable_is_at_home_where_its_task_runs() {
    let mut catalog = three_nodes(codec::FORMAT, spec(container()));
    settle(&mut catalog, &["/data"]);
    let (first, mut disposable) = (node_of_db(&catalog).unwrap(), spec(container()));
    disposable.settings.disposable.insert("/data".into());
    deploy(&mut catalog, disposable);
    apply(&mut catalog, Command::Node(first, NodeCommand::Drain(true))).unwrap();
    settle(&mut catalog, &["/data"]);
    deploy(&mut catalog, spec(container()));
    let volume = catalog.volumes.0.values().next().unwrap();
    assert_eq!((volume.home, &volume.copies), (node_of_db(&catalog), &[first].into()));
}

#[test]
fn a_task_that_has_ended_does_not_take_a_moved_volume_back() {
    let job = Template {
        mounts: with_volumes(&["a"])
            .mounts
            .into_iter()
            .map(|it| Mount { target: "/a".into(), ..it })
            .collect(),
        ..container()
    };
    let mut catalog = three_nodes(codec::FORMAT, spec(job));
    let Service { id, supervisor, version, tasks, .. } = service(&catalog, "db");
    let end = Some(Ending::of(TaskState::Completed));
    let tasks =
        tasks.iter().map(|(id, it)| (*id, Some(Task { end: end.clone(), ..it.clone() }))).collect();
    let ending = Plan {
        service: *id,
        epoch: supervisor.epoch,
        version: *version,
        changes: Changes { tasks, ..Changes::default() },
    };
    apply(&mut catalog, Command::Plan(ending.into())).unwrap();
    let home = node_of_db(&catalog);
    let to = *catalog.nodes.keys().find(|it| Some(**it) != home).unwrap();
    let begun =
        apply(&mut catalog, Command::Move(MoveCommand::Begin { name: "a".into(), to, bytes: 0 }))
            .unwrap()
            .index;
    for step in [MoveCommand::Switch(begun), MoveCommand::Finish(begun)] {
        apply(&mut catalog, Command::Move(step)).unwrap();
    }
    settle(&mut catalog, &["/data"]);
    assert_eq!(
        (service(&catalog, "db").homes[&1], &catalog.volumes.0["a"].holders),
        (to, &[to].into())
    );
}

#[test]
fn discarding_a_removed_nodes_data_again_does_not_hit_the_node_that_has_its_name_now() {
    let mut catalog = three_nodes(codec::FORMAT, spec(with_volumes(&["a"])));
    let home = node_of_db(&catalog).unwrap();
    let name = catalog.node_name(home);
    remove(&mut catalog, home, RemovalMode::Forced);
    let profile = Profile { name: name.clone(), ..profile(4) };
    let id = profile.id();
    apply(
        &mut catalog,
        Command::Node(id, NodeCommand::Admit { profile, token: Digest::of(b"token") }),
    )
    .unwrap();
    assert_eq!(view::node_removal::find_former_node(&catalog, &name), Some(home));
    apply(&mut catalog, Command::Data(DataCommand::Discard(home))).unwrap();
    assert!(view::node_removal::refuse_reused_name(&catalog, &name, &catalog.nodes[&id]).is_err());
    assert!(
        view::node_removal::refuse_reused_name(&catalog, &id.to_string(), &catalog.nodes[&id])
            .is_ok()
    );
}

#[test]
fn a_slots_own_volume_counts_as_used_while_the_slot_waits_for_it() {
    let mut catalog = three_nodes(codec::FORMAT, spec(with_volumes(&["a{{.Task.Slot}}"])));
    let home = node_of_db(&catalog).unwrap();
    remove(&mut catalog, home, RemovalMode::Forced);
    assert!(
        state::unused_volume(&catalog, "a1").unwrap_err().to_string().contains("used by app/db")
    );
}
