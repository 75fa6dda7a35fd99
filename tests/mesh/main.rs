//! Black-box tests of the real binary.

#[path = "../harness/mod.rs"]
mod suspend;
mod harness;

mod admit;
mod answers;
mod audit;
mod bad_input;
mod certificates;
mod containers;
mod corpus;
mod data;
mod differential;
mod distance;
mod doctor;
mod engines;
mod failover;
mod faults;
mod gateway;
mod hooks;
mod ingress;
mod judge;
mod languages;
mod listings;
mod logs;
mod monitoring;
mod names;
mod once;
mod operations;
mod ordering;
mod placement;
mod policies;
mod ports;
mod processes;
mod releases;
mod removal;
mod restored;
mod scaling;
mod services;
mod shadows;
mod shop;
mod simulate;
mod stuck;
mod traefik;
mod updates;
mod upgrades;
