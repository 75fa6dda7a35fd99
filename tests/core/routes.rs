//! Routes that follow each change are those that would be worked out anew, and cost less.

use std::collections::{BTreeMap, BTreeSet};

use crate::common::{NOW, apply, plan, profile, service};
use mesh_core::{
    catalog::{Catalog, Command, Holder, NodeCommand},
    codec,
    ids::{Digest, MeshId, NodeId, ServiceId, ServiceName, TaskId},
    model::{
        Container, Endpoint, Port, PortMode, Profile, Protocol, Runtime, Scale, ServiceSpec,
        Underlay,
    },
    routes::{KnownOffers, OwnOffer, RouteTracker, Routes, Standpoint},
};

fn host(number: u8) -> Profile {
    let underlay = Some(Underlay { mtu: 1500, subnets: Vec::new() });
    Profile {
        address: ([192, 0, 2, number], 1).into(),
        has_engine: true,
        underlay,
        ..profile(number)
    }
}

/// Containers on three hosts, each service with a port, and on one of two networks.
fn mesh(services: u16) -> Catalog {
    let mut catalog = Catalog::found(MeshId(1), "token", host(1), NOW);
    for profile in [2, 3].map(host) {
        let admit = Command::Node(
            profile.id(),
            NodeCommand::Admit { profile, token: Digest::of(b"token") },
        );
        apply(&mut catalog, admit).unwrap();
    }
    let spec = |number: u16| {
        let mut spec = ServiceSpec {
            name: ServiceName::new("app", format!("s{number}")),
            ..ServiceSpec::default()
        };
        let mut container = Container::default();
        container.image.name = "image".into();
        (spec.scale, spec.template.runtime) =
            (Some(Scale::Replicas(1)), Runtime::Container(container.into()));
        let (networking, published) = (&mut spec.template.networking, Some(10_000 + number));
        networking
            .networks
            .entry(format!("net{}", number % 2))
            .or_default()
            .aliases
            .insert("any".into());
        networking.ports.push(Port {
            published,
            target: 80,
            protocol: Protocol::Tcp,
            host_ip: None,
            mode: PortMode::Ingress,
        });
        spec
    };
    apply(
        &mut catalog,
        Command::Deploy { services: (0..services).map(spec).collect(), prune: None },
    )
    .unwrap();
    (0..services).for_each(|it| settle(&mut catalog, &format!("s{it}")));
    catalog
}

fn settle(catalog: &mut Catalog, name: &str) {
    while let Some(plan) = plan(catalog, name) {
        apply(catalog, Command::Plan(plan)).unwrap();
    }
}

fn endpoint(service: ServiceId, task: TaskId, address: [u8; 4]) -> Endpoint {
    Endpoint {
        service,
        task,
        address: address.into(),
        ports: BTreeMap::new(),
        main_port: Some(80),
        hostname: None,
    }
}

#[test]
fn a_change_of_tasks_touches_the_routes_of_their_service_alone() {
    let (mut random, mut catalog) = (fastrand::Rng::with_seed(1), mesh(12));
    let heard = BTreeSet::from_iter(catalog.nodes.keys().copied());
    let standpoint = Standpoint { me: host(1).id(), heard, is_cut_off: false };
    let mut own = BTreeMap::from_iter(catalog.nodes.keys().map(|it| (*it, OwnOffer::new(1))));
    let mut known: KnownOffers = own.iter().map(|(node, it)| (*node, it.whole())).collect();
    let (mut tracker, mut followed) = (RouteTracker::default(), 0);
    assert_eq!(tracker.follow(&catalog, &mut known, &standpoint), None);
    let mut names = tracker.routes().names.clone();
    for _ in 0..300 {
        let name = format!("s{}", random.u8(..12));
        let id = service(&catalog, &name).id;
        if random.u8(..3) == 0 {
            apply(&mut catalog, Command::Scale(vec![(id, random.u32(1..5))])).unwrap();
            settle(&mut catalog, &name);
        }
        let task = random.choice(Vec::from_iter(service(&catalog, &name).tasks.values())).unwrap();
        let (node, address) =
            (task.node.unwrap(), catalog.addresses.of(Holder::Task(task.id)).unwrap());
        let offer = own.get_mut(&node).unwrap();
        let before = offer.version();
        offer.set(task.id, (random.u8(..3) > 0).then(|| endpoint(id, task.id, address.octets())));
        assert!(known.learn_change(node, offer.change_since(before).unwrap()));

        match tracker.follow(&catalog, &mut known, &standpoint) {
            Some(changes) => {
                assert!(changes.listeners.values().all(|it| it.service == id));
                assert!(codec::size_of(&changes) < 8000, "{changes:?}");
                changes.names.iter().for_each(|it| names.apply(it));
                followed += 1;
            }
            None => names = tracker.routes().names.clone(),
        }
        let offers = own.iter().map(|(node, it)| (*node, it.whole())).collect();
        assert_eq!(
            *tracker.routes(),
            Routes::new(&catalog, standpoint.me, &offers, &standpoint.heard)
        );
        assert_eq!(names, tracker.routes().names);
    }
    assert!(followed > 280, "only {followed} were followed");
    assert!(
        tracker.routes().overlay.as_ref().unwrap().virtuals.values().any(|it| it.tasks.len() > 1)
    );
}

#[test]
fn an_address_may_pass_between_two_services_in_one_step() {
    let base = mesh(12);
    let [one, other] = ["s0", "s2"].map(|name| {
        let mut catalog = base.clone();
        apply(&mut catalog, Command::Scale(vec![(service(&base, name).id, 2)])).unwrap();
        settle(&mut catalog, name);
        catalog
    });
    for &me in base.nodes.keys() {
        let (standpoint, mut tracker) =
            (Standpoint { me, ..Standpoint::default() }, RouteTracker::default());
        for catalog in [&one, &other, &one] {
            tracker.follow(catalog, &mut KnownOffers::default(), &standpoint);
            assert_eq!(
                *tracker.routes(),
                Routes::new(catalog, me, &BTreeMap::new(), &standpoint.heard)
            );
        }
    }
}

#[test]
fn a_change_of_an_offer_is_taken_only_by_a_node_that_has_what_it_changes() {
    let (node, mut own, mut known) = (NodeId(1), OwnOffer::new(2), KnownOffers::default());
    let mut add = |task| {
        own.set(TaskId(task), Some(endpoint(ServiceId(1), TaskId(task), [10, 0, 0, 1])));
        (own.whole(), own.change_since(own.version() - 1).unwrap(), own.change_since(2))
    };
    let [first, second, third] = [1, 2, 3].map(&mut add);
    assert!(!known.learn_change(node, second.1.clone()));
    assert!(known.learn(node, first.0));
    assert!(!known.learn_change(node, third.1));
    assert!(known.learn_change(node, third.2.unwrap()));
    // One that was overtaken changes nothing.
    assert!(known.learn_change(node, second.1));
    assert_eq!(known.by_node()[&node], third.0);
    assert_eq!((4..1000).map(add).collect::<Vec<_>>().pop().unwrap().2, None);
}
