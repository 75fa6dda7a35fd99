//! Plans and the catalog stay within their bounds in bytes, and answers outlast what does not touch
//! them.

use std::collections::BTreeMap;

use crate::common::*;
use mesh_core::{
    catalog::{
        Catalog, Command, Proposal, ServiceCommand,
        check::{self, MAX_PROPOSAL_BYTES},
    },
    codec,
    ids::{RequestId, ServiceName},
    model::{
        ContentKind, Failure, File, MAX_REPLICAS, Scale, ServiceSpec, TaskState, Template, Text,
    },
    policy::{Cause, Topic},
    report::{Report, Reports, TaskReport},
};
use mesh_planner::{Input, Premise};

fn spec(name: &str, replicas: u32, command: String) -> ServiceSpec {
    let template = Template { command: vec![command], ..Template::default() };
    let (name, scale) = (ServiceName::new("app", name), Some(Scale::Replicas(replicas)));
    ServiceSpec { name, scale, template, ..ServiceSpec::default() }
}

#[test]
fn the_failure_of_every_task_of_the_largest_service_is_recorded_in_plans_that_fit() {
    let mut catalog = deployed(vec![spec("web", MAX_REPLICAS, "a".into())]);
    let first = plan(&catalog, "web").unwrap();
    apply(&mut catalog, Command::Plan(first)).unwrap();
    let failure =
        Failure { output: "x".repeat(3000), ..Failure::new(Cause::Exited, "y".repeat(1000)) };
    let failed = TaskReport {
        state: TaskState::Failed,
        failures: 1,
        last_failure: Some(failure),
        ..TaskReport::unknown("")
    };
    let (web, mut reports) = (service(&catalog, "web"), Reports::default());
    let tasks = web.tasks.keys().map(|task| (*task, failed.clone())).collect();
    reports.receive(
        profile(1).id(),
        Report { service: web.id, stamp: catalog.index, sequence: (1, 1), tasks },
    );

    let settle = |catalog: &mut _| loop {
        let (decisions, results) = (&BTreeMap::new(), &BTreeMap::new());
        let input = Input {
            catalog,
            service: service(catalog, "web"),
            reports: &reports,
            decisions,
            results,
            now: NOW,
        };
        let Some(plan) = mesh_planner::plan(&input).plan else { return };
        assert!(codec::size_of(&plan) < MAX_PROPOSAL_BYTES);
        apply(catalog, Command::Plan(plan.into())).unwrap();
    };
    settle(&mut catalog);
    assert!(service(&catalog, "web").tasks.values().all(|task| task.end.is_some()));
    assert!(codec::size_of(&catalog) < 3 << 20);
    let id = service(&catalog, "web").id;
    apply(&mut catalog, Command::Scale(vec![(id, 0)])).unwrap();
    settle(&mut catalog);
    assert!(service(&catalog, "web").tasks.is_empty());
}

#[test]
fn a_full_catalog_takes_no_more_large_data_and_still_takes_a_small_change() {
    let mut catalog =
        deployed(vec![spec("large", 0, "x".repeat(3 << 20)), spec("small", 1, "x".into())]);
    let [large, small] = ["large", "small"]
        .map(|it| Command::Service(service(&catalog, it).id, ServiceCommand::Restart));
    (0..42).for_each(|_| _ = apply(&mut catalog, large.clone()).unwrap());
    let check = |command| {
        check::check(&catalog, &Proposal::new(RequestId(0), NOW, command))?.check_growth(&catalog)
    };
    assert!(check(large).unwrap_err().to_string().contains("x-mesh.cleanup"));
    assert_eq!(check(small), Ok(()));
}

#[test]
fn a_text_in_an_event_is_clipped_even_if_its_sender_did_not_clip_it() {
    let long = "€".repeat(10_000);
    let text: Text = codec::decode(&codec::encode(&long)).unwrap();
    assert_eq!(text, Text::from(&long));
    // A replica that reads it from a snapshot must get the same text.
    assert_eq!(codec::decode::<Text>(&codec::encode(&text)).unwrap(), text);
}

#[test]
fn scaling_outdates_an_answer_on_the_pace_and_not_one_on_a_task() {
    let mut catalog = deployed(vec![spec("web", 1, "a".into())]);
    let first = plan(&catalog, "web").unwrap();
    apply(&mut catalog, Command::Plan(first)).unwrap();
    let (before, web) = (catalog.clone(), service(&catalog, "web").clone());
    apply(&mut catalog, Command::Scale(vec![(web.id, 2)])).unwrap();
    let holds = |topic| {
        Premise::of(topic, &before, &web) == Premise::of(topic, &catalog, service(&catalog, "web"))
    };
    assert!(holds(Topic::Loss(*web.tasks.keys().next().unwrap())));
    assert!(!holds(Topic::Pace { rolling_back: false, failed: 0 }));
}

#[test]
fn revisions_share_their_secrets_in_memory_also_after_a_snapshot() {
    let (kind, name) = (ContentKind::Secret, String::from("key"));
    let mut catalog = deployed(Vec::new());
    let set = Command::SetContent { kind, name: name.clone(), bytes: b"stored".into() };
    apply(&mut catalog, set).unwrap();
    for version in 0..3 {
        let mut web = spec("web", 1, version.to_string());
        web.template.files = vec![
            File { target: "a".into(), stored: Some((kind, name.clone())), ..File::default() },
            File { target: "b".into(), content: b"inline".to_vec().into(), ..File::default() },
        ];
        apply(&mut catalog, Command::Deploy { services: vec![web], prune: None }).unwrap();
    }
    let restored: Catalog = codec::decode(&codec::encode(&catalog)).unwrap();
    for catalog in [catalog, restored] {
        let revisions = catalog.services.values().flat_map(|it| it.revisions.values());
        let files = Vec::from_iter(revisions.flat_map(|it| &it.template.files));
        let copies = BTreeMap::from_iter(files.iter().map(|it| (it.content.as_ptr(), &it.content)));
        assert_eq!((files.len(), copies.len()), (6, 2), "{copies:?}");
    }
}
