//! This node's own records of its copies of volumes.
//!
//! The catalog can be restored to an earlier state, and a volume can be deleted by hand. These
//! notes keep a task from starting on old or empty data even then.

use std::{fs, io, path::PathBuf};

use mesh_os::data_dir::{DataDir, create_private, sync_parent};

#[derive(Clone, Copy, PartialEq)]
pub enum Note {
    /// A task has used this copy, or it was put here for one.
    InUse,
    /// Another node's copy has replaced it.
    LeftBehind,
}

impl Note {
    const ALL: [Self; 2] = [Self::LeftBehind, Self::InUse];

    /// An empty file, so that no power cut can leave it half written.
    fn path(self, data: &DataDir, volume: &str) -> PathBuf {
        let kind = match self {
            Self::InUse => "in-use",
            Self::LeftBehind => "left-behind",
        };
        data.volume_notes().join(kind).join(volume)
    }

    pub fn of(data: &DataDir, volume: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|note| note.path(data, volume).exists())
    }
}

pub fn set(data: &DataDir, volume: &str, note: Option<Note>) -> io::Result<()> {
    if Note::of(data, volume) == note {
        return Ok(());
    }
    if let Some(path) = note.map(|it| it.path(data, volume)) {
        path.parent().map_or(Ok(()), create_private)?;
        fs::File::create(&path)?;
        sync_parent(&path)?;
    }
    let others =
        Note::ALL.into_iter().filter(|it| Some(*it) != note).map(|it| it.path(data, volume));
    for path in others.filter(|it| it.exists()) {
        fs::remove_file(&path)?;
        sync_parent(&path)?;
    }
    Ok(())
}
