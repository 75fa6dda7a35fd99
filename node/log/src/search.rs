//! Reading only the lines that pass a filter.

use std::{io, path::Path};

use mesh_wire::log::{Cursor, Filter, Line, Page};

use crate::{ROTATED, read};

pub(crate) struct Matcher<'a> {
    filter: &'a Filter,
    lowercase: Option<String>,
}

impl<'a> Matcher<'a> {
    pub fn new(filter: &'a Filter) -> Self {
        Self { filter, lowercase: filter.text.as_deref().map(str::to_lowercase) }
    }

    fn is_too_late(&self, line: &Line) -> bool {
        self.filter.until.is_some_and(|it| line.at > it)
    }

    pub fn passes(&self, line: &Line) -> bool {
        let has = |text| console::strip_ansi_codes(&line.text).to_lowercase().contains(text);
        !self.is_too_late(line) && self.lowercase.as_deref().is_none_or(has)
    }
}

/// Like [`read`]. The note that lines are gone always passes, as those might have.
pub fn search(directory: &Path, from: Cursor, filter: &Filter) -> io::Result<Page> {
    let (mut page, matcher) = (read(directory, from)?, Matcher::new(filter));
    page.more &= !page.lines.last().is_some_and(|it| matcher.is_too_late(it));
    page.lines.retain(|it| matcher.passes(it) || it.text == ROTATED);
    Ok(page)
}
