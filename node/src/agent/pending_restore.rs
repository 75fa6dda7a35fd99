//! The record on disk of a restore's last step, which swaps the files in.
//!
//! The catalog decides whether a restore has happened, and this node follows. In between, the
//! record keeps tasks from starting on the files, and tells the next daemon what is left to do.

use std::{fs, io, path::PathBuf};

use mesh_core::{catalog::Location, codec, ids::Index};
use mesh_os::data_dir::{DataDir, sync_parent, write_durably};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Pending {
    pub restore: Index,
    /// Directories beside host paths, into which backups are fetched.
    pub scratch: Vec<PathBuf>,
    pub swaps: Vec<Swap>,
    /// For each swap that is ready, where its `destination` and its `aside` are.
    pub directories: Vec<(PathBuf, PathBuf)>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Swap {
    pub destination: Location,

    /// It has the restored files before the swap, and the replaced ones after it.
    pub aside: Location,

    /// Of the directory with the restored files, which shows whether they have been swapped.
    pub inode: u64,
    /// Whether the destination has files to keep, or `None` if it did not exist.
    pub has_files: Option<bool>,
}

pub struct PendingRestore {
    file: PathBuf,
    current: watch::Sender<Option<Pending>>,
}

impl PendingRestore {
    pub fn load(data: &DataDir) -> Self {
        let file = data.pending_restore();
        let stored = fs::read(&file).ok().and_then(|it| codec::decode(&it).ok());
        Self { file, current: watch::Sender::new(stored) }
    }

    pub fn get(&self) -> Option<Pending> {
        self.current.borrow().clone()
    }

    pub fn set(&self, pending: &Pending) -> io::Result<()> {
        write_durably(&self.file, &codec::encode(pending))?;
        self.current.send_replace(Some(pending.clone()));
        Ok(())
    }

    pub fn clear(&self) -> io::Result<()> {
        if self.file.exists() {
            fs::remove_file(&self.file).and_then(|()| sync_parent(&self.file))?;
        }
        self.current.send_replace(None);
        Ok(())
    }

    /// Waits while a volume or host path for which `is_needed` holds may be about to be swapped.
    pub async fn until_settled(&self, is_needed: impl Fn(&String) -> bool) {
        let is_clear = |it: &Option<Pending>| {
            it.iter().flat_map(|it| &it.swaps).all(|it| !is_needed(it.destination.key()))
        };
        let _ = self.current.subscribe().wait_for(is_clear).await;
    }
}
