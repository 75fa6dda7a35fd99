//! Finding where the last lines of a log begin, without reading those before them.

use std::{fs::File, io, os::unix::fs::FileExt, path::Path};

use mesh_wire::log::{Cursor, Window};

use crate::{parse, search::Matcher, segment_path, segments};

const BLOCK_BYTES: u64 = 64 << 10;
/// More than any line has, so that a block's last line can be read whole.
const LINE_BYTES: u64 = 64 << 10;

/// The default cursor if the window begins before the oldest line that is kept.
pub fn seek(directory: &Path, window: &Window) -> io::Result<Cursor> {
    let (mut start, mut lines, matcher) = (Cursor::default(), 0, Matcher::new(&window.filter));
    for segment in segments(directory).into_iter().rev() {
        let file = match File::open(segment_path(directory, segment)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => break,
            opened => opened?,
        };
        let mut is_last = true;
        let is_done = find_line_start(&file, |offset, bytes| {
            // Text after the last line feed is not a complete line yet.
            if !std::mem::take(&mut is_last) {
                let text = bytes.split(|byte| *byte == b'\n').next().unwrap_or_default();
                let line = parse(&String::from_utf8_lossy(text));
                if window.tail.is_some_and(|most| lines >= most)
                    || line.as_ref().is_some_and(|it| Some(it.at) < window.since)
                {
                    return true;
                }
                lines += u32::from(line.is_some_and(|it| matcher.passes(&it)));
            }
            start = Cursor { segment, offset };
            false
        })?;
        if is_done {
            return Ok(start);
        }
    }
    Ok(Cursor::default())
}

/// Calls `is_it` with each line's offset and first bytes, backwards, until it returns true.
fn find_line_start(file: &File, mut is_it: impl FnMut(u64, &[u8]) -> bool) -> io::Result<bool> {
    let length = file.metadata()?.len();
    let mut end = length;
    while end > 0 {
        let begin = end.saturating_sub(BLOCK_BYTES);
        let mut block = vec![0; (length.min(end + LINE_BYTES) - begin) as usize];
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

#[cfg(test)]
mod tests {
    use mesh_core::{codec::Since, time::Timestamp};
    use mesh_wire::log::{Filter, Page, Stream};

    use super::*;

    #[test]
    fn a_window_begins_at_the_right_line_across_blocks_and_segments() {
        let directory = tempfile::tempdir().unwrap();
        let lines = |times: std::ops::Range<u64>| -> String {
            times.map(|at| format!("{at} o {}\n", "x".repeat(at as usize % 97))).collect()
        };
        std::fs::write(segment_path(directory.path(), 4), lines(0..5000)).unwrap();
        std::fs::write(segment_path(directory.path(), 5), lines(5000..9000) + "9000 o ha").unwrap();
        let read = |window: Window| {
            let mut page = Page {
                next: seek(directory.path(), &window).unwrap(),
                more: true,
                lines: Vec::new(),
            };
            let mut lines = Vec::new();
            while page.more {
                page = crate::search(directory.path(), page.next, &window.filter).unwrap();
                lines.extend(page.lines.iter().map(|it| (it.at.0, it.stream)));
            }
            lines
        };
        let first = |tail, since: Option<u64>| {
            let window = Window { tail, since: since.map(Timestamp), ..Window::default() };
            read(window).first().map(|(at, _)| *at)
        };
        for count in (1..9000).step_by(499).chain([4000, 4001, 9000]) {
            assert_eq!(first(Some(count), None), Some(9000 - u64::from(count)));
            assert_eq!(first(None, Some(u64::from(count) - 1)), Some(u64::from(count) - 1));
        }
        assert_eq!(first(Some(0), None), None);
        assert_eq!(first(Some(99_999), None), Some(0));
        assert_eq!(first(Some(10), Some(8995)), Some(8995));

        let search = |tail, until| {
            let filter = Filter { until: Some(Timestamp(until)), text: Some("X".repeat(96)) };
            read(Window { tail, since: None, filter: Since(filter) })
        };
        assert_eq!(search(Some(2), 5100), [(4946, Stream::Stdout), (5043, Stream::Stdout)]);
        assert_eq!(search(None, 100), [(0, Stream::Meshnode), (96, Stream::Stdout)]);
    }
}
