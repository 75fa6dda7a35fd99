//! The spellings of a header's name that a framework takes for the same header.

use http::{HeaderMap, HeaderName};

/// CGI, and so PHP, WSGI and Rack, turn any punctuation in a name into an underscore.
fn are_alike(a: &HeaderName, b: &HeaderName) -> bool {
    let folded = |it: u8| if it.is_ascii_alphanumeric() { it } else { b'-' };
    let (a, b) = (a.as_str(), b.as_str());
    a.len() == b.len() && a.bytes().map(folded).eq(b.bytes().map(folded))
}

pub fn remove_spellings(headers: &mut HeaderMap, names: &[HeaderName]) {
    let found = headers.keys().filter(|own| names.iter().any(|it| are_alike(it, own)));
    for name in Vec::from_iter(found.cloned()) {
        headers.remove(name);
    }
}
