//! The current process: its name, its limits, and running its binary again.

use std::{
    ffi::CStr,
    os::unix::{fs::MetadataExt, process::CommandExt},
    path::PathBuf,
    process::Command,
};

use nix::sys::resource::{Resource, getrlimit, setrlimit};

fn path() -> PathBuf {
    if cfg!(target_os = "linux") {
        "/proc/self/exe".into()
    } else {
        std::env::current_exe().unwrap_or_default()
    }
}

/// A command that runs this binary, even after an upgrade has replaced the file.
pub fn command() -> Command {
    let mut command = Command::new(path());
    command.arg0(std::env::args_os().next().unwrap_or_else(|| "meshnode".into()));
    command
}

/// Identifies this binary. Two builds of one version differ.
pub fn identity() -> String {
    let file = std::fs::metadata(path());
    file.map(|it| format!("{}:{}:{}:{}", it.dev(), it.ino(), it.len(), it.mtime()))
        .unwrap_or_default()
}

/// Without this, `ps` would list the process as `exe`.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
pub fn name_process(name: &CStr) {
    #[cfg(target_os = "linux")]
    let _ = nix::sys::prctl::set_name(name);
}

/// Raises the limit on open files, because each task needs a connection to its keeper.
pub fn allow_many_files() {
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, soft.max(hard.min(65_536)), hard);
    }
}

/// Makes all threads allocate from the main arena, the only one that [`release_memory`] can trim.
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

/// Ignores stop signals unless init sends them, so that `pkill meshnode` does not close the ports.
#[cfg(target_os = "linux")]
pub fn exit_only_for_init() -> std::io::Result<()> {
    use nix::sys::{
        signal::{SigSet, Signal},
        signalfd::SignalFd,
    };

    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]);
    signals.thread_block()?;
    let signals = SignalFd::new(&signals)?;
    std::thread::Builder::new().spawn(move || {
        signals
            .into_iter()
            .any(|it| it.ssi_signo == Signal::SIGTERM as u32 && it.ssi_pid == 1)
            .then(|| std::process::exit(0))
    })?;
    Ok(())
}
