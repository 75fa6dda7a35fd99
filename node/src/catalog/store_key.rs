//! Encrypting a store. Every record is encrypted, since any revision or command may hold a secret.

use std::{borrow::Cow, path::Path};

use anyhow::{Result, anyhow, ensure};
use chacha20poly1305::{KeyInit, XChaCha20Poly1305, aead::Aead};
use mesh_core::ids::Digest;

/// The first byte of an encrypted record, where a plain one has its format level.
const ENCRYPTED: u8 = 0xe0;
/// The file is only hashed, so it must be as hard to guess as a key.
const SHORTEST_KEY: usize = 32;

#[derive(Clone)]
pub struct StoreKey(XChaCha20Poly1305);

#[derive(Default)]
pub struct StoreKeys {
    pub current: Option<StoreKey>,
    pub old: Option<StoreKey>,
}

impl StoreKey {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = mesh_compose::read_bytes(path, 4096)?;
        let key = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii();
        // The length is the file's, as random bytes may begin or end with a space.
        ensure!(
            bytes.len() >= SHORTEST_KEY && key.len() >= SHORTEST_KEY - 4,
            "{} is shorter than {SHORTEST_KEY} bytes; create a key with `head -c 32 /dev/urandom \
             | base64`",
            path.display()
        );
        Ok(Self(XChaCha20Poly1305::new(&Digest::of(key).0.into())))
    }
}

pub fn encrypt(key: Option<&StoreKey>, record: Vec<u8>) -> Result<Vec<u8>> {
    let Some(StoreKey(cipher)) = key else { return Ok(record) };
    let nonce: [u8; 24] = rand::random();
    let encrypted = cipher
        .encrypt(&nonce.into(), &record[..])
        .map_err(|_| anyhow!("the record is too large"))?;
    Ok([&[ENCRYPTED][..], &nonce, &encrypted].concat())
}

/// `None` unless `stored` was written with `key`, or both are unencrypted.
pub fn decrypt<'a>(key: Option<&StoreKey>, stored: &'a [u8]) -> Option<Cow<'a, [u8]>> {
    match (key, stored.strip_prefix(&[ENCRYPTED])) {
        (None, None) => Some(stored.into()),
        (Some(StoreKey(cipher)), Some(rest)) => {
            let (nonce, encrypted) = rest.split_first_chunk::<24>()?;
            cipher.decrypt(&(*nonce).into(), encrypted).ok().map(Cow::from)
        }
        _ => None,
    }
}
