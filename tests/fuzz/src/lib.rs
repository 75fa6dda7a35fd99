//! Each reader, with what is then done with what it has accepted. None may panic.

use std::{collections::BTreeMap, fs, time::Duration};

use mesh_core::{
    catalog::{Catalog, Command, Proposal, check},
    codec,
    ids::{MeshId, RequestId, ServiceName},
    ingress,
    model::{Profile, Resources, Template},
    policy::{Answer, Hook},
    report::Reports,
    routes::Routes,
    time::Timestamp,
};
use mesh_planner::Input;
use mesh_wire::{gateway, gossip, keeper, peer};
use serde::{Serialize, de::DeserializeOwned};

pub type Reader = fn(&[u8]);

const NOW: Timestamp = Timestamp(1_767_225_600_000);

/// # Panics
/// If there is none of that name.
pub fn reader(name: &str) -> Reader {
    match name {
        "compose" => compose,
        "codec" => encoded,
        "labels" => labels,
        "answers" => answer,
        _ => panic!("the readers are compose, codec, labels and answers"),
    }
}

fn compose(input: &[u8]) {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("compose.yaml");
    fs::write(&file, input).unwrap();
    let options = mesh_compose::Options { project: Some("app".into()), ..Default::default() };
    let Ok(resolved) = mesh_compose::resolve(&[file], &options) else { return };
    resolved.json();
    let Ok(project) = resolved.read() else { return };
    let mut catalog = Catalog::found(MeshId(1), "token", profile(), NOW);
    let deploy = Command::Deploy { services: project.services, prune: None };
    apply(&mut catalog, deploy);
    for service in catalog.services.clone().values().filter(|it| it.slots.len() < 100) {
        let (reports, decisions, results) =
            (&Reports::default(), &BTreeMap::new(), &BTreeMap::new());
        let outcome = mesh_planner::plan(&Input {
            catalog: &catalog,
            service,
            reports,
            decisions,
            results,
            now: NOW,
        });
        outcome.plan.into_iter().for_each(|plan| apply(&mut catalog, Command::Plan(plan.into())));
    }
    Routes::new(&catalog, profile().id(), &BTreeMap::new(), &Default::default());
    assert!(codec::decode::<Catalog>(&codec::encode(&catalog)).is_ok());
}

fn apply(catalog: &mut Catalog, command: Command) {
    let proposal = Proposal::new(RequestId(catalog.index), NOW, command);
    if let Ok(checked) = check::check(catalog, &proposal) {
        *catalog = checked.after;
    }
}

fn profile() -> Profile {
    Profile {
        key: vec![1],
        name: "n1".into(),
        address: ([192, 0, 2, 1], 7421).into(),
        generation: 1,
        version: "fuzz".into(),
        max_format: codec::FORMAT,
        os: "linux".into(),
        arch: "x86_64".into(),
        has_engine: true,
        underlay: None,
        capacity: Resources { millicpus: 1000, memory: 1 << 30 },
        labels: BTreeMap::new(),
        failure_timeout: Duration::from_secs(5),
    }
}

fn encoded(input: &[u8]) {
    fn reads_back<T: Serialize + DeserializeOwned>(input: &[u8]) {
        let Ok(bytes) = codec::decode::<T>(input).map(|it| codec::encode(&it)) else { return };
        assert_eq!(codec::encode(&codec::decode::<T>(&bytes).unwrap()), bytes);
    }
    reads_back::<peer::Envelope>(input);
    reads_back::<peer::Roster>(input);
    reads_back::<gossip::Identity>(input);
    reads_back::<keeper::DesiredState>(input);
    reads_back::<keeper::KeeperMessage>(input);
    reads_back::<gateway::Request>(input);
    reads_back::<mesh_core::agent::Runner>(input);
    reads_back::<mesh_core::status::ServiceStatus>(input);
    reads_back::<Proposal>(input);
    reads_back::<Catalog>(input);
}

/// A `KEY=VALUE` on each line.
fn labels(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let pairs = text.lines().filter_map(|line| line.split_once('='));
    let labels = pairs.map(|(key, value)| (key.into(), value.into())).collect();
    let (name, template) = (&ServiceName::new("app", "web"), &Template::default());
    ingress::traefik_ports(&labels).into_iter().for_each(drop);
    for rule in ingress::read(&[ingress::Source { name, template, labels: Some(&labels) }])
        .iter()
        .flat_map(|it| &it.rules)
    {
        rule.path.matches(rule.path.text());
    }
}

fn answer(input: &[u8]) {
    let Ok(json) = serde_json::from_slice::<serde_json::Value>(input) else { return };
    for &hook in Hook::ALL {
        let Ok(answer) = Answer::read(hook, json.clone()) else { continue };
        assert!(hook.actions().contains(&answer.action) && answer.agrees_with(&answer));
        assert!(answer.delay() <= Duration::from_secs(86_400));
        assert_eq!(codec::decode::<Answer>(&codec::encode(&answer)).unwrap(), answer);
    }
}

#[test]
fn no_reader_panics_on_its_seeds() {
    for name in ["compose", "labels", "answers"] {
        let seeds = Vec::from_iter(
            fs::read_dir(format!("{}/seeds/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap(),
        );
        assert!(!seeds.is_empty());
        seeds.into_iter().for_each(|seed| reader(name)(&fs::read(seed.unwrap().path()).unwrap()));
    }
}
