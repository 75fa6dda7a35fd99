//! The `meshnode` binary: the I/O around the decisions in `mesh-core`.

mod admission;
mod agent;
mod api;
mod backup;
mod catalog;
mod certificates;
mod cli;
mod daemon;
mod doctor;
mod flags;
mod https;
mod membership;
mod net;
mod policy;
mod supervisor;
mod traffic;
mod webhooks;

fn main() -> std::process::ExitCode {
    cli::main()
}
