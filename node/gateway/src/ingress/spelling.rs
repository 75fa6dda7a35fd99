//! The spellings of a path that some server or framework takes for the same path.

use icu_normalizer::ComposingNormalizerBorrowed;
use mesh_core::ingress::Path;
use percent_encoding::percent_decode_str;

/// A server behind a proxy of its own may decode a path once more for each.
const DECODINGS: usize = 3;

/// A rule's path, to be compared with [folded](fold) ones.
#[derive(PartialEq)]
pub struct FoldedPath {
    text: String,
    is_exact: bool,
}

impl FoldedPath {
    pub fn new(path: &Path) -> Self {
        let text = match path {
            // It may end within a segment, so its end must not be trimmed or closed with a slash.
            Path::Prefix(text) if !text.ends_with('/') => {
                fold(&format!("{text}x")).and_then(|it| Some(it.strip_suffix("x/")?.into()))
            }
            _ => fold(path.text()),
        };
        Self { text: text.unwrap_or("/".into()), is_exact: matches!(path, Path::Exact(_)) }
    }

    pub fn covers(&self, folded: &str) -> bool {
        if self.is_exact { folded == self.text } else { folded.starts_with(&self.text) }
    }
}

/// The canonical form of all spellings of `path`, with a trailing slash. `None` if servers would
/// disagree on its segments.
pub fn fold(path: &str) -> Option<String> {
    // Some drop a segment's `;parameters` before they decode it, and some after.
    let parameters = path.split('/').filter_map(|segment| Some(segment.split_once(';')?.1));
    if parameters.flat_map(percent_decode_str).any(|it| b"/\\?#\0".contains(&it)) {
        return None;
    }
    let mut text = path.to_owned();
    for _ in 0..DECODINGS {
        if text.contains('%') {
            text = percent_decode_str(&with_plain_escapes(&text)).decode_utf8_lossy().into_owned();
        }
        if !text.is_ascii() {
            text = ComposingNormalizerBorrowed::new_nfkc().normalize(&text).into_owned();
        }
    }
    if text.is_ascii() {
        text.make_ascii_lowercase();
    } else {
        // Go through upper case, as Java and .NET do, which also folds a dotless `i`.
        let letters = text.chars().flat_map(char::to_uppercase).flat_map(char::to_lowercase);
        text = letters.filter(|it| !is_ignorable(*it)).collect();
    }
    let (mut folded, mut has_ended) = (String::from("/"), false);
    for segment in text.split(['/', '\\']) {
        // A C server stops at a NUL, and a second proxy at a decoded `?` or `#`.
        let end = segment.find(['\0', '?', '#']);
        match name_of(&segment[..end.unwrap_or(segment.len())]) {
            ".." => return None,
            "" | "." => {}
            name => folded.extend([name, "/"].into_iter().filter(|_| !has_ended)),
        }
        has_ended |= end.is_some();
    }
    Some(folded)
}

/// IIS reads `%u0061` as `a`.
fn with_plain_escapes(text: &str) -> String {
    text.replace("%u00", "%").replace("%U00", "%")
}

/// The dot that is left of a lowered `İ`, and the invisible characters that some filesystems skip.
fn is_ignorable(letter: char) -> bool {
    matches!(letter, '\u{307}' | '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{feff}')
}

/// Strips a servlet's `;parameters`, an NTFS stream, the blanks that routers trim, and the trailing
/// dots that Windows drops.
fn name_of(segment: &str) -> &str {
    let is_blank = |it: char| it.is_whitespace() || it.is_control();
    let ends = |it: char| it == ';' || it == ':' && segment.contains(":$");
    let name = segment.split(ends).next().unwrap_or_default().trim_matches(is_blank);
    match name.trim_end_matches(|it| it == '.' || is_blank(it)) {
        "" => name,
        trimmed => trimmed,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn covers(rule: &Path, path: &str) -> bool {
        FoldedPath::new(rule).covers(&fold(path).unwrap())
    }

    #[test]
    fn a_rule_covers_every_spelling_that_a_server_may_take_for_its_path() {
        let rule = Path::Under("/Kiosk".into());
        let same = "/kiosk /KIOSK/users /%4Biosk /%256biosk /%u006biosk /%E2%84%AAiosk \
                    /k%C4%B1osk /K%C4%B0OSK /kio%C5%BFk /\u{ff4b}iosk /kiosk./x /kiosk%20 \
                    /%09kiosk /kiosk%C2%A0 /kiosk%00.png /kiosk%3Fx /kiosk::$INDEX_ALLOCATION/x \
                    /Kiosk;a=b/x /ki%E2%80%8Cosk //KIOSK /KIOSK%5Cx";
        same.split(' ').for_each(|path| assert!(covers(&rule, path), "{path}"));
        for path in ["/", "/kiosks", "/kiosk.css", "/kiosk:x", "/x/kiosk", "/k%C3%AFosk"] {
            assert!(!covers(&rule, path), "{path}");
        }
        for path in ["/x/%252e%252e/kiosk", "/x/..%20/kiosk", "/x%00/..;/kiosk", "/;%2Fx/kiosk"] {
            assert_eq!(fold(path), None, "{path}");
        }
        assert!(covers(&Path::Under("/menü".into()), "/MENU%CC%88/x"));
    }

    #[test]
    fn a_slash_at_the_end_makes_no_other_path() {
        let (exact, directory) = (Path::Exact("/admin".into()), Path::Prefix("/admin/".into()));
        assert!(covers(&exact, "/Admin/") && !covers(&exact, "/admin/x"));
        assert!(covers(&directory, "/admin") && !covers(&directory, "/admins"));
        let prefix = Path::Prefix("/v1.".into());
        assert!(covers(&prefix, "/V1.2") && !covers(&prefix, "/v12"));
    }
}
