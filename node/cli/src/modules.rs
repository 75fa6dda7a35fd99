//! Policy modules, compiled here as a node would.

use std::{path::Path, sync::Arc};

use anyhow::{Context, Result};
use mesh_api::{
    FailureKind,
    client::{self, Client, escape},
};
use mesh_compose::{MAX_MODULE_BYTES, read_bytes};
use mesh_core::{ids::Digest, policy::Hook, text};
use mesh_policy_host::{Cache, LoadError, Program, cache};

use crate::exit::invalid;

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
    let (directory, digest) = (tempfile::tempdir()?, Digest::of(&wasm));
    let program = Cache::new(directory.path().into())?.get(digest, async { Ok(wasm) }).await;
    let program = program.map_err(|error| match error {
        LoadError::Unusable(why) => FailureKind::Invalid.because(why),
        LoadError::Unavailable(error) => error.into(),
    });
    Ok((digest, program.with_context(|| format!("cannot use {name}"))?))
}

pub fn require(program: &Program, module: &str, hook: Hook) -> Result<()> {
    if program.hooks().contains(&hook) {
        return Ok(());
    }
    Err(invalid(format!("{module} has no {hook} hook, only {}", text::list(program.hooks()))))
}
