//! Settings for another program that the daemon runs.

use std::{os::unix::process::CommandExt, process::Command};

use nix::{
    libc,
    sys::{prctl, signal::Signal},
};

const NICENESS: libc::c_int = 10;
/// The lowest level of the best-effort class. The idle class would never finish on a busy disk.
const IO_PRIORITY: libc::c_int = 2 << 13 | 7;
const IOPRIO_WHO_PROCESS: libc::c_int = 1;

/// The program gets SIGINT when the thread that starts it ends, as it does if the daemon is killed.
#[allow(unsafe_code)]
pub fn interrupt_with_parent(command: &mut Command, is_low_priority: bool) {
    let in_child = move || {
        if is_low_priority {
            // SAFETY: nix wraps neither call. They take no pointer, and may fail harmlessly.
            unsafe {
                libc::nice(NICENESS);
                libc::syscall(libc::SYS_ioprio_set, IOPRIO_WHO_PROCESS, 0, IO_PRIORITY);
            }
        }
        Ok(prctl::set_pdeathsig(Signal::SIGINT)?)
    };
    // SAFETY: these settings must be made between fork and exec, before the program has threads.
    // The closure only makes system calls.
    unsafe { command.pre_exec(in_child) };
}
