//! The planner alone, on simulated nodes.

use mesh_core::{
    catalog::{Catalog, Command, NodeCommand},
    ids::{Digest, MeshId, ServiceName},
    model::{Attribute, Profile, Resources, Scale, ServiceSpec, Template},
};

use crate::{
    common::{self, NOW},
    harness::measure::seconds,
};

pub fn measure() {
    for (nodes, services, replicas) in [
        (500, 1, 10_000),
        (5000, 10, 10_000),
        (500, 10, 1000),
        (5000, 100, 1000),
        (500, 100, 100),
        (5000, 1000, 100),
    ] {
        let mut catalog = Catalog::found(MeshId(1), "token", profile(0), NOW);
        for profile in (1..nodes).map(profile) {
            apply(
                &mut catalog,
                Command::Node(
                    profile.id(),
                    NodeCommand::Admit { profile, token: Digest::of(b"token") },
                ),
            );
        }
        apply(
            &mut catalog,
            Command::Deploy {
                services: (0..services).map(|it| spec(it, replicas)).collect(),
                prune: None,
            },
        );
        let ids: Vec<_> = catalog.services.keys().copied().collect();
        let (planning, applying): (Vec<_>, Vec<_>) =
            ids.iter().map(|id| plan_and_apply(&mut catalog, &id.to_string())).unzip();
        let placed = |catalog: &Catalog| {
            catalog
                .services
                .values()
                .flat_map(|it| it.tasks.values())
                .filter(|it| it.node.is_some())
                .count()
        };
        let total = placed(&catalog);
        assert_eq!(total, (services * replicas) as usize);
        apply(&mut catalog, Command::Scale(vec![(ids[0], replicas - 1)]));
        plan_and_apply(&mut catalog, &ids[0].to_string());
        apply(&mut catalog, Command::Scale(vec![(ids[0], replicas)]));
        let (one, its_write) = plan_and_apply(&mut catalog, &ids[0].to_string());
        println!(
            "{nodes:4} nodes, {total:6} tasks in {services:4} services: \
             planned in {:.3} s and applied in {:.3} s; one more task in {:.2} ms",
            planning.iter().sum::<f64>(),
            applying.iter().sum::<f64>(),
            1000.0 * (one + its_write)
        );
    }
}

fn plan_and_apply(catalog: &mut Catalog, service: &str) -> (f64, f64) {
    let mut plan = None;
    let planning = seconds(|| plan = common::plan(catalog, service));
    (planning, seconds(|| apply(catalog, Command::Plan(plan.unwrap()))))
}

fn apply(catalog: &mut Catalog, command: Command) {
    common::apply(catalog, command).unwrap();
}

fn profile(number: u32) -> Profile {
    Profile {
        key: number.to_be_bytes().into(),
        name: format!("n{number}"),
        address: (std::net::Ipv4Addr::from(number), 7421).into(),
        capacity: Resources { millicpus: 8000, memory: 32 << 30 },
        labels: [("zone".into(), (number % 3).to_string())].into(),
        ..common::profile(0)
    }
}

/// Each has reservations, and every other one spreads over three zones.
fn spec(number: u32, replicas: u32) -> ServiceSpec {
    let mut template = Template {
        command: vec!["run".into()],
        reservations: Resources { millicpus: 250, memory: 1 << 30 },
        ..Template::default()
    };
    template
        .placement
        .spread_over
        .extend(number.is_multiple_of(2).then(|| Attribute::Label("zone".into())));
    ServiceSpec {
        name: ServiceName::new("app", format!("s{number}")),
        scale: Some(Scale::Replicas(replicas)),
        template,
        ..ServiceSpec::default()
    }
}
