//! Answers that the planner overrules.

use mesh_core::{
    codec::Since,
    model::ScaleBounds,
    policy::{Action, Answer, Hook},
};

use super::{mesh::*, tasks::*};

fn objections(mesh: &Mesh, hook: Hook) -> Vec<String> {
    mesh.service("web").decisions_on(hook).filter_map(|it| it.overruled.clone()).collect()
}

#[test]
fn a_placement_against_a_constraint_is_overruled_on_the_record() {
    let web = |version| web(version, 4).choosing(Hook::Placement, "pack");
    let nodes = |mesh: &Mesh| Vec::from_iter(mesh.alive().into_iter().map(|it| it.node));
    let mut mesh = Mesh::of(2);
    mesh.policy = |_| Answer { node: Since(Some("n2".into())), ..Answer::new(Action::Place, "") };

    mesh.deploy([web("v1").with(|it| it.template.placement.max_per_node = Some(3))]).done();
    assert_eq!(nodes(&mesh), ["n2", "n2", "n2", "n1"]);
    assert_eq!(
        objections(&mesh, Hook::Placement),
        ["web.4 cannot go to n2, which is at max_replicas_per_node (3)"]
    );
    mesh.deploy([web("v2").on("n1")]).done();
    assert_eq!(nodes(&mesh), ["n1"; 4]);
    assert!(objections(&mesh, Hook::Placement)[0].ends_with("does not meet `node.hostname == n1`"));
}

#[test]
fn a_scale_past_the_bounds_is_overruled_and_recorded_once() {
    let mut mesh = Mesh::of(1);
    mesh.policy = |_| Answer { replicas: Since(Some(99)), ..Answer::new(Action::Set, "many") };
    let web = spec("web", "v1").choosing(Hook::Scale, "autoscale");
    let bounds = Some(ScaleBounds { min: 1, max: 3 });
    mesh.deploy([web.with(|it| *it.settings.scale_bounds = bounds)]).done();
    mesh.wait(MINUTE);
    assert_eq!((mesh.status("web").healthy, mesh.status("web").replicas), (3, 3));
    assert_eq!(objections(&mesh, Hook::Scale), ["`x-mesh.scale` allows 1 to 3 replicas"]);
    assert_eq!(mesh.service("web").decisions.len(), 1);
}
