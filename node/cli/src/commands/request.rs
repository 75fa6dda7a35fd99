//! `request`: what `curl` is to the socket, for any destination.

use std::io::Write;

use anyhow::Result;
use http_body_util::BodyExt;
use mesh_api::client::{Client, Method};

#[derive(clap::Args)]
pub struct Options {
    /// GET, POST or DELETE
    method: Method,
    /// What follows /v1/, such as openapi.json
    path: String,
    /// The request's JSON
    body: Option<String>,
}

/// The answer goes out as it is, since it may be an archive.
pub async fn request(client: &Client, Options { method, path, body }: Options) -> Result<()> {
    let path = path.strip_prefix("/v1/").unwrap_or(&path);
    let mut answer = client.send(method, path, body.unwrap_or_default().into()).await?.into_body();
    while let Some(frame) = answer.frame().await {
        std::io::stdout().write_all(&frame?.into_data().unwrap_or_default())?;
    }
    Ok(std::io::stdout().flush()?)
}
