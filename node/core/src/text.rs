//! Formatting text for people. Applying a command stores what `clip`, `one_line`, `list` and
//! `count` return, so their output must never change.

use std::{fmt::Display, time::Duration};

/// At most `limit` bytes of `text`, with a mark where it was cut.
pub fn clip(text: &str, limit: usize) -> String {
    if text.len() <= limit {
        return text.into();
    }
    format!("{}…", &text[..text.floor_char_boundary(limit)])
}

/// `text` with every control character except line feed and tab escaped, so that it cannot control
/// a terminal.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() && c != '\n' && c != '\t' {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}

/// Like [`printable`], but also escapes line feeds, so that it cannot pose as several lines.
pub fn one_line(text: &str) -> String {
    printable(text).replace('\n', "\\n").replace(['\u{2028}', '\u{2029}'], " ")
}

/// "a, b, c", cut short if there are many.
pub fn list<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    const SHOWN: usize = 12;
    let mut items = items.into_iter();
    let shown: Vec<String> = items.by_ref().take(SHOWN).map(|item| item.to_string()).collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// "1 slot", "2 slots".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn duration(duration: Duration) -> impl Display {
    humantime::format_duration(Duration::from_millis(crate::time::millis(duration)))
}

/// Rounded up to whole seconds, for an age or an upper bound.
pub fn seconds(duration: Duration) -> impl Display {
    self::duration(Duration::from_secs(crate::time::millis(duration).div_ceil(1000)))
}

/// "512 B", "1.5 GiB".
pub fn bytes(count: u64) -> String {
    match count.max(1).ilog(1024).min(4) {
        0 => format!("{count} B"),
        power => format!(
            "{:.1} {}iB",
            count as f64 / 1024f64.powi(power as i32),
            ["K", "M", "G", "T"][power as usize - 1]
        ),
    }
}
