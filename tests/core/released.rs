//! What versions that run side by side must all work out alike.

use std::{fs, path::Path};

use mesh_core::{
    catalog::{Catalog, Proposal},
    codec,
    ids::{Digest, NodeId, ServiceName, mix},
    routes::relay_address,
};

/// Each history is a catalog, the proposals that followed, refused ones too, and the digest of the
/// catalog that the version made of them. Even the words of an event are part of that.
///
/// To record them for a level, run that version's black-box tests, and take the first snapshot and
/// the log from their nodes' stores.
fn replay(level: u8) {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures");
    let histories = fs::read_dir(fixtures.join(format!("format-{level}/histories"))).unwrap();
    let paths = Vec::from_iter(histories.map(|entry| entry.unwrap().path()));
    assert!(!paths.is_empty());
    for path in paths {
        let (first, proposals, digest): (Catalog, Vec<Proposal>, Digest) =
            codec::decode(&fs::read(&path).unwrap()).unwrap();
        let mut catalog = first.reindexed();
        proposals.iter().for_each(|proposal| _ = catalog.apply(proposal));
        assert_eq!(Digest::of(&codec::encode(&catalog)), digest, "{}", path.display());
    }
}

#[test]
fn the_commands_of_level_1_lead_to_the_very_catalog_that_version_0_1_made() {
    replay(1);
}

#[test]
fn the_commands_of_level_2_lead_to_the_very_catalog_that_version_0_2_made() {
    replay(2);
}

#[test]
fn what_is_made_by_hashing_stays_as_it_was() {
    assert_eq!(NodeId::of_key(b"key").to_string(), "2c70e12b7a0646f9");
    assert_eq!(mix(&[1, 2]), 0xbcd9_dbb4_9673_066b);
    let relay = relay_address(NodeId(1), &ServiceName::new("app", "web"));
    assert_eq!(relay.to_string(), "127.224.43.201:19223");
}
