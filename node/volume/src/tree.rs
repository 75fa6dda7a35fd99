//! Looking at a tree through descriptors.

use std::{
    collections::{BTreeMap, HashMap, HashSet, hash_map::Entry},
    ffi::OsStr,
    fs::File,
    io,
    os::{
        fd::AsRawFd,
        unix::ffi::{OsStrExt, OsStringExt},
    },
    path::{Path, PathBuf},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, Result, ensure};
use mesh_core::model::FileCount;
use mesh_wire::volume::{Attributes, Contents, Space};
use rustix::{
    fs::{self, AtFlags, Dir, FileType, Mode, OFlags, RenameFlags, Stat},
    io::Errno,
};
use serde_bytes::ByteBuf;
use xattr::FileExt;

/// Each level holds a descriptor and a frame of the stack.
pub const MAX_DEPTH: usize = 256;
const MOST_RESERVED_BYTES: u64 = 512 << 20;

/// One name in a directory.
pub struct Node<'a> {
    pub directory: &'a File,
    pub name: &'a [u8],
    pub stat: Stat,
}

impl<'a> Node<'a> {
    /// `None` if the name no longer exists.
    pub fn find(directory: &'a File, name: &'a [u8]) -> io::Result<Option<Self>> {
        Ok(unless_gone(fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW))?.map(|stat| Self {
            directory,
            name,
            stat,
        }))
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.stat.st_mode)
    }

    /// Opens a file or a directory. `None` if the name now refers to another.
    pub fn open(&self) -> io::Result<Option<File>> {
        let flags =
            OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let open = |flags| fs::openat(self.directory, self.name, flags, Mode::empty());
        let opened = open(flags | OFlags::NOATIME)
            .or_else(|error| if error == Errno::PERM { open(flags) } else { Err(error) });
        let Some(file) = unless_gone(opened)? else { return Ok(None) };
        let now = fs::fstat(&file)?;
        Ok(((now.st_ino, FileType::from_raw_mode(now.st_mode)) == (self.stat.st_ino, self.kind()))
            .then(|| file.into()))
    }

    pub fn link_target(&self) -> io::Result<Option<Vec<u8>>> {
        Ok(unless_gone(fs::readlinkat(self.directory, self.name, []))?.map(|it| it.into_bytes()))
    }

    /// Reads the attributes by path, for an entry that cannot be opened.
    pub fn attributes(&self) -> io::Result<Attributes> {
        let path = path_in(self.directory, self.name);
        attributes(&self.stat, xattr::list(&path), |name| xattr::get(&path, name))
    }
}

fn unless_gone<T>(result: rustix::io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(Errno::NOENT | Errno::LOOP | Errno::NXIO | Errno::INVAL) => Ok(None),
        result => Ok(Some(result?)),
    }
}

pub fn attributes_of(file: &File, stat: &Stat) -> io::Result<Attributes> {
    attributes(stat, file.list_xattr(), |name| file.get_xattr(name))
}

fn attributes(
    stat: &Stat,
    names: io::Result<xattr::XAttrs>,
    get: impl Fn(&OsStr) -> io::Result<Option<Vec<u8>>>,
) -> io::Result<Attributes> {
    let mut extended = BTreeMap::new();
    let names = names.map(Some).or_else(|error| {
        if [io::ErrorKind::Unsupported, io::ErrorKind::NotFound].contains(&error.kind()) {
            Ok(None)
        } else {
            Err(error)
        }
    })?;
    for name in names.into_iter().flatten() {
        extended.extend(get(&name)?.map(|value| (ByteBuf::from(name.into_vec()), value.into())));
    }
    Ok(Attributes {
        mode: stat.st_mode,
        uid: stat.st_uid,
        gid: stat.st_gid,
        accessed: (stat.st_atime, stat.st_atime_nsec as u32),
        modified: (stat.st_mtime, stat.st_mtime_nsec as u32),
        extended,
    })
}

/// A path for the system calls that have no `*at` form.
pub fn path_in(directory: &File, name: &[u8]) -> PathBuf {
    Path::new("/proc/self/fd").join(directory.as_raw_fd().to_string()).join(OsStr::from_bytes(name))
}

/// The directory's entries, sorted.
pub fn names(directory: &File, depth: usize) -> Result<Vec<Vec<u8>>> {
    ensure!(depth <= MAX_DEPTH, "directories are nested more than {MAX_DEPTH} deep");
    let entries =
        Dir::read_from(directory)?.map(|entry| entry.map(|it| it.file_name().to_bytes().to_vec()));
    let mut names: Vec<_> = entries.collect::<Result<_, _>>()?;
    names.retain(|name| name != b"." && name != b"..");
    names.sort_unstable();
    names.dedup();
    Ok(names)
}

pub fn join(path: &[u8], name: &[u8]) -> Vec<u8> {
    if path.is_empty() { name.into() } else { [path, name].join(&b'/') }
}

pub fn describe(path: &[u8]) -> String {
    format!("./{}", String::from_utf8_lossy(&path[..path.len().min(512)]))
}

/// The first path that a walk has met of each file with several names.
#[derive(Default)]
pub struct HardLinks(HashMap<(u64, u64), Vec<u8>>);

impl HardLinks {
    pub fn original_of(&self, node: &Node) -> Option<&Vec<u8>> {
        self.0.get(&(node.stat.st_dev, node.stat.st_ino)).filter(|_| node.stat.st_nlink > 1)
    }

    pub fn note(&mut self, node: &Node, path: &[u8]) {
        if node.stat.st_nlink > 1
            && node.kind() != FileType::Directory
            && let Entry::Vacant(entry) = self.0.entry((node.stat.st_dev, node.stat.st_ino))
        {
            entry.insert(path.into());
        }
    }
}

/// Calls `visit` with everything below `root`.
fn walk(root: &Path, visit: &mut dyn FnMut(&Node)) -> Result<()> {
    fn below(directory: &File, depth: usize, visit: &mut dyn FnMut(&Node)) -> Result<()> {
        for name in names(directory, depth)? {
            let Some(node) = Node::find(directory, &name)? else { continue };
            visit(&node);
            if node.kind() == FileType::Directory
                && let Some(inner) = node.open()?
            {
                below(&inner, depth + 1, visit)?;
            }
        }
        Ok(())
    }
    below(&File::open(root)?, 0, visit)
}

/// Leaves out the root itself, so that an empty volume has no files.
pub fn measure(root: &Path) -> Result<Contents> {
    let (mut contents, mut linked) = (Contents::default(), HashSet::new());
    walk(root, &mut |node @ Node { stat, .. }| {
        if node.kind() == FileType::Directory || stat.st_nlink == 1 || linked.insert(stat.st_ino) {
            contents.space.bytes += stat.st_blocks as u64 * 512;
            contents.space.files += 1;
        }
        let seconds = u64::try_from(stat.st_mtime).unwrap_or(0);
        contents.written_at.0 = contents.written_at.0.max(seconds.saturating_mul(1000));
    })?;
    Ok(contents)
}

/// Counts each name of a file with several, as restic does.
pub fn count_files(root: &Path) -> Result<FileCount> {
    let mut count = FileCount::default();
    walk(root, &mut |node| {
        if node.kind() == FileType::RegularFile {
            count.files += 1;
            count.bytes += node.stat.st_size as u64;
        }
    })?;
    Ok(count)
}

pub fn change_time(stat: &Stat) -> SystemTime {
    UNIX_EPOCH + Duration::new(stat.st_ctime.max(0) as u64, stat.st_ctime_nsec as u32)
}

/// Whether any `ctime` in the tree lies between `start` and now.
pub fn changed_since(root: &Path, start: SystemTime) -> Result<bool> {
    let is_new = |stat: &Stat| (start..=SystemTime::now()).contains(&change_time(stat));
    let mut has_changed = false;
    walk(root, &mut |node| has_changed |= is_new(&node.stat))?;
    Ok(has_changed || is_new(&fs::stat(root)?))
}

/// The free space, less a reserve for the tasks that write to the same disk.
pub fn spare_space(path: &Path) -> Result<Space> {
    let (disk, free) = (fs::statvfs(path)?, free_space(path)?);
    let reserve = (disk.f_blocks.saturating_mul(disk.f_frsize) / 10).min(MOST_RESERVED_BYTES);
    Ok(Space { bytes: free.bytes.saturating_sub(reserve), ..free })
}

pub fn free_space(path: &Path) -> Result<Space> {
    let it = fs::statvfs(path)?;
    // Some file systems have no fixed number of files.
    Ok(Space {
        bytes: it.f_bavail.saturating_mul(it.f_frsize),
        files: if it.f_files == 0 { u64::MAX } else { it.f_favail },
    })
}

/// Swaps two directories on one file system, atomically and durably.
pub fn exchange(a: &Path, b: &Path) -> Result<()> {
    fs::renameat_with(fs::CWD, a, fs::CWD, b, RenameFlags::EXCHANGE)
        .context("the file system cannot exchange two directories atomically")?;
    [a, b].into_iter().filter_map(Path::parent).try_for_each(|it| Ok(File::open(it)?.sync_all()?))
}

/// Removes recursively, including read-only directories. A missing name is not an error.
pub fn remove(directory: &File, name: &[u8]) -> Result<()> {
    match fs::unlinkat(directory, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => {}
        result => return Ok(unless_gone(result).map(drop)?),
    }
    let inner = open_directory(directory, name)?;
    fs::fchmod(&inner, Mode::RWXU)?;
    names(&inner, 0)?.iter().try_for_each(|name| remove(&inner, name))?;
    Ok(fs::unlinkat(directory, name, AtFlags::REMOVEDIR)?)
}

pub fn remove_all(path: &Path) -> Result<()> {
    let (parent, name) =
        path.parent().zip(path.file_name()).context("cannot remove the root directory")?;
    remove(&File::open(parent)?, name.as_bytes())
}

pub fn open_directory(parent: &File, name: &[u8]) -> rustix::io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    fs::openat(parent, name, flags, Mode::empty()).map(File::from)
}
