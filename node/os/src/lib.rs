//! What the daemon, its keepers and the command line all need of their host.

pub mod clock;
pub mod data_dir;
pub mod host_lock;
pub mod socket_path;
pub mod this_program;
