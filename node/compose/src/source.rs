//! Reads files in the encodings that editors save them in, up to a size limit.

use std::{
    fs::File,
    io::Read,
    path::{Component, Path, PathBuf},
};

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};

use crate::{Error, Position, error::Result};

const MAX_TEXT_BYTES: u64 = 4 << 20;

pub fn read_bytes(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(limit + 1).read_to_end(&mut bytes))
        .map_err(|error| Error::new(format!("cannot read {}: {error}", path.display())))?;
    if bytes.len() as u64 > limit {
        let (path, limit) = (path.display(), limit >> 10);
        return Err(Error::new(format!("{path} is larger than the limit of {limit} KiB")));
    }
    Ok(bytes)
}

/// UTF-8 or UTF-16, with or without a byte-order mark, and with any line ends.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = read_bytes(path, MAX_TEXT_BYTES)?;
    let (encoding, mark) = Encoding::for_bom(&bytes).unwrap_or(match bytes[..] {
        [0, 1..=255, ..] => (UTF_16BE, 0),
        [1..=255, 0, ..] => (UTF_16LE, 0),
        _ => (UTF_8, 0),
    });
    let (text, malformed) = encoding.decode_without_bom_handling(&bytes[mark..]);
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let flaw = text.find(|c| c == '\0' || malformed && c == char::REPLACEMENT_CHARACTER);
    if let Some(before) = flaw.map(|offset| &text[..offset]) {
        let line = before.matches('\n').count() + 1;
        let column = before.chars().rev().take_while(|c| *c != '\n').count() + 1;
        let at = Position::in_file(path, line, column);
        return Err(at.error(format!("invalid {} text; save the file as UTF-8", encoding.name())));
    }
    Ok(text)
}

/// Resolves `.` and `..` without reading the disk, because the path may be meant for other hosts.
pub fn tidy(path: &Path) -> PathBuf {
    let mut tidied = PathBuf::new();
    for component in path.components() {
        match component {
            Component::ParentDir => drop(tidied.pop()),
            other => tidied.push(other),
        }
    }
    tidied
}
