//! When a backup is due, which one a restore takes, and where a rebuilt mesh puts it.

use std::{collections::BTreeSet, time::Duration};

use mesh_core::{
    catalog::{
        BackupCommand, BackupKey, BackupTarget, Catalog, Command, MoveCommand, NodeCommand,
        Proposal,
        view::backups::{self, LostPlan, RestorePlanner, Source, Timetable},
    },
    codec,
    ids::{Digest, MeshId, NodeId, RequestId},
    model::{
        Backup, BackupPolicy, BackupSubject, DEFAULT_BACKUP_SCHEDULE, FileCount, Mount,
        MountSource, Profile, Scale, ServiceSpec,
    },
    policy::Reschedule,
    time::Timestamp,
};

use crate::{
    common::*,
    data::{node_of_db, settle, spec, three_nodes, with_volumes},
};

fn hour(count: u64) -> Timestamp {
    Timestamp(count * 3_600_000)
}

fn target() -> BackupTarget {
    let (url, password, schedule) = ("/repo".into(), "p".into(), DEFAULT_BACKUP_SCHEDULE.into());
    BackupTarget { url, password, environment: Default::default(), schedule }
}

fn with_target(spec: ServiceSpec) -> Catalog {
    let mut catalog = three_nodes(codec::FORMAT, spec);
    let set = BackupCommand::SetTarget { target: target(), repository: "r".into() };
    apply(&mut catalog, Command::Backup(set)).unwrap();
    let track = backups::tracking(&catalog, &backups::sources(&catalog)).unwrap();
    apply(&mut catalog, Command::Backup(track)).unwrap();
    catalog
}

fn backup_of(catalog: &Catalog, source: &Source, at: Timestamp) -> Backup {
    let (name, node) = (source.name.clone(), catalog.node_name(source.node).to_string());
    Backup {
        id: format!("{name}-{node}-{}", at.0),
        mesh: catalog.mesh,
        at,
        node,
        series: catalog.backups.records[&source.key()].series,
        size: FileCount::default(),
        subject: BackupSubject::Volume { name, in_engine: false, is_per_node: source.is_per_node },
    }
}

fn back_up_all(catalog: &Catalog, at: Timestamp) -> Vec<Backup> {
    backups::sources(catalog).iter().map(|it| backup_of(catalog, it, at)).collect()
}

/// A mesh of new hosts with these names, rebuilt from a repository that has `all`.
fn rebuilt(old: &Catalog, all: &[Backup], names: &[&str]) -> (Catalog, Vec<NodeId>) {
    let host = |(name, number): (&&str, u8)| Profile { name: (*name).into(), ..profile(number) };
    let hosts = Vec::from_iter(names.iter().zip(11..).map(host));
    let awaited = backups::awaited_after_rebuild(old, all);
    let mut catalog = old.recovered(MeshId(2), hosts[0].clone(), NOW).rebuilt(target(), awaited);
    for profile in &hosts[1..] {
        let admit = NodeCommand::Admit { profile: profile.clone(), token: Digest::of(b"token") };
        apply(&mut catalog, Command::Node(profile.id(), admit)).unwrap();
    }
    settle(&mut catalog, &[]);
    (catalog, hosts.iter().map(Profile::id).collect())
}

fn plan_for_lost(catalog: &Catalog, all: &[Backup]) -> LostPlan {
    let own = backups::own_backups(catalog, all.to_vec(), hour(1000));
    RestorePlanner::new(catalog, &own, None, NOW).unwrap().lost()
}

/// Runs all of the plan's restores at once. Returns each backup's id, with the node that got it.
fn carry_out(catalog: &mut Catalog, plan: LostPlan) -> BTreeSet<(String, NodeId)> {
    apply(catalog, Command::Backup(BackupCommand::StopAwaiting(plan.abandoned))).unwrap();
    plan.commands.into_iter().for_each(|it| drop(apply(catalog, Command::Move(it)).unwrap()));
    let mut restored = BTreeSet::new();
    for it in Vec::from_iter(catalog.moves.iter().cloned()) {
        apply(catalog, Command::Move(MoveCommand::Switch(it.id))).unwrap();
        let finish = MoveCommand::FinishRestore { id: it.id, kept: BTreeSet::new() };
        apply(catalog, Command::Move(finish)).unwrap();
        let items = it.restore.iter().flat_map(|it| &it.items);
        restored.extend(items.map(|item| (item.backup.id.clone(), it.to)));
    }
    settle(catalog, &[]);
    restored
}

/// Those of the running nodes that have a task.
fn busy_nodes(catalog: &Catalog) -> BTreeSet<NodeId> {
    let nodes = service(catalog, "db").tasks.values().filter_map(|it| it.node);
    nodes.filter(|it| !catalog.is_out_of_reach(*it)).collect()
}

fn with_host_path(mut spec: ServiceSpec, path: &str, target: &str) -> ServiceSpec {
    let source = MountSource::Bind { path: path.into(), propagation: None, relabel: None };
    let mount = Mount { source, target: target.into(), read_only: false, shared: false };
    spec.template.mounts.push(mount);
    spec.settings.backups.insert(path.into(), BackupPolicy::default());
    spec
}

#[test]
fn each_node_of_a_global_service_gets_the_data_of_its_name_and_waits_until_then() {
    let old = with_target(ServiceSpec { scale: Some(Scale::Global), ..spec(with_volumes(&["a"])) });
    let all = back_up_all(&old, Timestamp(5));
    let (mut catalog, new) = rebuilt(&old, &all, &["n2", "n1"]);
    assert_eq!(busy_nodes(&catalog), [].into());

    let plan = plan_for_lost(&catalog, &all);
    assert!(matches!(&plan.warnings[..], [it] if it.contains("a of n3 is not restored")));
    let expected = [("a-n2-5".into(), new[0]), ("a-n1-5".into(), new[1])];
    assert_eq!(carry_out(&mut catalog, plan), expected.into());
    assert_eq!(busy_nodes(&catalog), new.into_iter().collect());
    assert!(catalog.backups.awaited.is_empty());
}

#[test]
fn a_task_follows_its_restored_host_path_even_if_it_may_leave_its_data() {
    let mut spec = with_host_path(spec(with_volumes(&[])), "/srv/files", "files");
    spec.settings.reschedule = Reschedule::Always;
    let old = with_target(spec);
    let all = back_up_all(&old, Timestamp(5));
    for chosen in ["x", "y", "z"] {
        let (mut catalog, _) = rebuilt(&old, &all, &["x", "y", "z"]);
        assert_eq!(busy_nodes(&catalog), [].into());
        let plan = RestorePlanner::new(&catalog, &all, Some(chosen), NOW).unwrap().lost();
        carry_out(&mut catalog, plan);
        assert_eq!(catalog.node_name(node_of_db(&catalog).unwrap()), chosen);
        assert!(catalog.backups.awaited.is_empty());
    }
}

#[test]
fn a_lost_volume_is_not_filled_from_an_earlier_one_of_its_name() {
    let old = with_target(spec(with_volumes(&["a"])));
    let mut all = back_up_all(&old, Timestamp(5));
    all[0].series += 1;
    let plan = plan_for_lost(&rebuilt(&old, &all, &["x"]).0, &all);
    assert_eq!(plan.commands, []);
    assert!(matches!(&plan.problems[..], [it] if it.contains("earlier volume")));
}

#[test]
fn volumes_of_one_task_go_back_to_the_last_instant_that_all_have() {
    let old = with_target(spec(with_volumes(&["a", "b"])));
    let mut all = back_up_all(&old, hour(3));
    all.extend(back_up_all(&old, hour(27)).pop());
    let (mut catalog, new) = rebuilt(&old, &all, &["x", "y"]);
    let plan = plan_for_lost(&catalog, &all);
    assert!(matches!(&plan.warnings[..], [it] if it.contains("go back to")));
    let restored = carry_out(&mut catalog, plan);
    let node = node_of_db(&catalog).filter(|it| new.contains(it)).unwrap();
    assert_eq!(restored, all[..2].iter().map(|it| (it.id.clone(), node)).collect());
}

#[test]
fn two_host_paths_whose_backups_would_have_one_name_are_refused() {
    let catalog = with_target(spec(with_volumes(&["a"])));
    let one = with_host_path(spec(with_volumes(&[])), "/srv/one", "a/b");
    let deploy = |spec| {
        let command = Command::Deploy { services: vec![spec], prune: None };
        checked(&catalog, &Proposal::new(RequestId(99), NOW, command)).map(drop)
    };
    deploy(with_host_path(one.clone(), "/srv/two", "a/c")).unwrap();
    let refusal = deploy(with_host_path(one, "/srv/two", "a-b")).unwrap_err().to_string();
    assert!(refusal.contains("are named app_db_a-b"), "{refusal}");
}

#[test]
fn a_missed_backup_is_due_at_once_and_a_failed_one_is_tried_again_ever_more_slowly() {
    let mut catalog = with_target(spec(with_volumes(&["a"])));
    let (source, key) = (backups::sources(&catalog).remove(0), BackupKey::Volume("a".into()));
    let next = |catalog: &Catalog, now| Timetable::of(catalog, &source)?.next_backup(now);
    let succeed = |catalog: &mut Catalog, at| {
        let (key, backup) = (key.clone(), backup_of(catalog, &source, at));
        let command = BackupCommand::Succeeded { key, backup, frozen_millis: 0 };
        apply(catalog, Command::Backup(command)).unwrap();
    };
    assert_eq!(next(&catalog, NOW), Some(hour(3)));
    for minutes in [5, 10, 20] {
        let failed = BackupCommand::Failed { key: key.clone(), error: "no room".into() };
        apply(&mut catalog, Command::Backup(failed)).unwrap();
        assert_eq!(next(&catalog, NOW), Some(NOW + Duration::from_secs(60 * minutes)));
    }

    succeed(&mut catalog, hour(3));
    assert_eq!(next(&catalog, hour(100)), Some(hour(27)));
    let timetable = Timetable::of(&catalog, &source).unwrap();
    assert_eq!([51, 52].map(|it| timetable.problems(hour(it)).len()), [0, 1]);

    // A clock that was years ahead must not put off every later backup.
    succeed(&mut catalog, hour(50_000));
    assert_eq!(next(&catalog, hour(100)), Some(hour(100)));
}

#[test]
fn a_repository_with_several_meshes_needs_a_choice_even_if_one_was_rebuilt_from_the_other() {
    let of_catalog = |mesh: u64, at, ancestors: &[u64]| Backup {
        id: String::new(),
        mesh: MeshId(mesh << 60),
        at: hour(at),
        node: "n1".into(),
        series: 0,
        size: FileCount::default(),
        subject: BackupSubject::Catalog {
            ancestors: ancestors.iter().map(|it| MeshId(it << 60)).collect(),
        },
    };
    let all = [of_catalog(1, 3, &[]), of_catalog(1, 27, &[]), of_catalog(2, 30, &[1])];
    assert_eq!(backups::catalog_to_restore(&all[..2], None).unwrap(), &all[1]);
    assert_eq!(backups::catalog_to_restore(&all, Some("1")).unwrap(), &all[1]);
    for wanted in [None, Some("f")] {
        let refusal = backups::catalog_to_restore(&all, wanted).unwrap_err().to_string();
        assert_eq!(refusal.lines().count(), 3, "{refusal}");
    }
}
