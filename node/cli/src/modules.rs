//! Policy modules, compiled here as a node would.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, btree_map::Entry},
    fs,
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result};
use mesh_api::{
    FailureKind,
    client::{self, Client, escape},
};
use mesh_compose::{MAX_MODULE_BYTES, Project, read_bytes};
use mesh_core::{
    ids::Digest,
    policy::{Hook, Module, PolicyChoice},
    text,
};
use mesh_policy_host::{Cache, LoadError, Program, cache};

use crate::exit::invalid;

/// How many compiled modules the user's cache keeps. One in Python takes about 40 MB.
const CACHED: usize = 32;
const CACHED_BYTES: u64 = 512 << 20;

/// `module` is a file or a name. Only a name from `policy add` needs a node.
pub async fn load(client: &Client, module: &str) -> Result<(Digest, Arc<Program>)> {
    let is_file = module.contains('/') || module.ends_with(".wasm") || Path::new(module).is_file();
    let wasm = if is_file {
        read_bytes(module.as_ref(), MAX_MODULE_BYTES)?
    } else {
        named(client, module).await?
    };
    compile(module, wasm).await
}

pub async fn named(client: &Client, name: &str) -> Result<Vec<u8>> {
    match cache::shipped(name) {
        Some(wasm) => Ok(wasm.to_vec()),
        None => Ok(client::bytes(client.read(&format!("policies/{}", escape(name))).await?)
            .await?
            .into()),
    }
}

pub async fn compile(name: &str, wasm: Vec<u8>) -> Result<(Digest, Arc<Program>)> {
    // The machine code stays mapped once its file is gone.
    let (temporary, digest) = (tempfile::tempdir()?, Digest::of(&wasm));
    let directory = user_cache().unwrap_or_else(|| temporary.path().into());
    let program = Cache::new(directory.clone())?.get(digest, async { Ok(wasm) }).await;
    delete_oldest(&directory);
    let program = program.map_err(|error| match error {
        LoadError::Unusable(why) => FailureKind::Invalid.because(why),
        LoadError::Unavailable(error) => error.into(),
    });
    Ok((digest, program.with_context(|| format!("cannot use {name}"))?))
}

/// What is in it is run as machine code, so nobody else may be able to write there, as they could
/// under `sudo -E`.
fn user_cache() -> Option<PathBuf> {
    let directory = crate::once::user_cache()?.join("compiled");
    let me = nix::unistd::geteuid().as_raw();
    let is_safe = |it: fs::Metadata| {
        [0, me].contains(&it.uid()) && (it.mode() & 0o022 == 0 || it.mode() & 0o1000 != 0)
    };
    if !directory.ancestors().filter_map(|it| it.metadata().ok()).all(is_safe) {
        return None;
    }
    fs::DirBuilder::new().recursive(true).mode(0o700).create(&directory).ok()?;
    tempfile::tempfile_in(&directory).is_ok().then_some(directory)
}

fn delete_oldest(directory: &Path) {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut files = Vec::from_iter(entries.filter_map(|it| Some((it.metadata().ok()?, it.path()))));
    files.sort_by_key(|(it, _)| Reverse(it.mtime()));
    let mut bytes = 0;
    for (newer, (metadata, path)) in files.into_iter().enumerate() {
        bytes += metadata.len();
        if newer >= CACHED || bytes > CACHED_BYTES {
            let _ = fs::remove_file(path);
        }
    }
}

/// Checks the project's shipped policies and its own modules. Only a node has the others.
pub async fn check_choices(project: &Project) -> Result<()> {
    let mut programs = BTreeMap::new();
    for spec in &project.services {
        for (hook, choice @ PolicyChoice { module, .. }) in spec.settings.choices() {
            let wasm = match module {
                Module::Named(name) => cache::shipped(name),
                Module::File { digest, .. } => project.modules.get(digest).map(|it| &*it.bytes),
            };
            let Some(wasm) = wasm else { continue };
            let program = match programs.entry(Digest::of(wasm)) {
                Entry::Occupied(it) => it.into_mut(),
                Entry::Vacant(it) => it.insert(compile(module.name(), wasm.to_vec()).await?.1),
            };
            let checked = check_choice(program, *hook, choice).await;
            checked.with_context(|| spec.name.to_string())?;
        }
    }
    Ok(())
}

pub async fn check_choice(program: &Arc<Program>, hook: Hook, choice: &PolicyChoice) -> Result<()> {
    let name = choice.module.name();
    require(program, name, hook)?;
    let checked = program.check_settings(hook, &choice.settings).await;
    checked.map_err(|why| invalid(format!("invalid settings for the {hook} policy {name}: {why}")))
}

pub fn require(program: &Program, module: &str, hook: Hook) -> Result<()> {
    if program.hooks().contains(&hook) {
        return Ok(());
    }
    Err(invalid(format!("{module} has no {hook} hook, only {}", text::list(program.hooks()))))
}
