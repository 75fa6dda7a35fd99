//! What the daemon, its keepers and the command line all need of their host.

#[cfg(target_os = "linux")]
pub mod child;
pub mod clock;
pub mod data_dir;
#[cfg(target_os = "linux")]
pub mod host_lock;
pub mod login;
#[cfg(target_os = "linux")]
pub mod socket_path;
pub mod this_program;
