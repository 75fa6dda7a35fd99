//! After the faults end, the mesh must come to rest with no help. Only then does it get the help
//! that the manual says needs a person, and it must come to rest again.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{
    clock,
    diagnosis::{self, Help},
    faults, operator,
    services::PROJECT,
    world::World,
};

const AT_REST_WITHIN: u64 = 120_000;
/// Help can uncover the next need, and `admit` denies a command now and then.
const ROUNDS_OF_HELP: u32 = 12;
/// Longer than the longest quarantine of a flapping node.
const TWO_HOURS: u64 = 2 * 3_600_000;

pub fn recover(world: &mut World) {
    faults::heal(world);
    help_until_converged(world);
    world.promises.calm_since = Some(clock::now());
}

pub fn remove_everything(world: &mut World) {
    for (route, body) in [
        ("POST default-policy", json!({"hook": "admit", "name": "builtin"})),
        ("POST remove", json!({"project": PROJECT})),
    ] {
        let reply = world.call(0, route, body.to_string().into());
        assert!(reply.status.is_success(), "{route}: {reply:?}");
    }
    help_until_converged(world);
    assert!(world.catalog().services.is_empty(), "a service was not removed");
}

fn help_until_converged(world: &mut World) {
    let healed_at = mesh_os::clock::wall();
    for round in 0.. {
        let needed = wait_until_at_rest(world, |world| diagnosis::needed_help(world, healed_at));
        if needed.is_empty() {
            return tracing::info!("*** the mesh has converged");
        }
        assert!(round < ROUNDS_OF_HELP, "the mesh still needs help: {needed:?}");
        tracing::info!("*** the mesh is at rest, and needs a person: {needed:?}");
        give(world, needed);
    }
}

/// Gives no command.
fn wait_until_at_rest(
    world: &mut World,
    needed_help: impl Fn(&World) -> Result<BTreeSet<Help>, String>,
) -> BTreeSet<Help> {
    let began = clock::now();
    loop {
        world.run_for(100);
        let unfinished = match needed_help(world) {
            Ok(needed) => return needed,
            Err(unfinished) => unfinished,
        };
        let waited = clock::now() - began;
        if waited.is_multiple_of(1000) {
            tracing::info!("*** not at rest: {unfinished}");
        }
        if waited > AT_REST_WITHIN {
            for service in world.catalog().services.values() {
                let route = format!("GET why/{}", service.name);
                println!("{}", world.call(0, &route, Vec::new()).body);
            }
            panic!("the mesh did not come to rest by itself: {unfinished}");
        }
        // A quarantine ends by itself, but simulating all of it would take too long.
        let (catalog, now) = (world.catalog(), mesh_os::clock::wall());
        if waited.is_multiple_of(10_000)
            && catalog.nodes.values().any(|it| it.flaps.quarantined_until() > now)
        {
            world.hosts.iter_mut().for_each(|it| it.wall_offset += TWO_HOURS);
        }
        // Init restarts a daemon that has only now noticed an earlier fault of its disk.
        if world.hosts.iter().any(|it| it.exit_error.is_some()) {
            faults::heal(world);
        }
    }
}

fn give(world: &mut World, needed: BTreeSet<Help>) {
    let mut deploys = Vec::new();
    for help in &needed {
        let (route, body) = match help {
            Help::RemoveFormerNode(node) => {
                let reply = world.call(0, &format!("POST nodes/{node}/remove"), Vec::new());
                if reply.status.is_success() {
                    continue;
                }
                // Its data was wiped too.
                (format!("nodes/{node}/discard"), Value::Null)
            }
            Help::Activate(node) => (format!("nodes/{node}/activate"), Value::Null),
            Help::StopExtra(task) => (format!("tasks/{task}/stop"), Value::Null),
            Help::Resume(name) => ("resume".into(), json!([name])),
            Help::ResumeRollout(name) => (format!("rollouts/resume/{name}"), Value::Null),
            Help::Remove { name, force } => {
                ("remove".into(), json!({"services": [name], "cascade": true, "force": force}))
            }
            Help::Deploy(name) => {
                deploys.push(&**name);
                continue;
            }
        };
        world.command(&format!("POST {route}"), body);
    }
    if !deploys.is_empty() {
        operator::deploy_good_versions(world, &deploys);
    }
}
