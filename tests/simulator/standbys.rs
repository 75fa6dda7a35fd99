//! Volumes with standby copies, under moves, failovers and faults. `promises::data` is the judge.

use std::{sync::Arc, time::Duration};

use mesh_core::{
    catalog::{StandbySet, StandbyStage},
    ids::ServiceName,
    model::{Mount, MountSource, NamedVolume, Scale, ServiceSpec, StandbyPolicy},
};
use serde_json::{Value, json};

use super::{
    clock, faults,
    promises::{MAX_LOSS, VOLUMES},
    seeds,
    services::PROJECT,
    world::World,
};

/// `db` mounts both volumes, and `web` shares one of them.
const SERVICES: [(&str, usize); 2] = [("db", 2), ("web", 1)];
const STORM_LASTS: u64 = 40_000;
/// A node that has flapped is not chosen as a standby for a while.
const RECOVERS_WITHIN: u64 = 120_000;
/// The failure timeout, the wait for the lease, an election, and a pause in the writes.
const FAILS_OVER_WITHIN: u64 = 24_000;
pub const COUNTS: &str = "failovers and moves to a standby: ";

pub fn scenario(seed: u64) {
    let mut world = World::new(seed);
    world.form(3 + usize::from(seed % 4 == 3), "2s");
    let deploy = deploy_request(&mut world).to_string();
    let reply = world.call(0, "POST deploy", deploy.into());
    assert!(reply.status.is_success(), "{reply:?}");
    // In some seeds the faults begin before there is any copy.
    if !world.chance(4) {
        until_protected(&mut world);
    }
    storm(&mut world);
    recover(&mut world);
    println!("{COUNTS}{} {}", world.promises.data.failovers, world.promises.data.moves);
    cut_the_power_of_the_home(&mut world);
    println!("{}{:016x}", seeds::DIGEST, world.network.digest());
}

fn deploy_request(world: &mut World) -> Value {
    let (version, copies) = (world.random.u32(..), world.random.u32(1..=2));
    let policy = StandbyPolicy { every: Duration::from_secs(2), max_loss: Some(MAX_LOSS), copies };
    let services = SERVICES.map(|(name, volumes)| {
        let mut spec = ServiceSpec { name: ServiceName::new(PROJECT, name), ..Default::default() };
        spec.template.command = vec!["/bin/sh".into(), "Good".into(), version.to_string()];
        (spec.scale, spec.settings.update.monitor) = (Some(Scale::Replicas(1)), Duration::ZERO);
        for name in VOLUMES.into_iter().take(volumes) {
            let source =
                MountSource::Volume(NamedVolume { name: name.into(), ..Default::default() });
            let mount = Mount { source, target: name.into(), read_only: false, shared: false };
            spec.template.mounts.push(mount);
            spec.settings.standbys.insert(name.into(), policy);
        }
        spec
    });
    json!({"services": services, "create_volumes": true})
}

fn set_of(world: &World) -> Option<Arc<StandbySet>> {
    world.catalog().standbys.of_volume(VOLUMES[0]).cloned()
}

fn storm(world: &mut World) {
    let (end, mut outages) = (clock::now() + STORM_LASTS, Vec::new());
    let rarity = world.random.choice([100, 300, 600]).unwrap();
    // With more than one at a time there is often no quorum, and so no failover.
    let most_outages = world.random.choice([1, 1, 2, 8]).unwrap();
    while clock::now() < end {
        let set = set_of(world);
        // The steps of a move and of a failover are short, so they get more than their share.
        let is_critical = set.as_ref().is_some_and(|it| it.stage != StandbyStage::Active)
            || world.catalog().moves.iter().any(|it| it.is_under_way());
        let has_room = outages.len() < most_outages + usize::from(is_critical);
        if has_room && world.chance(if is_critical { 60 } else { rarity }) {
            let involved = set.iter().flat_map(|it| it.nodes.iter().chain([&it.home; 2]));
            let involved =
                world.random.choice(Vec::from_iter(involved)).map(|it| world.host_of(*it));
            let host = involved.filter(|_| !world.chance(4)).unwrap_or_else(|| world.any_host());
            faults::begin_outage(world, host);
            let lasts = if world.chance(3) { 0..10_000 } else { 9_000..16_000 };
            outages.push((host, clock::now() + world.random.u64(lasts)));
        }
        for (host, _) in Vec::from_iter(outages.extract_if(.., |(_, until)| *until <= clock::now()))
        {
            faults::heal_host(world, host);
        }
        if world.chance(400) {
            operate(world, set.as_deref());
        }
        world.tick();
    }
}

fn operate(world: &mut World, set: Option<&StandbySet>) {
    let (catalog, volume) = (world.catalog(), VOLUMES[0]);
    let any = *world.random.choice(Vec::from_iter(catalog.nodes.keys())).unwrap();
    let standby = set.and_then(|it| world.random.choice(Vec::from_iter(&it.nodes)).copied());
    let to = |node| json!({"node": catalog.node_name(node)});
    let names = json!(SERVICES.map(|(name, _)| name));
    let (route, body) = match world.random.u8(..16) {
        0..4 => (format!("POST volumes/{volume}/move"), to(standby.unwrap_or(any))),
        4 | 5 => (format!("POST volumes/{volume}/move"), to(any)),
        6 => (format!("DELETE volumes/{volume}/move"), Value::Null),
        7 => (format!("POST volumes/{volume}/failover"), json!({})),
        8 => (format!("POST volumes/{volume}/failover"), to(any)),
        9 => (format!("POST nodes/{any}/drain"), Value::Null),
        10 => (format!("POST nodes/{any}/activate"), Value::Null),
        11 => ("POST suspend".into(), names),
        12 | 13 => ("POST resume".into(), names),
        _ => ("POST deploy".into(), deploy_request(world)),
    };
    world.command(&route, body);
}

/// Takes back the operator's own commands, and gives no other help.
fn recover(world: &mut World) {
    faults::heal_and_activate(world, RECOVERS_WITHIN);
    let names = json!(SERVICES.map(|(name, _)| name)).to_string();
    world.call_until_done("POST resume", names.into());
    until_protected(world);
}

/// Until the tasks write, and the mesh says that the volumes' node could die.
fn until_protected(world: &mut World) {
    let (deadline, writes) = (clock::now() + RECOVERS_WITHIN, world.promises.data.writes);
    loop {
        world.run_for(500);
        let risks = world.call_until_done("GET risks", Vec::new());
        let stops = risks.as_array().unwrap().iter().flat_map(|it| it["stops"].as_array().unwrap());
        let catalog = world.catalog();
        let is_settled = catalog.services.values().all(|it| !it.rollout.is_active())
            && catalog.moves.iter().all(|it| !it.is_under_way());
        if stops.filter(|it| it["recovery"] == "failover").count() == SERVICES.len()
            && world.promises.data.writes > writes + 2
            && is_settled
        {
            return;
        }
        if clock::now() > deadline {
            let why = world.call(0, "GET why/db", Vec::new()).body;
            panic!("the volumes are not protected: {:?} {risks} {why}", set_of(world));
        }
    }
}

fn cut_the_power_of_the_home(world: &mut World) {
    let (home, writes) = (world.host_of(set_of(world).unwrap().home), world.promises.data.writes);
    tracing::info!("*** the home {} loses power", world.hosts[home].name);
    world.hosts[home].lose_power();
    let has_written = |it: &World| it.promises.data.writes > writes + 1;
    world.until("the volumes have failed over", FAILS_OVER_WITHIN, has_written);
    // Its tasks must not start again, nor its copy be touched.
    faults::heal(world);
    world.until("the old home is back", RECOVERS_WITHIN, |it| it.has_started(home));
    world.run_for(3000);
}
