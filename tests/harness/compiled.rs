//! The built-in policy, compiled once for all the nodes that a test program starts.
//!
//! Real hosts each compile it on their own cores. Here they share a few, and compiling would cost
//! more than everything else that most tests do.

use std::{ffi::OsString, fs, io::Write, path::Path, sync::LazyLock};

use mesh_core::policy::BUILT_IN;
use mesh_policy_host::{Cache, cache::shipped};
use tempfile::NamedTempFile;

/// The cache file's name and contents. The name identifies the module and the compiler, so a node
/// of another version ignores the file.
static BUILT_IN_FILE: LazyLock<(OsString, Vec<u8>)> = LazyLock::new(|| {
    let directory = tempfile::tempdir().unwrap();
    Cache::new(directory.path().into()).unwrap().compile_here(shipped(BUILT_IN).unwrap()).unwrap();
    let file = fs::read_dir(&directory).unwrap().next().unwrap().unwrap();
    (file.file_name(), fs::read(file.path()).unwrap())
});

/// Adds it to a running node's cache. The node maps that file, so it must appear all at once.
pub fn seed(cache: &Path) {
    let (name, code) = &*BUILT_IN_FILE;
    let mut file = NamedTempFile::new_in(cache).unwrap();
    file.write_all(code).unwrap();
    file.persist(cache.join(name)).unwrap();
}
