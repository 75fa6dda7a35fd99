//! The parts of an image manifest and of a `docker save` archive that meshnode uses.

use anyhow::{Context, Result, ensure};
use mesh_core::ids::Digest;
use serde::{Deserialize, Serialize};
use serde_json::json;

pub const MAX_MANIFEST_BYTES: u64 = 1 << 20;
/// Twice what an engine can mount.
const MAX_LAYERS: usize = 256;
const MANIFEST_TYPE: &str = "application/vnd.docker.distribution.manifest.v2+json";
const CONFIG_TYPE: &str = "application/vnd.docker.container.image.v1+json";
/// Only for this type does containerd detect whether a layer is compressed.
const LAYER_TYPE: &str = "application/vnd.docker.image.rootfs.diff.tar";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub struct Blob {
    pub digest: Digest,
    pub size: u64,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    #[serde(default = "oci_manifest_type")]
    pub media_type: String,
    pub config: Blob,
    pub layers: Vec<Blob>,
}

fn oci_manifest_type() -> String {
    "application/vnd.oci.image.manifest.v1+json".into()
}

impl Manifest {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let manifest: Self =
            serde_json::from_slice(bytes).context("not a single image's manifest")?;
        ensure!(manifest.layers.len() <= MAX_LAYERS, "the image has more than {MAX_LAYERS} layers");
        Ok(manifest)
    }

    /// The same blobs always give the same bytes, and so the same digest.
    pub fn write(config: Blob, layers: &[Blob]) -> Vec<u8> {
        let layers: Vec<_> = layers.iter().map(|it| it.described_as(LAYER_TYPE)).collect();
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST_TYPE,
            "config": config.described_as(CONFIG_TYPE),
            "layers": layers,
        });
        manifest.to_string().into_bytes()
    }

    /// Each blob once, although an image may repeat a layer.
    pub fn blobs(&self) -> std::collections::BTreeSet<Blob> {
        self.layers.iter().copied().chain([self.config]).collect()
    }
}

impl Blob {
    pub(crate) fn described_as(&self, media_type: &str) -> serde_json::Value {
        json!({"mediaType": media_type, "digest": self.digest, "size": self.size})
    }
}

/// An entry of an archive's `manifest.json`, with paths in the archive.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct ArchivedImage {
    pub config: String,
    pub repo_tags: Option<Vec<String>>,
    pub layers: Option<Vec<String>>,
}
