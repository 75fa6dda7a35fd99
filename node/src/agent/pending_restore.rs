//! The record on disk of a restore's last step, which swaps the files in.
//!
//! The catalog decides whether a restore has happened, and this node follows. In between, the
//! record keeps tasks from starting on the files, and tells the next daemon what is left to do.

use std::{fs, io, path::PathBuf};

use anyhow::{Context, Result};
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
    /// A record that cannot be read is an error: without it, a task could start on the old files.
    pub fn load(data: &DataDir) -> Result<Self> {
        let file = data.pending_restore();
        let read = || match fs::read(&file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => anyhow::Ok(None),
            bytes => Ok(Some(codec::decode(&bytes?)?)),
        };
        let stored = read().with_context(|| {
            format!(
                "cannot read {}, which records a restore that was under way; if it is damaged, \
                 delete it, and run that restore again",
                file.display()
            )
        })?;
        Ok(Self { file, current: watch::Sender::new(stored) })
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_record_is_an_error_and_a_missing_one_is_not() {
        let directory = tempfile::tempdir().unwrap();
        let data = DataDir::at(directory.path()).unwrap();
        assert!(PendingRestore::load(&data).unwrap().get().is_none());
        fs::write(data.pending_restore(), [1]).unwrap();
        let error = PendingRestore::load(&data).err().unwrap();
        assert!(error.to_string().contains("pending-restore"), "{error}");
    }
}
