//! Whole daemons on seeded time, network and disks, under faults.
//!
//! Each runs its own Raft, gossip, steward, supervisors, policies, agent, router and API. What a
//! [`Platform`](crate::daemon::platform::Platform) gives is simulated. `SEEDS=1000` runs more seeds,
//! `SEEDS=1000..2000` others, and `SEED=7` one, with its log.

mod accidents;
mod clock;
mod convergence;
mod disk;
mod faults;
mod gateway;
mod history;
mod host;
mod keepers;
mod large;
mod network;
mod operator;
mod policy;
mod process;
mod promises;
mod seeds;
mod world;

use world::World;

fn scenario(seed: u64) {
    let mut world = World::new(seed);
    let size = world.random.usize(3..=5);
    world.form(size, "2s");
    world.add_random_policy();
    for _ in 0..2 {
        world.storm();
    }
    world.recover();
    world.accident();
    world.recover();
    world.remove_everything();
    world.history.check();
    println!("{}{:016x}", seeds::DIGEST, world.network.digest());
}

#[test]
fn the_promises_hold_under_faults_and_the_mesh_then_converges() {
    let name = "the_promises_hold_under_faults_and_the_mesh_then_converges";
    let digests = seeds::run(name, seeds::chosen(), scenario);
    assert!(digests.windows(2).all(|it| it[0] != it[1]), "two seeds came to the same");
}

#[test]
fn a_seed_repeats_to_the_byte_and_the_millisecond() {
    let name = "a_seed_repeats_to_the_byte_and_the_millisecond";
    let digests = seeds::run(name, vec![100, 100], scenario);
    assert_eq!(digests[0], digests[1]);
}
