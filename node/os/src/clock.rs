//! The two clocks whose readings are passed to the pure code.

use std::time::{SystemTime, UNIX_EPOCH};

use mesh_core::time::{Timestamp, millis};

/// For the catalog, and for people.
pub fn wall() -> Timestamp {
    Timestamp(SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, millis))
}

/// For timeouts and leases. The daemon and its keepers share this clock. It never jumps, and
/// counts the time that the host spends suspended.
#[cfg(target_os = "linux")]
pub fn monotonic() -> Timestamp {
    let now =
        nix::time::ClockId::CLOCK_BOOTTIME.now().expect("Linux has had this clock since 2.6.39");
    Timestamp(millis(now.into()))
}
