//! A tree as a tar archive, in the form that GNU tar writes with `--sparse --xattrs`.

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, Read, Write},
    os::unix::ffi::OsStrExt,
    path::Path,
};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use mesh_wire::volume::Attributes;
use rustix::fs::{self, FileType, SeekFrom};
use tar::{Builder, EntryType, Header};

use crate::tree::{self, HardLinks, Node};

pub const XATTR: &str = "SCHILY.xattr.";
/// For a value with a line feed, which the `tar` crate could not read back as it is.
pub const ENCODED_XATTR: &str = "LIBARCHIVE.xattr.";

/// Sockets and devices are left out. After an error, also from the final `check`, the archive has
/// no end marker, so no reader mistakes it for a complete one.
pub fn export(root: &Path, output: impl Write, check: impl FnOnce() -> Result<()>) -> Result<()> {
    let root = File::open(root)?;
    let mut export =
        Export { archive: Builder::new(Abortable(Some(output))), links: HardLinks::default() };
    let written = export.directory(&root, b"", 0).and_then(|()| check());
    if written.is_err() {
        export.archive.get_mut().0 = None;
    }
    written.and_then(|()| Ok(export.archive.into_inner()?.flush()?))
}

/// Needed because a builder writes the end marker even when it is dropped.
struct Abortable<W>(Option<W>);

impl<W: Write> Write for Abortable<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.as_mut().ok_or(io::ErrorKind::BrokenPipe)?.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.as_mut().ok_or(io::ErrorKind::BrokenPipe)?.flush()
    }
}

struct Export<W: Write> {
    archive: Builder<W>,
    links: HardLinks,
}

impl<W: Write> Export<W> {
    fn directory(&mut self, directory: &File, path: &[u8], depth: usize) -> Result<()> {
        let attributes = tree::attributes_of(directory, &fs::fstat(directory)?)?;
        let mut header = self.begin(EntryType::Directory, &attributes)?;
        let own = if path.is_empty() { b"./".into() } else { [path, b"/"].concat() };
        self.archive.append_data(&mut header, as_path(&own), io::empty())?;
        for name in tree::names(directory, depth)? {
            let path = tree::join(path, &name);
            let unreadable = || format!("cannot read {}", tree::describe(&path));
            let Some(node) = Node::find(directory, &name).with_context(unreadable)? else {
                continue;
            };
            if node.kind() != FileType::Directory {
                self.entry(&node, &path).with_context(unreadable)?;
            } else if let Some(inner) = node.open().with_context(unreadable)? {
                self.directory(&inner, &path, depth + 1)?;
            }
        }
        Ok(())
    }

    fn entry(&mut self, node: &Node, path: &[u8]) -> Result<()> {
        match (node.kind(), self.links.original_of(node).cloned()) {
            (_, Some(original)) => self.link(EntryType::Link, node, path, &original)?,
            (FileType::RegularFile, _) => {
                let Some(file) = node.open()? else { return Ok(()) };
                self.file(file, node, path)?;
            }
            (FileType::Symlink, _) => {
                let Some(target) = node.link_target()? else { return Ok(()) };
                self.link(EntryType::Symlink, node, path, &target)?;
            }
            (FileType::Fifo, _) => {
                let mut header = self.begin(EntryType::Fifo, &node.attributes()?)?;
                self.archive.append_data(&mut header, as_path(path), io::empty())?;
            }
            _ => return Ok(()),
        }
        self.links.note(node, path);
        Ok(())
    }

    fn link(&mut self, kind: EntryType, node: &Node, path: &[u8], target: &[u8]) -> Result<()> {
        let mut header = self.begin(kind, &node.attributes()?)?;
        // The builder would normalise a short target, and `a//b/.` must stay as it is.
        Ok(match header.set_link_name_literal(target) {
            Ok(()) => self.archive.append_data(&mut header, as_path(path), io::empty()),
            Err(_) => self.archive.append_link(&mut header, as_path(path), as_path(target)),
        }?)
    }

    fn file(&mut self, mut file: File, node: &Node, path: &[u8]) -> Result<()> {
        let size = node.stat.st_size as u64;
        let mut header =
            self.begin(EntryType::Regular, &tree::attributes_of(&file, &node.stat)?)?;
        let is_sparse = fs::seek(&file, SeekFrom::Hole(0)).is_ok_and(|hole| hole < size);
        fs::seek(&file, SeekFrom::Start(0))?;
        if is_sparse {
            self.archive.append_file(as_path(path), &mut file)?;
            ensure!(
                file.metadata()?.len() == size,
                "the file's size changed during the export; leave --no-snapshot out"
            );
            return Ok(());
        }
        header.set_size(size);
        let content = file.chain(io::repeat(0)).take(size);
        Ok(self.archive.append_data(&mut header, as_path(path), content)?)
    }

    /// Writes the PAX records for what a header cannot hold, and returns the header.
    fn begin(&mut self, kind: EntryType, attributes: &Attributes) -> Result<Header> {
        let (seconds, nanos) = attributes.modified;
        let mut records = Vec::from_iter(
            (nanos > 0 || seconds < 0)
                .then(|| ("mtime".to_owned(), decimal(seconds, nanos).into_bytes())),
        );
        for (name, value) in &attributes.extended {
            let name = str::from_utf8(name)
                .ok()
                .filter(|it| !it.contains(['=', '\n']))
                .context("an attribute's name does not fit in an archive")?;
            records.push(match value.contains(&b'\n') {
                true => {
                    (format!("{ENCODED_XATTR}{name}"), BASE64_STANDARD_NO_PAD.encode(value).into())
                }
                false => (format!("{XATTR}{name}"), value.to_vec()),
            });
        }
        self.archive
            .append_pax_extensions(records.iter().map(|(key, value)| (&**key, &**value)))?;
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(attributes.mode & 0o7777);
        header.set_uid(attributes.uid.into());
        header.set_gid(attributes.gid.into());
        header.set_mtime(seconds.max(0) as u64);
        header.set_size(0);
        Ok(header)
    }
}

fn decimal(seconds: i64, nanos: u32) -> String {
    let total = i128::from(seconds) * 1_000_000_000 + i128::from(nanos);
    let sign = if total < 0 { "-" } else { "" };
    format!("{sign}{}.{:09}", total.abs() / 1_000_000_000, total.abs() % 1_000_000_000)
}

fn as_path(bytes: &[u8]) -> &Path {
    OsStr::from_bytes(bytes).as_ref()
}
