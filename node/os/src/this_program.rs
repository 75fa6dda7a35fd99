//! This very process: its name, its limits, and running its binary again.

use std::{
    ffi::CStr,
    os::unix::{fs::MetadataExt, process::CommandExt},
    process::Command,
};

use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// It works even after an upgrade has replaced the file.
pub fn command() -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0(std::env::args_os().next().unwrap_or_else(|| "meshnode".into()));
    command
}

/// It differs between two binaries, even of one version.
pub fn identity() -> String {
    let file = std::fs::metadata("/proc/self/exe");
    file.map(|it| format!("{}:{}:{}:{}", it.dev(), it.ino(), it.len(), it.mtime()))
        .unwrap_or_default()
}

/// Without this, `ps` would list the process as `exe`.
pub fn name_process(name: &CStr) {
    let _ = nix::sys::prctl::set_name(name);
}

/// Each task takes a connection to its keeper.
pub fn allow_many_files() {
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, soft.max(hard.min(65_536)), hard);
    }
}

/// Has all threads allocate from one arena, the only one that [`release_memory`] can shrink at its end.
#[allow(unsafe_code)]
pub fn use_one_arena() {
    // SAFETY: it takes no pointer, and locks the allocator itself. Rust has no other way to ask.
    #[cfg(target_env = "gnu")]
    unsafe {
        nix::libc::mallopt(nix::libc::M_ARENA_MAX, 1)
    };
}

/// Gives freed memory back to the host. glibc otherwise keeps most of a peak for good.
#[allow(unsafe_code)]
pub fn release_memory() {
    // SAFETY: it takes no pointer, and locks each arena itself. Rust has no other way to ask.
    #[cfg(target_env = "gnu")]
    unsafe {
        nix::libc::malloc_trim(0)
    };
}
