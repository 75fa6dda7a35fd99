//! The `meshnode` binary: the I/O around the decisions in `mesh-core`. A node needs Linux; elsewhere
//! this is the command line alone.

#![cfg_attr(
    not(target_os = "linux"),
    allow(dead_code, reason = "a node uses the rest of what it shares")
)]

mod cli;
mod credential;
mod flags;
mod load_failure;
mod remote;
mod transport;

#[cfg(target_os = "linux")]
mod admission;
#[cfg(target_os = "linux")]
mod agent;
#[cfg(target_os = "linux")]
mod api;
#[cfg(target_os = "linux")]
mod backup;
#[cfg(target_os = "linux")]
mod catalog;
#[cfg(target_os = "linux")]
mod certificates;
#[cfg(target_os = "linux")]
mod daemon;
#[cfg(target_os = "linux")]
mod doctor;
#[cfg(target_os = "linux")]
mod https;
#[cfg(target_os = "linux")]
mod images;
#[cfg(target_os = "linux")]
mod membership;
#[cfg(target_os = "linux")]
mod net;
#[cfg(target_os = "linux")]
mod policy;
#[cfg(target_os = "linux")]
mod supervisor;
#[cfg(target_os = "linux")]
mod traffic;
#[cfg(target_os = "linux")]
mod webhooks;

fn main() -> std::process::ExitCode {
    cli::main()
}

#[cfg(test)]
#[cfg(target_os = "linux")]
#[path = "../../tests/simulator/mod.rs"]
mod simulator;
