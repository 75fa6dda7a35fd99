//! A command that is run beside a task, with its input and output.

use std::collections::BTreeMap;

use mesh_core::model::Exit;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Invocation {
    pub command: Vec<String>,
    /// Added to the task's own environment.
    pub environment: BTreeMap<String, String>,
    pub terminal: Option<Size>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Size {
    pub rows: u16,
    pub columns: u16,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Input {
    Bytes(ByteBuf),
    Resize(Size),
    End,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Output {
    Stdout(ByteBuf),
    Stderr(ByteBuf),
    /// Always the last.
    Exit(Exit),
}
