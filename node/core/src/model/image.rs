//! A container's image, and how nodes identify it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{codec, ids::Digest, words::words};

/// No registry can have this name, so no engine will try to pull it.
pub(crate) const LOADED_REPOSITORY: &str = "meshnode.invalid/image";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Image {
    /// As written in the Compose file.
    pub name: String,
    pub platform: Option<String>,
    pub pull: PullPolicy,
    pub pin: ImagePin,
}

words! {
    #[derive(Default)]
    PullPolicy {
        /// Use the registry's image, if the registry answers.
        #[default]
        Always = "always",
        /// Use the nodes' image, if any node has it.
        Missing = "missing",
        Never = "never",
    }
}

/// What an image's name resolved to when it was deployed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ImagePin {
    #[default]
    Unknown,
    Digest(String),
    /// The image's ids on the nodes. Each node may have built its own.
    Local(BTreeSet<String>),
    /// In the mesh's own store, by architecture.
    Stored(#[serde(serialize_with = "codec::needs::<2, _, _>")] BTreeMap<String, StoredImage>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StoredImage {
    pub manifest: Digest,
    /// The image's id in the engine that it came from.
    pub id: String,
}

impl Image {
    /// Its name without a tag or a digest.
    pub fn repository(&self) -> &str {
        let name = self.name.split('@').next().unwrap_or_default();
        name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).map_or(name, |(name, _)| name)
    }

    pub fn registry(&self) -> &str {
        let is_host = |first: &&str| first.contains(['.', ':']) || *first == "localhost";
        self.name.split_once('/').map(|(first, _)| first).filter(is_host).unwrap_or("docker.io")
    }

    /// The reference to pull. It always has a tag or a digest, or a pull would fetch every tag.
    pub fn reference(&self) -> String {
        match &self.pin {
            ImagePin::Digest(digest) => format!("{}@{digest}", self.repository()),
            _ if self.name == self.repository() => format!("{}:latest", self.name),
            _ => self.name.clone(),
        }
    }

    /// The architecture that `platform` asks for.
    pub fn architecture(&self) -> Option<&str> {
        self.platform.as_deref().and_then(platform_architecture)
    }

    /// Only a stored image's architectures are known, so any other is assumed to run anywhere.
    pub fn runs_on(&self, host_architecture: &str) -> bool {
        !matches!(self.pin, ImagePin::Stored(_)) || !self.keys(host_architecture).is_empty()
    }

    /// The images that a host may run for this one. Any of them will do.
    pub fn keys(&self, host_architecture: &str) -> Vec<ImageKey> {
        let host = image_architecture(host_architecture);
        let in_engine = |reference| ImageKey::Engine {
            reference,
            architecture: self.architecture().unwrap_or(host).into(),
        };
        match &self.pin {
            ImagePin::Stored(images) => {
                Vec::from_iter(images.get(host).map(|it| ImageKey::Manifest(it.manifest)))
            }
            ImagePin::Local(ids) => ids.iter().cloned().map(in_engine).collect(),
            ImagePin::Unknown if !self.name.contains('@') => Vec::new(),
            ImagePin::Unknown | ImagePin::Digest(_) => vec![in_engine(self.reference())],
        }
    }

    /// Keeps the old pin if nothing new is known. A registry that is unreachable, or is not to be
    /// asked again, must not cause an update.
    pub fn keep_pin_of(&mut self, old: &Self) {
        let is_unchanged = match (&self.pin, &old.pin) {
            (ImagePin::Unknown, _) => true,
            (ImagePin::Local(_), ImagePin::Digest(_)) => self.pull == PullPolicy::Always,
            (ImagePin::Digest(_), ImagePin::Digest(_) | ImagePin::Stored(_)) => {
                self.pull == PullPolicy::Missing
            }
            (ImagePin::Local(ids), ImagePin::Stored(images)) => {
                ids.iter().all(|id| images.values().any(|it| it.id == *id))
            }
            (ImagePin::Stored(new), ImagePin::Stored(old)) => {
                new.values().map(|it| it.manifest).eq(old.values().map(|it| it.manifest))
            }
            _ => false,
        };
        if is_unchanged && self.name == old.name {
            self.pin = old.pin.clone();
        }
    }

    /// One for each architecture, if it was sent to the mesh.
    pub fn manifests(&self) -> Vec<Digest> {
        match &self.pin {
            ImagePin::Stored(images) => images.values().map(|it| it.manifest).collect(),
            _ => Vec::new(),
        }
    }
}

/// One image for one architecture, as nodes ask each other for it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ImageKey {
    Manifest(Digest),
    /// `reference` is immutable: an id, or a repository with a digest.
    Engine {
        reference: String,
        architecture: String,
    },
}

impl ImageKey {
    pub fn digest(&self) -> Digest {
        match self {
            Self::Manifest(digest) => *digest,
            Self::Engine { reference, architecture } => {
                Digest::of(format!("{reference} {architecture}").as_bytes())
            }
        }
    }

    /// The image's name once the mesh has loaded it into an engine. An id would not work, since ids
    /// differ between kinds of image store.
    pub fn tag(&self) -> String {
        format!("{LOADED_REPOSITORY}:{}", self.digest().hex())
    }
}

/// Translates a node's or a Compose file's name for an architecture to the one that images use.
pub fn image_architecture(name: &str) -> &str {
    match name {
        "x86_64" | "x86-64" => "amd64",
        "aarch64" => "arm64",
        "x86" | "i386" => "386",
        "powerpc64" => "ppc64le",
        "loongarch64" => "loong64",
        name => name,
    }
}

/// The architecture in `OS/ARCH[/VARIANT]`.
pub fn platform_architecture(platform: &str) -> Option<&str> {
    platform.split('/').nth(1).map(image_architecture)
}

/// What `docker login` stored for a registry.
#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Login {
    Password { user: String, password: String },
    Token(String),
}

impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Login(..)")
    }
}
