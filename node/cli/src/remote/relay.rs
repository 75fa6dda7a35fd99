//! `meshnode relay`: the far end of `ssh://`. Each stream on its standard input leads to the node's
//! socket.

use std::{
    io::ErrorKind,
    os::unix::{net::UnixStream, process::CommandExt},
    path::PathBuf,
    process::Command,
};

use anyhow::Result;
use mesh_api::client::open_socket;
use tokio::io::{copy_bidirectional, join, stdin, stdout};
use tokio_util::compat::FuturesAsyncReadCompatExt;

pub async fn main(socket: PathBuf) -> Result<()> {
    let is_denied =
        UnixStream::connect(&socket).is_err_and(|it| it.kind() == ErrorKind::PermissionDenied);
    if is_denied && !nix::unistd::geteuid().is_root() {
        // Most hosts allow no login as root. This returns only if there is no sudo.
        let mut sudo = Command::new("sudo");
        let _ = sudo
            .arg("-n")
            .arg(std::env::current_exe()?)
            .args(["relay", "--socket"])
            .arg(&socket)
            .exec();
    }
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
