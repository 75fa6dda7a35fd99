//! Time and randomness, for all the code in this process.
//!
//! The libraries read both from libc, so these two functions replace libc's own. They pass every
//! call on until [`take_over`].

#![allow(unsafe_code, reason = "only a C function can stand in for libc's")]

use std::{
    cell::Cell,
    ffi::{c_int, c_uint, c_void},
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
};

use nix::libc;

/// The start of 2026, in milliseconds.
const WALL_AT_START: u64 = 1_767_225_600_000;

static IS_SIMULATED: AtomicBool = AtomicBool::new(false);
static NOW: AtomicU64 = AtomicU64::new(100_000);
static WALL_OFFSET: AtomicU64 = AtomicU64::new(0);
static RANDOM: Mutex<Option<fastrand::Rng>> = Mutex::new(None);

thread_local! {
    static IS_STOPPED: Cell<bool> = const { Cell::new(false) };
}

/// A thread that has used randomness before this keeps what it drew.
pub fn take_over(seed: u64) {
    *RANDOM.lock().unwrap() = Some(fastrand::Rng::with_seed(!seed));
    IS_SIMULATED.store(true, SeqCst);
}

/// In milliseconds, as are all times here.
pub fn now() -> u64 {
    NOW.load(SeqCst)
}

pub fn advance(by: u64) {
    NOW.fetch_add(by, SeqCst);
}

/// For the host that runs next.
pub fn set_wall_offset(offset: u64) {
    WALL_OFFSET.store(offset, SeqCst);
}

/// For a thread that waits with a timeout. The kernel goes by its own clock, on which 0 has passed.
pub fn stop_for_this_thread() {
    IS_STOPPED.set(true);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: libc::clockid_t, to: *mut libc::timespec) -> c_int {
    if !IS_SIMULATED.load(SeqCst) {
        // SAFETY: the caller's own arguments, to the call that it meant.
        return unsafe { libc::syscall(libc::SYS_clock_gettime, clock, to) } as c_int;
    }
    let time = match clock {
        libc::CLOCK_REALTIME => WALL_AT_START + now() + WALL_OFFSET.load(SeqCst),
        libc::CLOCK_MONOTONIC if IS_STOPPED.get() => 0,
        _ => now(),
    } as i64;
    // SAFETY: the caller gives room for one.
    unsafe { to.write(libc::timespec { tv_sec: time / 1000, tv_nsec: time % 1000 * 1_000_000 }) };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(to: *mut c_void, length: usize, flags: c_uint) -> isize {
    match RANDOM.lock().unwrap().as_mut().filter(|_| length > 0) {
        Some(random) => {
            // SAFETY: the caller gives room for `length` bytes.
            (0..length).for_each(|at| unsafe { to.cast::<u8>().add(at).write(random.u8(..)) });
            length as isize
        }
        // SAFETY: the caller's own arguments, to the call that it meant.
        None => unsafe { libc::syscall(libc::SYS_getrandom, to, length, flags) as isize },
    }
}
