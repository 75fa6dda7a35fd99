//! Sending a tree in rounds: all of it, and then each time what has changed.

use std::{
    collections::HashSet,
    fs::File,
    ops::Range,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, Result, ensure};
use mesh_wire::volume::Change;
use rustix::{
    fs::{self, FileType, SeekFrom, Stat},
    io::Errno,
};
use xxhash_rust::xxh3::xxh3_128;

use crate::{
    journal::{Earlier, Kind, Piece, Record, Stamp},
    mapped,
    spool::{Replay, Spool},
    tree::{self, HardLinks, Node},
};

/// The smallest page of most databases, so that scattered writes resend little else.
const BLOCK_BYTES: u64 = 4 << 10;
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
    /// The tree differs from what the last round saw.
    pub has_changes: bool,
    /// The entry with the latest `ctime`, as seen after it was copied.
    pub latest_change: Option<(SystemTime, String)>,
}

/// For a walk that only makes a journal.
struct Discard;

impl Sink for Discard {
    fn apply(&mut self, _: Change) -> Result<()> {
        Ok(())
    }

    fn write(&mut self, _: u64, _: &[u8]) -> Result<()> {
        Ok(())
    }
}

pub struct Sender {
    root: File,
    scratch: PathBuf,
    block_bytes: u64,
    earlier: Earlier,
    /// The root's `ctime` in the last round. `None` if `earlier` is of another tree, whose inodes
    /// and times say nothing about this one.
    root_changed: Option<SystemTime>,
}

impl Sender {
    /// The journal is kept in `scratch`.
    pub fn new(root: &Path, scratch: &Path) -> Result<Self> {
        let (root, scratch, earlier) = (File::open(root)?, scratch.into(), Earlier::default());
        Ok(Self { root, scratch, block_bytes: BLOCK_BYTES, earlier, root_changed: None })
    }

    pub(crate) fn with_blocks_of(self, block_bytes: u64) -> Self {
        Self { block_bytes, ..self }
    }

    /// For a receiver that has the files of which `signature` was made.
    pub fn resuming(root: &Path, scratch: &Path, signature: File) -> Result<Self> {
        Ok(Self { earlier: Earlier::new(Replay::of(signature)?)?, ..Self::new(root, scratch)? })
    }

    /// Reads all of the receiver's tree at `root`. The result takes about 0.6% of its size.
    pub fn signature(root: &Path, scratch: &Path) -> Result<File> {
        Self::new(root, scratch)?.walk(true, &mut Discard)?.0.into_file()
    }

    /// Goes on with another tree, and sends only where that differs from what was sent.
    pub fn switch_to(&mut self, root: &Path) -> Result<()> {
        (self.root, self.root_changed) = (File::open(root)?, None);
        Ok(())
    }

    /// If the tree does not change during a round, the receiver then has an exact copy. No round
    /// may follow an error.
    ///
    /// `is_last` saves the time that it takes to tell which files the next round could skip.
    pub fn round(&mut self, is_last: bool, sink: &mut dyn Sink) -> Result<Findings> {
        self.checked_round(is_last, sink, |_| Ok(()))
    }

    /// The receiver gets the end of the round only if `check` accepts what the round saw.
    pub fn checked_round(
        &mut self,
        is_last: bool,
        sink: &mut dyn Sink,
        check: impl FnOnce(&Findings) -> Result<()>,
    ) -> Result<Findings> {
        let (journal, findings) = self.walk(is_last, sink)?;
        // It would look empty.
        ensure!(fs::fstat(&self.root)?.st_nlink > 0, "the directory has been deleted");
        check(&findings)?;

        self.earlier = Earlier::new(journal.replay()?)?;
        sink.apply(Change::End).map(|()| findings)
    }

    fn walk(&mut self, is_last: bool, sink: &mut dyn Sink) -> Result<(Spool<Record>, Findings)> {
        let began = SystemTime::now();
        // On tmpfs, not even the first write to a mapped page sets `ctime`.
        let trusts_times = !is_last && fs::fstatfs(&self.root)?.f_type as u64 != TMPFS_MAGIC;
        let mut walk = Walk {
            earlier: std::mem::take(&mut self.earlier),
            is_same_tree: self.root_changed.is_some(),
            block_bytes: self.block_bytes,
            journal: Spool::new(&self.scratch)?,
            settled_before: if trusts_times { began - SETTLING_TIME } else { UNIX_EPOCH },
            mapped: if trusts_times { mapped::inodes() } else { HashSet::new() },
            findings: Findings::default(),
            links: HardLinks::default(),
            buffer: vec![0; READ_BYTES as usize],
            sink,
        };
        walk.directory(&self.root, b"", 0, true)?;
        let stat = fs::fstat(&self.root)?;
        walk.finish_directory(&self.root, &stat, b"")?;
        let changed = tree::change_time(&stat);
        walk.findings.has_changes |= self.root_changed.replace(changed) != Some(changed);
        Ok((walk.journal, walk.findings))
    }
}

struct Walk<'a> {
    earlier: Earlier,
    is_same_tree: bool,
    block_bytes: u64,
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
        self.findings.has_changes = true;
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
        Stamp { kind, inode: node.stat.st_ino, changed, is_settled: self.is_settled(&node.stat) }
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
        let is_same_file = old.as_ref().is_some_and(|it| {
            it.kind == stamp.kind && (it.inode == stamp.inode || !self.is_same_tree)
        });
        let has_same_time = |it: &&Stamp| it.changed == stamp.changed && self.is_same_tree;
        let untouched = old.as_ref().filter(|_| is_same_file).filter(has_same_time);
        let is_unchanged = untouched.is_some_and(|it| it.is_settled);
        self.findings.has_changes |= untouched.is_none();
        let is_in_place = match stamp.kind {
            Kind::File | Kind::Other => is_unchanged,
            // A file is changed in place, so its links stay. Any other original may be made anew.
            Kind::HardLink(_) => is_same_file && node.kind() == FileType::RegularFile,
            Kind::Directory => false,
        };
        if is_in_place {
            self.links.note(&node, path);
            self.record(&Record::Entry(name.to_vec().into(), Stamp { is_settled: true, ..stamp }))?;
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
        // Only its pieces can show that a mapped file, such as SQLite's index, has not changed.
        let is_watched = size <= READ_BYTES && self.mapped.contains(&stat.st_ino);
        if !has_pieces && !is_watched && self.sink.reflink(file, size)? {
            (at, self.findings.has_changes) = (size, true);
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
            let end = (at / self.block_bytes + 1) * self.block_bytes;
            let block = at..end.min(range.start + count as u64);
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
        self.findings.has_changes |= !changed.is_empty();
        changed.iter().try_for_each(|it| self.sink.write(it.start, &self.buffer[within(it)]))
    }

    /// Whether the receiver has `piece`. Its other pieces that begin before `end` are erased.
    fn compare(&mut self, piece: Option<Piece>, end: u64) -> Result<bool> {
        let mut has_it = false;
        while let Some(old) = self.earlier.piece_before(end)? {
            has_it |= Some(old) == piece;
            if piece.is_none_or(|new| old.offset != new.offset || old.length > new.length) {
                self.findings.has_changes = true;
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
