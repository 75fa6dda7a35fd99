//! Uploading a blob to the node's store, from which the other nodes can fetch it.

use std::{
    io::SeekFrom,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures::TryStreamExt;
use http_body_util::StreamBody;
use hyper::body::Frame;
use mesh_api::{
    BlobState,
    client::{Client, Method},
};
use mesh_core::ids::Digest;
use mesh_image::Blob;
use tokio::io::AsyncSeekExt;
use tokio_util::io::ReaderStream;

/// How long to retry an upload that makes no progress. Long enough for a node to restart.
const OUTAGE: Duration = Duration::from_secs(15);
const RETRY_PAUSE: Duration = Duration::from_millis(500);

pub async fn state(client: &Client, digest: Digest) -> Result<BlobState> {
    client.get(&format!("images/blobs/{digest}")).await
}

/// Retries for as long as the upload makes progress.
pub async fn send(client: &Client, file: &Path, blob: Blob, mut offset: u64) -> Result<()> {
    let (mut furthest, mut stuck_since) = (offset, None);
    while let Err(error) = post(client, file, blob, offset).await {
        let since = *stuck_since.get_or_insert_with(Instant::now);
        tokio::time::sleep(RETRY_PAUSE).await;
        let tried = offset;
        match state(client, blob.digest).await {
            Ok(BlobState { size: Some(_), .. }) => break,
            Ok(BlobState { received, .. }) => offset = received,
            Err(_) => {}
        }
        if offset > furthest {
            (furthest, stuck_since) = (offset, None);
        } else if since.elapsed() > OUTAGE || offset == tried && error.is::<mesh_api::Failure>() {
            return Err(error);
        }
    }
    Ok(())
}

async fn post(
    client: &Client,
    file: &Path,
    Blob { digest, size }: Blob,
    offset: u64,
) -> Result<()> {
    let mut file = tokio::fs::File::open(file).await?;
    file.seek(SeekFrom::Start(offset)).await?;
    let body = StreamBody::new(ReaderStream::with_capacity(file, 1 << 18).map_ok(Frame::data));
    let path = format!("images/blobs/{digest}?size={size}&offset={offset}");
    client.stream(Method::POST, &path, Some("application/octet-stream"), body).await.map(drop)
}
