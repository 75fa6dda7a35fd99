//! Routes: a request's method and path, with the variable segments folded to `*`.
//!
//! Routes appear in questions and messages, so whatever could be an id, a token or an address is
//! folded.

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use crate::time::Timestamp;

/// Such as `GET /users/*/orders`.
pub type Route = String;

/// Stands for the requests that have no route of their own, such as a scanner's.
pub const OTHER_ROUTES: &str = "*";
pub const MAX_ROUTES: usize = 256;
const MAX_SEGMENTS: usize = 6;
const MAX_WORD_BYTES: usize = 32;
const MAX_GRPC_PATH_BYTES: usize = 160;
/// What follows one of these is a name or a token, even if it looks like a word.
const BEFORE_PRIVATE_SEGMENTS: [&str; 10] = [
    "user",
    "users",
    "profile",
    "invite",
    "token",
    "reset",
    "confirm",
    "verify",
    "unsubscribe",
    "share",
];
/// A full table makes room no more often than this.
const EVICTION_INTERVAL: Duration = Duration::from_secs(10);

pub fn route_of(method: &str, path: &str, is_grpc: bool) -> Route {
    let mut route = String::with_capacity(64);
    route.push_str(match method {
        "GET" | "HEAD" | "POST" | "PUT" | "PATCH" | "DELETE" | "OPTIONS" => method,
        _ => "OTHER",
    });
    route.push(' ');
    let is_of_name = |it: u8| it.is_ascii_alphanumeric() || b"/._".contains(&it);
    if is_grpc && path.len() <= MAX_GRPC_PATH_BYTES && path.bytes().all(is_of_name) {
        return route + path;
    }
    let extension = asset_extension(path);
    let mut segments = path.split('/').filter(|it| !it.is_empty());
    // The names of assets change with every release.
    extension.inspect(|_| _ = segments.next_back());
    let mut is_private = false;
    for segment in segments.take(MAX_SEGMENTS) {
        route.extend(["/", if !is_private && is_word(segment) { segment } else { "*" }]);
        is_private = BEFORE_PRIVATE_SEGMENTS.contains(&segment);
    }
    match extension {
        Some(extension) => route.extend(["/*.", extension]),
        None if route.ends_with(' ') => route.push('/'),
        None => {}
    }
    route
}

/// Matches `pricing`, `v2`, `about-us.html` and `OrderHistory`, but not `42` or `a3F9x`.
fn is_word(segment: &str) -> bool {
    let (mut digits, mut capitals, mut consonants, mut last) = (0, 0, 0, b'/');
    for byte in segment.bytes().take(MAX_WORD_BYTES) {
        let is_consonant = byte.is_ascii_alphabetic() && !b"aeiouyAEIOUY".contains(&byte);
        consonants = if is_consonant { consonants + 1 } else { 0 };
        let fits = match byte {
            // One number, at the end of a word.
            b'0'..=b'9' => last != b'/' && (digits == 0 || last.is_ascii_digit()),
            b'A'..=b'Z' | b'a'..=b'z' => !last.is_ascii_digit() && consonants <= 5,
            _ => b"-_.".contains(&byte),
        };
        if !fits {
            return false;
        }
        digits += usize::from(byte.is_ascii_digit());
        capitals += usize::from(byte.is_ascii_uppercase());
        last = byte;
    }
    segment.len() <= MAX_WORD_BYTES && digits <= 3 && capitals <= 1 + segment.len() / 6
}

/// If the path names a script, a style, a font or an image.
pub fn asset_extension(path: &str) -> Option<&'static str> {
    const EXTENSIONS: [&str; 19] = [
        "js", "mjs", "css", "map", "wasm", "woff", "woff2", "ttf", "otf", "eot", "png", "jpg",
        "jpeg", "gif", "webp", "avif", "svg", "ico", "bmp",
    ];
    let (_, extension) = path.rsplit_once('.')?;
    EXTENSIONS.into_iter().find(|it| it.eq_ignore_ascii_case(extension))
}

/// `GET /blog/*` for every route under `GET /blog/`.
pub(super) fn section_of(route: &str) -> Option<Route> {
    let (end, _) = route.match_indices('/').nth(1)?;
    Some(format!("{}/*", &route[..end]))
}

pub(super) fn section_sizes<'a>(
    routes: impl Iterator<Item = &'a Route>,
) -> BTreeMap<Option<Route>, usize> {
    let mut sizes = BTreeMap::new();
    routes.for_each(|it| *sizes.entry(section_of(it)).or_default() += 1);
    sizes
}

/// A value for each of a bounded number of routes.
pub struct RouteTable<T> {
    entries: BTreeMap<Route, Entry<T>>,
    evicted_at: Timestamp,
}

struct Entry<T> {
    value: T,
    uses: u8,
    used_at: Timestamp,
}

impl<T> Default for RouteTable<T> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), evicted_at: Timestamp::default() }
    }
}

impl<T: Default> RouteTable<T> {
    pub fn get(&self, route: &str) -> Option<&T> {
        self.entries.get(route).map(|it| &it.value)
    }

    /// Counts as a use of the route.
    pub fn get_mut(&mut self, route: &str, now: Timestamp) -> Option<&mut T> {
        let entry = self.entries.get_mut(route)?;
        (entry.uses, entry.used_at) = (entry.uses.saturating_add(1), now);
        Some(&mut entry.value)
    }

    pub fn has_room(&self, now: Timestamp) -> bool {
        self.entries.len() < MAX_ROUTES || now.since(self.evicted_at) >= EVICTION_INTERVAL
    }

    /// `None` if the route is new, and there is no room.
    pub fn admit(&mut self, route: &str, now: Timestamp) -> Option<&mut T> {
        if !self.entries.contains_key(route) && self.has_room(now) {
            if self.entries.len() >= MAX_ROUTES {
                self.evict(now);
            }
            self.entries.insert(route.into(), Entry { value: T::default(), uses: 0, used_at: now });
        }
        self.get_mut(route, now)
    }

    /// Drops an eighth, from the largest sections first. So a blog's thousand articles push out
    /// each other, and not a page that is seldom visited.
    fn evict(&mut self, now: Timestamp) {
        let sizes = section_sizes(self.entries.keys());
        let mut routes = Vec::from_iter(self.entries.keys().cloned());
        routes.sort_by_cached_key(|route| {
            let Entry { uses, used_at, .. } = self.entries[route];
            let is_crowded = sizes[&section_of(route)] > MAX_ROUTES / 2;
            (Reverse(is_crowded), uses.min(4), used_at)
        });
        routes.iter().take(MAX_ROUTES / 8).for_each(|it| drop(self.entries.remove(it)));
        self.evicted_at = now;
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Route, &T)> {
        self.entries.iter().map(|(route, it)| (route, &it.value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_tokens_and_the_names_of_assets_are_folded() {
        for (path, expected) in [
            ("/", "/"),
            ("//pricing/", "/pricing"),
            ("/api/v2/users/42/OrderHistory", "/api/v2/users/*/OrderHistory"),
            ("/page-17/about-us.html", "/page-17/about-us.html"),
            ("/a/a3F9xKq2/ZaPoRtiXen/k3aqebum/xkqvbnma", "/a/*/*/*/*"),
            ("/users/alice/invite/pebble", "/users/*/invite/*"),
            ("/o/c9bf9e57-1685-4c89-bafb-ff5af830be8a", "/o/*"),
            ("/u/someone@shop.example/%E2%82%AC", "/u/*/*"),
            ("/assets/index-BxK9aQz.JS", "/assets/*.js"),
            ("/favicon.ico", "/*.ico"),
            ("/a/b/c/d/e/f/g/h", "/a/b/c/d/e/f"),
        ] {
            assert_eq!(route_of("GET", path, false), format!("GET {expected}"));
        }
        assert_eq!(route_of("POST", "/shop.v1.Cart/GetV2URL", true), "POST /shop.v1.Cart/GetV2URL");
        assert_eq!(route_of("\u{1b}[2J", "*", false), "OTHER /*");
    }

    #[test]
    fn a_flood_of_articles_does_not_push_out_a_rare_page() {
        let mut table = RouteTable::<()>::default();
        table.admit("GET /imprint", Timestamp(0));
        for number in 0..10_000 {
            table.admit(&format!("GET /blog/{number}"), Timestamp(number * 100));
        }
        assert!(table.iter().count() <= MAX_ROUTES);
        assert!(
            table.get("GET /imprint").is_some()
                && table.iter().any(|it| it.0.starts_with("GET /blog/99"))
        );
    }
}
