//! The backup file: a signature, a checksum, then the catalog and its policy modules.

use std::{io::Read, path::Path};

use age::{Decryptor, Identity, IdentityFile};
use anyhow::{Context, Result, ensure};
use mesh_cli::flags;
use mesh_core::{
    catalog::{Catalog, view},
    codec,
    ids::Digest,
};
use mesh_os::data_dir::{DataDir, write_durably};
use serde_bytes::ByteBuf;

use crate::policy::PolicyLibrary;

const SIGNATURE: &[u8] = b"meshnode backup\n";
const AGE_SIGNATURE: &[u8] = b"age-encryption.org/";
/// The maximum of the `age` tool, which needs 4 GiB. The default limit varies with the host's load.
const MAX_SCRYPT_WORK: u8 = 22;

pub async fn pack(catalog: &Catalog, policies: &PolicyLibrary) -> Result<Vec<u8>> {
    let mut blobs = Vec::new();
    for digest in view::policies::policy_blobs(catalog) {
        blobs.push(ByteBuf::from(policies.blobs.get(digest, policies.sources()).await?));
    }
    let body = codec::encode(&(catalog, blobs));
    Ok([SIGNATURE, &Digest::of(&body).0, &body].concat())
}

/// Puts the backup's blobs into `data`, and returns its catalog.
pub fn unpack(path: &Path, key_file: Option<&Path>, data: &DataDir) -> Result<Catalog> {
    let read = || {
        let mut bytes = std::fs::read(path)?;
        if bytes.starts_with(AGE_SIGNATURE) {
            bytes = decrypt(&bytes, key_file)?;
        }
        let (checksum, body) = bytes
            .strip_prefix(SIGNATURE)
            .and_then(<[u8]>::split_first_chunk)
            .context("the file is not a meshnode backup")?;
        ensure!(Digest::of(body).0 == *checksum, "the file is damaged or truncated");
        let (catalog, blobs): (Catalog, Vec<ByteBuf>) = codec::decode(body)?;
        blobs
            .iter()
            .try_for_each(|blob| write_durably(&data.blobs().join(Digest::of(blob).hex()), blob))?;
        Ok(catalog.reindexed())
    };
    read().with_context(|| format!("cannot restore {}", path.display()))
}

fn decrypt(bytes: &[u8], key_file: Option<&Path>) -> Result<Vec<u8>> {
    let key = flags::secret_text(key_file.context(
        "the backup is encrypted; pass a file with its age key or passphrase as --restore-key-file",
    )?)?;
    let (decryptor, mut plain) = (Decryptor::new_buffered(bytes)?, Vec::new());
    let identities = if decryptor.is_scrypt() {
        let mut passphrase = age::scrypt::Identity::new(key.into());
        passphrase.set_max_work_factor(MAX_SCRYPT_WORK);
        vec![Box::new(passphrase) as _]
    } else {
        IdentityFile::from_buffer(key.as_bytes())
            .context("the backup is encrypted to an age key, but the key file contains none")?
            .into_identities()?
    };
    let opened = decryptor.decrypt(identities.iter().map(|it| &**it as &dyn Identity));
    opened
        .context("wrong key or passphrase")?
        .read_to_end(&mut plain)
        .context("the file is damaged or truncated")?;
    Ok(plain)
}
