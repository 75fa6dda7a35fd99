//! Printing. All text passes through here, and is escaped so that it cannot control the terminal.

use std::{
    fmt::Display,
    io::Write,
    sync::atomic::{AtomicBool, Ordering},
};

use mesh_core::text::{one_line, printable};
use serde::Serialize;

static JSON: AtomicBool = AtomicBool::new(false);
static OUTLIVES_READER: AtomicBool = AtomicBool::new(false);

/// From now on standard output carries JSON alone, and text goes to standard error.
pub fn use_json() {
    JSON.store(true, Ordering::Relaxed);
}

/// From now on the process does not exit when standard output is closed.
pub fn outlive_reader() {
    OUTLIVES_READER.store(true, Ordering::Relaxed);
}

pub fn wants_json() -> bool {
    JSON.load(Ordering::Relaxed)
}

pub fn say(text: impl Display) {
    let text = printable(&text.to_string());
    if wants_json() { note(text) } else { print(&text) }
}

/// Prints exactly one line, even if `text` contains line breaks.
pub fn say_line(text: impl Display) {
    say(one_line(&text.to_string()));
}

/// Prints to standard error.
pub fn note(text: impl Display) {
    let _ = writeln!(std::io::stderr(), "{}", printable(&text.to_string()));
}

pub fn warn(text: impl Display) {
    note(format_args!("warning: {text}"));
}

fn print(text: &str) {
    // The reader, such as `head`, closed the pipe. A script must not mistake that for success.
    if writeln!(std::io::stdout(), "{text}").is_err() && !OUTLIVES_READER.load(Ordering::Relaxed) {
        const KILLED_BY_SIGPIPE: i32 = 141;
        std::process::exit(KILLED_BY_SIGPIPE);
    }
}

pub fn print_json(value: &impl Serialize) {
    print(&serde_json::to_string_pretty(value).unwrap_or_default());
}

/// Prints `value` as JSON with `--json`, and otherwise calls `text`.
pub fn show<T: Serialize>(value: &T, text: impl FnOnce(&T)) {
    if wants_json() { print_json(value) } else { text(value) }
}

/// Like [`show`], for one item of a stream, on one line.
pub fn show_line<T: Serialize>(value: &T, text: impl FnOnce(&T) -> String) {
    if wants_json() {
        print(&serde_json::to_string(value).unwrap_or_default())
    } else {
        say_line(text(value))
    }
}

/// A heading, and how to get an item's cell.
pub type Column<T> = (&'static str, fn(&T) -> String);

/// Prints `items` as JSON with `--json`, and otherwise as a table.
pub fn show_table<T: Serialize, const N: usize>(items: &[T], columns: [Column<T>; N]) {
    show(&items, |items| table(items, columns));
}

pub fn table<T, const N: usize>(items: &[T], columns: [Column<T>; N]) {
    lines_of(items, columns).into_iter().for_each(say);
}

pub fn lines_of<T, const N: usize>(items: &[T], columns: [Column<T>; N]) -> Vec<String> {
    let rows = items.iter().map(|item| columns.map(|(_, cell)| cell(item)));
    table_lines(columns.map(|(heading, _)| heading), rows)
}

pub fn table_lines<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Vec<String> {
    // A container engine's error may span several lines.
    let rows = rows.into_iter().map(|row| row.map(|cell| cell.replace(char::is_control, " ")));
    let rows: Vec<_> = [header.map(String::from)].into_iter().chain(rows).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        let cells: Vec<_> =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        cells.join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}

/// Shortens a wide column. Both ends are kept, because image tags differ at the end.
pub fn brief(text: &str) -> String {
    const HALF: usize = 30;
    if text.len() <= 2 * HALF {
        return text.into();
    }
    let (head, tail) = (text.floor_char_boundary(HALF), text.ceil_char_boundary(text.len() - HALF));
    format!("{}…{}", &text[..head], &text[tail..])
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_row_keeps_to_one_line() {
        let lines = super::table_lines(["WHY", "N"], [["a\nb c".into(), "1".into()]]);
        assert_eq!(lines, ["WHY    N", "a b c  1"]);
    }
}
