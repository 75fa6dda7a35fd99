//! The snapshot in the store.
//!
//! It is split into parts by content-defined chunking. So a secret that many revisions hold is
//! stored once, the next snapshot writes only the parts that changed, and an append to the log
//! waits for a few parts at most.

use std::{collections::BTreeMap, ops::Range};

use anyhow::{Context, Result, ensure};
use fastcdc::v2020::FastCDC;
use mesh_core::ids::Digest;
use mesh_wire::stored::{SnapshotPart, StoredSnapshot};
use serde_bytes::ByteBuf;

use super::store::{Store, Writer, key, off_thread};

const PART_BYTES: usize = 32 << 10;
const PARTS_A_WRITE: usize = 32;

/// Reads the snapshot, and joins its parts.
pub fn read(store: &Store) -> Result<Option<StoredSnapshot>> {
    let records = store.read()?;
    let Some(mut snapshot) = records.get::<StoredSnapshot>(key::SNAPSHOT)? else { return Ok(None) };
    for part in std::mem::take(&mut *snapshot.parts) {
        let bytes =
            records.get::<ByteBuf>(&key_of(&part))?.context("a part of the snapshot is missing")?;
        snapshot.catalog.extend_from_slice(&bytes);
    }
    Ok(Some(snapshot))
}

/// The previous snapshot stays readable until this returns.
pub async fn save(store: &Store, snapshot: StoredSnapshot) -> Result<()> {
    let reader = store.clone();
    let cutting = off_thread(move || {
        let last = reader.get::<StoredSnapshot>(key::SNAPSHOT)?;
        Ok((cut(&snapshot.catalog, last.as_ref().map_or(&[], |it| &it.parts)), snapshot))
    });
    let (Cut { parts, new }, mut snapshot) = cutting.await?;
    for batch in new.chunks(PARTS_A_WRITE) {
        let record = |(part, range): &(_, Range<usize>)| {
            (key_of(part), ByteBuf::from(&snapshot.catalog[range.clone()]))
        };
        let records = Vec::from_iter(batch.iter().map(record));
        store
            .write(move |writer| records.iter().try_for_each(|(key, it)| writer.put(key, it)))
            .await?;
    }
    (snapshot.catalog, *snapshot.parts) = (ByteBuf::new(), parts);
    store.write(move |writer| put(writer, &snapshot)).await
}

/// Stores `snapshot` without splitting it, and deletes the parts that it does not use.
pub fn put(writer: &mut Writer, snapshot: &StoredSnapshot) -> Result<()> {
    let keys = snapshot.parts.iter().map(key_of).collect();
    let has_all = writer.retain(key::SNAPSHOT_PART, &keys)? == keys.len();
    ensure!(has_all, "another snapshot was saved meanwhile");
    writer.put(key::SNAPSHOT, snapshot)
}

#[derive(Default)]
struct Cut {
    parts: Vec<SnapshotPart>,
    /// The parts that are not stored yet, each with its byte range in the catalog.
    new: Vec<(SnapshotPart, Range<usize>)>,
}

fn cut(catalog: &[u8], stored: &[SnapshotPart]) -> Cut {
    let mut cut = Cut::default();
    let mut known = BTreeMap::from_iter(stored.iter().map(|it| (it.digest, *it)));
    let first_number = stored.iter().map(|it| it.number + 1).max().unwrap_or(0);
    for chunk in FastCDC::new(catalog, PART_BYTES / 4, PART_BYTES, PART_BYTES * 4) {
        let range = chunk.offset..chunk.offset + chunk.length;
        let digest = Digest::of(&catalog[range.clone()]);
        cut.parts.push(*known.entry(digest).or_insert_with(|| {
            let part = SnapshotPart { digest, number: first_number + cut.new.len() as u64 };
            cut.new.push((part, range));
            part
        }));
    }
    cut
}

/// Uses the part's number instead of its digest, because the store's keys are not encrypted.
fn key_of(part: &SnapshotPart) -> String {
    format!("{}{}", key::SNAPSHOT_PART, part.number)
}

#[cfg(test)]
mod tests {
    use mesh_core::codec;

    use super::*;

    const SECRET_BYTES: usize = 500 << 10;

    /// Each revision has a little of its own, and the same secret.
    fn with_revisions(format: u8, revisions: u8) -> StoredSnapshot {
        let mut secret = vec![0; SECRET_BYTES];
        fastrand::Rng::with_seed(1).fill(&mut secret);
        let revisions =
            (0..revisions).map(|it| [&vec![it; 100 + usize::from(it)][..], &secret].concat());
        let catalog = [vec![format]].into_iter().chain(revisions).collect::<Vec<_>>().concat();
        StoredSnapshot::new(Default::default(), catalog)
    }

    fn new_bytes(cut: &Cut) -> usize {
        cut.new.iter().map(|(_, range)| range.len()).sum()
    }

    #[test]
    fn what_repeats_is_written_once_and_what_is_stored_not_again() {
        let first = cut(&with_revisions(2, 20).catalog, &[]);
        assert!(new_bytes(&first) < SECRET_BYTES * 5, "{}", new_bytes(&first));
        let next = cut(&with_revisions(2, 21).catalog, &first.parts);
        assert!(new_bytes(&next) < SECRET_BYTES / 2, "{}", new_bytes(&next));
    }

    #[tokio::test]
    async fn each_snapshot_reads_back_whole_and_leaves_no_part_of_the_last() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::open(&directory.path().join("store"), Default::default()).unwrap();
        let stored = || store.get::<StoredSnapshot>(key::SNAPSHOT).unwrap().unwrap();
        let mut earlier_parts = Vec::new();
        for (format, revisions) in [(1, 1), (2, 3), (2, 2), (2, 0), (1, 1)] {
            save(&store, with_revisions(format, revisions)).await.unwrap();
            assert!(
                read(&store).unwrap().unwrap().catalog == with_revisions(format, revisions).catalog
            );
            assert_eq!(codec::format_of(&stored()), codec::OLDEST_PEER_FORMAT);
            for part in std::mem::replace(&mut earlier_parts, stored().parts.0) {
                let is_there = store.get::<ByteBuf>(&key_of(&part)).unwrap().is_some();
                assert_eq!(is_there, earlier_parts.contains(&part));
            }
        }
    }
}
