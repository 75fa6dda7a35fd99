//! A node's WireGuard key is its Ed25519 key converted to X25519. So the catalog already has every
//! peer's key, and `node rm` revokes both at once.

use anyhow::{Context, Result};
use ed25519_dalek::{SigningKey, VerifyingKey};
use libp2p_identity::{Keypair, PeerId, PublicKey};
use mesh_core::routes::Tunnel;
use mesh_wire::tunnel::Keys;

pub fn of(own: &Keypair, tunnel: &Tunnel) -> Result<Keys> {
    let scalar = SigningKey::from_keypair_bytes(&own.clone().try_into_ed25519()?.to_bytes())?
        .to_scalar_bytes();
    let peers = tunnel.peers.iter().map(|(host, key)| {
        Ok((public_key(key).with_context(|| format!("cannot read the key of {host}"))?, *host))
    });
    Ok(Keys { private_key: clamped(scalar), peers: peers.collect::<Result<_>>()? })
}

/// Clamps as in RFC 7748. The kernel stores a key in this form, would take any other form for a new
/// key, and would then end every session.
fn clamped(mut scalar: [u8; 32]) -> [u8; 32] {
    scalar[0] &= 0b1111_1000;
    scalar[31] = scalar[31] & 0b0111_1111 | 0b0100_0000;
    scalar
}

/// An Ed25519 key is short enough to be embedded in its peer id.
fn public_key(peer: &[u8]) -> Result<[u8; 32]> {
    let key = PublicKey::try_decode_protobuf(PeerId::from_bytes(peer)?.as_ref().digest())?
        .try_into_ed25519()?;
    Ok(VerifyingKey::from_bytes(&key.to_bytes())?.to_montgomery().to_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_private_key_is_as_the_kernel_stores_it() {
        let own_host = [192, 0, 2, 1].into();
        let tunnel = Tunnel { own_host, mtu: 1440, peers: [].into(), node_ports: Vec::new() };
        for seed in 0..32 {
            let key = of(&Keypair::ed25519_from_bytes([seed; 32]).unwrap(), &tunnel).unwrap();
            assert_eq!((key.private_key[0] & 7, key.private_key[31] >> 6), (0, 1));
        }
    }
}
