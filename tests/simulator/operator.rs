//! People who give commands at any moment, through any node.

use mesh_core::{model::ServiceSpec, policy::Hook};
use serde_json::{Value, json};

use super::{
    clock,
    coverage::Feature,
    policy,
    seeds::SECRET,
    services::{self, Behaviour, LOCKED, NAMES, PROJECT, SECRET_NAME},
    world::World,
};

const ACTIONS: [&str; 6] = ["pause", "resume", "cancel", "restart", "undo", "rebalance"];

/// Adds the random policy and the secret, deploys every service, and turns on `admit`.
pub fn set_up(world: &mut World) {
    let names = NAMES.into_iter().chain([LOCKED]);
    let mut specs = Vec::from_iter(names.map(|name| good_version(world, name)));
    services::add_scale_policy(specs.iter_mut().find(|it| it.name.name == "worker").unwrap());
    let admit =
        json!({"hook": "admit", "name": policy::NAME, "settings": policy::row(Hook::Admit)});
    for (route, body) in [
        (format!("POST policies/{}", policy::NAME), policy::module()),
        (format!("POST secrets/{SECRET_NAME}"), SECRET.into()),
        ("POST deploy".into(), deploy_request(specs, false).to_string().into()),
        ("POST default-policy".into(), admit.to_string().into()),
    ] {
        let reply = world.call(0, &route, body);
        assert!(reply.status.is_success(), "{route}: {reply:?}");
    }
    world.history.write(&world.hosts, 0);
    world.run_for(1000);
    world.history.read(&world.hosts, 0);
}

/// What people do in one tick.
pub fn operate(world: &mut World) {
    let host = world.any_host();
    match world.random.u8(..100) {
        // A node that has just started is the likeliest to give a wrong answer.
        _ if world.hosts[host].replica().is_some() && !world.has_started(host) => {
            world.history.read(&world.hosts, host)
        }
        0..3 => world.history.write(&world.hosts, host),
        3..12 => world.history.read(&world.hosts, host),
        12 | 13 => change_something(world),
        14 => {
            // This favours the features that faults and other commands often cut short.
            let drawn = [(); 3].map(|()| world.random.choice(Feature::ALL).unwrap());
            let coverage = &world.promises.features.coverage;
            use_feature(world, drawn.into_iter().min_by_key(|it| coverage.has(*it)).unwrap());
        }
        _ => {}
    }
}

fn change_something(world: &mut World) {
    let (name, catalog) = (world.random.choice(NAMES).unwrap(), world.catalog());
    let Ok(service) = catalog.find_service(name) else { return deploy_any_version(world, name) };
    let (route, body) = match world.random.u8(..25) {
        _ if *service.is_suspended && world.random.bool() => ("resume".into(), json!([name])),
        0..8 => return deploy_any_version(world, name),
        8..10 => ("remove".into(), json!({"services": [name], "cascade": world.chance(3)})),
        10..14 => ("scale".into(), json!({name: world.random.u32(..4)})),
        14..16 => {
            let node = world.random.choice(Vec::from_iter(catalog.nodes.keys())).unwrap();
            let action = if world.chance(3) { "drain" } else { "activate" };
            (format!("nodes/{node}/{action}"), Value::Null)
        }
        16 => (format!("releases/{PROJECT}/undo"), json!({})),
        _ => (format!("rollouts/{}/{name}", world.random.choice(ACTIONS).unwrap()), Value::Null),
    };
    world.command(&format!("POST {route}"), body);
}

/// Gives a command that leads to `feature`, unless the state of the mesh or a fault prevents it.
fn use_feature(world: &mut World, feature: Feature) {
    let mut names = NAMES;
    world.random.shuffle(&mut names);
    match feature {
        Feature::Tick => deploy_good_versions(world, &["job"]),
        Feature::Trigger => world.command("POST trigger/job", Value::Null),
        Feature::Sidecar => deploy_good_versions(world, &["worker", "sidecar"]),
        Feature::Suspension => world.command("POST suspend", json!([names[0]])),
        Feature::AtomicRelease | Feature::AtomicRollback => {
            let behaviour = match feature {
                Feature::AtomicRelease => Behaviour::Good,
                // This fails at once, before another command can replace the release.
                _ if world.random.bool() => Behaviour::Missing,
                _ => world.random.choice(Behaviour::FAULTY).unwrap(),
            };
            let first = services::spec(names[0], behaviour, &mut world.random);
            let mut specs = vec![first, good_version(world, names[1])];
            if world.promises.calm_since.is_none() && world.random.bool() {
                let catalog = world.catalog();
                for spec in &mut specs {
                    services::complicate(spec, &catalog, &mut world.random);
                }
            }
            world.command("POST deploy", deploy_request(specs, true));
        }
        Feature::OneOff => {
            // Only processes: the end of a one-off container needs a real Docker engine.
            let name = names.iter().find(|it| !["worker", "sidecar"].contains(it)).unwrap();
            // Nobody reads its output, so one that would run for ever must be ended for that.
            let length = if world.chance(5) { "endless" } else { "short" };
            let command = ["/bin/sh", length, &world.random.u64(..).to_string()];
            world.command(&format!("POST run/{name}"), json!({"command": command}));
        }
        Feature::Rotation => {
            let secret = format!("{SECRET}-{}", world.random.u32(..));
            world.command(&format!("POST secrets/{SECRET_NAME}"), secret.into());
        }
        Feature::Denial => change_locked_service(world, names[0]),
        Feature::Signal => {
            let mut spec = good_version(world, "worker");
            services::add_scale_policy(&mut spec);
            world.command("POST deploy", deploy_request(vec![spec], false));
        }
    }
}

/// One denial must refuse the whole command, so some of these change `other` too.
fn change_locked_service(world: &mut World, other: &str) {
    let (route, body) = match world.random.u8(..6) {
        0 => ("scale".into(), json!({LOCKED: 1})),
        1 => ("suspend".into(), json!([other, LOCKED])),
        2 => ("remove".into(), json!({"services": [LOCKED]})),
        3 => (format!("rollouts/restart/{LOCKED}"), Value::Null),
        _ => {
            let spec = |name| services::spec(name, Behaviour::Denied, &mut world.random);
            ("deploy".into(), deploy_request([other, LOCKED].map(spec).into(), false))
        }
    };
    world.command(&format!("POST {route}"), body);
}

/// In a healthy mesh, uses each feature that has not happened yet, until it does.
pub fn use_remaining_features(world: &mut World) {
    // Suspension comes last, as the others need services that run.
    let mut features = Feature::ALL;
    features.sort_by_key(|it| *it == Feature::Suspension);
    for feature in features {
        for attempt in 1.. {
            if world.promises.features.coverage.has(feature) {
                break;
            }
            assert!(attempt <= 12, "{feature:?} does not happen even in a healthy mesh");
            tracing::info!("*** {feature:?} has not happened yet");
            if attempt > 1 {
                // The service that it needs may be absent, or may have no replicas.
                deploy_good_versions(world, &NAMES);
                world.run_for(5000);
            }
            use_feature(world, feature);
            let deadline = clock::now() + 8000;
            while !world.promises.features.coverage.has(feature) && clock::now() < deadline {
                world.tick();
            }
        }
    }
}

fn good_version(world: &mut World, name: &str) -> ServiceSpec {
    services::spec(name, Behaviour::Good, &mut world.random)
}

pub fn deploy_good_versions(world: &mut World, names: &[&str]) {
    let specs = names.iter().map(|name| good_version(world, name)).collect();
    world.command("POST deploy", deploy_request(specs, false));
}

fn deploy_any_version(world: &mut World, name: &str) {
    let fault = world.random.choice(Behaviour::FAULTY).filter(|_| world.chance(3));
    let mut spec = services::spec(name, fault.unwrap_or(Behaviour::Good), &mut world.random);
    services::complicate(&mut spec, &world.catalog(), &mut world.random);
    world.command("POST deploy", deploy_request(vec![spec], false));
}

fn deploy_request(specs: Vec<ServiceSpec>, is_atomic: bool) -> Value {
    json!({"services": specs, "atomic": is_atomic, "create_volumes": true})
}
