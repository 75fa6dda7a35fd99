//! The process that forks keepers.
//!
//! A fork of a small, single-threaded process takes a fraction of the time and memory that
//! running the whole binary for each task would. The zygote ends with its daemon.

use std::{
    ffi::CStr,
    io::{self, BufRead, Write},
    path::Path,
};

use mesh_core::ids::TaskId;
use mesh_os::{data_dir::DataDir, this_program};
use nix::{
    sys::signal::{SigHandler, SigSet, Signal, signal},
    unistd::{self, ForkResult},
};

use crate::{socket::Listener, watch};

pub(crate) const KEEPER_NAME: &CStr = c"meshnode-keeper";

/// Reads task ids, one to a line, and answers each with an empty line or an error.
pub fn main(data: &DataDir) -> io::Result<()> {
    this_program::name_process(c"meshnode-zygote");
    // Out of reach of the terminal's Ctrl-C, which is meant for the daemon.
    let _ = unistd::setsid();
    reap_children_unasked(true)?;
    for line in io::stdin().lock().lines() {
        let task = line?.parse::<TaskId>().map_err(io::Error::other)?;
        let error = fork_keeper(&data.task(task)).err().map(|error| error.to_string());
        writeln!(io::stdout(), "{}", error.unwrap_or_default())?;
    }
    Ok(())
}

#[allow(unsafe_code)]
fn fork_keeper(directory: &Path) -> io::Result<()> {
    let mut listener = Listener::bind(directory)?;
    // SAFETY: only `fork` makes a process this cheaply, and it is sound because the zygote has one
    // thread: the child inherits no lock that another holds.
    if let ForkResult::Child = unsafe { unistd::fork() }? {
        let kept = become_keeper().and_then(|()| watch::keep(directory, &mut listener));
        listener.remove();
        std::process::exit(i32::from(kept.is_err()));
    }
    Ok(())
}

fn become_keeper() -> io::Result<()> {
    this_program::name_process(KEEPER_NAME);
    unistd::setsid()?;
    let null = std::fs::File::options().read(true).write(true).open("/dev/null")?;
    unistd::dup2_stdin(&null)?;
    unistd::dup2_stdout(&null)?;
    reap_children_unasked(false)?;
    // The daemon shares its name and command line, and `pkill meshnode` must not end every task.
    // Only a SIGTERM from init is handled.
    SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]).thread_block()?;
    Ok(nix::sys::prctl::set_child_subreaper(true)?)
}

#[allow(unsafe_code)]
fn reap_children_unasked(unasked: bool) -> io::Result<()> {
    let handler = if unasked { SigHandler::SigIgn } else { SigHandler::SigDfl };
    // SAFETY: the kernel reaps only for a parent that ignores SIGCHLD. No handler is installed,
    // so no code runs in a signal's context.
    unsafe { signal(Signal::SIGCHLD, handler) }?;
    Ok(())
}
