//! Black-box tests of the real binary.

#[path = "../harness/mod.rs"]
mod harness;

mod audit;
mod bad_input;
mod containers;
mod corpus;
mod data;
mod failover;
mod faults;
mod hooks;
mod languages;
mod monitoring;
mod names;
mod operations;
mod ordering;
mod policies;
mod ports;
mod processes;
mod releases;
mod removal;
mod services;
mod shop;
mod updates;
mod upgrades;
