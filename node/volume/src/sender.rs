//! Sending a tree in rounds: all of it, and then each time what has changed.

use std::{
    fs::File,
    ops::Range,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, Result};
use mesh_wire::volume::Change;
use rustix::{
    fs::{self, FileType, SeekFrom, Stat},
    io::Errno,
};
use xxhash_rust::xxh3::xxh3_128;

use crate::{
    journal::{Earlier, Kind, Piece, Record, Stamp},
    spool::Spool,
    tree::{self, HardLinks, Node},
};

/// About a database page or two, so that scattered writes resend little else.
const BLOCK_BYTES: u64 = 16 << 10;
/// Small enough to be hashed and copied from the processor's cache.
const READ_BYTES: u64 = 256 << 10;
const TMPFS_MAGIC: u64 = 0x0102_1994;

pub struct Sender {
    root: File,
    scratch: PathBuf,
    earlier: Earlier,
}

impl Sender {
    /// The journal is kept in `scratch`.
    pub fn new(root: &Path, scratch: &Path) -> Result<Self> {
        Ok(Self { root: File::open(root)?, scratch: scratch.into(), earlier: Earlier::default() })
    }

    /// If the tree does not change during a round, the receiver then has an exact copy. No round
    /// may follow an error, or the last round.
    pub fn round(
        &mut self,
        is_last: bool,
        send: &mut dyn FnMut(Change) -> Result<()>,
    ) -> Result<()> {
        // A write to a mapped page sets `ctime` only if the page is clean, and on tmpfs it never
        // is.
        let began = SystemTime::now().duration_since(UNIX_EPOCH)?;
        let trusts_times = !is_last && fs::fstatfs(&self.root)?.f_type as u64 != TMPFS_MAGIC;
        if trusts_times {
            fs::syncfs(&self.root)?;
        }
        let mut walk = Walk {
            earlier: std::mem::take(&mut self.earlier),
            journal: (!is_last).then(|| Spool::new(&self.scratch)).transpose()?,
            clean_since: if trusts_times { began } else { Duration::ZERO },
            links: HardLinks::default(),
            buffer: vec![0; READ_BYTES as usize],
            send,
        };
        walk.directory(&self.root, b"", 0, true)?;
        walk.finish_directory(&self.root, &fs::fstat(&self.root)?, b"")?;
        if let Some(journal) = walk.journal {
            self.earlier = Earlier::new(journal.replay()?)?;
        }
        send(Change::End)
    }
}

struct Walk<'a> {
    earlier: Earlier,
    /// `None` in the last round.
    journal: Option<Spool<Record>>,
    /// Any change from this time on shows in a `ctime`.
    clean_since: Duration,
    links: HardLinks,
    buffer: Vec<u8>,
    send: &'a mut dyn FnMut(Change) -> Result<()>,
}

impl Walk<'_> {
    fn record(&mut self, record: &Record) -> Result<()> {
        self.journal.as_mut().map_or(Ok(()), |journal| journal.push(record))
    }

    /// `was_sent` means that the journal is at its entries. Returns whether any has changed.
    fn directory(
        &mut self,
        directory: &File,
        path: &[u8],
        depth: usize,
        was_sent: bool,
    ) -> Result<bool> {
        let mut has_changed = false;
        for name in tree::names(directory, depth)
            .with_context(|| format!("cannot list {}", tree::describe(path)))?
        {
            has_changed |= was_sent && self.remove_while(path, |it| it < &name[..])?;
            let old = self.earlier.entry_if(|it| was_sent && it == name)?.map(|(_, stamp)| stamp);
            has_changed |= self.entry(directory, &name, &tree::join(path, &name), old, depth)?;
        }
        if was_sent {
            has_changed |= self.remove_while(path, |_| true)?;
            self.earlier.skip_entry()?;
        }
        self.record(&Record::End).map(|()| has_changed)
    }

    fn finish_directory(&mut self, directory: &File, stat: &Stat, path: &[u8]) -> Result<()> {
        let attributes = tree::attributes_of(directory, stat)?;
        (self.send)(Change::FinishDirectory(path.to_vec().into(), attributes))
    }

    fn remove_while(&mut self, path: &[u8], is_gone: impl Fn(&[u8]) -> bool) -> Result<bool> {
        let mut has_removed = false;
        while let Some((name, _)) = self.earlier.entry_if(&is_gone)? {
            self.remove(&tree::join(path, &name))?;
            has_removed = true;
        }
        Ok(has_removed)
    }

    fn remove(&mut self, path: &[u8]) -> Result<()> {
        self.earlier.skip_entry()?;
        (self.send)(Change::Remove(path.to_vec().into()))
    }

    fn stamp(&self, node: &Node) -> Stamp {
        let kind = match (node.kind(), self.links.original_of(node)) {
            (FileType::Directory, _) => Kind::Directory,
            (_, Some(original)) => Kind::HardLink(original.clone().into()),
            (FileType::RegularFile, None) => Kind::File,
            _ => Kind::Other,
        };
        let changed = (node.stat.st_ctime, node.stat.st_ctime_nsec as u32);
        // A file's clock ticks coarsely, and on some file systems by the second.
        let tick = if changed.1 == 0 { Duration::from_secs(2) } else { Duration::from_millis(50) };
        let is_settled =
            Duration::new(changed.0.max(0) as u64, changed.1) + tick < self.clean_since;
        Stamp { kind, inode: node.stat.st_ino, changed: is_settled.then_some(changed) }
    }

    /// Returns whether the entry has changed.
    fn entry(
        &mut self,
        directory: &File,
        name: &[u8],
        path: &[u8],
        old: Option<Stamp>,
        depth: usize,
    ) -> Result<bool> {
        let unreadable = || format!("cannot read {}", tree::describe(path));
        let Some(node) = Node::find(directory, name).with_context(unreadable)? else {
            return old.map_or(Ok(false), |_| self.remove(path).map(|()| true));
        };
        let stamp = self.stamp(&node);
        let is_same_file =
            old.as_ref().is_some_and(|it| (&it.kind, it.inode) == (&stamp.kind, stamp.inode));
        let is_unchanged = is_same_file
            && old.as_ref().and_then(|it| it.changed)
                == Some((node.stat.st_ctime, node.stat.st_ctime_nsec as u32));
        // A hard link is recreated each time, because its original may have been.
        if is_unchanged && matches!(stamp.kind, Kind::File | Kind::Other) {
            self.links.note(&node, path);
            self.record(&Record::Entry(name.to_vec().into(), stamp))?;
            let journal = &mut self.journal;
            return self
                .earlier
                .finish_entry(|it| journal.as_mut().map_or(Ok(()), |journal| journal.push(it)))
                .map(|()| false);
        }
        let is_opened = matches!(stamp.kind, Kind::File | Kind::Directory);
        let file = if is_opened { node.open().with_context(unreadable)? } else { None };
        let is_kept = is_same_file && file.is_some();
        if old.is_some() && !is_kept {
            self.remove(path)?;
        }
        let whole = match (&stamp.kind, &file) {
            (_, Some(_)) => None,
            (Kind::HardLink(original), _) => {
                Some(Change::HardLink { path: path.to_vec().into(), original: original.clone() })
            }
            (Kind::Other, _) => other(&node, path).with_context(unreadable)?,
            _ => None,
        };
        if whole.is_none() && file.is_none() {
            return Ok(true);
        }
        self.links.note(&node, path);
        self.record(&Record::Entry(name.to_vec().into(), stamp))?;
        match (whole, file) {
            (Some(change), _) => (self.send)(change).and_then(|()| self.record(&Record::End))?,
            (_, Some(inner)) if node.kind() == FileType::Directory => {
                if !is_kept {
                    (self.send)(Change::MakeDirectory(path.to_vec().into()))?;
                }
                if self.directory(&inner, path, depth + 1, is_kept)? || !is_unchanged {
                    self.finish_directory(&inner, &node.stat, path)?;
                }
            }
            (_, Some(file)) => {
                self.file(&file, &node.stat, path, is_kept).with_context(unreadable)?
            }
            (None, None) => {}
        }
        Ok(true)
    }

    /// `was_sent` means that the journal is at this file's pieces.
    fn file(&mut self, file: &File, stat: &Stat, path: &[u8], was_sent: bool) -> Result<()> {
        let (size, mut at) = (stat.st_size as u64, 0);
        (self.send)(Change::Open { path: path.to_vec().into(), is_new: !was_sent })?;
        while let Some(data) = next_data(file, at..size)? {
            at = data.start;
            while at < data.end {
                let end = (at / READ_BYTES + 1) * READ_BYTES;
                self.data(file, at..end.min(data.end), was_sent)?;
                at = end.min(data.end);
            }
        }
        if was_sent {
            self.compare(None, size)?;
            self.earlier.skip_entry()?;
        }
        (self.send)(Change::Close { size, attributes: tree::attributes_of(file, stat)? })?;
        self.record(&Record::End)
    }

    fn data(&mut self, file: &File, range: Range<u64>, was_sent: bool) -> Result<()> {
        let wanted = (range.end - range.start) as usize;
        let mut count = 0;
        // The file may have been truncated since, which the next round sees.
        while count < wanted
            && let more @ 1.. =
                file.read_at(&mut self.buffer[count..wanted], range.start + count as u64)?
        {
            count += more;
        }
        let within =
            |it: &Range<u64>| (it.start - range.start) as usize..(it.end - range.start) as usize;
        let (mut changed, mut at) = (Vec::<Range<u64>>::new(), range.start);
        while at < range.start + count as u64 {
            let block = at..((at / BLOCK_BYTES + 1) * BLOCK_BYTES).min(range.start + count as u64);
            let hash = xxh3_128(&self.buffer[within(&block)]);
            let hash = [hash as u64, (hash >> 64) as u64];
            let piece = Piece { offset: at, length: block.end - at, hash };
            self.record(&Record::Piece(piece))?;
            at = block.end;
            match changed.last_mut() {
                _ if was_sent && self.compare(Some(piece), block.end)? => {}
                Some(last) if last.end == block.start => last.end = block.end,
                _ => changed.push(block),
            }
        }
        changed.iter().try_for_each(|it| {
            (self.send)(Change::Write {
                offset: it.start,
                bytes: self.buffer[within(it)].to_vec().into(),
            })
        })
    }

    /// Whether the receiver has `piece`. Its other pieces that begin before `end` are erased.
    fn compare(&mut self, piece: Option<Piece>, end: u64) -> Result<bool> {
        let mut has_it = false;
        while let Some(old) = self.earlier.piece_before(end)? {
            has_it |= Some(old) == piece;
            if piece.is_none_or(|new| old.offset != new.offset || old.length > new.length) {
                (self.send)(Change::Punch { offset: old.offset, length: old.length })?;
            }
        }
        Ok(has_it)
    }
}

/// The next run of data within `range`, skipping holes.
fn next_data(file: &File, range: Range<u64>) -> Result<Option<Range<u64>>> {
    // Most files fit in one block, where seeking for holes would cost as much as reading.
    if range.is_empty() || range.end <= 4096 {
        return Ok(Some(range).filter(|it| !it.is_empty()));
    }
    let data = fs::seek(file, SeekFrom::Data(range.start))
        .and_then(|start| Ok(start..fs::seek(file, SeekFrom::Hole(start))?));
    match data {
        Err(Errno::NXIO) => Ok(None),
        data => Ok(Some(data?)
            .filter(|it| it.start < range.end)
            .map(|it| it.start..it.end.max(it.start + 1).min(range.end))),
    }
}

fn other(node: &Node, path: &[u8]) -> Result<Option<Change>> {
    let (path, attributes) = (path.to_vec().into(), node.attributes()?);
    Ok(match node.kind() {
        FileType::Symlink => {
            node.link_target()?.map(|it| Change::Symlink { path, target: it.into(), attributes })
        }
        _ => Some(Change::Special { path, device: node.stat.st_rdev, attributes }),
    })
}
