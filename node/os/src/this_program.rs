//! The current process: its name, its limits, and running its binary again.

use std::{
    ffi::CStr,
    io,
    os::{
        fd::OwnedFd,
        unix::{fs::MetadataExt, net::UnixStream, process::CommandExt},
    },
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use mesh_core::ids::Digest;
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

/// The command for one of a node's helper processes, which inherit nothing from the daemon.
pub fn helper(subcommand: &str, data_dir: &Path) -> tokio::process::Command {
    let mut helper = tokio::process::Command::from(command());
    helper.arg(subcommand).arg(data_dir).env_clear().current_dir("/").stderr(Stdio::null());
    helper
}

/// Starts a helper that calls [`become_helper`], and returns it with a connection to it.
pub fn spawn_helper(
    subcommand: &str,
    data_dir: &Path,
) -> io::Result<(tokio::process::Child, tokio::net::UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut helper = helper(subcommand, data_dir);
    let child = helper.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).spawn()?;
    ours.set_nonblocking(true)?;
    Ok((child, tokio::net::UnixStream::from_std(ours)?))
}

/// Identifies this binary. Two builds of one version differ.
pub fn identity() -> String {
    let file = std::fs::metadata(path());
    file.map(|it| format!("{}:{}:{}:{}", it.dev(), it.ino(), it.len(), it.mtime()))
        .unwrap_or_default()
}

pub fn digest() -> io::Result<Digest> {
    Digest::of_stream(std::fs::File::open(path())?)
}

/// Where this binary was when it was started, even if another has replaced it since.
pub fn installed_path() -> io::Result<PathBuf> {
    let path = std::env::current_exe()?;
    Ok(path
        .to_str()
        .and_then(|it| it.strip_suffix(" (deleted)"))
        .map_or(path.clone(), PathBuf::from))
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

/// Keeps a few MiB of freed memory until [`release_memory`]. Otherwise a large buffer that each
/// request allocates and frees is mapped and zeroed anew each time.
#[allow(unsafe_code)]
pub fn keep_freed_memory() {
    // SAFETY: it takes no pointer, and locks the allocator itself. Rust has no other way to ask.
    #[cfg(target_env = "gnu")]
    unsafe {
        nix::libc::mallopt(nix::libc::M_MMAP_THRESHOLD, 2 << 20);
        nix::libc::mallopt(nix::libc::M_TRIM_THRESHOLD, 4 << 20)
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

/// Detaches from the daemon, and returns the connection to it. From here on only init can stop this
/// process with a signal, so that `pkill meshnode` does not close the ports.
#[cfg(target_os = "linux")]
pub fn become_helper(name: &CStr) -> io::Result<UnixStream> {
    use nix::sys::{
        signal::{SigSet, Signal},
        signalfd::SignalFd,
    };

    name_process(name);
    let _ = nix::unistd::setsid();
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]);
    signals.thread_block()?;
    let signals = SignalFd::new(&signals)?;
    std::thread::Builder::new().spawn(move || {
        signals
            .into_iter()
            .any(|it| it.ssi_signo == Signal::SIGTERM as u32 && it.ssi_pid == 1)
            .then(|| std::process::exit(0))
    })?;
    let daemon = UnixStream::from(std::os::fd::AsFd::as_fd(&io::stdin()).try_clone_to_owned()?);
    daemon.set_nonblocking(true).map(|()| daemon)
}
