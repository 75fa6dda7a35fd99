//! A replicated service under faults and commands. `database` is the judge.

use std::time::Duration;

use mesh_core::{
    ids::ServiceName,
    model::{
        Member, Mount, MountSource, NamedVolume, Recipe, RecipeCommands, Replication, Scale,
        ServiceSpec, Stage,
    },
    policy::FailureAction,
};
use serde_json::{Value, json};

use super::{clock, faults, seeds, services::PROJECT, world::World};

const STORM_LASTS: u64 = 40_000;
const RECOVERS_WITHIN: u64 = 120_000;
/// The failure timeout, an election in Raft, and a few commands of which any may be slow.
const FAILS_OVER_WITHIN: u64 = 25_000;
pub const COUNTS: &str = "promotions and rewinds: ";
pub const WAITS: &str = "waits for a person, after the loss of two copies";

pub fn scenario(seed: u64) {
    let mut world = World::new(seed);
    // With five, the catalog outlasts the loss of two copies.
    world.form([3, 3, 4, 5][seed as usize % 4], "2s");
    let deploy = deploy_request(&mut world, 3).to_string();
    let reply = world.call(0, "POST deploy", deploy.into());
    assert!(reply.status.is_success(), "{reply:?}");
    // In some seeds the faults begin before there is a primary.
    let may_wipe = !world.chance(4);
    if may_wipe {
        until_protected(&mut world);
    }
    storm(&mut world, may_wipe);
    let has_recovered = recover(&mut world);
    println!("{COUNTS}{} {}", world.database.promotions, world.database.rewinds);
    match has_recovered {
        true => cut_the_power_of_the_primary(&mut world),
        false => println!("{WAITS}"),
    }
    println!("{}{:016x}", seeds::DIGEST, world.network.digest());
}

fn deploy_request(world: &mut World, replicas: u32) -> Value {
    let mut spec = ServiceSpec { name: ServiceName::new(PROJECT, "db"), ..Default::default() };
    let ServiceSpec { template, settings, scale, .. } = &mut spec;
    template.command = vec!["/bin/sh".into(), "Good".into(), world.random.u32(..).to_string()];
    let [position, fence, promote, follow, rejoin] =
        ["position", "fence", "promote", "follow", "rejoin"]
            .map(|it| vec!["recipe".into(), it.into()]);
    let start = Vec::new();
    let commands =
        RecipeCommands { synchronous: true, start, position, fence, promote, follow, rejoin };
    *template.recipe = Some(Recipe::Custom(commands.into()));
    let volume = NamedVolume { name: format!("db{}", NamedVolume::REPLICA), ..Default::default() };
    let (source, target) = (MountSource::Volume(volume), "data".into());
    template.mounts.push(Mount { source, target, read_only: false, shared: false });
    (template.networking.expose, template.placement.max_per_node) = (vec![5432], Some(1));
    settings.update.failure_action = FailureAction::Rollback;
    (*scale, settings.update.monitor) = (Some(Scale::Replicas(replicas)), Duration::ZERO);
    json!({"services": [spec], "create_volumes": true})
}

/// The stage, and the host of each slot with the primary's first.
fn copies(world: &World) -> Option<(Stage, Vec<usize>)> {
    let catalog = world.catalog();
    let service = catalog.services.values().next()?;
    let replication = service.replication.as_ref()?;
    let homes = service.homes.get(&replication.primary).into_iter().chain(service.homes.values());
    Some((replication.stage, homes.map(|it| world.host_of(*it)).collect()))
}

/// At most one copy is wiped, as a second would often leave nothing to prove a failover safe.
fn storm(world: &mut World, mut may_wipe: bool) {
    let (end, mut outages) = (clock::now() + STORM_LASTS, Vec::new());
    let rarity = world.random.choice([100, 300, 600]).unwrap();
    let most_outages = world.random.choice([1, 2, 2, 8]).unwrap();
    while clock::now() < end {
        let (stage, homes) = copies(world).unzip();
        // A change of primary is short, so it gets more than its share.
        let is_critical = !matches!(stage, Some(Stage::Serving { .. }));
        let has_room = outages.len() < most_outages + usize::from(is_critical);
        if has_room && world.chance(if is_critical { 60 } else { rarity }) {
            let home = world.random.choice(homes.unwrap_or_default());
            let host = home.filter(|_| !world.chance(5)).unwrap_or_else(|| world.any_host());
            let lasts = if world.random.bool() { 0..3_000 } else { 3_000..14_000 };
            match world.random.u8(..8) {
                0 => crash_tasks(world, host),
                1 | 2 if may_wipe => may_wipe = !wipe(world, host),
                _ => faults::begin_outage(world, host),
            }
            outages.push((host, clock::now() + world.random.u64(lasts)));
        }
        for (host, _) in Vec::from_iter(outages.extract_if(.., |(_, until)| *until <= clock::now()))
        {
            faults::heal_host(world, host);
        }
        if world.chance(400) {
            operate(world);
        }
        world.tick();
    }
}

fn crash_tasks(world: &mut World, host: usize) {
    tracing::info!("*** the tasks of {} crash", world.hosts[host].name);
    world.hosts[host].keepers.lock().crash_tasks();
}

fn wipe(world: &mut World, host: usize) -> bool {
    world.hosts[host].lose_power();
    let is_wiped = world.database.wipe(&world.hosts[host], &world.hosts);
    tracing::info!("*** {} loses power, and its volumes: {is_wiped}", world.hosts[host].name);
    is_wiped
}

fn operate(world: &mut World) {
    let any = *world.random.choice(Vec::from_iter(world.catalog().nodes.keys())).unwrap();
    let (slot, replicas) = (world.random.u32(1..=3), world.random.choice([2, 3, 3, 4]).unwrap());
    let (route, body) = match world.random.u8(..16) {
        0..3 => ("POST switchover/db".into(), Value::Null),
        3..6 => (format!("POST switchover/db?slot={slot}"), Value::Null),
        6 => (format!("POST nodes/{any}/drain"), Value::Null),
        7 | 8 => (format!("POST nodes/{any}/activate"), Value::Null),
        9 => ("POST suspend".into(), json!(["db"])),
        10..13 => ("POST resume".into(), json!(["db"])),
        _ => ("POST deploy".into(), deploy_request(world, replicas)),
    };
    world.command(&route, body);
}

/// Takes back the operator's own commands, and gives no other help. Returns false if the service is
/// right to wait for a person.
fn recover(world: &mut World) -> bool {
    faults::heal_and_activate(world, RECOVERS_WITHIN);
    world.call_until_done("POST resume", json!(["db"]).to_string().into());
    let deploy = deploy_request(world, 3).to_string();
    world.call_until_done("POST deploy", deploy.into());
    let waited = wait_for_protection(world);
    let is_right = waited.as_ref().is_err_and(|it| it.contains("waiting_for\":\"a safe failover"))
        && has_lost_two_copies(world);
    assert!(is_right || waited.is_ok(), "{}", waited.unwrap_err());
    !is_right
}

/// The primary's copy was wiped while a replica that may have had the latest commit had yet to be
/// cloned or to rejoin. Promise 19 covers the loss of one.
fn has_lost_two_copies(world: &mut World) -> bool {
    let status = world.call_until_done("GET services/db", Vec::new());
    let catalog = world.catalog();
    let service = catalog.services.values().next().unwrap();
    let Replication { primary, quorum, .. } = &**service.replication.as_ref().unwrap();
    let tasks = status["tasks"].as_array().unwrap();
    let is_empty = |slot| tasks.iter().any(|it| it["slot"] == slot && it["copy"] == "empty");
    let has_moved = |it: &Member| catalog.nodes[&service.homes[&it.slot]].first_id() != it.node;
    let is_missing = |it: &Member| is_empty(it.slot) || has_moved(it);
    is_empty(*primary) && (quorum.witnesses.iter().any(is_missing) || !quorum.is_settled())
}

fn until_protected(world: &mut World) {
    wait_for_protection(world).unwrap_or_else(|why| panic!("{why}"));
}

/// Until there are commits, three copies of them, and the mesh says that any one host may fail.
fn wait_for_protection(world: &mut World) -> Result<(), String> {
    let deadline = clock::now() + RECOVERS_WITHIN;
    loop {
        let commits = world.database.acknowledged.len();
        world.run_for(500);
        let status = world.call_until_done("GET services/db", Vec::new());
        if status["settled"] == true
            && status["replication"]["protected"] == true
            && world.database.acknowledged.len() > commits
            && world.database.complete_copies(&world.hosts) >= 3
        {
            return Ok(());
        }
        if clock::now() > deadline {
            let why = world.call(0, "GET why/db", Vec::new()).body;
            let record = world.catalog().services.values().next().unwrap().replication.clone();
            return Err(format!("the service has not recovered: {why} {record:?} {status}"));
        }
    }
}

fn cut_the_power_of_the_primary(world: &mut World) {
    let host = copies(world).unwrap().1[0];
    tracing::info!("*** the primary's host {} loses power", world.hosts[host].name);
    world.hosts[host].lose_power();
    world.tick();
    let commits = world.database.acknowledged.len();
    let has_committed = |it: &World| it.database.acknowledged.len() > commits;
    world.until("another primary commits", FAILS_OVER_WITHIN, has_committed);
    faults::heal_and_activate(world, RECOVERS_WITHIN);
    until_protected(world);
}
