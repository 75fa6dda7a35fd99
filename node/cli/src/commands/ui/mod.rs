//! `ui`: the dashboard, served from the user's machine with the user's permissions.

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
    /// The loopback address to listen on; port 0 picks a free one
    #[arg(long, default_value_t = Server::ANY_PORT, value_name = "IP:PORT")]
    listen: SocketAddr,
    /// Print the URL without opening a browser
    #[arg(long)]
    no_open: bool,
}

pub async fn ui(client: &Client, flags: Vec<String>, options: Options) -> Result<()> {
    let server = Server::bind(options.listen, flags).await?;
    // Report an unreachable mesh here, not in the browser.
    client.nodes().await?;
    let address = server.address();
    output::show_line(&serde_json::json!({"address": address}), |_| address.clone());
    output::note("Anyone with this URL has your access to the mesh. Press Ctrl-C to stop.");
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
    // In its own process group, so that Ctrl-C does not close the browser.
    if !command.process_group(0).status().await.is_ok_and(|it| it.success()) {
        server.withdraw_single_use_address();
        output::note("Could not start a browser. Open the URL above yourself.");
    }
}
