//! The one binary encoding, for the wire and the disk: a format level in one byte, then bincode.
//!
//! Bincode is not self-describing, so the level says which fields are present. A value is written
//! at the lowest level that can represent it, so older versions can read whatever uses nothing new.
//!
//! A released type may grow in only two ways: by a [`Since`] field at its end, or by a variant at
//! its end that declares the level it [`needs`].

mod feature;
mod level;

use bincode::{
    Decode, config,
    de::Decoder,
    enc::write::Writer,
    error::{DecodeError as BincodeError, EncodeError},
    serde::Compat,
};
pub use feature::Feature;
pub use level::{Since, is_json, needs, require};
use serde::{Deserialize, Deserializer, Serialize, de::DeserializeOwned};

/// The level of version 0.1.
pub const FIRST_FORMAT: u8 = 1;
/// The lowest level that another node must support: a mesh upgrades one version at a time.
pub const OLDEST_PEER_FORMAT: u8 = 2;
/// The highest level that this build reads and writes. A new mesh starts at it.
pub const FORMAT: u8 = 3;

#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("the data is empty")]
    Empty,
    #[error("the data has format {0}, but this meshnode supports up to {FORMAT}; upgrade it")]
    UnknownFormat(u8),
    #[error("the data is malformed: {0}")]
    Malformed(#[from] BincodeError),
    #[error("the data is followed by {0} unexpected bytes")]
    Trailing(usize),
}

pub fn encode<T: Serialize + ?Sized>(value: &T) -> Vec<u8> {
    let at = |format| {
        let mut output = Output { bytes: Some(vec![format]), size: 1 };
        output.encode(value, format).ok().and(output.bytes)
    };
    (FIRST_FORMAT..=FORMAT).find_map(at).expect("the highest level can encode all of our types")
}

/// The lowest level that can represent `value`.
pub fn format_of<T: Serialize + ?Sized>(value: &T) -> u8 {
    encode(value)[0]
}

/// The encoded size of `value` at the highest level, which is an upper bound for every level.
pub fn size_of<T: Serialize + ?Sized>(value: &T) -> usize {
    let mut output = Output { bytes: None, size: 1 };
    output.encode(value, FORMAT).expect("the highest level can encode all of our types");
    output.size
}

/// Keeps the bytes, or only counts them. One type does both, so that each encoder is compiled once.
struct Output {
    bytes: Option<Vec<u8>>,
    size: usize,
}

impl Output {
    fn encode<T: Serialize + ?Sized>(&mut self, value: &T, format: u8) -> Result<(), EncodeError> {
        level::at(format, || bincode::serde::encode_into_writer(value, self, config::standard()))
    }
}

impl Writer for Output {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> Result<(), EncodeError> {
        self.size += bytes.len();
        if let Some(kept) = &mut self.bytes {
            kept.extend_from_slice(bytes);
        }
        Ok(())
    }
}

/// How many leading `items` fit in `bytes`. The one that crosses the limit counts too, so that a
/// caller always makes progress.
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

/// Decodes one value from the front of `bytes`, and returns how many bytes it used.
pub fn decode_prefix<T: DeserializeOwned>(bytes: &[u8]) -> Result<(T, usize), DecodeError> {
    let (&format, body) = bytes.split_first().ok_or(DecodeError::Empty)?;
    if !(FIRST_FORMAT..=FORMAT).contains(&format) {
        return Err(DecodeError::UnknownFormat(format));
    }
    let config = config::standard().with_limit::<{ usize::MAX }>();
    let decode = || bincode::decode_from_slice_with_context(body, config, body.len());
    let (Bounded(value), used) = level::at(format, decode)?;
    Ok((value, used + 1))
}

/// Decodes a `T` with allocations in proportion to the input's length, which is the context.
///
/// Bincode allocates whatever a length field claims, up to a limit that is a const parameter, so
/// each distinct limit would compile every decoder again. Instead there is one limit, and all of it
/// that this input could not need is used up in advance.
struct Bounded<T>(T);

impl<T: DeserializeOwned> Decode<usize> for Bounded<T> {
    fn decode<D: Decoder<Context = usize>>(from: &mut D) -> Result<Self, BincodeError> {
        // An integer that is encoded in one byte counts at its full width.
        let budget = from.context().saturating_mul(std::mem::size_of::<u128>());
        from.claim_bytes_read(usize::MAX - budget)?;
        Compat::decode(from).map(|Compat(value)| Self(value))
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forged_length_is_refused_before_anything_is_allocated() {
        // The length of a string, in two, four and eight bytes, with no contents after it.
        for length in [&[251, 255, 0][..], &[252, 255, 255, 255, 255], &[253; 9]] {
            let error = decode::<String>(&[&[1], length].concat()).unwrap_err();
            assert!(matches!(error, DecodeError::Malformed(BincodeError::LimitExceeded)));
        }
    }

    #[test]
    fn the_densest_value_stays_within_the_limit() {
        let dense = vec![0u128; 100_000];
        assert_eq!(size_of(&dense), encode(&dense).len());
        assert_eq!(decode::<Vec<u128>>(&encode(&dense)).unwrap(), dense);
    }
}
