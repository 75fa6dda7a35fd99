//! Faults that may come at any moment, and several at once.

use mesh_core::model::Presence;

use super::{clock, operator::operate, promises::is_writer, world::World};

/// Some seconds of faults and of commands.
pub fn storm(world: &mut World) {
    let host = world.any_host();
    world.backups.push((host, world.hosts[host].disk.copy()));
    world.promises.calm_since = None;
    world.hosts.iter().for_each(|it| it.keepers.lock().is_unlucky = true);
    // In some storms the faults come fast, and in others each has time to take effect.
    let rarity = world.random.choice([40, 100, 250]).unwrap();
    for _ in 0..world.random.u32(800..1600) {
        if world.chance(rarity) {
            inject_fault(world);
        }
        operate(world);
        world.tick();
    }
    if world.random.bool() {
        heal(world);
    }
}

fn inject_fault(world: &mut World) {
    let leads =
        |number: &usize| world.hosts[*number].replica().is_some_and(|it| it.leads_a_quorum());
    let leader = (0..world.hosts.len()).find(leads).filter(|_| world.random.bool());
    let number = leader.unwrap_or_else(|| world.any_host());
    harm(world, number);
}

/// Mostly the loss of the whole host.
pub fn begin_outage(world: &mut World, host: usize) {
    let (name, ip) = (world.hosts[host].name.clone(), world.hosts[host].ip());
    match world.random.u8(..4) {
        0 => {
            tracing::info!("*** {name} loses power");
            world.hosts[host].lose_power();
        }
        1 => {
            tracing::info!("*** {name} is cut off");
            for other in &world.hosts {
                world.network.cut(ip, other.ip());
                world.network.cut(other.ip(), ip);
            }
        }
        _ => harm(world, host),
    }
}

fn harm(world: &mut World, number: usize) {
    let all = Vec::from_iter(world.hosts.iter().map(|it| it.ip()));
    let (host, random, network) = (&mut world.hosts[number], &mut world.random, &world.network);
    let (own, other) = (host.ip(), *random.choice(&all).unwrap());
    let fault = match random.u8(..26) {
        0..3 => {
            all.iter().flat_map(|it| [(own, *it), (*it, own)]).for_each(|(a, b)| network.cut(a, b));
            "is cut off"
        }
        3 => {
            [(own, other), (other, own)]
                .into_iter()
                .take(random.usize(1..=2))
                .for_each(|(a, b)| network.cut(a, b));
            "loses one link"
        }
        4 => {
            network.delay(own, random.u64(20..400));
            "has a slow network"
        }
        5 => {
            host.is_frozen = host.is_running();
            "has its daemon frozen"
        }
        6..9 => {
            host.kill_daemon();
            host.start_within(random.choice([0, 1000, 10_000]).unwrap());
            "has its daemon killed"
        }
        9 => {
            host.stop_daemon();
            "has its daemon stopped"
        }
        10 => {
            host.kill_every_process();
            "has every process killed"
        }
        11 => {
            host.lose_power();
            "loses power"
        }
        12 | 13 => {
            host.disk.fail_power_after(Some(random.u32(1..30)));
            "is about to lose power"
        }
        14 => {
            host.disk.set_full(true);
            "has a full disk"
        }
        15 => {
            host.disk_stalls_until = clock::now() + random.u64(..3000);
            "has a stalled disk"
        }
        16 => {
            host.gateway.kill();
            "has its gateway killed"
        }
        17 | 18 => return harm_keeper(world, number),
        19 => return compact_log(world, number),
        20 => return leave_behind(world, number),
        _ => return heal_host(world, number),
    };
    tracing::info!("*** {} {fault}", host.name);
}

/// Never the keeper of a task that has or may get a lease: fencing assumes that it works.
fn harm_keeper(world: &mut World, host: usize) {
    let mut keepers = world.hosts[host].keepers.lock();
    let tasks = keepers.live.values().filter_map(|it| Some(&it.task.as_ref()?.assignment));
    let tasks = Vec::from_iter(
        tasks.filter(|it| !it.template.singleton && !is_writer(it)).map(|it| it.task),
    );
    let (Some(task), is_killed) = (world.random.choice(tasks), world.random.bool()) else {
        return;
    };
    tracing::info!("*** the keeper of {task} is {}", if is_killed { "killed" } else { "frozen" });
    match is_killed {
        true => keepers.kill_keeper(task),
        false => keepers.live.get_mut(&task).unwrap().is_frozen = true,
    }
    drop(keepers);
    // A daemon that starts now has to deal with that keeper.
    if world.random.bool() {
        world.hosts[host].kill_daemon();
        world.hosts[host].start_within(0);
    }
}

/// As after many changes, so that a node which is behind needs a snapshot.
fn compact_log(world: &mut World, host: usize) {
    let Some(replica) = world.hosts[host].replica() else { return };
    tracing::info!("*** {} compacts its log", world.hosts[host].name);
    world.hosts[host].spawn(async move {
        let (mut metrics, applied) =
            (replica.metrics.clone(), replica.metrics.borrow().last_applied);
        replica.raft.trigger().snapshot().await.ok()?;
        metrics.wait_for(|it| it.snapshot >= applied).await.ok()?;
        replica.raft.trigger().purge_log(applied?.index).await.ok()
    });
}

/// The host comes back in need of a snapshot, and may lose power while it installs that.
fn leave_behind(world: &mut World, host: usize) {
    tracing::info!("*** {} is left behind", world.hosts[host].name);
    world.hosts[host].kill_daemon();
    world.history.write(&world.hosts, (host + 1) % world.hosts.len());
    world.run_for(200);
    (0..world.hosts.len()).for_each(|it| compact_log(world, it));
    world.run_for(200);
    world.hosts[host].start_within(0);
    let deadline = clock::now() + 1000;
    while world.hosts[host].replica().is_none() && clock::now() < deadline {
        world.tick();
    }
    world.hosts[host].disk.fail_power_after(Some(world.random.u32(1..30)));
}

pub fn heal_host(world: &mut World, number: usize) {
    let host = &mut world.hosts[number];
    tracing::info!("*** {} is healed", host.name);
    world.network.heal(host.ip());
    host.disk.set_full(false);
    host.keepers.lock().live.values_mut().for_each(|it| it.is_frozen = false);
    if host.disk.has_lost_power() {
        host.lose_power();
    }
    host.disk.fail_power_after(None);
    if let Some(why) = &host.exit_error {
        let is_for_its_disk = ["no storage space", "the process is gone", "Previous I/O error"]
            .iter()
            .any(|it| why.contains(it));
        assert!(is_for_its_disk, "{} exited: {why}", host.name);
    }
    host.is_frozen = false;
    host.start_within(500);
}

pub fn heal(world: &mut World) {
    (0..world.hosts.len()).for_each(|it| heal_host(world, it));
    world.hosts.iter().for_each(|it| it.keepers.lock().is_unlucky = false);
}

/// Also takes back any drain.
pub fn heal_and_activate(world: &mut World, within: u64) {
    heal(world);
    world.until("every node is back", within, |world| {
        let is_alive = world.catalog().nodes.values().all(|it| it.presence == Presence::Alive);
        is_alive && (0..world.hosts.len()).all(|it| world.has_started(it))
    });
    // Commands that were held up may still take effect.
    world.run_for(3000);
    for node in world.catalog().nodes.keys() {
        world.call_until_done(&format!("POST nodes/{node}/activate"), Vec::new());
    }
}
