//! A backup: the catalog and its blobs in one file, after a signature and a checksum.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use mesh_core::{catalog::Catalog, codec, ids::Digest};
use mesh_os::data_dir::{DataDir, write_durably};
use serde_bytes::ByteBuf;

use crate::policy::PolicyLibrary;

const SIGNATURE: &[u8] = b"meshnode backup\n";

pub async fn pack(catalog: &Catalog, policies: &PolicyLibrary) -> Result<Vec<u8>> {
    let mut blobs = Vec::new();
    for digest in catalog.blobs() {
        blobs.push(ByteBuf::from(policies.blobs.get(digest, policies.sources()).await?));
    }
    let body = codec::encode(&(catalog, blobs));
    Ok([SIGNATURE, &Digest::of(&body).0, &body].concat())
}

/// Puts the backup's blobs into `data`, and returns its catalog.
pub fn unpack(path: &Path, data: &DataDir) -> Result<Catalog> {
    let read = || {
        let bytes = std::fs::read(path)?;
        let (checksum, body) = bytes
            .strip_prefix(SIGNATURE)
            .and_then(<[u8]>::split_first_chunk)
            .context("it is no meshnode backup")?;
        ensure!(Digest::of(body).0 == *checksum, "it is damaged or cut short");
        let (catalog, blobs): (Catalog, Vec<ByteBuf>) = codec::decode(body)?;
        blobs
            .iter()
            .try_for_each(|blob| write_durably(&data.blobs().join(Digest::of(blob).hex()), blob))?;
        Ok(catalog.reindexed())
    };
    read().with_context(|| format!("cannot restore {}", path.display()))
}
