//! `request`: a raw API call, to a local or remote node.

use std::io::Write;

use anyhow::Result;
use http_body_util::BodyExt;
use mesh_api::client::{Client, Method};

#[derive(clap::Args)]
pub struct Options {
    /// GET, POST or DELETE
    method: Method,
    /// The path after /v1/, such as openapi.json
    path: String,
    /// The request's body, as JSON
    body: Option<String>,
}

/// The response is not escaped, because it may be an archive.
pub async fn request(client: &Client, Options { method, path, body }: Options) -> Result<()> {
    let path = path.strip_prefix("/v1/").unwrap_or(&path);
    let mut answer = client.send(method, path, body.unwrap_or_default().into()).await?.into_body();
    while let Some(frame) = answer.frame().await {
        std::io::stdout().write_all(&frame?.into_data().unwrap_or_default())?;
    }
    Ok(std::io::stdout().flush()?)
}
