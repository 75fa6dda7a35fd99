//! Loading an image into an engine, as `docker load` does.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{self, BufWriter, Read, Write},
};

use anyhow::Result;
use bollard::{Docker, query_parameters::ImportImageOptions};
use futures::TryStreamExt;
use mesh_core::ids::Digest;
use mesh_engine::explain;
use serde_json::json;

use crate::{
    TRANSFER_TIMEOUT,
    manifest::{ArchivedImage, Blob, Manifest},
    store::Store,
    stream::written_by,
};

/// The image gets `tag`. Its first `present` layers are left out: an engine that already has them
/// from another image does not look for them.
pub async fn load(
    docker: &Docker,
    store: &Store,
    digest: Digest,
    present: usize,
    tag: &str,
) -> Result<()> {
    let (manifest, store, tag) = (store.manifest(digest)?, store.clone(), tag.to_owned());
    let archive = written_by(move |to| pack(to, &store, digest, &manifest, present, &tag))?;
    let (docker, options) = (
        docker.clone().with_timeout(TRANSFER_TIMEOUT),
        ImportImageOptions { quiet: true, platform: None },
    );
    let mut reports = std::pin::pin!(docker.import_image_stream(options, archive, None));
    while let Some(report) = reports.try_next().await.map_err(explain)? {
        // The containerd store reports this failure only as a line of output, with no status or
        // code, and keeps an image that cannot run.
        if let Some(line) = report.stream.filter(|it| it.starts_with("Error unpacking")) {
            anyhow::bail!("{}", line.trim());
        }
    }
    Ok(())
}

/// Docker's own store reads `manifest.json`, and containerd's reads the OCI layout.
fn pack(
    to: impl Write,
    store: &Store,
    digest: Digest,
    manifest: &Manifest,
    present: usize,
    tag: &str,
) -> io::Result<()> {
    let path = |blob: &Blob| format!("blobs/sha256/{}", blob.digest.hex());
    let mut archive = tar::Builder::new(BufWriter::with_capacity(1 << 16, to));
    let mut add = |path: &str, size: u64, content: &mut dyn Read| {
        let mut header = tar::Header::new_gnu();
        header.set_size(size);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        archive.append_data(&mut header, path, content.take(size))
    };
    let itself = Blob { digest, size: store.path(digest).metadata()?.len() };
    let mut described = itself.described_as(&manifest.media_type);
    described["annotations"] = json!({"io.containerd.image.name": tag});
    let image = ArchivedImage {
        config: path(&manifest.config),
        repo_tags: Some(vec![tag.into()]),
        layers: Some(manifest.layers.iter().map(path).collect()),
    };
    for (name, json) in [
        ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
        ("index.json", json!({"schemaVersion": 2, "manifests": [described]})),
        ("manifest.json", json!([image])),
    ] {
        let text = json.to_string();
        add(name, text.len() as u64, &mut text.as_bytes())?;
    }
    for blob in
        BTreeSet::from_iter(manifest.layers.iter().skip(present).chain([&manifest.config, &itself]))
    {
        add(&path(blob), blob.size, &mut File::open(store.path(blob.digest))?)?;
    }
    archive.into_inner()?.flush()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::save::unpack;

    #[test]
    fn an_archive_gives_the_same_image_back_unless_layers_were_left_out() {
        let directories = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let [from, to] = directories.each_ref().map(|it| Store::at(it.path()));
        let put = |text: &str| Blob {
            digest: from.put(text.as_bytes()).unwrap(),
            size: text.len() as u64,
        };
        let digest =
            from.put(&Manifest::write(put("{}"), &[put("base"), put("top"), put("top")])).unwrap();
        let carry = |present| {
            let mut archive = Vec::new();
            pack(&mut archive, &from, digest, &from.manifest(digest).unwrap(), present, "a:b")
                .unwrap();
            unpack(&archive[..], &to)
        };
        assert!(carry(1).unwrap_err().to_string().contains("left out"));
        assert_eq!(carry(0).unwrap(), digest);
        assert_eq!(to.delete(|_, _| false).len(), 4, "nothing else is kept");
    }
}
