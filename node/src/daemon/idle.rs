//! Giving memory back once the mesh is quiet.

use std::{sync::Arc, time::Duration};

use mesh_os::this_program;
use nix::libc::{MADV_DONTNEED, madvise};
use procfs::process::{MMPermissions, MMapPath, MemoryMap, Process};
use tokio::{task::spawn_blocking, time::timeout};

use crate::catalog::Replica;

const QUIET_FOR: Duration = Duration::from_secs(10);

pub async fn keep_releasing_memory(replica: Arc<Replica>) {
    let mut catalogs = replica.subscribe();
    loop {
        while let Ok(Ok(())) = timeout(QUIET_FOR, catalogs.changed()).await {}
        let _ = spawn_blocking(|| (this_program::release_memory(), unmap_code())).await;
        if catalogs.changed().await.is_err() {
            return;
        }
    }
}

/// The kernel maps up to megabytes of code around each page that is used, and most of that ran only
/// once. Unmapped, it is plain page cache, which the host reclaims first.
#[allow(unsafe_code)]
fn unmap_code() {
    let maps = Process::myself().and_then(|it| it.smaps());
    for map in maps.into_iter().flatten().filter(is_unchanged_file) {
        let (start, end) = (map.address.0 as usize, map.address.1 as usize);
        // SAFETY: the mapping is read-only and has only its file's pages, so the next access reads
        // the same bytes. The program is never unmapped, so the range is still its own.
        unsafe { madvise(start as *mut _, end - start, MADV_DONTNEED) };
    }
}

/// Of this program alone: a compiled policy's file may be unmapped at any time.
fn is_unchanged_file(map: &MemoryMap) -> bool {
    let MMapPath::Path(path) = &map.pathname else { return false };
    std::env::current_exe().is_ok_and(|it| it == *path)
        && !map.perms.contains(MMPermissions::WRITE)
        && map.extension.map.get("Anonymous") == Some(&0)
}
