//! A log on disk: a task's, or a service's requests through one gateway.
//!
//! It is a series of files `log.N`, of which the last two are kept. Each line is the time in Unix
//! milliseconds, a letter for the stream, and the text.

pub mod failed;
mod search;
mod seek;
mod writer;

use std::{
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
};

use mesh_core::time::Timestamp;
use mesh_os::clock;
use mesh_wire::log::{Cursor, Line, Page, Stream};
pub use search::search;
pub use seek::seek;
pub use writer::Writer;

const SEGMENT_BYTES: u64 = 4 << 20;
const PAGE_BYTES: u64 = 256 << 10;
const ROTATED: &str = "earlier lines were rotated away; a log keeps only its last 4 to 8 MiB";

fn segment_path(directory: &Path, segment: u64) -> PathBuf {
    directory.join(format!("log.{segment}"))
}

/// The numbers of the existing segments, in order.
fn segments(directory: &Path) -> Vec<u64> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut numbers: Vec<u64> = entries
        .filter_map(|it| it.file_name().to_str()?.strip_prefix("log.")?.parse().ok())
        .collect();
    numbers.sort_unstable();
    numbers
}

/// If the lines at `from` are gone, the page begins by saying so.
pub fn read(directory: &Path, from: Cursor) -> io::Result<Page> {
    // Listed before reading: a segment that had a successor by then is complete.
    let mut later = segments(directory).into_iter().filter(|segment| *segment >= from.segment);
    let Some(segment) = later.next() else { return Ok(Page { next: from, ..Page::default() }) };
    let offset = if segment == from.segment { from.offset } else { 0 };
    let mut bytes = Vec::new();
    match File::open(segment_path(directory, segment)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        opened => {
            let mut file = opened?;
            file.seek(SeekFrom::Start(offset))?;
            file.take(PAGE_BYTES).read_to_end(&mut bytes)?;
        }
    }
    let whole = bytes.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
    let mut lines =
        Vec::from_iter(String::from_utf8_lossy(&bytes[..whole]).lines().filter_map(parse));
    if segment > from.segment {
        let at = lines.first().map_or_else(clock::wall, |it| it.at);
        lines.insert(0, Line { at, stream: Stream::Meshnode, text: ROTATED.into() });
    }
    let is_full = bytes.len() as u64 == PAGE_BYTES && whole > 0;
    Ok(match later.next().filter(|_| !is_full) {
        Some(segment) => Page { lines, next: Cursor { segment, offset: 0 }, more: true },
        None => {
            Page { lines, next: Cursor { segment, offset: offset + whole as u64 }, more: is_full }
        }
    })
}

fn parse(line: &str) -> Option<Line> {
    let (time, rest) = line.split_once(' ')?;
    let (letter, text) = rest.split_once(' ')?;
    let stream = [Stream::Stdout, Stream::Stderr, Stream::Meshnode]
        .into_iter()
        .find(|it| letter.starts_with(it.letter()))?;
    Some(Line { at: Timestamp(time.parse().ok()?), stream, text: text.into() })
}

/// Adds a line of meshnode's own to the log of a task that is not running.
pub fn note(directory: &Path, text: &str) -> io::Result<()> {
    let path = segment_path(directory, segments(directory).last().copied().unwrap_or(0));
    File::options()
        .create(true)
        .append(true)
        .open(path)?
        .write_all(record(Stream::Meshnode, text).as_bytes())
}

pub fn record(stream: Stream, text: &str) -> String {
    format!("{} {} {}\n", clock::wall().0, stream.letter(), text.replace('\n', " "))
}
