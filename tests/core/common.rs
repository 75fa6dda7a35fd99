//! What the tests of the core share.

use std::{collections::BTreeMap, time::Duration};

use mesh_core::{
    catalog::{Catalog, Command, Plan, Proposal, Rejection, Verdict, check},
    codec,
    ids::{MeshId, RequestId},
    model::{Profile, Resources, Service, ServiceSpec},
    report::Reports,
    time::Timestamp,
};
use mesh_planner::Input;

pub const NOW: Timestamp = Timestamp(1000);

pub fn profile(number: u8) -> Profile {
    Profile {
        key: vec![number],
        name: format!("n{number}"),
        address: ([127, 0, 0, number], 1).into(),
        generation: 1,
        version: "test".into(),
        max_format: codec::FORMAT,
        os: "linux".into(),
        arch: "x86_64".into(),
        has_engine: false,
        underlay: None,
        capacity: Resources { millicpus: 1000, memory: 1000 },
        labels: BTreeMap::new(),
        failure_timeout: Duration::from_secs(5),
    }
}

pub fn apply(catalog: &mut Catalog, command: Command) -> Verdict {
    catalog.apply(&Proposal::new(RequestId(catalog.index), NOW, command))
}

/// The catalog as `proposal` leaves it, if the leader's check accepts that.
pub fn checked(catalog: &Catalog, proposal: &Proposal) -> Result<Catalog, Rejection> {
    check::check(catalog, proposal).map(|it| it.after)
}

pub fn deployed(services: Vec<ServiceSpec>) -> Catalog {
    let mut catalog = Catalog::found(MeshId(1), "token", profile(1), NOW);
    apply(&mut catalog, Command::Deploy { services, prune: None }).unwrap();
    catalog
}

pub fn service<'a>(catalog: &'a Catalog, name: &str) -> &'a Service {
    catalog.find_service(name).unwrap()
}

pub fn plan(catalog: &Catalog, name: &str) -> Option<Box<Plan>> {
    let (service, reports) = (service(catalog, name), &Reports::default());
    let input = Input {
        catalog,
        service,
        reports,
        decisions: &BTreeMap::new(),
        results: &BTreeMap::new(),
        now: NOW,
    };
    mesh_planner::plan(&input).plan.map(Box::new)
}
