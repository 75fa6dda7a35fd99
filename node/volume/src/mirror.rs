//! A copy of a tree on the same host, kept up to date in rounds.

use std::{
    fs::File,
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    time::Instant,
};

use anyhow::{Result, ensure};
use mesh_wire::volume::{Change, Space};
use rustix::fs;

use crate::{
    sender::{Findings, Sender, Sink},
    tree,
    writer::Writer,
};

/// The free space is checked again after this much has been written.
const CHECK_EVERY_BYTES: u64 = 16 << 20;
/// A local copy is cheap, and larger blocks make a smaller journal to go through while frozen.
const BLOCK_BYTES: u64 = 16 << 10;

#[derive(Debug, thiserror::Error)]
#[error("the copy was stopped")]
pub struct Stopped;

/// Tells the caller how many bytes a round has copied, and asks whether to go on.
type Watcher<'a> = &'a mut dyn FnMut(u64) -> bool;

pub struct Mirror {
    sender: Sender,
    root: PathBuf,
    has_reflinks: bool,
}

impl Mirror {
    /// `root` is an empty directory. The journal is kept in `scratch`.
    pub fn new(original: &Path, root: &Path, scratch: &Path) -> Result<Self> {
        let has_reflinks = original.metadata()?.dev() == root.metadata()?.dev() && can_clone(root);
        let sender = Sender::new(original, scratch)?.with_blocks_of(BLOCK_BYTES);
        Ok(Self { sender, root: root.into(), has_reflinks })
    }

    /// What a mirror of a tree of `size` takes on disk.
    pub fn space_for(&self, size: Space) -> Space {
        const BYTES_PER_CLONE: u64 = 1024;
        let bytes = if self.has_reflinks { size.files * BYTES_PER_CLONE } else { size.bytes };
        Space { bytes, ..size }
    }

    /// With `deadline`, the tree's writers are frozen until then. No round may follow an error.
    pub fn round(&mut self, deadline: Option<Instant>, watcher: Watcher) -> Result<Findings> {
        let (writer, Self { sender, root, has_reflinks }) = (Writer::new(&self.root)?, self);
        let has_reflinks = *has_reflinks;
        let mut sink =
            Local { writer, root, has_reflinks, deadline, watcher, copied: 0, checked: 0 };
        sender.round(deadline.is_some(), &mut sink)
    }
}

fn can_clone(directory: &Path) -> bool {
    let attempt = || {
        let [from, to] = [tempfile::tempfile_in(directory)?, tempfile::tempfile_in(directory)?];
        from.write_all_at(b"test", 0)?;
        std::io::Result::Ok(fs::ioctl_ficlone(to, from)?)
    };
    attempt().is_ok()
}

struct Local<'a> {
    writer: Writer,
    root: &'a Path,
    has_reflinks: bool,
    deadline: Option<Instant>,
    watcher: Watcher<'a>,
    copied: u64,
    /// What had been copied when the free space was last checked.
    checked: u64,
}

impl Local<'_> {
    fn advance(&mut self, bytes: u64) -> Result<()> {
        self.copied += bytes;
        let is_late = self.deadline.is_some_and(|it| it <= Instant::now());
        ensure!(!is_late && (self.watcher)(self.copied), Stopped);
        // The tasks may be filling the same disk.
        if self.copied - self.checked >= CHECK_EVERY_BYTES {
            self.checked = self.copied;
            ensure!(tree::spare_space(self.root)?.bytes > 0, "the disk is nearly full");
        }
        Ok(())
    }
}

impl Sink for Local<'_> {
    fn apply(&mut self, change: Change) -> Result<()> {
        match change {
            // No mirror is used after a crash, so it need not be on disk.
            Change::End => Ok(()),
            change => self.advance(0).and_then(|()| self.writer.apply(&change)),
        }
    }

    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.advance(bytes.len() as u64).and_then(|()| self.writer.write(offset, bytes))
    }

    fn reflink(&mut self, file: &File, size: u64) -> Result<bool> {
        let is_cloned = self.has_reflinks && self.writer.reflink(file, size)?;
        self.advance(if is_cloned { size } else { 0 }).map(|()| is_cloned)
    }
}
