//! `.env` and `env_file`, in Compose's dialect.
//!
//! The dotenv crates parse a different one: they refuse unquoted spaces, do not support
//! `${A:-default}`, and read variables from the process's environment.

use std::path::Path;

use crate::{
    Position, Variables,
    error::Result,
    interpolate::{self, Lookup},
    source,
};

/// Adds the file's variables to `variables`. References in values are looked up in `given` first,
/// and then in `variables`.
pub fn read(path: &Path, given: Lookup, variables: &mut Variables) -> Result<()> {
    let text = source::read_text(path)?;
    let mut lines = (1..).zip(text.lines());
    let mut size = 0;
    while let Some((number, line)) = lines.next() {
        let at = Position::in_file(path, number, 1);
        let line = line.trim_start();
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let line =
            line.strip_prefix("export").filter(|it| it.starts_with([' ', '\t'])).unwrap_or(line);
        let (name, value) =
            line.split_once(['=', ':']).map_or((line, None), |(name, value)| (name, Some(value)));
        let name = name.trim();
        if name.is_empty() || !name.chars().all(|c| c.is_alphanumeric() || "_.-[]".contains(c)) {
            // The line may be part of a secret, so it is not shown.
            return Err(at.error("this line is not `NAME=VALUE`"));
        }
        let lookup = |name: &str| given(name).or_else(|| variables.get(name).cloned());
        let value = match value {
            Some(value) => {
                read_value(value, &mut lines.by_ref().map(|(_, line)| line), &lookup).map(Some)
            }
            None => Ok(lookup(name)),
        };
        let value = value.map_err(|why| at.error(why))?;
        size += value.as_ref().map_or(0, String::len);
        if size > 16 << 20 {
            return Err(at.error("the file is too large once its variables are expanded"));
        }
        variables.extend(value.map(|value| (name.to_owned(), value)));
    }
    Ok(())
}

/// Like [`read`], but takes values literally, as `docker run --env-file` does.
pub fn read_raw(path: &Path, given: Lookup, variables: &mut Variables) -> Result<()> {
    for line in
        source::read_text(path)?.lines().map(str::trim_start).filter(|it| !it.starts_with('#'))
    {
        let (name, value) = match line.split_once('=') {
            Some((name, value)) => (name, Some(value.to_owned())),
            None => (line, given(line)),
        };
        variables.extend(value.map(|value| (name.to_owned(), value)));
    }
    Ok(())
}

fn read_value<'a>(
    start: &'a str,
    more: &mut dyn Iterator<Item = &'a str>,
    lookup: Lookup,
) -> Result<String, String> {
    let Some(quote) = start.trim_start().chars().next().filter(|c| matches!(c, '"' | '\'')) else {
        let uncommented = start.split(" #").next().unwrap_or_default();
        return interpolate::text(uncommented.trim(), lookup, &mut Vec::new());
    };
    let following = more.flat_map(|line| std::iter::once('\n').chain(line.chars()));
    let mut characters = start.trim_start().chars().skip(1).chain(following);
    let mut value = String::new();
    loop {
        match characters.next().ok_or_else(|| format!("this value has no closing {quote}"))? {
            c if c == quote => break,
            '\\' => match (characters.next().unwrap_or('\\'), quote) {
                (c, _) if c == quote => value.push(c),
                ('n', '"') => value.push('\n'),
                ('r', '"') => value.push('\r'),
                ('t', '"') => value.push('\t'),
                ('a', '"') => value.push('\x07'),
                ('b', '"') => value.push('\x08'),
                ('v', '"') => value.push('\x0b'),
                ('f', '"') => value.push('\x0c'),
                ('\\', '"') => value.push('\\'),
                ('$', '"') => value.push_str("$$"),
                (c, _) => value.extend(['\\', c]),
            },
            c => value.push(c),
        }
    }
    if quote == '"' { interpolate::text(&value, lookup, &mut Vec::new()) } else { Ok(value) }
}
