//! The files that can change without their `ctime` changing.
//!
//! A write through `mmap` updates the times only when it faults, which it does once for each page
//! until that page is written back. A new mapping always faults, so only existing ones matter.

use std::collections::HashSet;

use procfs::process::{MMPermissions, all_processes};

/// The inodes that some process has mapped for writing. The devices are left out, because on btrfs
/// and overlayfs they differ from `stat`'s. A false match only makes a file be read again.
pub fn inodes() -> HashSet<u64> {
    let processes = all_processes().into_iter().flatten().flatten();
    let maps = processes.filter_map(|it| it.maps().ok()).flatten();
    let writable =
        maps.filter(|it| it.perms.contains(MMPermissions::WRITE | MMPermissions::SHARED));
    writable.map(|it| it.inode).collect()
}
