//! Finding where the last lines of a log begin, without reading those before them.

use std::{fs::File, io, os::unix::fs::FileExt, path::Path};

use mesh_wire::log::{Cursor, Window};

use crate::{segment_path, segments};

const BLOCK_BYTES: u64 = 64 << 10;
/// The longest possible timestamp.
const TIME_BYTES: u64 = 20;

pub fn seek(directory: &Path, window: Window) -> io::Result<Cursor> {
    let (mut start, mut lines) = (None, 0);
    for segment in segments(directory).into_iter().rev() {
        let file = match File::open(segment_path(directory, segment)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => break,
            opened => opened?,
        };
        let mut is_last = true;
        let is_done = find_line_start(&file, |offset, line| {
            // Text after the last line feed is not a complete line yet.
            if !std::mem::take(&mut is_last) {
                lines += 1;
                if window.tail.is_some_and(|most| lines > most)
                    || window.since.is_some_and(|since| time_of(line) < Some(since.0))
                {
                    return true;
                }
            }
            start = Some(Cursor { segment, offset });
            false
        })?;
        if is_done {
            break;
        }
    }
    Ok(start.unwrap_or_default())
}

/// Calls `is_it` with each line's offset and first bytes, backwards, until it returns true.
fn find_line_start(file: &File, mut is_it: impl FnMut(u64, &[u8]) -> bool) -> io::Result<bool> {
    let length = file.metadata()?.len();
    let mut end = length;
    while end > 0 {
        let begin = end.saturating_sub(BLOCK_BYTES);
        let mut block = vec![0; (length.min(end + TIME_BYTES) - begin) as usize];
        file.read_exact_at(&mut block, begin)?;
        let feeds = (0..(end - begin) as usize).rev().filter(|at| block[*at] == b'\n');
        let mut starts = feeds.map(|at| at + 1).chain((begin == 0).then_some(0));
        if starts.any(|at| is_it(begin + at as u64, &block[at..])) {
            return Ok(true);
        }
        end = begin;
    }
    Ok(false)
}

fn time_of(line: &[u8]) -> Option<u64> {
    str::from_utf8(line.split(|byte| *byte == b' ').next()?).ok()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use mesh_core::time::Timestamp;

    use super::*;

    #[test]
    fn a_window_begins_at_the_right_line_across_blocks_and_segments() {
        let directory = tempfile::tempdir().unwrap();
        let lines = |times: std::ops::Range<u64>| -> String {
            times.map(|at| format!("{at} o {}\n", "x".repeat(at as usize % 97))).collect()
        };
        std::fs::write(segment_path(directory.path(), 4), lines(0..5000)).unwrap();
        std::fs::write(segment_path(directory.path(), 5), lines(5000..9000) + "9000 o ha").unwrap();
        let first = |tail, since: Option<u64>| {
            let from =
                seek(directory.path(), Window { tail, since: since.map(Timestamp) }).unwrap();
            let page = crate::read(directory.path(), from).unwrap();
            let next = crate::read(directory.path(), page.next).unwrap();
            page.lines.iter().chain(&next.lines).next().map(|line| line.at.0)
        };
        for count in (1..9000).step_by(499).chain([4000, 4001, 9000]) {
            assert_eq!(first(Some(count), None), Some(9000 - u64::from(count)));
            assert_eq!(first(None, Some(u64::from(count) - 1)), Some(u64::from(count) - 1));
        }
        assert_eq!(first(Some(0), None), None);
        assert_eq!(first(Some(99_999), None), Some(0));
        assert_eq!(first(Some(10), Some(8995)), Some(8995));
    }
}
