//! One image to be built.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use mesh_compose::Build;

pub struct Job<'a> {
    pub build: &'a Build,
    /// As `linux/arm64`.
    pub platform: &'a str,
    /// What the engine is to call the image, besides the build's `tags`.
    pub name: &'a str,
    /// A name of the image of each [base service](Build::base_services).
    pub bases: BTreeMap<&'a str, String>,
}

/// Refuses the keys that `builder` lacks and that change the image, and names those that do not.
pub fn check_keys(build: &Build, builder: &str, lacks: &[&str], say: &dyn Fn(&str)) -> Result<()> {
    let keys = [
        ("additional_contexts", build.additional_contexts.is_empty(), true),
        ("entitlements", build.entitlements.is_empty(), true),
        ("no_cache_filter", build.no_cache_filter.is_empty(), true),
        ("secrets", build.secrets.is_empty(), true),
        ("ssh", build.ssh.is_empty(), true),
        ("cache_to", build.cache_to.is_empty(), false),
        ("extra_hosts", build.extra_hosts.len() <= 1, true),
        ("ulimits", build.ulimits.is_empty(), false),
    ];
    for (key, _, matters) in
        keys.iter().filter(|(key, is_unused, _)| !is_unused && lacks.contains(key))
    {
        ensure!(
            !matters,
            "`{key}` is beyond {builder}; install the `docker` command with its buildx plugin"
        );
        say(&format!("warning: `{key}` is ignored: it is beyond {builder}"));
    }
    Ok(())
}
