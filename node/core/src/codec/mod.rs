//! The one binary encoding, for the wire and the disk: a format level in one byte, then bincode.
//!
//! Bincode does not describe itself, so the level says which fields are there. A value is written at
//! the lowest level that holds it whole, and so older releases read all that uses nothing new.
//!
//! A released type may grow in two ways only: by a [`Since`] field at its end, or by a variant at
//! its end that says what level it [`needs`].

mod feature;
mod level;

use bincode::config::{self, Config};
pub use feature::Feature;
pub use level::{Since, is_json, needs, require};
use serde::{Deserialize, Deserializer, Serialize, de::DeserializeOwned};

/// The level of the first release.
pub const FIRST_FORMAT: u8 = 1;
/// The lowest level that another node must support: a mesh upgrades one version at a time.
pub const OLDEST_PEER_FORMAT: u8 = 2;
/// The highest level that this build reads and writes. A new mesh starts at it.
pub const FORMAT: u8 = 3;

#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("it is empty")]
    Empty,
    #[error("it has format {0}, and this meshnode knows only up to {FORMAT}: upgrade it")]
    UnknownFormat(u8),
    #[error("it is malformed: {0}")]
    Malformed(#[from] bincode::error::DecodeError),
    #[error("it is followed by {0} stray bytes")]
    Trailing(usize),
}

pub fn encode<T: Serialize + ?Sized>(value: &T) -> Vec<u8> {
    let at = |format| {
        let mut bytes = vec![format];
        let write = || bincode::serde::encode_into_std_write(value, &mut bytes, config::standard());
        level::at(format, write).ok().map(|_| bytes)
    };
    (FIRST_FORMAT..=FORMAT).find_map(at).expect("the highest level holds all of our own types")
}

/// The lowest level that holds `value`.
pub fn format_of<T: Serialize + ?Sized>(value: &T) -> u8 {
    encode(value)[0]
}

/// How many bytes `value` takes at the highest level, and so at most at any.
pub fn size_of<T: Serialize + ?Sized>(value: &T) -> usize {
    let count =
        || bincode::serde::encode_into_std_write(value, &mut std::io::sink(), config::standard());
    1 + level::at(FORMAT, count).expect("the highest level holds all of our own types")
}

/// How many of `items`, from the first, come to `bytes`. The one that passes the bound counts too, so
/// that work always moves on.
pub fn count_within<T: Serialize>(items: impl IntoIterator<Item = T>, bytes: usize) -> usize {
    let mut used = 0;
    let has_room = |item: &T| {
        let before = used;
        used += size_of(item);
        before < bytes
    };
    items.into_iter().take_while(has_room).count()
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DecodeError> {
    match decode_prefix(bytes)? {
        (value, used) if used == bytes.len() => Ok(value),
        (_, used) => Err(DecodeError::Trailing(bytes.len() - used)),
    }
}

/// Decodes one value from the front of `bytes`, and says how many it took.
pub fn decode_prefix<T: DeserializeOwned>(bytes: &[u8]) -> Result<(T, usize), DecodeError> {
    let (&format, body) = bytes.split_first().ok_or(DecodeError::Empty)?;
    if !(FIRST_FORMAT..=FORMAT).contains(&format) {
        return Err(DecodeError::UnknownFormat(format));
    }
    // Bincode allocates what a length field claims, up to a limit fixed at compile time, against
    // which a one-byte integer may count sixteen. Choosing the limit by the input's size keeps a
    // short forged message from claiming a large allocation.
    let standard = config::standard();
    let (value, used) = level::at(format, || match body.len() {
        0..0x1_0000 => decode_with(body, standard.with_limit::<0x10_0000>()),
        0x1_0000..0x100_0000 => decode_with(body, standard.with_limit::<0x1000_0000>()),
        _ => decode_with(body, standard.with_limit::<0xffff_ffff>()),
    })?;
    Ok((value, used + 1))
}

fn decode_with<T: DeserializeOwned>(
    body: &[u8],
    config: impl Config,
) -> Result<(T, usize), bincode::error::DecodeError> {
    bincode::serde::decode_from_slice(body, config)
}

/// For every field that is one of imbl's collections. Their own `Deserialize` allocates whatever
/// length the input claims; `Vec`'s does not, and bincode lays a map out as a list of pairs.
pub(crate) fn collected<'de, D, C>(deserializer: D) -> Result<C, D::Error>
where
    D: Deserializer<'de>,
    C: IntoIterator + FromIterator<C::Item>,
    C::Item: Deserialize<'de>,
{
    Vec::<C::Item>::deserialize(deserializer).map(C::from_iter)
}
