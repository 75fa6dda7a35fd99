//! What the catalog refuses, and what an agent makes of it.

use crate::common::{NOW, apply, deployed, plan, profile, service};
use mesh_core::{
    agent::{Action, Agent, Observation, Process},
    catalog::{Catalog, Command, NodeCommand, Plan, Proposal, Rejection, ServiceCommand, check},
    codec,
    ids::{MeshId, NodeId, RequestId, ServiceName, TaskId},
    model::{
        AccessRole, Condition, Credential, Exit, Grant, Mount, MountSource, NamedVolume, Profile,
        Resources, ServiceSpec, Template,
    },
};

fn spec(name: &str) -> ServiceSpec {
    let template = Template {
        command: vec!["run".into()],
        reservations: Resources { millicpus: 600, memory: 0 },
        ..Template::default()
    };
    ServiceSpec { name: ServiceName::new("app", name), template, ..ServiceSpec::default() }
}

fn planned(name: &str) -> Catalog {
    let mut catalog = deployed(vec![spec(name)]);
    let plan = plan(&catalog, name).unwrap();
    apply(&mut catalog, Command::Plan(plan)).unwrap();
    catalog
}

#[test]
fn a_plan_from_an_older_epoch_or_version_is_refused() {
    let mut catalog = deployed(vec![spec("web")]);
    let (early, id) = (plan(&catalog, "web").unwrap(), service(&catalog, "web").id);
    apply(&mut catalog, Command::Scale(vec![(id, 2)])).unwrap();
    assert!(matches!(apply(&mut catalog, Command::Plan(early)), Err(Rejection::Outdated(_))));

    let deposed = plan(&catalog, "web").unwrap();
    let restarted = NodeCommand::Register(Profile { generation: 2, ..profile(1) });
    apply(&mut catalog, Command::Node(profile(1).id(), restarted)).unwrap();
    let version = service(&catalog, "web").version;
    assert_eq!(
        apply(&mut catalog, Command::Plan(Box::new(Plan { version, ..*deposed }))),
        Err(Rejection::Deposed)
    );
}

#[test]
fn of_two_plans_for_the_same_room_the_second_is_refused() {
    let mut catalog = deployed(vec![spec("a"), spec("b")]);
    let [first, second] = ["a", "b"].map(|name| plan(&catalog, name).unwrap());
    apply(&mut catalog, Command::Plan(first)).unwrap();
    assert!(
        apply(&mut catalog, Command::Plan(second))
            .unwrap_err()
            .to_string()
            .contains("unreserved CPU")
    );
}

#[test]
fn with_no_report_a_placed_task_is_neither_failed_nor_planned_again() {
    assert_eq!(plan(&planned("web"), "web"), None);
}

#[test]
fn a_rejected_deploy_changes_nothing_and_a_repeated_request_acts_once() {
    let mut catalog = deployed(vec![spec("web")]);
    let before = catalog.clone();
    let needing = |name, other| ServiceSpec {
        needs: vec![(ServiceName::new("app", other), Condition::Started)],
        ..spec(name)
    };
    let cycle =
        Command::Deploy { services: vec![needing("a", "b"), needing("b", "a")], prune: None };
    assert!(apply(&mut catalog, cycle).unwrap_err().to_string().contains("cycle"));
    assert_eq!(catalog, before);

    let command = Command::Service(service(&catalog, "web").id, ServiceCommand::Restart);
    let restart = Proposal::new(RequestId(99), NOW, command);
    assert_eq!(catalog.apply(&restart), catalog.apply(&restart));
    assert_eq!(service(&catalog, "web").revisions.len(), 2);
}

#[test]
fn a_snapshot_restores_the_whole_catalog_and_a_mangled_one_never_panics() {
    let catalog = planned("web");
    let bytes = codec::encode(&catalog);
    assert_eq!(codec::decode::<Catalog>(&bytes).unwrap().reindexed(), catalog);
    let mut random = fastrand::Rng::with_seed(1);
    let refused = (0..5000).filter(|_| {
        let mut mangled = bytes.clone();
        (0..3).for_each(|_| mangled[random.usize(..bytes.len())] = random.u8(..));
        codec::decode::<Catalog>(&mangled).is_err()
    });
    assert!(refused.count() > 0);
    let claims_a_terabyte = [&[codec::FORMAT, 253][..], &(1u64 << 40).to_le_bytes()].concat();
    assert!(codec::decode::<String>(&claims_a_terabyte).is_err());
}

/// An agent whose one task has passed its check and been told to start.
fn agent_on(catalog: &Catalog, node: NodeId) -> (Agent, TaskId) {
    let mut agent = Agent::new(node, 1);
    agent.follow(catalog, NOW);
    let [(task, Action::Check)] = agent.step(NOW)[..] else { panic!("no check") };
    agent.observe(task, Observation::Checked(Ok(Default::default())), NOW);
    assert!(agent.step(NOW).contains(&(task, Action::Start { run: 1, lease: None })));
    (agent, task)
}

#[test]
fn only_a_later_word_from_its_own_mesh_stops_a_task() {
    let (catalog, node) = (planned("web"), profile(1).id());
    let (mut first, task) = agent_on(&catalog, node);
    let running = Process::Running { run: 1, pid: 9 };
    first.observe(task, Observation::Process(running.clone()), NOW);
    let stops_under = |mesh, index| {
        let mut empty = deployed(vec![]);
        (empty.mesh, empty.index) = (mesh, index);
        let mut agent = Agent::new(node, 2);
        agent.adopt(first.runner(task).unwrap().clone(), running.clone(), NOW);
        agent.follow(&empty, NOW);
        agent.step(NOW).contains(&(task, Action::Stop))
    };
    assert!(!stops_under(catalog.mesh, catalog.index - 1));
    assert!(!stops_under(MeshId(2), catalog.index + 1));
    assert!(stops_under(catalog.mesh, catalog.index + 1));
}

#[test]
fn a_restart_in_place_before_the_first_catalog_stops_no_other_task_of_its_slot() {
    let node = profile(1).id();
    let (mut first, task) = agent_on(&planned("web"), node);
    let running = Process::Running { run: 1, pid: 9 };
    first.observe(task, Observation::Process(running.clone()), NOW);
    let old = first.runner(task).unwrap().clone();
    let mut new = old.clone();
    new.assignment.task = TaskId(task.0 ^ 1);
    let exited =
        Process::Exited { run: 1, exit: Exit::Code(1), fenced: false, output: String::new() };
    let mut agent = Agent::new(node, 2);
    agent.adopt(old, exited, NOW);
    agent.adopt(new, running, NOW);
    let later = NOW + std::time::Duration::from_secs(1);
    assert!(agent.step(later).contains(&(task, Action::Check)));
    agent.observe(task, Observation::Checked(Ok(Default::default())), later);
    let actions = [agent.step(later), agent.step(later)].concat();
    assert!(actions.contains(&(task, Action::Start { run: 2, lease: None })));
    assert!(actions.iter().all(|(_, action)| *action != Action::Stop));
}

#[test]
fn restarts_back_off_up_to_a_ceiling() {
    let (mut agent, task) = agent_on(&planned("web"), profile(1).id());
    let (mut now, mut pauses) = (NOW, Vec::new());
    for run in 1..=11 {
        let exited =
            Process::Exited { run, exit: Exit::Code(1), fenced: false, output: String::new() };
        agent.observe(task, Observation::Process(exited), now);
        agent.step(now);
        let restart_at = agent.wake_at().unwrap();
        pauses.push(restart_at.since(std::mem::replace(&mut now, restart_at)).as_millis());
        assert!(agent.step(now).contains(&(task, Action::Check)));
        agent.observe(task, Observation::Checked(Ok(Default::default())), now);
        agent.step(now);
    }
    assert_eq!(pauses, [100, 200, 400, 800, 1600, 3200, 6400, 12_800, 25_600, 30_000, 30_000]);
}

#[test]
fn a_command_in_a_service_takes_a_grant_if_its_volume_was_ever_made_with_a_driver() {
    let mounting = |driver: Option<&str>| {
        let volume =
            NamedVolume { name: "v".into(), driver: driver.map(Into::into), ..Default::default() };
        let source = MountSource::Volume(volume);
        let mut spec = spec("web");
        spec.template.mounts =
            vec![Mount { source, target: "v".into(), read_only: false, shared: false }];
        vec![spec]
    };
    let mut catalog = deployed(mounting(Some("local-persist")));
    apply(&mut catalog, Command::Deploy { services: mounting(None), prune: None }).unwrap();
    let entry = |grants: &[Grant]| {
        let credential = Credential {
            name: "ci".into(),
            role: AccessRole::Deploy,
            projects: Default::default(),
            grants: grants.iter().copied().collect(),
            proof_key: [0; 32],
            created_at: NOW,
            expires_at: None,
        };
        let web = service(&catalog, "web");
        check::check_entry(&catalog, &credential, web, web.target())
    };
    let refusal = entry(&[Grant::Processes]).unwrap_err().to_string();
    assert!(refusal.contains("was made with a driver"), "{refusal}");
    entry(&[Grant::Processes, Grant::HostMounts]).unwrap();
}
