//! An agent, given catalogs and times.

use std::time::Duration;

use crate::common::{NOW, apply, deployed, plan, profile, service};
use mesh_core::{
    agent::Agent,
    catalog::Command,
    ids::ServiceName,
    model::{Scale, ServiceSpec, TaskState, Template},
};

#[test]
fn a_node_that_has_moved_calls_no_singleton_stopped_that_may_run_where_it_was() {
    let template = Template { command: vec!["run".into()], singleton: true, ..Template::default() };
    let (name, scale) = (ServiceName::new("app", "db"), Some(Scale::Replicas(1)));
    let mut catalog =
        deployed(vec![ServiceSpec { name, scale, template, ..ServiceSpec::default() }]);
    let (start, id) = (plan(&catalog, "db").unwrap(), service(&catalog, "db").id);
    apply(&mut catalog, Command::Plan(start)).unwrap();
    apply(&mut catalog, Command::Scale(vec![(id, 0)])).unwrap();
    let stop = plan(&catalog, "db").unwrap();
    apply(&mut catalog, Command::Plan(stop)).unwrap();

    let (mut agent, lease) = (Agent::new(profile(1).id(), 2), Duration::from_secs(15));
    agent.delay_leases(lease);
    agent.follow(&catalog, NOW);
    let mut state_at = |now| {
        agent.step(now);
        (agent.snapshot(id).unwrap().tasks.into_values().next().unwrap().state, agent.wake_at())
    };
    let (state, wake_at) = state_at(NOW);
    assert_ne!(state, TaskState::Stopped);
    assert_eq!(wake_at, Some(NOW + lease));
    assert_eq!(state_at(NOW + lease).0, TaskState::Stopped);
}
