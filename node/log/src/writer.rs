//! Appending to a log from a thread of its own, so that a slow disk loses lines and blocks nobody.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use mesh_os::clock;
use parking_lot::{Condvar, Mutex};

use crate::{SEGMENT_BYTES, segment_path, segments};

const BACKLOG_BYTES: usize = 1 << 20;

pub struct Writer(Arc<Backlog>);

#[derive(Default)]
struct Backlog {
    state: Mutex<Queued>,
    changed: Condvar,
}

#[derive(Default)]
struct Queued {
    records: Vec<u8>,
    writing: bool,
    dropped: usize,
    is_closed: bool,
}

impl Writer {
    pub fn start(directory: PathBuf) -> Self {
        let backlog = Arc::new(Backlog::default());
        let shared = backlog.clone();
        // Without the thread the backlog fills and lines are dropped, as with a stalled disk.
        let _ = std::thread::Builder::new().spawn(move || shared.write_until_closed(&directory));
        Self(backlog)
    }

    /// Waits up to `limit` for a slow disk, once per stall.
    pub fn push(&self, records: &[u8], limit: Duration) {
        let mut state = self.0.state.lock();
        let is_full = |it: &mut Queued| it.records.len() >= BACKLOG_BYTES;
        if state.dropped == 0 {
            self.0.changed.wait_while_for(&mut state, is_full, limit);
        }
        if is_full(&mut state) {
            state.dropped += count_lines(records);
        } else {
            state.records.extend_from_slice(records);
        }
        self.0.changed.notify_all();
    }

    pub fn flush(&self, limit: Duration) {
        let is_busy = |it: &mut Queued| it.writing || !it.records.is_empty();
        self.0.changed.wait_while_for(&mut self.0.state.lock(), is_busy, limit);
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.0.state.lock().is_closed = true;
        self.0.changed.notify_all();
    }
}

impl Backlog {
    fn write_until_closed(&self, directory: &Path) {
        let mut segment = segments(directory).last().copied().unwrap_or(0);
        let mut lost = 0;
        loop {
            let mut state = self.state.lock();
            state.writing = false;
            self.changed.notify_all();
            self.changed.wait_while(&mut state, |it| it.records.is_empty() && !it.is_closed);
            if state.records.is_empty() {
                return;
            }
            let next = Queued { writing: true, is_closed: state.is_closed, ..Queued::default() };
            let Queued { mut records, dropped, .. } = std::mem::replace(&mut *state, next);
            self.changed.notify_all();
            drop(state);

            let lines = count_lines(&records);
            lost += dropped;
            if lost > 0 {
                let _ = writeln!(
                    records,
                    "{} m {lost} lines were dropped, because the disk was full or slow",
                    clock::wall().0
                );
            }
            lost = if append(directory, &mut segment, &records).is_ok() { 0 } else { lost + lines };
        }
    }
}

fn append(directory: &Path, segment: &mut u64, records: &[u8]) -> io::Result<()> {
    let mut file =
        File::options().create(true).append(true).open(segment_path(directory, *segment))?;
    let length = file.metadata()?.len();
    if length > 0 && length + records.len() as u64 > SEGMENT_BYTES {
        if let Some(oldest) = segment.checked_sub(1) {
            let _ = fs::remove_file(segment_path(directory, oldest));
        }
        *segment += 1;
        return append(directory, segment, records);
    }
    // Half a line would run into the next one.
    file.write_all(records).inspect_err(|_| _ = file.set_len(length))
}

fn count_lines(records: &[u8]) -> usize {
    records.iter().filter(|byte| **byte == b'\n').count()
}
