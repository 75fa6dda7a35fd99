//! What releases that run side by side must all work out alike.

use std::{fs, path::Path};

use mesh_core::{
    catalog::{Catalog, Proposal},
    codec,
    ids::{Digest, NodeId, ServiceName, mix},
    routes::relay_address,
};

/// Each history is a catalog, the proposals that followed, refused ones too, and the digest of the
/// catalog that release 1 made of them. Even the words of an event are part of that.
#[test]
fn the_commands_of_level_1_lead_to_the_very_catalog_that_release_1_made() {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures");
    let histories: Vec<_> = fs::read_dir(fixtures.join("format-1/histories")).unwrap().collect();
    assert!(!histories.is_empty());
    for path in histories.into_iter().map(|entry| entry.unwrap().path()) {
        let (first, proposals, digest): (Catalog, Vec<Proposal>, Digest) =
            codec::decode(&fs::read(&path).unwrap()).unwrap();
        let mut catalog = first.reindexed();
        proposals.iter().for_each(|proposal| _ = catalog.apply(proposal));
        assert_eq!(Digest::of(&codec::encode(&catalog)), digest, "{}", path.display());
    }
}

#[test]
fn what_is_made_by_hashing_stays_as_it_was() {
    assert_eq!(NodeId::of_key(b"key").to_string(), "2c70e12b7a0646f9");
    assert_eq!(mix(&[1, 2]), 0xbcd9_dbb4_9673_066b);
    let relay = relay_address(NodeId(1), &ServiceName::new("app", "web"));
    assert_eq!(relay.to_string(), "127.224.43.201:19223");
}
