//! The real planner, catalog, steward and agent logic, on fake time and under faults.
//!
//! Raft is taken at its word: there is one history of catalogs, a node that is cut off neither
//! sees nor extends it, and the others see it late. `SEEDS=1000` runs more; `SEED=7` runs one.

#[path = "../../node/core/tests/common/mod.rs"]
mod common;
mod host;
mod operator;
mod promises;
mod supervisor;
mod world;

use std::{panic::catch_unwind, time::Duration};

use world::World;

const TICK: Duration = Duration::from_millis(250);
const STORMY_TICKS: u32 = 600;
/// Outlasts the longest quarantine of a flapping node.
const CALM_TICKS: u32 = 20_000;

fn simulate(seed: u64) {
    let mut world = World::new(seed);
    for _ in 0..STORMY_TICKS {
        world.inject_fault();
        world.operate();
        world.tick();
    }
    world.heal();
    let mut unrest = Ok(());
    for _ in 0..CALM_TICKS {
        world.mend();
        world.tick();
        unrest = promises::converged(&world);
        if unrest.is_ok() {
            return;
        }
    }
    panic!("no convergence: {unrest:?}");
}

#[test]
fn the_promises_hold_under_faults_and_the_mesh_then_converges() {
    let number = |name| std::env::var(name).ok().map(|text: String| text.parse::<u64>().unwrap());
    let seeds = number("SEED").map_or(0..number("SEEDS").unwrap_or(25), |seed| seed..seed + 1);
    for seed in seeds {
        assert!(catch_unwind(|| simulate(seed)).is_ok(), "it failed with SEED={seed}");
    }
}
