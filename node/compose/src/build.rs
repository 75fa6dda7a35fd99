//! How to build a service's image. The command line builds it, and the mesh never sees this.

use std::{collections::BTreeMap, path::PathBuf};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Build {
    /// A directory or a URL.
    pub context: String,
    /// Relative to the context.
    pub dockerfile: Option<String>,
    pub dockerfile_inline: Option<String>,
    pub target: Option<String>,
    pub args: BTreeMap<String, String>,
    pub labels: BTreeMap<String, String>,
    /// Each a directory, a URL or `service:NAME`.
    pub additional_contexts: BTreeMap<String, String>,
    pub secrets: BTreeMap<String, BuildSecret>,
    /// Each `ID` or `ID=PATH`.
    pub ssh: Vec<String>,
    pub network: Option<String>,
    /// Each `HOST=ADDRESS`.
    pub extra_hosts: Vec<String>,
    pub shm_size: Option<u64>,
    /// Each `NAME=SOFT:HARD`.
    pub ulimits: Vec<String>,
    pub entitlements: Vec<String>,
    pub cache_from: Vec<String>,
    pub cache_to: Vec<String>,
    pub no_cache: bool,
    pub no_cache_filter: Vec<String>,
    pub pull: bool,
    pub platforms: Vec<String>,
    pub tags: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum BuildSecret {
    File(PathBuf),
    /// A variable's value, which may be from `.env`.
    Value(String),
}

impl Build {
    pub fn is_url(context: &str) -> bool {
        context.contains("://") || context.starts_with("git@") || context.starts_with("github.com/")
    }

    /// The services whose images it is built from.
    pub fn base_services(&self) -> impl Iterator<Item = &str> {
        self.additional_contexts.values().filter_map(|it| it.strip_prefix("service:"))
    }
}
