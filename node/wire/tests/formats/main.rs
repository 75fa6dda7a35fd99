//! The bytes of every released level, for each type that is stored or sent.
//!
//! `tests/fixtures/format-N` holds two files, written by the release that closed level N:
//!
//! - `bytes.txt` has samples that between them hold every field and variant. It is never edited.
//! - `layout.txt` has the order of each type's members, which shows two that have changed places
//!   though their bytes are alike. Edit it for a rename, and for nothing else.
//!
//! To close a level, run this with `PIN=../../tests/fixtures/format-N`, and add N to `RELEASED`.

mod sampler;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use mesh_core::{
    agent::Runner,
    catalog::{Catalog, Proposal},
    codec,
    ids::NodeId,
    routes::Offer,
};
use mesh_wire::{backup, gateway, gossip, keeper, peer, raft, stored, tunnel, volume};
use sampler::{Sample, sample};
use serde::{Serialize, de::DeserializeOwned};
use serde_bytes::ByteBuf;

const RELEASED: &[u8] = &[1, 2];
const SEEDS: u64 = 2000;

type Encoded = Sample<Vec<u8>>;

/// A type that is encoded by itself.
struct Root {
    name: &'static str,
    sample: fn(u64) -> Encoded,
    recode: fn(&[u8]) -> Result<Vec<u8>, codec::DecodeError>,
}

fn root<T: Serialize + DeserializeOwned>(name: &'static str) -> Root {
    Root {
        name,
        sample: |seed| {
            let Sample { value, layout, variants } = sample::<T>(seed);
            Sample { value: codec::encode(&value), layout, variants }
        },
        recode: |bytes| codec::decode::<T>(bytes).map(|value| codec::encode(&value)),
    }
}

fn roots() -> Vec<Root> {
    macro_rules! replies {
        ($($call:ident)+) => {
            [$(root::<Result<<peer::$call as peer::Call>::Reply, peer::Refusal>>(
                concat!("reply-to-", stringify!($call))
            )),+]
        };
    }
    let mut roots = vec![
        root::<peer::Envelope>("request"),
        root::<foca::Header<gossip::Identity>>("gossip-header"),
        root::<foca::Member<gossip::Identity>>("gossip-member"),
        root::<keeper::DesiredState>("to-keeper"),
        root::<keeper::KeeperMessage>("from-keeper"),
        root::<gateway::Request>("to-gateway"),
        root::<gateway::Greeting>("gateway-greeting"),
        root::<gateway::Status>("from-gateway"),
        root::<tunnel::Request>("to-tunnel"),
        root::<tunnel::Reply>("from-tunnel"),
        root::<Runner>("keeper-memo"),
        root::<volume::Round>("volume-round"),
        root::<Vec<volume::Change>>("volume-changes"),
        root::<backup::JobReport>("backup-report"),
        root::<Proposal>("proposal"),
        root::<Catalog>("catalog"),
        root::<(Catalog, Vec<ByteBuf>)>("backup"),
        root::<openraft::Entry<raft::Types>>("log-entry"),
        root::<openraft::LogId<NodeId>>("log-id"),
        root::<openraft::Vote<NodeId>>("vote"),
        root::<stored::StoredSnapshot>("snapshot"),
        root::<stored::Identity>("identity"),
        root::<peer::Roster>("roster"),
        root::<mesh_core::history::Period>("history"),
        root::<BTreeMap<NodeId, Offer>>("offers"),
    ];
    roots.extend(replies! {
        Join Gossip Append Vote Snapshot Survey Propose Barrier Lease Deliver Collect Inspect
        ReadLog Execute ReadBlob HoldBlob TakeInventory ResolveImage DeleteVolume OpenSession
        WriteSession ReadSession CloseSession Exchange ReadDigest ReadSnapshot Echo Settle
        ReadAccessLog ReadSignals SeekLog OpenOneOff ReadUsage KeepSession MeasureVolumes
        OpenVolumes ReadMoveProgress Greet IdentifyEngine
        FindImage HoldImage FindImageBlob ReadImageBlob VerifyImageBlob InspectMany
        ChangeOffer ForwardGossip PrepareTunnel ProbeTunnel
        DescribeVolume AcceptVolume FindData FindPortsInUse TestBackupTarget OpenBackupJob
        ReadDataSizes ReadLoad ReadIdleness ReadOpenRequests SearchLog FindFailedTasks
        SuspectRequests ReadRecentRequests ReadHistory ReadHost UpgradeHost RebootHost
    });
    roots
}

fn fixture(level: u8, file: &str) -> String {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures");
    fs::read_to_string(fixtures.join(format!("format-{level}/{file}"))).unwrap()
}

/// Today's layout, and the samples that each show something that those before them do not.
fn survey() -> (BTreeSet<String>, Vec<(&'static str, Encoded)>) {
    let (mut layout, mut samples) = (BTreeSet::new(), Vec::new());
    for root in roots() {
        let mut seen = BTreeSet::new();
        for sample in (0..SEEDS).map(root.sample) {
            let before = seen.len();
            seen.extend(sample.layout.iter().cloned());
            seen.extend(sample.variants.iter().map(|it| format!("{it:?}")));
            if seen.len() > before {
                layout.extend(sample.layout.iter().cloned());
                samples.push((root.name, sample));
            }
        }
    }
    (layout, samples)
}

#[test]
fn the_bytes_of_a_released_level_are_read_and_written_back_the_same() {
    let roots = roots();
    for &level in RELEASED {
        for (number, line) in (1..).zip(fixture(level, "bytes.txt").lines()) {
            let (name, bytes) = line.split_once(' ').unwrap();
            let root = roots.iter().find(|root| root.name == name).unwrap();
            let again = (root.recode)(&hex::decode(bytes).unwrap());
            let again = again.map(hex::encode).map_err(|error| error.to_string());
            assert_eq!(again.as_deref(), Ok(bytes), "level {level}, line {number}: {name}");
        }
    }
}

#[test]
fn a_released_type_grows_only_at_its_end_and_a_new_variant_needs_a_new_level() {
    let (layout, samples) = survey();
    if let Some(directory) = std::env::var_os("PIN") {
        let write = |file, lines: Vec<String>| {
            fs::write(Path::new(&directory).join(file), lines.join("\n") + "\n").unwrap()
        };
        let line = |(name, it): &(_, Sample<_>)| format!("{name} {}", hex::encode(&it.value));
        fs::create_dir(&directory).unwrap();
        write("bytes.txt", samples.iter().map(line).collect());
        write("layout.txt", layout.iter().cloned().collect());
    }
    for &level in RELEASED {
        let pinned = fixture(level, "layout.txt");
        for line in pinned.lines() {
            let is_kept = |now: &String| format!("{now} ").starts_with(&format!("{line} "));
            assert!(layout.iter().any(is_kept), "level {level} has `{line}`, and nothing now does");
        }
        let enums = pinned.lines().filter_map(|line| line.strip_prefix("enum ")?.split_once(' '));
        let known: BTreeSet<_> =
            enums.flat_map(|(name, all)| all.split(' ').map(move |it| (name, it))).collect();
        for (name, sample) in samples.iter().filter(|(_, it)| it.value[0] <= level) {
            // A reply is new if its call is.
            let is_released = fixture(level, "bytes.txt").contains(&format!("{name} "));
            let new: Vec<_> = sample.variants.iter().filter(|it| !known.contains(it)).collect();
            assert!(new.is_empty() || !is_released, "{name} with {new:?} passes for level {level}");
        }
    }
}

#[test]
fn every_value_of_today_is_read_as_it_was_written() {
    for root in roots() {
        for Sample { value, .. } in (0..100).map(root.sample) {
            assert_eq!((root.recode)(&value).unwrap(), value, "{}", root.name);
        }
    }
}
