//! foca's packets.

use std::io;

use bytes::{Buf, BufMut};
use foca::{Header, Member};
use mesh_core::{codec, ids::NodeId};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub node: NodeId,
    /// The daemon's stored generation, and how often it has been declared down since it started.
    pub life: (u64, u64),
}

impl foca::Identity for Identity {
    type Addr = NodeId;

    fn renew(&self) -> Option<Self> {
        Some(Self { life: (self.life.0, self.life.1 + 1), ..*self })
    }

    fn addr(&self) -> NodeId {
        self.node
    }

    fn win_addr_conflict(&self, other: &Self) -> bool {
        self.life > other.life
    }
}

pub struct Codec;

impl Codec {
    fn put(value: &impl Serialize, mut buffer: impl BufMut) -> Result<(), io::Error> {
        let bytes = codec::encode(value);
        if bytes.len() > buffer.remaining_mut() {
            return Err(io::Error::other("the packet is full"));
        }
        buffer.put_slice(&bytes);
        Ok(())
    }

    fn take<T: DeserializeOwned>(mut buffer: impl Buf) -> Result<T, io::Error> {
        let (value, used) = codec::decode_prefix(buffer.chunk()).map_err(io::Error::other)?;
        buffer.advance(used);
        Ok(value)
    }
}

impl foca::Codec<Identity> for Codec {
    type Error = io::Error;

    fn encode_header(&mut self, header: &Header<Identity>, buffer: impl BufMut) -> io::Result<()> {
        Self::put(header, buffer)
    }

    fn decode_header(&mut self, buffer: impl Buf) -> Result<Header<Identity>, io::Error> {
        Self::take(buffer)
    }

    fn encode_member(&mut self, member: &Member<Identity>, buffer: impl BufMut) -> io::Result<()> {
        Self::put(member, buffer)
    }

    fn decode_member(&mut self, buffer: impl Buf) -> Result<Member<Identity>, io::Error> {
        Self::take(buffer)
    }
}
