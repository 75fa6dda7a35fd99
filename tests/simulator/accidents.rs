//! Accidents with a data directory. The promises allow for one at a time, in a healthy mesh.

use serde_json::Value;

use super::{
    disk::Disk,
    host::Host,
    operator::{deploy_good_versions, operate},
    services::NAMES,
    world::World,
};

#[derive(Clone, Copy)]
pub enum Accident {
    Wipe,
    Restore,
    MoveToCopy,
    CopyBeside,
    /// Some promises hold only in a mesh where nothing has gone wrong for a while.
    None,
}

impl Accident {
    pub fn of_seed(seed: u64) -> Self {
        match seed % 8 {
            0 | 4 => Self::Wipe,
            1 | 5 => Self::Restore,
            2 | 6 => Self::MoveToCopy,
            3 => Self::CopyBeside,
            _ => Self::None,
        }
    }
}

pub fn cause(world: &mut World, accident: Accident) {
    work_for(world, 1000);
    until_logs_agree(world);
    let has_singleton = |it: &Host| it.keepers.lock().running().any(|it| it.template.singleton);
    let host = world.hosts.iter().position(has_singleton).filter(|_| world.random.bool());
    let (calm_since, host) =
        (world.promises.calm_since.take(), host.unwrap_or_else(|| world.any_host()));
    match accident {
        Accident::Wipe => wipe(world, host),
        Accident::Restore => restore(world),
        Accident::MoveToCopy => move_to_copy(world, host),
        Accident::CopyBeside => start_copy_beside(world, host),
        Accident::None => {
            world.promises.calm_since = calm_since;
            work_for(world, 6000);
        }
    }
}

/// If a voter forgets an entry that only a bare majority has, Raft can lose that entry.
fn until_logs_agree(world: &mut World) {
    world.until("every log is the same", 30_000, |world| {
        let ends =
            Vec::from_iter(world.hosts.iter().map(|it| it.replica().map(|it| it.last_log_index())));
        ends.iter().all(|it| it.is_some() && *it == ends[0])
    });
}

fn work_for(world: &mut World, time: u64) {
    for _ in 0..time / 10 {
        operate(world);
        world.tick();
    }
}

/// The host's tasks may keep running.
fn take_down(world: &mut World, host: usize, why: &str) {
    let (has_power, host) = (!world.chance(3), &mut world.hosts[host]);
    tracing::info!(
        "*** {} {why}, and its tasks {}",
        host.name,
        if has_power { "run on" } else { "end" }
    );
    if has_power { host.kill_daemon() } else { host.lose_power() }
}

fn restore(world: &mut World) {
    let recent = world.any_host();
    let backup = world.hosts[recent].disk.copy();
    let (host, backup) = match world.random.bool() {
        true => world.backups.swap_remove(0),
        false => (recent, backup),
    };
    world.history.write(&world.hosts, host);
    world.run_for(500);
    until_logs_agree(world);
    take_down(world, host, "is put back to an old copy");
    world.hosts[host].replace_store(backup);
    let pause = world.random.choice([0, 3000]).unwrap();
    world.hosts[host].start_within(pause);
    work_for(world, 5000);
}

fn wipe(world: &mut World, host: usize) {
    let former = world.hosts[host].node().unwrap();
    take_down(world, host, "is wiped");
    world.hosts[host].replace_store(Disk::new());
    world.join_through(host, (host + 1) % world.hosts.len());
    let pause = world.random.choice([0, 3000]).unwrap();
    world.hosts[host].start_within(pause);
    work_for(world, 1000);
    // An update may put a slot's next task on the host that still runs its last.
    if world.random.bool() {
        deploy_good_versions(world, &NAMES);
    }
    work_for(world, 3000);
    // A person may be quicker than the failure detector.
    if world.chance(3) {
        world.command(&format!("POST nodes/{former}/remove"), Value::Null);
    }
    work_for(world, 1000);
}

fn copy(world: &mut World, host: usize) -> usize {
    let copy = world.add_host(world.hosts[host].name.clone());
    world.hosts[copy].disk = world.hosts[host].disk.copy();
    world.hosts[copy].wall_offset = world.hosts[host].wall_offset;
    world.hosts[copy].start_within(0);
    copy
}

fn start_copy_beside(world: &mut World, host: usize) {
    tracing::info!("*** {} is cloned while it runs", world.hosts[host].name);
    let copy = copy(world, host);
    world.until("the copy refuses to run", 10_000, |it| it.hosts[copy].exit_error.is_some());
    let error = world.hosts.remove(copy).exit_error.unwrap();
    assert!(error.contains("is already running"), "{error}");
}

/// The original's tasks run on for a while, with no daemon.
fn move_to_copy(world: &mut World, host: usize) {
    take_down(world, host, "moves to a copy");
    let copy = copy(world, host);
    world.hosts[host].is_abandoned = true;
    work_for(world, 1000);
    if world.random.bool() {
        world.hosts[copy].kill_daemon();
        world.hosts[copy].start_within(0);
    }
    work_for(world, 7000);
    world.until("every command is answered", 10_000, |it| it.history.is_quiet());
    world.hosts.swap(host, copy);
    world.hosts.remove(copy).lose_power();
}
