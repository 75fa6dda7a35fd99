//! Whatever bytes a peer sends or a disk returns, decoding neither panics nor over-allocates.

use std::time::Duration;

use mesh_core::{
    catalog::{Catalog, Command, Proposal},
    codec,
    ids::{MeshId, RequestId, ServiceName},
    model::{Profile, ServiceSpec, Template},
    time::Timestamp,
};
use mesh_wire::{keeper::DesiredState, peer, peer::Roster, raft::Types};
use openraft::{Entry, EntryPayload, raft::AppendEntriesRequest};
use serde::{Serialize, de::DeserializeOwned};

const SEEDS: u64 = 3000;
/// Serde preallocates up to 1 MiB for a collection's claimed size, at each level of nesting.
const MOST_ALLOCATED: u64 = 4 << 20;

fn survives_mangling<T: Serialize + DeserializeOwned>(sample: &T) {
    let intact = codec::encode(sample);
    assert!(codec::decode::<T>(&intact).is_ok());
    for seed in 0..SEEDS {
        let (mut random, mut bytes) = (fastrand::Rng::with_seed(seed), intact.clone());
        for _ in 0..random.u8(1..4) {
            let at = random.usize(1..=bytes.len());
            match random.u8(..4) {
                0 => bytes.truncate(at),
                1 => bytes[at - 1] = random.u8(..),
                // In bincode, these announce a length of four and of eight bytes.
                2 => drop(bytes.splice(
                    at..at,
                    [252].into_iter().chain((random.u32(..) >> random.u32(..24)).to_le_bytes()),
                )),
                _ => drop(
                    bytes.splice(at..at, [253].into_iter().chain(random.u64(..).to_le_bytes())),
                ),
            }
        }
        let allocated = allocation_counter::measure(|| drop(codec::decode::<T>(&bytes))).bytes_max;
        assert!(allocated <= MOST_ALLOCATED, "seed {seed}: {allocated} bytes for {}", bytes.len());
    }
}

fn profile() -> Profile {
    Profile {
        key: vec![7; 38],
        name: "node".into(),
        address: ([127, 0, 0, 1], 1).into(),
        generation: 1,
        version: "test".into(),
        max_format: codec::FORMAT,
        os: "linux".into(),
        arch: "x86_64".into(),
        has_engine: false,
        underlay: None,
        capacity: Default::default(),
        labels: [("zone".into(), "a".into())].into(),
        failure_timeout: Duration::from_secs(5),
    }
}

fn deploy() -> Proposal {
    let template = Template { command: vec!["run".into()], ..Template::default() };
    let spec =
        ServiceSpec { name: ServiceName::new("app", "web"), template, ..ServiceSpec::default() };
    Proposal::new(RequestId(1), Timestamp(1), Command::Deploy { services: vec![spec], prune: None })
}

fn entry() -> Entry<Types> {
    Entry {
        log_id: Default::default(),
        payload: EntryPayload::Normal(vec![codec::encode(&deploy()).into()]),
    }
}

#[test]
fn peer_messages() {
    let request = AppendEntriesRequest {
        vote: Default::default(),
        prev_log_id: None,
        entries: vec![entry()],
        leader_commit: None,
    };
    let requests: [peer::Request; 4] = [
        peer::Join { profile: profile(), proof: Some([1; 32]) }.into(),
        peer::Append { request }.into(),
        peer::Gossip { packet: vec![1; 40].into() }.into(),
        peer::Deliver { reports: Vec::new() }.into(),
    ];
    for request in requests {
        survives_mangling(&peer::Envelope { mesh: MeshId(1), address: profile().address, request });
    }
}

#[test]
fn stored_records() {
    let mut catalog = Catalog::found(MeshId(1), "token", profile(), Timestamp(1));
    catalog.apply(&deploy()).unwrap();
    survives_mangling(&catalog);
    survives_mangling(&Roster::of(&catalog));
    survives_mangling(&deploy());
    survives_mangling(&entry());
    survives_mangling(&DesiredState { memo: vec![1; 40].into(), ..DesiredState::default() });
}
