//! Typed identifiers.

use std::{fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};
use sha2::{Digest as _, Sha256};

#[derive(Debug, thiserror::Error)]
#[error("`{0}` is not an id")]
pub struct BadId(String);

/// Serialises as text in JSON, where a 64-bit number would lose digits, and compactly elsewhere.
macro_rules! text_in_json {
    ($name:ident) => {
        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                if serializer.is_human_readable() {
                    serializer.collect_str(self)
                } else {
                    self.0.serialize(serializer)
                }
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                if deserializer.is_human_readable() {
                    String::deserialize(deserializer)?.parse().map_err(D::Error::custom)
                } else {
                    Deserialize::deserialize(deserializer).map(Self)
                }
            }
        }

        impl JsonSchema for $name {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!({"type": "string"})
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    };
}

macro_rules! opaque_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub u64);

        impl From<u64> for $name {
            fn from(raw: u64) -> Self {
                Self(raw)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:016x}", self.0)
            }
        }

        impl FromStr for $name {
            type Err = BadId;

            fn from_str(text: &str) -> Result<Self, BadId> {
                let mut bytes = [0; 8];
                hex::decode_to_slice(text, &mut bytes).map_err(|_| BadId(text.into()))?;
                Ok(Self(u64::from_be_bytes(bytes)))
            }
        }

        text_in_json!($name);
    };
}

opaque_id!(
    /// Identifies one history of a catalog. Recovery starts a new one.
    MeshId
);
opaque_id!(
    /// A node, derived from its public key.
    NodeId
);
opaque_id!(
    /// A service. A reused name gets a new id.
    ServiceId
);
opaque_id!(
    /// One placement of a slot on a node.
    TaskId
);
opaque_id!(
    /// One service's use of another.
    BindingId
);
opaque_id!(
    /// One write, the same on each retry.
    RequestId
);
opaque_id!(
    /// A set of volumes that has standby copies.
    StandbyId
);

/// A slot's number within its service, from 1.
pub type SlotNo = u32;
/// A revision's number within its service, from 1.
pub type RevisionNo = u32;
/// A position in the catalog's history: the number of commands applied.
pub type Index = u64;

/// A well-spread number that is the same on every node, for ids and tie-breaks.
pub fn mix(parts: &[u64]) -> u64 {
    // The SplitMix64 finaliser: a bijection, so inputs that differ in one part never collide.
    parts.iter().fold(0, |state: u64, part| {
        let mut z = (state ^ part).wrapping_add(0x9e37_79b9_7f4a_7c15);
        z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    })
}

impl NodeId {
    pub fn of_key(key: &[u8]) -> Self {
        let [a, b, c, d, e, f, g, h, ..] = Digest::of(key).0;
        Self(u64::from_be_bytes([a, b, c, d, e, f, g, h]))
    }
}

/// The SHA-256 by which a blob is known.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Digest(pub [u8; 32]);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    pub fn of_stream(mut stream: impl std::io::Read) -> std::io::Result<Self> {
        let (mut hasher, mut buffer) = (Sha256::new(), vec![0; 1 << 16]);
        while let length @ 1.. = stream.read(&mut buffer)? {
            hasher.update(&buffer[..length]);
        }
        Ok(Self(hasher.finalize().into()))
    }

    pub fn hex(&self) -> String {
        hex::encode(self.0)
    }

    /// A prefix that is long enough to tell modules apart in a listing.
    pub fn short(&self) -> String {
        hex::encode(&self.0[..6])
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", self.hex())
    }
}

impl FromStr for Digest {
    type Err = BadId;

    fn from_str(text: &str) -> Result<Self, BadId> {
        let mut bytes = [0; 32];
        hex::decode_to_slice(text.trim_start_matches("sha256:"), &mut bytes)
            .map_err(|_| BadId(text.into()))?;
        Ok(Self(bytes))
    }
}

text_in_json!(Digest);

/// `PROJECT/NAME`.
#[derive(
    Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
pub struct ServiceName {
    pub project: String,
    pub name: String,
}

impl ServiceName {
    pub fn new(project: impl Into<String>, name: impl Into<String>) -> Self {
        Self { project: project.into(), name: name.into() }
    }

    /// Reads `PROJECT/NAME`, or `NAME` within `project`.
    pub fn within(project: &str, text: &str) -> Self {
        let (project, name) = text.split_once('/').unwrap_or((project, text));
        Self::new(project, name)
    }
}

impl fmt::Display for ServiceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.project, self.name)
    }
}

/// Names end up in paths, URLs and terminals, so only Compose's characters are allowed.
pub fn check_name(kind: &str, name: &str) -> Result<(), String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    if name.len() <= 63 && name.chars().all(allowed) && name.starts_with(|c| c != '.' && c != '-') {
        return Ok(());
    }
    Err(format!(
        "{name:?} is not a valid {kind} name: use 1 to 63 letters, digits, `_`, `.` or `-`, \
         and do not start with `.` or `-`"
    ))
}
