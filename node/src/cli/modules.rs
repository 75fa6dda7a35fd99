//! Policy modules, compiled here as a node would.

use std::{path::Path, sync::Arc};

use anyhow::{Context, Result};
use mesh_api::client::{self, Client, escape};
use mesh_compose::{MAX_MODULE_BYTES, read_bytes};
use mesh_core::ids::Digest;
use mesh_policy_host::{Cache, Program, cache};

use crate::load_failure::load_failure;

/// `module` is a file or a name. Only a name from `policy add` takes a node.
pub async fn load(client: &Client, module: &str) -> Result<(Digest, Arc<Program>)> {
    let wasm = match cache::shipped(module) {
        _ if module.contains('/') || module.ends_with(".wasm") || Path::new(module).is_file() => {
            read_bytes(module.as_ref(), MAX_MODULE_BYTES)?
        }
        Some(wasm) => wasm.to_vec(),
        None => {
            client::bytes(client.read(&format!("policies/{}", escape(module))).await?).await?.into()
        }
    };
    compile(module, wasm).await
}

pub async fn compile(name: &str, wasm: Vec<u8>) -> Result<(Digest, Arc<Program>)> {
    // The machine code stays mapped once its file is gone.
    let (directory, digest) = (tempfile::tempdir()?, Digest::of(&wasm));
    let program = Cache::new(directory.path().into())?.get(digest, async { Ok(wasm) }).await;
    Ok((digest, program.map_err(load_failure).with_context(|| format!("cannot use {name}"))?))
}
