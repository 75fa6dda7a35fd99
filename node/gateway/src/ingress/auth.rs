//! Basic authentication. Password hashes are slow, so checks are rate-limited and cached.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::LazyLock,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use headers::{Authorization, HeaderMapExt, authorization::Basic};
use http::HeaderMap;
use mesh_core::{ids::Digest, model::password_hashes};
use parking_lot::Mutex;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use subtle::ConstantTimeEq;
use tokio::{sync::Semaphore, task::spawn_blocking};

use crate::limits::Limit;

/// Some hashes take time in proportion to the password's length.
const MAX_PASSWORD_BYTES: usize = 256;
const REMEMBERED: usize = 1024;
static WAITING: LazyLock<Limit> = LazyLock::new(|| Limit::new(128));
/// Password guessing can use at most one processor.
static CHECKING: Semaphore = Semaphore::const_new(1);
/// Digests of each hash with the password that matched it.
static VERIFIED: Mutex<BTreeSet<Digest>> = Mutex::new(BTreeSet::new());

pub struct Users(BTreeMap<String, String>);

pub enum Denial {
    Wrong,
    Busy,
}

impl Users {
    pub fn new(lines: &str) -> Self {
        let hashes = password_hashes(lines).unwrap_or_default().into_iter();
        Self(hashes.map(|(user, hash)| (user.into(), hash.into())).collect())
    }

    /// Returns the user's name.
    pub async fn check(&self, headers: &HeaderMap, client: IpAddr) -> Result<String, Denial> {
        let given: Authorization<Basic> = headers.typed_get().ok_or(Denial::Wrong)?;
        let own = self.0.get(given.username());
        // An unknown name takes as long as a known one.
        let hash =
            own.or(self.0.values().next()).filter(|_| given.password().len() <= MAX_PASSWORD_BYTES);
        let (hash, password) = (hash.ok_or(Denial::Wrong)?.clone(), given.password().to_owned());
        let key = Digest::of(format!("{hash}\n{password}").as_bytes());
        let is_verified = move || VERIFIED.lock().contains(&key);
        if !is_verified() {
            let _place = WAITING.admit(Some(client)).ok_or(Denial::Busy)?;
            let turn = CHECKING.acquire().await;
            // The closure holds the permit, because a client that hangs up does not stop the work.
            let check = move || (is_verified() || matches(&password, &hash), turn).0;
            spawn_blocking(check).await.ok().filter(|it| *it).ok_or(Denial::Wrong)?;
            let mut verified = VERIFIED.lock();
            if verified.len() >= REMEMBERED {
                verified.pop_first();
            }
            verified.insert(key);
        }
        own.map(|_| given.username().into()).ok_or(Denial::Wrong)
    }
}

fn matches(password: &str, hash: &str) -> bool {
    if let Some(expected) = hash.strip_prefix("{SHA}") {
        let actual = BASE64_STANDARD.encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, password.as_bytes()));
        return actual.as_bytes().ct_eq(expected.as_bytes()).into();
    }
    match ["$2", "$apr1$"].iter().any(|prefix| hash.starts_with(prefix)) {
        true => htauth::verify_password(password, hash).unwrap_or(false),
        false => pwhash::unix::verify(password, hash),
    }
}
