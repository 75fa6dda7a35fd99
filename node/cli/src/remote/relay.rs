//! `meshnode relay`: the far end of `ssh://`. Each stream on its standard input leads to the node's
//! socket.

use std::path::PathBuf;

use anyhow::Result;
use mesh_api::client::open_socket;
use tokio::io::{copy_bidirectional, join, stdin, stdout};
use tokio_util::compat::FuturesAsyncReadCompatExt;

pub async fn main(socket: PathBuf) -> Result<()> {
    open_socket(&socket).await?;
    let mut muxer = mesh_transport::multiplex(join(stdin(), stdout()), false).await?;
    while let Ok(stream) = mesh_transport::accept_stream(&mut muxer).await {
        let socket = socket.clone();
        tokio::spawn(async move {
            anyhow::Ok(
                copy_bidirectional(&mut stream.compat(), &mut open_socket(&socket).await?).await?,
            )
        });
    }
    // The runtime would wait for a read of standard input, which cannot be cancelled.
    std::process::exit(0)
}
