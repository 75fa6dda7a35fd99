//! Whole daemons on seeded time, network and disks, under faults.
//!
//! Each daemon runs its own Raft, gossip, membership controller, supervisors, policies, agent,
//! router and API. Its [`Platform`](crate::daemon::platform::Platform) is simulated.
//! `SEEDS=1000` runs more seeds, `SEEDS=1000..2000` other seeds, and `SEED=7` one, with its log.

mod accidents;
mod clock;
mod convergence;
mod coverage;
mod database;
mod diagnosis;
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
mod replication;
mod seeds;
mod services;
mod standbys;
mod world;

use accidents::Accident;
use coverage::{Coverage, Feature};
use world::World;

/// With this many seeds, the storms alone are all but certain to cover every feature.
const MANY_SEEDS: usize = 40;

fn scenario(seed: u64) {
    let mut world = World::new(seed);
    // In turn, not at random, so that a few seeds in a row have every size and every accident.
    let (size, accident) = (3 + seed as usize % 3, Accident::of_seed(seed));
    world.form(size, "2s");
    operator::set_up(&mut world);
    world.promises.features.coverage = Coverage::default();
    for _ in 0..2 {
        faults::storm(&mut world);
    }
    world.promises.features.coverage.print();
    convergence::recover(&mut world);
    operator::use_remaining_features(&mut world);
    accidents::cause(&mut world, accident);
    convergence::recover(&mut world);
    convergence::remove_everything(&mut world);
    world.history.check();
    println!("{}{:016x}", seeds::DIGEST, world.network.digest());
}

#[test]
fn the_promises_hold_under_faults_and_the_mesh_then_converges() {
    let name = "the_promises_hold_under_faults_and_the_mesh_then_converges";
    let outputs = seeds::run(name, seeds::chosen(), scenario);
    let digests = Vec::from_iter(outputs.iter().map(|it| seeds::printed(it, seeds::DIGEST)));
    assert!(digests.windows(2).all(|it| it[0] != it[1]), "two seeds sent the same traffic");

    let mut total = Coverage::default();
    outputs.iter().for_each(|it| total.add_printed(seeds::printed(it, coverage::PREFIX).unwrap()));
    println!("{}{total:?}", coverage::PREFIX);
    for feature in Feature::ALL.into_iter().filter(|_| outputs.len() >= MANY_SEEDS) {
        assert!(total.has(feature), "{feature:?} never happened during a storm");
    }
}

#[test]
fn no_write_is_lost_unannounced_through_moves_and_failovers() {
    let name = "no_write_is_lost_unannounced_through_moves_and_failovers";
    check_counts(&seeds::run(name, seeds::chosen(), standbys::scenario), standbys::COUNTS);
}

#[test]
fn no_commit_is_lost_and_a_replicated_service_recovers_unaided() {
    let name = "no_commit_is_lost_and_a_replicated_service_recovers_unaided";
    let outputs = seeds::run(name, seeds::chosen(), replication::scenario);
    check_counts(&outputs, replication::COUNTS);
    let waits = outputs.iter().filter(|it| it.contains(replication::WAITS)).count();
    println!("{}: {waits}", replication::WAITS);
    assert!(waits <= 1 + outputs.len() / 100);
}

/// Each seed prints, after `prefix`, how often two things happened that its storm should cause.
fn check_counts(outputs: &[String], prefix: &str) {
    let total = |column: usize| -> u32 {
        let lines = outputs.iter().map(|it| seeds::printed(it, prefix).unwrap());
        lines.map(|it| it.split(' ').nth(column).unwrap().parse::<u32>().unwrap()).sum()
    };
    println!("{prefix}{} {}", total(0), total(1));
    assert!(
        outputs.len() < MANY_SEEDS || total(0) > 0 && total(1) > 0,
        "the storms did too little"
    );
}

#[test]
#[ignore = "slow"]
fn a_seed_repeats_to_the_byte_and_the_millisecond() {
    let name = "a_seed_repeats_to_the_byte_and_the_millisecond";
    let outputs = seeds::run(name, vec![1, 1], scenario);
    let [first, second] = [0, 1].map(|it| seeds::printed(&outputs[it], seeds::DIGEST));
    assert_eq!(first, second);
}
