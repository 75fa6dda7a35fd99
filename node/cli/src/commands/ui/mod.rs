//! `ui`: the dashboard, served from the caller's machine with the caller's access.

mod assets;
mod guard;
mod server;

use std::{net::SocketAddr, process::Stdio};

use anyhow::Result;
use mesh_api::client::Client;
pub use server::Server;

use crate::output;

#[derive(clap::Args)]
pub struct Options {
    /// An address on loopback; port 0 is any
    #[arg(long, default_value_t = Server::ANY_PORT, value_name = "IP:PORT")]
    listen: SocketAddr,
    /// Only print its address
    #[arg(long)]
    no_open: bool,
}

pub async fn ui(client: &Client, flags: Vec<String>, options: Options) -> Result<()> {
    let server = Server::bind(options.listen, flags).await?;
    // A mesh that cannot be reached is better said here than in a browser.
    client.nodes().await?;
    let address = server.address();
    output::show_line(&serde_json::json!({"address": address}), |_| address.clone());
    output::note("Whoever has this address has your access to the mesh. Ctrl-C ends it.");
    let opening = async {
        if !options.no_open {
            open_browser(&server).await
        }
    };
    tokio::join!(server.serve(client), opening);
    Ok(())
}

async fn open_browser(server: &Server) {
    let mut command =
        tokio::process::Command::new(if cfg!(target_os = "macos") { "open" } else { "xdg-open" });
    command
        .arg(server.single_use_address())
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    // In a group of its own, so that Ctrl-C does not end the browser.
    if !command.process_group(0).status().await.is_ok_and(|it| it.success()) {
        server.withdraw_single_use_address();
        output::note("No browser could be started, so open that address yourself.");
    }
}
