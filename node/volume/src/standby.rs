//! A standby copy on disk. A round is applied whole or not at all, whenever the power fails.
//!
//! A round goes to a log first. Renaming the log commits it, and whoever opens the copy next
//! finishes a committed log. That is safe because a round names each path once, and each change
//! gives the same result when it is repeated. Until there is a whole copy to protect, rounds go
//! straight to the files.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use mesh_core::codec;
use mesh_os::data_dir::{create_private, sync_parent, write_durably};
use mesh_wire::{standby::Record, volume::Change};
use serde::{Deserialize, Serialize};

use crate::{
    spool::{Replay, Spool},
    tree,
    writer::Writer,
};

const FILES: &str = "files";
const RECORD: &str = "record";
const WITHDRAWN_RECORD: &str = "record.withdrawn";
const PARTIAL_LOG: &str = "round.partial";
const COMMITTED_LOG: &str = "round";
/// What a file or a directory takes on disk, however small it is.
const ENTRY_BYTES: u64 = 4096;
const NO_ROOM: &str = "the standby's disk is nearly full";

#[derive(Serialize, Deserialize)]
enum Logged {
    Change(Change),
    /// The last entry. It holds the encoded record.
    Commit(Vec<u8>),
}

enum Round {
    Direct(Writer),
    /// With the number of entries that it creates.
    Logged(Spool<Logged>, u64),
}

pub struct StandbyCopy {
    root: PathBuf,
    record: Option<Record>,
    withdrawn: Option<Record>,
    round: Option<Round>,
}

fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

impl StandbyCopy {
    /// Finishes a round that was committed, and drops one that was not.
    pub fn open(root: &Path) -> Result<Self> {
        let mut copy = Self { root: root.into(), record: None, withdrawn: None, round: None };
        create_private(&copy.files())?;
        unless_missing(fs::remove_file(root.join(PARTIAL_LOG)))?;
        copy.finish_log()?;
        let read = |name| {
            let stored = unless_missing(fs::read(root.join(name)))?;
            anyhow::Ok(stored.map(|it| codec::decode(&it)).transpose()?)
        };
        (copy.record, copy.withdrawn) = (read(RECORD)?, read(WITHDRAWN_RECORD)?);
        Ok(copy)
    }

    /// `None` unless the copy is whole.
    pub fn record(&self) -> Option<Record> {
        self.record
    }

    /// Whether the caller has begun to take the files away. No round may follow that.
    pub fn is_withdrawn(&self) -> bool {
        self.withdrawn.is_some()
    }

    /// Call this before taking any files away, so that the rest never count as a whole copy. It can
    /// be repeated, and returns the record that the copy had.
    pub fn withdraw(&mut self) -> Result<Option<Record>> {
        if let Some(record) = self.record.take() {
            let withdrawn = self.root.join(WITHDRAWN_RECORD);
            fs::rename(self.root.join(RECORD), &withdrawn)?;
            sync_parent(&withdrawn)?;
            self.withdrawn = Some(record);
        }
        Ok(self.withdrawn)
    }

    /// The tree that the rounds change.
    pub fn files(&self) -> PathBuf {
        self.root.join(FILES)
    }

    /// For the caller's own notes, which are then deleted with the copy.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Takes a part of a round. After an error, open the copy again.
    pub fn receive(&mut self, changes: Vec<Change>) -> Result<()> {
        let spare = tree::spare_space(&self.root)?;
        ensure!(spare.bytes > 0 && spare.files > 0, NO_ROOM);
        let round = match (self.round.take(), self.record) {
            (Some(round), _) => round,
            (None, None) => Round::Direct(Writer::new(&self.files())?),
            (None, Some(_)) => {
                Round::Logged(Spool::to(File::create(self.root.join(PARTIAL_LOG))?), 0)
            }
        };
        match self.round.insert(round) {
            Round::Direct(writer) => changes.iter().try_for_each(|it| writer.apply(it)),
            Round::Logged(log, entries) => {
                let is_new = |it: &&Change| {
                    matches!(it, Change::Open { is_new: true, .. } | Change::MakeDirectory(_))
                };
                *entries += changes.iter().filter(is_new).count() as u64;

                changes.into_iter().try_for_each(|it| log.push(&Logged::Change(it)))
            }
        }
    }

    /// Ends a round whose result is whole, or one that had no changes. After an error, open the
    /// copy again.
    pub fn commit(&mut self, record: Record) -> Result<()> {
        let encoded = codec::encode(&record);
        if let Some(Round::Logged(mut log, entries)) = self.round.take() {
            log.push(&Logged::Commit(encoded))?;
            let log = log.into_file()?;
            // A log that could not be finished would leave no usable copy.
            let (free, bytes) = (tree::free_space(&self.root)?, log.metadata()?.len());
            ensure!(free.bytes > bytes + entries * ENTRY_BYTES && free.files > entries, NO_ROOM);
            log.sync_all()?;
            let committed = self.root.join(COMMITTED_LOG);
            fs::rename(self.root.join(PARTIAL_LOG), &committed)?;
            sync_parent(&committed)?;
            self.finish_log()?;
        } else {
            write_durably(&self.root.join(RECORD), &encoded)?;
        }
        self.record = Some(record);
        Ok(())
    }

    /// From here on the copy at `root` does not count as whole. It can then be opened, even if its
    /// last round could not be finished.
    pub fn give_up(root: &Path) -> Result<()> {
        // In this order: without its log, a half-applied round would pass for the old record's.

        for path in [RECORD, COMMITTED_LOG, WITHDRAWN_RECORD].map(|it| root.join(it)) {
            unless_missing(fs::remove_file(&path))?;
            sync_parent(&path)?;
        }
        Ok(())
    }

    fn finish_log(&self) -> Result<()> {
        let path = self.root.join(COMMITTED_LOG);
        let Some(log) = unless_missing(File::open(&path))? else { return Ok(()) };
        let (mut log, mut writer) = (Replay::of(log)?, Writer::new(&self.files())?);
        let record = loop {
            match log.read()?.context("the log of the last round is incomplete")? {
                // The last of these syncs the files.
                Logged::Change(change) => writer.apply(&change)?,
                Logged::Commit(record) => break record,
            }
        };
        write_durably(&self.root.join(RECORD), &record)?;
        fs::remove_file(&path)?;
        Ok(sync_parent(&path)?)
    }
}
