//! Carrying a task's output to its log, without ever making the task wait for the disk.

use std::{
    collections::VecDeque,
    fs,
    fs::File,
    io,
    io::{PipeReader, PipeWriter, Read, Write},
    os::fd::{AsFd, BorrowedFd},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use mesh_os::clock;
use mesh_wire::log::Stream;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use parking_lot::{Condvar, Mutex};

use crate::{log, log::SEGMENT_BYTES};

/// A longer line is split.
const LINE_BYTES: usize = 16 << 10;
const BACKLOG_BYTES: usize = 1 << 20;
/// How long the disk may lag before lines are dropped. It is waited for once a stall.
const STALL_TIMEOUT: Duration = Duration::from_millis(200);
const TAIL_LINES: usize = 10;
const TAIL_LINE_BYTES: usize = 300;

pub struct Output {
    pipes: [Pipe; 2],
    /// The last lines of this run, which a failure shows even if the disk is full.
    tail: VecDeque<Vec<u8>>,
    directory: PathBuf,
    /// Made at the first line, so that a silent task costs no thread.
    backlog: Option<Arc<Backlog>>,
}

struct Pipe {
    stream: Stream,
    reader: PipeReader,
    writer: PipeWriter,
    unfinished: Vec<u8>,
}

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
}

impl Output {
    pub fn new(directory: &Path) -> io::Result<Self> {
        let pipe = |stream| {
            let (reader, writer) = io::pipe()?;
            fcntl(&reader, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
            io::Result::Ok(Pipe { stream, reader, writer, unfinished: Vec::new() })
        };
        let pipes = [pipe(Stream::Stdout)?, pipe(Stream::Stderr)?];
        Ok(Self { pipes, tail: VecDeque::new(), directory: directory.into(), backlog: None })
    }

    pub fn pipes(&self) -> [BorrowedFd<'_>; 2] {
        self.pipes.each_ref().map(|pipe| pipe.reader.as_fd())
    }

    /// For standard output and standard error.
    pub fn writers(&self) -> io::Result<[PipeWriter; 2]> {
        Ok([self.pipes[0].writer.try_clone()?, self.pipes[1].writer.try_clone()?])
    }

    /// Takes one read's worth from each pipe, so that a flood cannot starve the keeper's loop.
    /// Returns whether there was any.
    pub fn pump(&mut self) -> bool {
        let mut any = false;
        for pipe in &mut self.pipes {
            let before = pipe.unfinished.len();
            let _ = (&pipe.reader).take(LINE_BYTES as u64).read_to_end(&mut pipe.unfinished);
            any |= pipe.unfinished.len() > before;
        }
        self.submit(false);
        any
    }

    /// Logs all that the run's processes, now gone, left behind, and returns its last lines.
    pub fn finish_run(&mut self) -> String {
        // Bounded, as a process outside the task's tree may have been handed a pipe.
        (0..256).take_while(|_| self.pump()).count();
        self.submit(true);
        if let Some(backlog) = &self.backlog {
            let is_busy = |it: &mut Queued| it.writing || !it.records.is_empty();
            backlog.changed.wait_while_for(&mut backlog.state.lock(), is_busy, STALL_TIMEOUT);
        }
        self.tail
            .drain(..)
            .map(|line| String::from_utf8_lossy(&line).into_owned())
            .collect::<Vec<_>>()
            .join("\n")
    }

    fn submit(&mut self, unfinished_too: bool) {
        let (mut records, now) = (Vec::new(), clock::wall().0);
        for pipe in &mut self.pipes {
            let prefix = format!("{now} {} ", pipe.stream.letter());
            let mut rest = &pipe.unfinished[..];
            while !rest.is_empty() {
                let window = &rest[..rest.len().min(LINE_BYTES)];
                let (line, taken) = match window.iter().position(|byte| *byte == b'\n') {
                    Some(end) => (&window[..end], end + 1),
                    None if window.len() == LINE_BYTES => {
                        let line = whole_characters(window);
                        (line, line.len())
                    }
                    None if unfinished_too => (window, window.len()),
                    None => break,
                };
                [prefix.as_bytes(), line, b"\n"]
                    .into_iter()
                    .for_each(|part| records.extend_from_slice(part));
                let mut recent = if self.tail.len() == TAIL_LINES {
                    self.tail.pop_front().unwrap_or_default()
                } else {
                    Vec::new()
                };
                recent.clear();
                recent
                    .extend_from_slice(line.get(..TAIL_LINE_BYTES).map_or(line, whole_characters));
                self.tail.push_back(recent);
                rest = &rest[taken..];
            }
            let taken = pipe.unfinished.len() - rest.len();
            pipe.unfinished.drain(..taken);
        }
        if !records.is_empty() {
            self.write(&records);
        }
    }

    /// Logs a line of meshnode's own, after what the task has printed.
    pub fn note(&mut self, text: &str) {
        self.pump();
        self.write(log::own_record(text).as_bytes());
    }

    fn write(&mut self, records: &[u8]) {
        self.backlog.get_or_insert_with(|| Backlog::start(self.directory.clone())).push(records);
    }
}

impl Backlog {
    fn start(directory: PathBuf) -> Arc<Self> {
        let backlog = Arc::new(Self::default());
        let shared = backlog.clone();
        // Without the thread the backlog fills and lines are dropped, as with a stalled disk.
        let _ = std::thread::Builder::new().spawn(move || shared.write_forever(&directory));
        backlog
    }

    fn push(&self, records: &[u8]) {
        let mut state = self.state.lock();
        let is_full = |it: &mut Queued| it.records.len() >= BACKLOG_BYTES;
        if state.dropped == 0 {
            self.changed.wait_while_for(&mut state, is_full, STALL_TIMEOUT);
        }
        if is_full(&mut state) {
            state.dropped += count_lines(records);
        } else {
            state.records.extend_from_slice(records);
        }
        self.changed.notify_all();
    }

    fn write_forever(&self, directory: &Path) {
        let mut segment = log::segments(directory).last().copied().unwrap_or(0);
        let mut lost = 0;
        loop {
            let mut state = self.state.lock();
            state.writing = false;
            self.changed.notify_all();
            self.changed.wait_while(&mut state, |it| it.records.is_empty());
            let Queued { mut records, dropped, .. } =
                std::mem::replace(&mut *state, Queued { writing: true, ..Queued::default() });
            self.changed.notify_all();
            drop(state);

            let lines = count_lines(&records);
            lost += dropped;
            if lost > 0 {
                let _ = writeln!(
                    records,
                    "{} m {lost} lines were dropped, as the disk was full or slow",
                    clock::wall().0
                );
            }
            lost = if append(directory, &mut segment, &records).is_ok() { 0 } else { lost + lines };
        }
    }
}

fn append(directory: &Path, segment: &mut u64, records: &[u8]) -> io::Result<()> {
    let mut file =
        File::options().create(true).append(true).open(log::segment_path(directory, *segment))?;
    let length = file.metadata()?.len();
    if length > 0 && length + records.len() as u64 > SEGMENT_BYTES {
        if let Some(oldest) = segment.checked_sub(1) {
            let _ = fs::remove_file(log::segment_path(directory, oldest));
        }
        *segment += 1;
        return append(directory, segment, records);
    }
    // Half a line would run into the next one.
    file.write_all(records).inspect_err(|_| _ = file.set_len(length))
}

/// `text`, which was cut off, without the start of a UTF-8 character that it may end in.
fn whole_characters(text: &[u8]) -> &[u8] {
    let last = text.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    &text[..text.len() - last.len()]
}

fn count_lines(records: &[u8]) -> usize {
    records.iter().filter(|byte| **byte == b'\n').count()
}
