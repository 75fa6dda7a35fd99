//! Sending a tree in rounds: all of it, and then each time what has changed.

use std::{
    collections::HashSet,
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
    mapped,
    spool::Spool,
    tree::{self, HardLinks, Node},
};

/// About a database page or two, so that scattered writes resend little else.
const BLOCK_BYTES: u64 = 16 << 10;
/// Small enough to be hashed and copied from the processor's cache.
const READ_BYTES: u64 = 256 << 10;
const TMPFS_MAGIC: u64 = 0x0102_1994;
/// A write sets `ctime` when it begins, and may take this long to reach the file. It also covers
/// file systems whose clock ticks by the second.
const SETTLING_TIME: Duration = Duration::from_secs(3);

/// Where a round's changes go.
pub trait Sink {
    fn apply(&mut self, change: Change) -> Result<()>;

    /// [`Change::Write`], for a sink that need not own the bytes.
    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.apply(Change::Write { offset, bytes: bytes.to_vec().into() })
    }

    /// Gives the open file all the data of `file` without copying it, if the sink can.
    fn reflink(&mut self, _file: &File, _size: u64) -> Result<bool> {
        Ok(false)
    }
}

impl<F: FnMut(Change) -> Result<()>> Sink for F {
    fn apply(&mut self, change: Change) -> Result<()> {
        self(change)
    }
}

/// What a round saw of the tree's writers.
#[derive(Debug, Default)]
pub struct Findings {
    /// Something may have been written during the round. If not, the copy is of one instant.
    pub is_in_use: bool,
    /// The entry with the latest `ctime`, as seen after it was copied.
    pub latest_change: Option<(SystemTime, String)>,
}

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
    /// may follow an error.
    ///
    /// `is_last` saves the time that it takes to tell which files the next round could skip.
    pub fn round(&mut self, is_last: bool, sink: &mut dyn Sink) -> Result<Findings> {
        let began = SystemTime::now();
        // On tmpfs, not even the first write to a mapped page sets `ctime`.
        let trusts_times = !is_last && fs::fstatfs(&self.root)?.f_type as u64 != TMPFS_MAGIC;
        let mut walk = Walk {
            earlier: std::mem::take(&mut self.earlier),
            journal: Spool::new(&self.scratch)?,
            settled_before: if trusts_times { began - SETTLING_TIME } else { UNIX_EPOCH },
            mapped: if trusts_times { mapped::inodes() } else { HashSet::new() },
            findings: Findings::default(),
            links: HardLinks::default(),
            buffer: vec![0; READ_BYTES as usize],
            sink,
        };
        walk.directory(&self.root, b"", 0, true)?;
        walk.finish_directory(&self.root, &fs::fstat(&self.root)?, b"")?;
        self.earlier = Earlier::new(walk.journal.replay()?)?;
        walk.sink.apply(Change::End).map(|()| walk.findings)
    }
}

struct Walk<'a> {
    earlier: Earlier,
    journal: Spool<Record>,
    /// Unless it is `mapped`, an entry with an earlier `ctime` gets a new one when it changes.
    settled_before: SystemTime,
    mapped: HashSet<u64>,
    findings: Findings,
    links: HardLinks,
    buffer: Vec<u8>,
    sink: &'a mut dyn Sink,
}

impl Walk<'_> {
    fn record(&mut self, record: &Record) -> Result<()> {
        self.journal.push(record)
    }

    fn is_settled(&self, stat: &Stat) -> bool {
        tree::change_time(stat) < self.settled_before && !self.mapped.contains(&stat.st_ino)
    }

    /// `stat` must be from after the entry was read.
    fn observe(&mut self, stat: &Stat, path: &[u8]) {
        self.findings.is_in_use |= !self.is_settled(stat);
        let (time, latest) = (tree::change_time(stat), &mut self.findings.latest_change);
        // A time in the future is from before the clock was set back.
        if latest.as_ref().is_none_or(|(it, _)| *it < time) && time <= SystemTime::now() {
            *latest = Some((time, tree::describe(path)));
        }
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
        self.observe(&fs::fstat(directory)?, path);
        self.record(&Record::End).map(|()| has_changed)
    }

    fn finish_directory(&mut self, directory: &File, stat: &Stat, path: &[u8]) -> Result<()> {
        let attributes = tree::attributes_of(directory, stat)?;
        self.sink.apply(Change::FinishDirectory(path.to_vec().into(), attributes))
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
        self.sink.apply(Change::Remove(path.to_vec().into()))
    }

    fn stamp(&self, node: &Node) -> Stamp {
        let kind = match (node.kind(), self.links.original_of(node)) {
            (FileType::Directory, _) => Kind::Directory,
            (_, Some(original)) => Kind::HardLink(original.clone().into()),
            (FileType::RegularFile, None) => Kind::File,
            _ => Kind::Other,
        };
        let changed = (node.stat.st_ctime, node.stat.st_ctime_nsec as u32);
        Stamp {
            kind,
            inode: node.stat.st_ino,
            changed: self.is_settled(&node.stat).then_some(changed),
        }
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
        if let Some(old) =
            old.clone().filter(|it| is_unchanged && matches!(it.kind, Kind::File | Kind::Other))
        {
            self.links.note(&node, path);
            self.record(&Record::Entry(name.to_vec().into(), old))?;
            return self.earlier.finish_entry(|it| self.journal.push(it)).map(|()| false);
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
            (Some(change), _) => {
                self.observe(&node.stat, path);
                self.sink.apply(change).and_then(|()| self.record(&Record::End))?
            }
            (_, Some(inner)) if node.kind() == FileType::Directory => {
                if !is_kept {
                    self.sink.apply(Change::MakeDirectory(path.to_vec().into()))?;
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
        self.sink.apply(Change::Open { path: path.to_vec().into(), is_new: !was_sent })?;
        // A clone leaves no pieces in the journal, so a file that has some was not cloned.
        let has_pieces = was_sent && self.earlier.is_at_piece();
        if !has_pieces && self.sink.reflink(file, size)? {
            at = size;
        }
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
        self.sink.apply(Change::Close { size, attributes: tree::attributes_of(file, stat)? })?;
        self.observe(&fs::fstat(file)?, path);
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
        changed.iter().try_for_each(|it| self.sink.write(it.start, &self.buffer[within(it)]))
    }

    /// Whether the receiver has `piece`. Its other pieces that begin before `end` are erased.
    fn compare(&mut self, piece: Option<Piece>, end: u64) -> Result<bool> {
        let mut has_it = false;
        while let Some(old) = self.earlier.piece_before(end)? {
            has_it |= Some(old) == piece;
            if piece.is_none_or(|new| old.offset != new.offset || old.length > new.length) {
                self.sink.apply(Change::Punch { offset: old.offset, length: old.length })?;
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
