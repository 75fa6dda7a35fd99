//! The disk under a node's store. It can fill up, and lose or tear the writes that were not synced.

use std::{io, sync::Arc};

use fastrand::Rng;
use parking_lot::{Mutex, MutexGuard};
use redb::{BackendError, StorageBackend};

use crate::catalog::store::Store;

const SECTOR: usize = 512;

#[derive(Clone, Debug)]
pub struct Disk(Arc<Mutex<State>>);

#[derive(Clone, Debug, Default)]
struct State {
    bytes: Vec<u8>,
    /// Where each write since the last sync went, and what it replaced.
    unsynced: Vec<(usize, Vec<u8>)>,
    is_full: bool,
    /// How many more writes and syncs there is power for.
    power_left: Option<u32>,
    /// The one process that may use it.
    owner: u32,
}

#[derive(Debug)]
struct File {
    disk: Disk,
    owner: u32,
}

impl Disk {
    pub fn new() -> Self {
        let disk = Self(Arc::default());
        // A real one appears whole.
        disk.open().unwrap();
        disk
    }

    pub fn open(&self) -> anyhow::Result<Store> {
        let owner = self.0.lock().owner;
        Store::on(File { disk: self.clone(), owner })
    }

    /// For a process that has been killed.
    pub fn close(&self) {
        self.0.lock().owner += 1;
    }

    /// As a snapshot of the volume would be.
    pub fn copy(&self) -> Self {
        let bytes = self.0.lock().bytes.clone();
        Self(Arc::new(Mutex::new(State { bytes, ..State::default() })))
    }

    pub fn set_full(&self, is_full: bool) {
        self.0.lock().is_full = is_full;
    }

    pub fn fail_power_after(&self, operations: Option<u32>) {
        self.0.lock().power_left = operations;
    }

    pub fn has_lost_power(&self) -> bool {
        self.0.lock().power_left == Some(0)
    }

    pub fn lose_unsynced_writes(&self, random: &mut Rng) {
        let state = &mut *self.0.lock();
        for (offset, old) in std::mem::take(&mut state.unsynced).into_iter().rev() {
            let kept = match random.u8(..3) {
                0 => 0,
                1 => old.len(),
                _ => random.usize(..=old.len()) / SECTOR * SECTOR,
            };
            let lost = state.bytes.iter_mut().skip(offset).zip(old).skip(kept);
            lost.for_each(|(byte, old)| *byte = old);
        }
        state.power_left = None;
    }
}

impl File {
    fn state(&self) -> io::Result<MutexGuard<'_, State>> {
        let state = self.disk.0.lock();
        let is_usable = state.owner == self.owner && state.power_left != Some(0);
        is_usable.then_some(state).ok_or_else(|| io::Error::other("the process is gone"))
    }

    fn change(&self, change: impl FnOnce(&mut State)) -> Result<(), BackendError> {
        let mut state = self.state()?;
        if state.is_full {
            return Err(io::Error::from(io::ErrorKind::StorageFull).into());
        }
        state.power_left = state.power_left.map(|it| it - 1);
        change(&mut state);
        Ok(())
    }
}

impl StorageBackend for File {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.state()?.bytes.len() as u64)
    }

    fn read(&self, offset: u64, to: &mut [u8]) -> Result<(), BackendError> {
        let (state, offset) = (self.state()?, offset as usize);
        let found = state.bytes.get(offset..offset + to.len());
        to.copy_from_slice(found.ok_or(io::Error::from(io::ErrorKind::UnexpectedEof))?);
        Ok(())
    }

    fn set_len(&self, length: u64) -> Result<(), BackendError> {
        self.change(|state| {
            let mut bytes = vec![0; length as usize];
            let kept = bytes.len().min(state.bytes.len());
            bytes[..kept].copy_from_slice(&state.bytes[..kept]);
            state.bytes = bytes;
        })
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        self.change(|state| state.unsynced.clear())
    }

    fn write(&self, offset: u64, new: &[u8]) -> Result<(), BackendError> {
        self.change(|state| {
            let bytes = &mut state.bytes[offset as usize..][..new.len()];
            state.unsynced.push((offset as usize, bytes.to_vec()));
            bytes.copy_from_slice(new);
        })
    }
}
