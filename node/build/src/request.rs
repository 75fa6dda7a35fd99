//! One image to be built.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use mesh_compose::Build;

pub struct Request<'a> {
    pub build: &'a Build,
    /// Such as `linux/arm64`.
    pub platform: &'a str,
    /// The image's name in the engine, in addition to the build's `tags`.
    pub name: &'a str,
    /// The image name of each [base service](Build::base_services).
    pub bases: BTreeMap<&'a str, String>,
}

/// Fails on an `unsupported` key that would change the image, and warns about the others.
pub fn check_keys(
    build: &Build,
    builder: &str,
    unsupported: &[&str],
    log: &dyn Fn(&str),
) -> Result<()> {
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
        keys.iter().filter(|(key, is_unused, _)| !is_unused && unsupported.contains(key))
    {
        ensure!(
            !matters,
            "{builder} does not support `{key}`; install `docker` with its buildx plugin"
        );
        log(&format!("warning: ignoring `{key}`, which {builder} does not support"));
    }
    Ok(())
}
