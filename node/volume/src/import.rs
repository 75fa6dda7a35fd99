//! Unpacking a tar archive into a tree.

use std::{
    cell::Cell,
    io::{self, Read},
    path::Path,
};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use mesh_wire::volume::{Attributes, Change};
use rustix::{
    fs::FileType,
    process::{getegid, geteuid},
};
use serde_bytes::ByteBuf;
use tar::{Archive, Entry, EntryType};

use crate::{
    export::{ENCODED_XATTR, XATTR},
    spool::Spool,
    tree,
    writer::Writer,
};

/// The `tar` crate reads an entry's headers into memory, however long they claim to be.
const MAX_HEADER_BYTES: u64 = 16 << 20;
const NO_ARCHIVE: &str =
    "the input is not a tar archive, or is damaged; if it is compressed, decompress it first";

/// Unpacks into the empty directory `root`, which is unusable after an error. As with tar, only
/// root preserves owners, and a leading `/` is dropped.
pub fn import(root: &Path, scratch: &Path, input: impl Read) -> Result<()> {
    let (mut writer, mut directories) = (Writer::new(root)?, Spool::new(scratch)?);
    let (allowance, mut buffer) = (Cell::new(0), vec![0; 256 << 10]);
    let mut archive = Archive::new(Limited { input, allowance: &allowance });
    let mut entries = archive.entries()?;
    while let () = allowance.set(MAX_HEADER_BYTES)
        && let Some(entry) = entries.next()
    {
        let mut entry = entry.map_err(explain)?;
        let path = ByteBuf::from(normalise(&entry.path_bytes()));
        let name = || format!("cannot import {}", tree::describe(&path));
        let kind = entry.header().entry_type();
        if kind == EntryType::XGlobalHeader {
            continue;
        }
        let attributes = attributes(&mut entry).with_context(name)?;
        let target = || entry.link_name_bytes().unwrap_or_default().into_owned();
        let change = match kind {
            EntryType::Directory => {
                if !path.is_empty() {
                    writer.apply(&Change::MakeDirectory(path.clone()))?;
                }
                directories.push(&Change::FinishDirectory(path, attributes))?;
                continue;
            }
            EntryType::Symlink => Change::Symlink { target: target().into(), path, attributes },
            EntryType::Link => Change::HardLink { original: normalise(&target()).into(), path },
            EntryType::Fifo => {
                let mode = attributes.mode | FileType::Fifo.as_raw_mode();
                Change::Special { path, device: 0, attributes: Attributes { mode, ..attributes } }
            }
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                allowance.set(u64::MAX);
                let size = write_content(&mut writer, &path, &mut entry, &mut buffer)
                    .with_context(name)?;
                Change::Close { size, attributes }
            }
            EntryType::Char | EntryType::Block => {
                bail!(
                    "{}: device files are not allowed, because they would give a task access to \
                     the host",
                    name()
                )
            }
            _ => bail!("{}: the entry's type is not supported", name()),
        };
        writer.apply(&change)?;
    }
    let mut directories = directories.replay()?;
    while let Some(change) = directories.read()? {
        writer.apply(&change)?;
    }
    writer.apply(&Change::End)
}

/// Limits reads, and fails at the end of the input, which a complete archive never reaches.
struct Limited<'a, R> {
    input: R,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for Limited<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        if count == 0 && !buffer.is_empty() {
            return Err(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                "the archive is empty or truncated, or is not a plain tar archive",
            ));
        }
        let left = self.allowance.get().checked_sub(count as u64);
        self.allowance
            .set(left.ok_or_else(|| io::Error::other("an entry's headers are too long"))?);
        Ok(count)
    }
}

/// Replaces the `tar` crate's errors, which quote the raw bytes that it could not parse.
fn explain(error: io::Error) -> anyhow::Error {
    if error.kind() == io::ErrorKind::UnexpectedEof {
        error.into()
    } else {
        anyhow::anyhow!(NO_ARCHIVE)
    }
}

/// Any `..` stays, for the writer to refuse.
fn normalise(path: &[u8]) -> Vec<u8> {
    Vec::from_iter(path.split(|it| *it == b'/').filter(|it| !matches!(*it, b"" | b"."))).join(&b'/')
}

/// Leaves the file open, and returns its size.
fn write_content(
    writer: &mut Writer,
    path: &ByteBuf,
    entry: &mut Entry<impl Read>,
    buffer: &mut [u8],
) -> Result<u64> {
    if entry.header().entry_type() == EntryType::GNUSparse {
        // Only `unpack` skips holes instead of writing zeros.
        let (parent, name) = writer.parent_to_change(path)?;
        tree::remove(&parent, name)?;
        entry.set_mask(0o7077);
        entry.unpack(tree::path_in(&parent, name))?;
        writer.apply(&Change::Open { path: path.clone(), is_new: false })?;
        return Ok(entry.size());
    }
    writer.apply(&Change::Open { path: path.clone(), is_new: true })?;
    let mut size = 0;
    while let count @ 1.. = entry.read(buffer)? {
        writer.write(size, &buffer[..count])?;
        size += count as u64;
    }
    Ok(size)
}

fn attributes(entry: &mut Entry<impl Read>) -> Result<Attributes> {
    let header = entry.header();
    let (uid, gid) = match geteuid().is_root() {
        true => (header.uid()?.try_into()?, header.gid()?.try_into()?),
        false => (geteuid().as_raw(), getegid().as_raw()),
    };
    let modified = (header.mtime()? as i64, 0);
    let mut attributes =
        Attributes { mode: header.mode()? & 0o7777, uid, gid, modified, ..Attributes::default() };
    for record in entry.pax_extensions()?.into_iter().flatten() {
        let record = record.context(
            "an extended attribute contains a line feed, which cannot be read; create the archive \
             without `--xattrs`",
        )?;
        let (key, value) = (record.key()?, record.value_bytes());
        ensure!(
            !key.starts_with("GNU.sparse."),
            "only GNU sparse files can be read; create the archive with `--format=gnu`, or \
             without `--sparse`"
        );
        if key == "mtime" {
            attributes.modified = parse_time(record.value()?)
                .context("the entry's modification time is malformed")?;
        } else if let Some(name) = key.strip_prefix(XATTR) {
            attributes.extended.insert(ByteBuf::from(name), value.to_vec().into());
        } else if let Some(name) = key.strip_prefix(ENCODED_XATTR) {
            attributes.extended.insert(
                ByteBuf::from(name),
                BASE64_STANDARD_NO_PAD.decode(record.value()?.trim_end_matches('='))?.into(),
            );
        }
    }
    // macOS attributes have no namespace that Linux supports.
    attributes.extended.retain(|name, _| !name.starts_with(b"com.apple."));
    Ok(Attributes { accessed: attributes.modified, ..attributes })
}

fn parse_time(text: &str) -> Option<(i64, u32)> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let nanos: i128 = format!("{whole}{fraction:0<9.9}").parse().ok()?;
    Some((nanos.div_euclid(1_000_000_000).try_into().ok()?, nanos.rem_euclid(1_000_000_000) as u32))
}
