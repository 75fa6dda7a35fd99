//! What the receiver has after a round, in the order of the walk. The next round is compared with
//! it, so the receiver is never asked and reads nothing.
//!
//! A receiver that already has files sends a journal of its own first, as their signature. So the
//! encoding of these records is part of the protocol between nodes.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::spool::Replay;

/// An entry is followed by its children or pieces, and then by `End`.
#[derive(Serialize, Deserialize)]
pub enum Record {
    Entry(ByteBuf, Stamp),
    Piece(Piece),
    End,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    pub kind: Kind,
    pub inode: u64,
    /// The `ctime`.
    pub changed: (i64, u32),
    /// If not, the next change might leave the `ctime` as it is.
    pub is_settled: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    Directory,
    File,
    /// Holds the original's path.
    HardLink(ByteBuf),
    Other,
}

/// A run of a file's data, within one block.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Piece {
    pub offset: u64,
    pub length: u64,
    pub hash: [u64; 2],
}

/// The last round's journal, read in step with this round's walk. Before the first it is empty.
#[derive(Default)]
pub struct Earlier {
    records: Option<Replay<Record>>,
    next: Option<Record>,
}

impl Earlier {
    pub fn new(mut records: Replay<Record>) -> Result<Self> {
        Ok(Self { next: records.read()?, records: Some(records) })
    }

    pub fn next(&mut self) -> Result<Record> {
        let following = self.records.as_mut().map(Replay::read).transpose()?.flatten();
        Ok(std::mem::replace(&mut self.next, following).unwrap_or(Record::End))
    }

    pub fn entry_if(
        &mut self,
        is_wanted: impl Fn(&[u8]) -> bool,
    ) -> Result<Option<(ByteBuf, Stamp)>> {
        let is_next = matches!(&self.next, Some(Record::Entry(name, _)) if is_wanted(name));
        Ok(match is_next.then(|| self.next()).transpose()? {
            Some(Record::Entry(name, stamp)) => Some((name, stamp)),
            _ => None,
        })
    }

    pub fn is_at_piece(&self) -> bool {
        matches!(self.next, Some(Record::Piece(_)))
    }

    pub fn piece_before(&mut self, end: u64) -> Result<Option<Piece>> {
        match self.next {
            Some(Record::Piece(piece)) if piece.offset < end => self.next().map(|_| Some(piece)),
            _ => Ok(None),
        }
    }

    /// Calls `each` with the remaining records of the current entry, including its `End`.
    pub fn finish_entry(&mut self, mut each: impl FnMut(&Record) -> Result<()>) -> Result<()> {
        let mut depth = 1;
        while depth > 0 {
            let record = self.next()?;
            match record {
                Record::Entry(..) => depth += 1,
                Record::End => depth -= 1,
                Record::Piece(_) => {}
            }
            each(&record)?;
        }
        Ok(())
    }

    pub fn skip_entry(&mut self) -> Result<()> {
        self.finish_entry(|_| Ok(()))
    }
}
