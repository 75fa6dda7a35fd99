//! A credential's secret, and what is derived from it.
//!
//! The secret seeds the key that its holder uses in the Noise handshake, so it is never sent. The
//! mesh stores two hashes: one of the public key, and one of the secret. A node uses the second to
//! prove to the holder that it belongs to the mesh that issued the credential.

use std::{fmt, str::FromStr};

use hmac::{Hmac, KeyInit, Mac};
use libp2p_identity::Keypair;
use mesh_core::ids::Digest;
use sha2::Sha256;

const PREFIX: &str = "mesh-access-";

#[derive(Clone)]
pub struct Secret([u8; 32]);

impl Secret {
    pub fn random() -> Self {
        Self(rand::random())
    }

    pub fn keypair(&self) -> Keypair {
        Keypair::ed25519_from_bytes(self.derive("key")).expect("any 32 bytes are an Ed25519 seed")
    }

    /// In the form that the other side of a handshake sees.
    pub fn public_key(&self) -> Vec<u8> {
        self.keypair().public().to_peer_id().to_bytes()
    }

    pub fn proof_key(&self) -> [u8; 32] {
        self.derive("proof")
    }

    fn derive(&self, purpose: &str) -> [u8; 32] {
        mac(&self.0)
            .chain_update("meshnode access 1 ")
            .chain_update(purpose)
            .finalize()
            .into_bytes()
            .into()
    }
}

/// The proof covers the node's key, so a man in the middle cannot forward one that it received.
pub fn proof(proof_key: &[u8; 32], node_key: &[u8]) -> Hmac<Sha256> {
    mac(proof_key).chain_update(Digest::of(node_key).0)
}

fn mac(key: &[u8]) -> Hmac<Sha256> {
    Hmac::new_from_slice(key).expect("HMAC takes keys of any length")
}

impl fmt::Display for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}{}", hex::encode(self.0))
    }
}

impl FromStr for Secret {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (text, mut seed) = (text.trim_start_matches('\u{feff}').trim(), [0; 32]);
        let is_valid =
            text.strip_prefix(PREFIX).is_some_and(|it| hex::decode_to_slice(it, &mut seed).is_ok());
        is_valid.then_some(Self(seed)).ok_or_else(|| {
            format!(
"the credential is malformed: expected `{PREFIX}` and 64 hex digits, as printed by `meshnode \
 access create`"
)
        })
    }
}
