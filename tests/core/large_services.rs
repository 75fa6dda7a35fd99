//! Services whose records span many nodes of their trees, which the simulator's never do.

use crate::common::{apply, deployed, plan, service};
use mesh_core::{
    catalog::{Catalog, Command},
    ids::ServiceName,
    model::{Intent, Scale, ServiceSpec, Template},
};

const REPLICAS: u32 = 300;

fn carry_out_plan(catalog: &mut Catalog) {
    let plan = plan(catalog, "web").unwrap();
    apply(catalog, Command::Plan(plan)).unwrap();
}

/// imbl before 7.0.2 left a change out of a diff if it came right after a part that both maps
/// share.
#[test]
fn a_plan_has_a_lone_change_wherever_in_the_record_it_is() {
    let mut catalog = deployed(vec![ServiceSpec {
        name: ServiceName::new("app", "web"),
        scale: Some(Scale::Replicas(REPLICAS)),
        template: Template { command: vec!["run".into()], ..Template::default() },
        ..ServiceSpec::default()
    }]);
    carry_out_plan(&mut catalog);
    let id = service(&catalog, "web").id;
    for replicas in (1..REPLICAS).rev() {
        apply(&mut catalog, Command::Scale(vec![(id, replicas)])).unwrap();
        carry_out_plan(&mut catalog);
        let web = service(&catalog, "web");
        let running = web.tasks.values().filter(|task| task.intent == Intent::Run);
        assert_eq!([web.slots.len(), running.count()], [replicas as usize; 2]);
    }
}
