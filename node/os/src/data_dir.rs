//! The layout of a node's data directory.

use std::{
    collections::BTreeSet,
    fs::{self, File, TryLockError},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use mesh_core::ids::{ServiceId, TaskId};

pub const SYSTEM_DIR: &str = "/var/lib/meshnode";

#[derive(Clone, Debug)]
pub struct DataDir(PathBuf);

impl DataDir {
    pub fn at(path: &Path) -> Result<Self> {
        std::path::absolute(path)
            .map(Self)
            .with_context(|| format!("cannot use {path:?} as the data directory"))
    }

    pub fn given_or_default(given: Option<PathBuf>) -> Result<Self> {
        Self::at(&given.map_or_else(Self::default_path, Ok)?)
    }

    pub fn default_path() -> Result<PathBuf> {
        if nix::unistd::geteuid().is_root() {
            return Ok(SYSTEM_DIR.into());
        }
        let state =
            std::env::var_os("XDG_STATE_HOME").filter(|it| !it.is_empty()).map(PathBuf::from);
        let state = state.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
        Ok(state
            .context("there is no home directory to keep data in; give --data-dir")?
            .join("meshnode"))
    }

    /// Creates the directory if need be, and keeps other nodes out for as long as the file is open.
    pub fn lock(&self) -> Result<File> {
        let path = self.0.display();
        let open = || {
            create_private(&self.0)?;
            let images = [self.images(), self.layers()];
            let policies = [self.blobs(), self.compiled()];
            for directory in [[self.tasks(), self.volumes()], images, policies].concat() {
                create_private(&directory)?;
            }
            File::options().create(true).append(true).open(self.0.join("lock"))
        };
        let lock = open().with_context(|| {
            format!("cannot write to the data directory {path}; choose another with --data-dir")
        })?;
        match lock.try_lock() {
            Ok(()) => Ok(lock),
            Err(TryLockError::WouldBlock) => {
                bail!(
                    "the data directory {path} is in use by another meshnode; stop that one, or \
                     choose another with --data-dir"
                )
            }
            Err(TryLockError::Error(error)) => {
                Err(error).with_context(|| format!("cannot lock {path}"))
            }
        }
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn socket(&self) -> PathBuf {
        self.0.join("meshnode.sock")
    }

    /// The node's key, and its copy of the catalog.
    pub fn store(&self) -> PathBuf {
        self.0.join("catalog.redb")
    }

    pub fn blobs(&self) -> PathBuf {
        self.0.join("blobs")
    }

    /// A cache of machine code for policies.
    pub fn compiled(&self) -> PathBuf {
        self.0.join("compiled")
    }

    pub fn volumes(&self) -> PathBuf {
        self.0.join("volumes")
    }

    /// A note of each volume that has been in use on this node.
    pub fn volume_notes(&self) -> PathBuf {
        self.0.join("volume-notes")
    }

    /// Exists while a snapshot may have tasks frozen, and names them.
    pub fn frozen_tasks(&self) -> PathBuf {
        self.0.join("frozen-tasks")
    }

    /// Exists while a restore's files may have to be swapped in.
    pub fn pending_restore(&self) -> PathBuf {
        self.0.join("pending-restore")
    }

    /// For each set of volumes that this node sends to standbys, its last snapshot's version.
    pub fn snapshot_versions(&self) -> PathBuf {
        self.0.join("snapshot-versions")
    }

    /// restic's cache of the backup repository's index.
    pub fn restic_cache(&self) -> PathBuf {
        self.0.join("restic-cache")
    }

    /// A note of each image that this node pulled or loaded, and so may remove.
    pub fn images(&self) -> PathBuf {
        self.0.join("images")
    }

    /// The blobs of the images that the mesh stores itself.
    pub fn layers(&self) -> PathBuf {
        self.0.join("layers")
    }

    /// A cache of the other nodes' healthy tasks.
    pub fn offers(&self) -> PathBuf {
        self.0.join("offers")
    }

    pub fn access_logs(&self) -> PathBuf {
        self.0.join("access")
    }

    pub fn access_log(&self, service: ServiceId) -> PathBuf {
        self.access_logs().join(service.to_string())
    }

    pub fn tasks(&self) -> PathBuf {
        self.0.join("tasks")
    }

    /// A task's keeper socket, logs and home.
    pub fn task(&self, id: TaskId) -> PathBuf {
        self.tasks().join(id.to_string())
    }

    /// The last lines of the failed tasks that the catalog has forgotten, by task.
    pub fn failed_tasks(&self) -> PathBuf {
        self.0.join("failed")
    }

    /// This node's share of what services and hosts have used.
    pub fn history(&self) -> PathBuf {
        self.0.join("history")
    }

    /// The binaries and the outcome of the last `node upgrade`.
    pub fn upgrade(&self) -> PathBuf {
        self.0.join("upgrade")
    }

    /// Empty. It was last modified when this node last saw a quorum.
    pub fn last_quorum(&self) -> PathBuf {
        self.0.join("last-quorum")
    }

    /// Every task that has a directory.
    pub fn task_ids(&self) -> Vec<TaskId> {
        let entries = fs::read_dir(self.tasks()).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
    }
}

pub fn create_private(directory: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(directory)
}

/// Writes a private file such that a crash leaves all of it or none.
pub fn write_durably(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let directory = File::open(parent(path))?;
    let mut file = tempfile::NamedTempFile::new_in(parent(path))?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    directory.sync_all()
}

/// Deletes the files of `directory` that are not `wanted`, except recent ones: a module arrives
/// before the change that refers to it.
pub fn delete_unused(directory: &Path, wanted: &BTreeSet<PathBuf>) {
    const KEPT_FOR: Duration = Duration::from_secs(900);
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        let age =
            entry.metadata().and_then(|it| it.modified()).ok().and_then(|time| time.elapsed().ok());
        if !wanted.contains(&entry.path()) && age.is_some_and(|age| age > KEPT_FOR) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

pub fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(parent(path))?.sync_all()
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
