//! The `meshnode` binary: the I/O around the decisions in `mesh-core`. A node needs Linux, so on
//! other systems this is only the command line.

// Not `cfg_select!`, because rustfmt skips the modules that are declared in it.
cfg_if::cfg_if! {
    if #[cfg(target_os = "linux")] {
        mod admission;
        mod agent;
        mod api;
        mod backup;
        mod catalog;
        mod certificates;
        mod daemon;
        mod doctor;
        mod host;
        mod host_control;
        mod http_client;
        mod images;
        mod membership;
        mod monitor;
        mod net;
        mod policy;
        mod supervisor;
        mod traffic;
        mod webhooks;

        #[cfg(test)]
        #[path = "../../tests/simulator/mod.rs"]
        mod simulator;

        type HostCommands = host::Command;
    } else {
        type HostCommands = mesh_cli::NoHostCommands;
    }
}

fn main() -> std::process::ExitCode {
    mesh_cli::main::<HostCommands>()
}
