//! A container's image, and what it is known by between nodes.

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
    /// As the file has it.
    pub name: String,
    pub platform: Option<String>,
    pub pull: PullPolicy,
    pub pin: ImagePin,
}

words! {
    #[derive(Default)]
    PullPolicy {
        /// What the registry has, if it answers.
        #[default]
        Always = "always",
        /// What the nodes have, if any has it.
        Missing = "missing",
        Never = "never",
    }
}

/// The bytes that an image's name stood for when it was deployed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ImagePin {
    #[default]
    Unknown,
    Digest(String),
    /// The ids that it had on the nodes, each of which may have built its own.
    Local(BTreeSet<String>),
    /// In the mesh's own store, by architecture.
    Stored(#[serde(serialize_with = "codec::needs::<2, _, _>")] BTreeMap<String, StoredImage>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StoredImage {
    pub manifest: Digest,
    /// In the engine that it came from.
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

    /// What to ask an engine for. It always has a tag or a digest: without, a pull takes every tag.
    pub fn reference(&self) -> String {
        match &self.pin {
            ImagePin::Digest(digest) => format!("{}@{digest}", self.repository()),
            _ if self.name == self.repository() => format!("{}:latest", self.name),
            _ => self.name.clone(),
        }
    }

    /// The one that `platform` asks for.
    pub fn architecture(&self) -> Option<&str> {
        self.platform.as_deref().and_then(platform_architecture)
    }

    /// Only of a stored image is it known what it is for.
    pub fn runs_on(&self, host_architecture: &str) -> bool {
        !matches!(self.pin, ImagePin::Stored(_)) || !self.keys(host_architecture).is_empty()
    }

    /// Those that a host may run for it: any one will do.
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

    /// A registry that does not answer today, or is not to be asked again, is no reason for an update.
    pub fn keep_pin_of(&mut self, old: &Self) {
        let is_no_news = match (&self.pin, &old.pin) {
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
        if is_no_news && self.name == old.name {
            self.pin = old.pin.clone();
        }
    }
}

/// One image for one architecture, as nodes ask each other for it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ImageKey {
    Manifest(Digest),
    /// `reference` is one that cannot move: an id, or a repository with a digest.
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

    /// Its name in an engine that was given it by the mesh. An id would not do: each kind of
    /// image store has its own.
    pub fn tag(&self) -> String {
        format!("{LOADED_REPOSITORY}:{}", self.digest().hex())
    }
}

/// As images name it, from a node's or a file's word for it.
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

/// Of `OS/ARCH[/VARIANT]`.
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
