//! A node's WireGuard key is its own Ed25519 key in X25519's form. So the catalog has every peer's
//! already, and `node rm` revokes both at once.

use anyhow::{Context, Result};
use ed25519_dalek::{SigningKey, VerifyingKey};
use libp2p_identity::{Keypair, PeerId, PublicKey};
use mesh_core::routes::Tunnel;
use mesh_wire::tunnel::Keys;

pub fn of(own: &Keypair, tunnel: &Tunnel) -> Result<Keys> {
    let private_key = SigningKey::from_keypair_bytes(&own.clone().try_into_ed25519()?.to_bytes())?
        .to_scalar_bytes();
    let peers = tunnel.peers.iter().map(|(host, key)| {
        Ok((public_key(key).with_context(|| format!("cannot read the key of {host}"))?, *host))
    });
    Ok(Keys { private_key, peers: peers.collect::<Result<_>>()? })
}

/// So short a key is in its peer id whole.
fn public_key(peer: &[u8]) -> Result<[u8; 32]> {
    let key = PublicKey::try_decode_protobuf(PeerId::from_bytes(peer)?.as_ref().digest())?
        .try_into_ed25519()?;
    Ok(VerifyingKey::from_bytes(&key.to_bytes())?.to_montgomery().to_bytes())
}
