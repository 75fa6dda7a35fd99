//! Copying a task's output to its log, without ever making the task wait for the disk.

use std::{
    collections::VecDeque,
    io::{self, PipeReader, PipeWriter, Read},
    os::fd::{AsFd, BorrowedFd},
    path::{Path, PathBuf},
    time::Duration,
};

use mesh_os::clock;
use mesh_wire::log::Stream;
use nix::fcntl::{FcntlArg, OFlag, fcntl};

/// A longer line is split.
const LINE_BYTES: usize = 16 << 10;
/// How long the disk may lag before lines are dropped. We wait once per stall.
const STALL_TIMEOUT: Duration = Duration::from_millis(200);
const TAIL_LINES: usize = 10;
const TAIL_LINE_BYTES: usize = 300;

pub struct Output {
    pipes: [Pipe; 2],
    /// The last lines of this run, which a failure shows even if the disk is full.
    tail: VecDeque<Vec<u8>>,
    directory: PathBuf,
    /// Created at the first line, so that a silent task costs no thread.
    log: Option<mesh_log::Writer>,
}

struct Pipe {
    stream: Stream,
    reader: PipeReader,
    writer: PipeWriter,
    unfinished: Vec<u8>,
}

impl Output {
    pub fn new(directory: &Path) -> io::Result<Self> {
        let pipe = |stream| {
            let (reader, writer) = io::pipe()?;
            fcntl(&reader, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
            io::Result::Ok(Pipe { stream, reader, writer, unfinished: Vec::new() })
        };
        let pipes = [pipe(Stream::Stdout)?, pipe(Stream::Stderr)?];
        Ok(Self { pipes, tail: VecDeque::new(), directory: directory.into(), log: None })
    }

    pub fn pipes(&self) -> [BorrowedFd<'_>; 2] {
        self.pipes.each_ref().map(|pipe| pipe.reader.as_fd())
    }

    /// For standard output and standard error.
    pub fn writers(&self) -> io::Result<[PipeWriter; 2]> {
        Ok([self.pipes[0].writer.try_clone()?, self.pipes[1].writer.try_clone()?])
    }

    /// Reads once from each pipe, so that a flood cannot starve the keeper's loop. Returns whether
    /// there was any output.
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

    /// Logs the remaining output of a run that has ended, and returns its last lines.
    pub fn finish_run(&mut self) -> String {
        // Bounded, as a process outside the task's tree may have been handed a pipe.
        (0..256).take_while(|_| self.pump()).count();
        self.submit(true);
        self.log.iter().for_each(|log| log.flush(STALL_TIMEOUT));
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
                // Leave room for the longest line's ending, or it would become a line of its own.
                let ending = if rest.get(LINE_BYTES) == Some(&b'\r') { 2 } else { 1 };
                let window = &rest[..rest.len().min(LINE_BYTES + ending)];
                let (line, taken) = match window.iter().position(|byte| *byte == b'\n') {
                    Some(end) => (&window[..end], end + 1),
                    None if window.len() == LINE_BYTES + ending => {
                        let line = whole_characters(&window[..LINE_BYTES]);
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
        self.write(mesh_log::record(Stream::Meshnode, text).as_bytes());
    }

    fn write(&mut self, records: &[u8]) {
        let start = || mesh_log::Writer::start(self.directory.clone());
        self.log.get_or_insert_with(start).push(records, STALL_TIMEOUT);
    }
}

/// Removes an incomplete UTF-8 character from the end of truncated `text`.
fn whole_characters(text: &[u8]) -> &[u8] {
    let last = text.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    &text[..text.len() - last.len()]
}
