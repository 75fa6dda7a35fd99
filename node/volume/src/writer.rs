//! Building a tree that nothing else uses yet. No path can lead out of it.

use std::{
    ffi::OsStr,
    fs::File,
    io,
    num::NonZero,
    ops::Range,
    os::unix::{ffi::OsStrExt, fs::FileExt},
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use mesh_wire::volume::{Attributes, Change};
use rustix::{
    fs::{
        self, Advice, AtFlags, FallocateFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps,
        Uid,
    },
    io::Errno,
    process::geteuid,
};
use serde_bytes::Bytes;
use xattr::FileExt as _;

use crate::tree;

/// The host's own SELinux policy assigns this.
const SELINUX_LABEL: &[u8] = b"security.selinux";
const WRITE_BEHIND_BYTES: u64 = 8 << 20;
const NOT_ROOT: &str = "cannot preserve the file's owner; run meshnode as root";

pub struct Writer {
    root: Arc<File>,
    is_root_user: bool,
    /// The directory of the last path, as the next is mostly there too.
    last: (Vec<u8>, Arc<File>),
    open: Option<Open>,
    /// A new file may have attributes already, from its directory's default ACL.
    may_inherit: bool,
}

struct Open {
    file: File,
    path: Vec<u8>,
    /// Where the last write ended, if the file is new.
    end: Option<u64>,
}

impl Writer {
    pub fn new(root: &Path) -> Result<Self> {
        let root = Arc::new(File::open(root)?);
        let may_inherit = root.get_xattr("system.posix_acl_default").is_ok_and(|it| it.is_some());
        Ok(Self {
            last: (Vec::new(), root.clone()),
            root,
            is_root_user: geteuid().is_root(),
            open: None,
            may_inherit,
        })
    }

    pub fn apply(&mut self, change: &Change) -> Result<()> {
        let done = self.write_change(change);
        done.with_context(|| {
            let path = match change {
                Change::Remove(path)
                | Change::MakeDirectory(path)
                | Change::FinishDirectory(path, _)
                | Change::Open { path, .. }
                | Change::Symlink { path, .. }
                | Change::HardLink { path, .. }
                | Change::Special { path, .. } => &path[..],
                _ => self.open.as_ref().map_or(&[][..], |it| &it.path),
            };
            format!("cannot write {}", tree::describe(path))
        })
    }

    fn write_change(&mut self, change: &Change) -> Result<()> {
        match change {
            Change::Remove(path) => {
                let (parent, name) = self.parent_to_change(path)?;
                tree::remove(&parent, name)?;
            }
            Change::MakeDirectory(path) => {
                let (parent, name) = self.parent_to_change(path)?;
                if tree::open_directory(&parent, name).is_err() {
                    self.make(path, |parent, name| fs::mkdirat(parent, name, Mode::RWXU))?;
                }
            }
            Change::FinishDirectory(path, attributes) => {
                self.may_inherit |= !attributes.extended.is_empty();
                self.set_attributes(&*self.directory(path, false)?, attributes, true)?;
            }
            Change::Open { path, is_new } => self.open(path, *is_new)?,
            Change::Write { offset, bytes } => {
                self.write(*offset, bytes)?;
                self.write_behind(*offset..offset.saturating_add(bytes.len() as u64))?;
            }
            Change::Punch { offset, length } => {
                let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                fs::fallocate(&self.opened()?.file, flags, *offset, *length)?;
            }
            Change::Close { size, attributes } => {
                let Open { file, end, .. } = self.opened()?;
                if *end != Some(*size) {
                    file.set_len(*size)?;
                }
                self.set_attributes(file, attributes, end.is_none() || self.may_inherit)?;
                self.open = None;
            }
            Change::Symlink { path, target, attributes } => {
                self.make(path, |parent, name| fs::symlinkat(&target[..], parent, name))?;
                self.set_attributes_at(path, attributes, true)?;
            }
            Change::HardLink { path, original } => {
                let (directory, original) = split(original)?;
                let directory = self.directory(directory, false)?;
                self.make(path, |parent, name| {
                    fs::linkat(&*directory, original, parent, name, AtFlags::empty())
                })?;
            }
            Change::Special { path, device, attributes } => {
                let kind = FileType::from_raw_mode(attributes.mode);
                self.make(path, |parent, name| {
                    fs::mknodat(parent, name, kind, Mode::RUSR | Mode::WUSR, *device)
                })?;
                self.set_attributes_at(path, attributes, false)?;
            }
            Change::End => fs::syncfs(&*self.root)?,
        }
        Ok(())
    }

    fn opened(&self) -> Result<&Open> {
        self.open.as_ref().context("no file is open")
    }

    fn open(&mut self, path: &[u8], is_new: bool) -> Result<()> {
        let flags = OFlags::WRONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let mode = Mode::RUSR | Mode::WUSR;
        let file = if is_new {
            self.make(path, |parent, name| {
                fs::openat(parent, name, flags | OFlags::CREATE | OFlags::EXCL, mode)
            })?
        } else {
            let (parent, name) = self.parent_to_change(path)?;
            match fs::openat(&*parent, name, flags, mode) {
                // This cannot be a symlink, which would have failed with ELOOP.
                Err(Errno::ACCESS) => fs::chmodat(&*parent, name, mode, AtFlags::empty())
                    .and_then(|()| fs::openat(&*parent, name, flags, mode))?,
                opened => opened?,
            }
        };
        self.open = Some(Open { file: file.into(), path: path.into(), end: is_new.then_some(0) });
        Ok(())
    }

    /// Makes the open file share the data of `original`. If it cannot, the file is left empty.
    pub(crate) fn reflink(&mut self, original: &File, size: u64) -> Result<bool> {
        let open = self.open.as_mut().context("no file is open")?;
        // A clone replaces nothing beyond the original's end.
        if open.end.is_none() && open.file.metadata()?.len() > size {
            open.file.set_len(0)?;
        }
        // btrfs refuses between files that differ in `nodatacow`.
        let is_cloned = fs::ioctl_ficlone(&open.file, original).is_ok();
        if !is_cloned {
            open.file.set_len(0)?;
        }
        // The original may have grown, so `Close` must set the length.
        open.end = open.end.filter(|_| !is_cloned);
        Ok(is_cloned)
    }

    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        let open = self.open.as_mut().context("no file is open")?;
        open.end = open.end.map(|_| offset.saturating_add(bytes.len() as u64));
        Ok(open.file.write_all_at(bytes, offset)?)
    }

    /// Sends a large file to the disk while the rest is still arriving, and keeps it from filling
    /// the page cache. The advice starts writing dirty pages, and drops those that are written.
    fn write_behind(&self, written: Range<u64>) -> Result<()> {
        if written.start / WRITE_BEHIND_BYTES != written.end / WRITE_BEHIND_BYTES {
            let start = written.end.saturating_sub(WRITE_BEHIND_BYTES * 32);
            let _ = fs::fadvise(
                &self.opened()?.file,
                start,
                NonZero::new(written.end - start),
                Advice::DontNeed,
            );
        }
        Ok(())
    }

    /// Creates an entry, replacing whatever has that name.
    fn make<T>(
        &mut self,
        path: &[u8],
        make: impl Fn(&File, &[u8]) -> rustix::io::Result<T>,
    ) -> Result<T> {
        let (parent, name) = self.parent_to_change(path)?;
        match make(&parent, name) {
            Err(Errno::EXIST) => {
                tree::remove(&parent, name).and_then(|()| Ok(make(&parent, name)?))
            }
            made => Ok(made?),
        }
    }

    pub(crate) fn parent_to_change<'a>(&mut self, path: &'a [u8]) -> Result<(Arc<File>, &'a [u8])> {
        let (directory, name) = split(path)?;
        // All changes to a directory come through here, so the cached one has never been deleted.
        if self.last.0 != directory {
            self.last = (directory.into(), self.directory(directory, true)?);
        }
        let parent = self.last.1.clone();
        if !self.is_root_user
            && !Mode::from_raw_mode(fs::fstat(&*parent)?.st_mode).contains(Mode::RWXU)
        {
            fs::fchmod(&*parent, Mode::RWXU)?;
        }
        Ok((parent, name))
    }

    /// `may_make` creates missing directories on the way, because an archive need not list them.
    fn directory(&self, path: &[u8], may_make: bool) -> Result<Arc<File>> {
        let mut directory = self.root.clone();
        for (depth, name) in path.split(|it| *it == b'/').filter(|_| !path.is_empty()).enumerate() {
            check(name)?;
            ensure!(
                depth < tree::MAX_DEPTH,
                "the path is nested more than {} deep",
                tree::MAX_DEPTH
            );
            directory = Arc::new(match tree::open_directory(&directory, name) {
                Err(Errno::NOENT) if may_make => {
                    fs::mkdirat(&*directory, name, Mode::RWXU)?;
                    let made = tree::open_directory(&directory, name)?;
                    fs::fchmod(&made, Mode::from_raw_mode(0o755)).map(|()| made)?
                }
                Err(Errno::LOOP | Errno::NOTDIR) => {
                    bail!("the path leads through a link or a file")
                }
                opened => opened?,
            });
        }
        Ok(directory)
    }

    /// The owner goes first, as changing that clears set-id bits and capabilities.
    fn set_attributes(
        &self,
        file: &File,
        attributes: &Attributes,
        may_have_others: bool,
    ) -> Result<()> {
        let (uid, gid) = owner(attributes);
        fs::fchown(file, uid, gid).context(NOT_ROOT)?;
        if !self.is_root_user && (may_have_others || !attributes.extended.is_empty()) {
            fs::fchmod(file, Mode::RWXU)?;
        }
        for name in may_have_others.then(|| file.list_xattr()).into_iter().flatten().flatten() {
            if name.as_bytes() != SELINUX_LABEL
                && !attributes.extended.contains_key(Bytes::new(name.as_bytes()))
            {
                file.remove_xattr(name)?;
            }
        }
        set_extended(attributes, |name, value| file.set_xattr(name, value))?;
        fs::fchmod(file, Mode::from_raw_mode(attributes.mode))?;
        Ok(fs::futimens(file, &times(attributes))?)
    }

    /// Sets attributes by path, for a new entry that cannot be opened.
    fn set_attributes_at(
        &mut self,
        path: &[u8],
        attributes: &Attributes,
        is_link: bool,
    ) -> Result<()> {
        let ((parent, name), (uid, gid)) = (self.parent_to_change(path)?, owner(attributes));
        fs::chownat(&*parent, name, uid, gid, AtFlags::SYMLINK_NOFOLLOW).context(NOT_ROOT)?;
        set_extended(attributes, |key, value| {
            xattr::set(tree::path_in(&parent, name), key, value)
        })?;
        if !is_link {
            fs::chmodat(&*parent, name, Mode::from_raw_mode(attributes.mode), AtFlags::empty())?;
        }
        Ok(fs::utimensat(&*parent, name, &times(attributes), AtFlags::SYMLINK_NOFOLLOW)?)
    }
}

fn set_extended(
    attributes: &Attributes,
    set: impl Fn(&OsStr, &[u8]) -> io::Result<()>,
) -> Result<()> {
    attributes.extended.iter().try_for_each(|(name, value)| {
        match set(OsStr::from_bytes(name), value) {
            Err(_) if name[..] == *SELINUX_LABEL => Ok(()),
            done => done.with_context(|| {
                format!("cannot preserve the attribute {}", String::from_utf8_lossy(name))
            }),
        }
    })
}

/// To the kernel, the highest id means "leave unchanged".
fn owner(attributes: &Attributes) -> (Option<Uid>, Option<Gid>) {
    let given = |id| Some(id).filter(|it| *it != u32::MAX);
    (given(attributes.uid).map(Uid::from_raw), given(attributes.gid).map(Gid::from_raw))
}

fn times(attributes: &Attributes) -> Timestamps {
    let time = |(seconds, nanos): (i64, u32)| Timespec {
        tv_sec: seconds,
        tv_nsec: nanos.min(999_999_999).into(),
    };
    Timestamps {
        last_access: time(attributes.accessed),
        last_modification: time(attributes.modified),
    }
}

fn split(path: &[u8]) -> Result<(&[u8], &[u8])> {
    let (directory, name) = path
        .iter()
        .rposition(|it| *it == b'/')
        .map_or((&[][..], path), |at| (&path[..at], &path[at + 1..]));
    check(name).map(|()| (directory, name))
}

fn check(name: &[u8]) -> Result<()> {
    ensure!(!matches!(name, b"" | b"." | b".."), "the path leads out of the volume");
    Ok(())
}
