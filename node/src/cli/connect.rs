//! Finding the node to call.

use std::{
    io::ErrorKind,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::Result;
use mesh_api::client::Client;
use mesh_os::data_dir::{DataDir, SYSTEM_DIR};

use super::output;

/// Of the temporary directory that holds the nodes of `meshnode dev`.
pub const DEV_PREFIX: &str = "meshnode-dev-";

pub fn at(socket: PathBuf) -> Client {
    Client::at(socket).on_warning(|warning| output::warn(warning))
}

/// The given socket; or else the first that answers of the user's own node, a running
/// `meshnode dev` and the system's node.
pub fn find(socket: Option<PathBuf>) -> Result<Client> {
    let in_directory = |directory: &Path| DataDir::at(directory).map(|data| data.socket());
    let from_variable =
        std::env::var_os("MESHNODE_DATA_DIR").map(|it| in_directory(it.as_ref())).transpose()?;
    if let Some(socket) = socket.or(from_variable) {
        return Ok(at(socket));
    }
    let system = in_directory(SYSTEM_DIR.as_ref())?;
    let own = DataDir::default_path().and_then(|it| in_directory(&it)).unwrap_or(system.clone());
    let is_my_dev = |entry: &std::fs::DirEntry| {
        entry.file_name().to_string_lossy().starts_with(DEV_PREFIX)
            && entry.metadata().is_ok_and(|it| it.uid() == nix::unistd::geteuid().as_raw())
    };
    let dev =
        std::fs::read_dir(std::env::temp_dir()).into_iter().flatten().flatten().filter(is_my_dev);
    let dev = dev
        .flat_map(|entry| std::fs::read_dir(entry.path()))
        .flatten()
        .flatten()
        .filter_map(|node| in_directory(&node.path()).ok());
    // One that is closed to this user is still the one to tell them about.
    let answers = |socket: &PathBuf| {
        std::os::unix::net::UnixStream::connect(socket)
            .err()
            .is_none_or(|error| error.kind() == ErrorKind::PermissionDenied)
    };
    Ok(at([own.clone()].into_iter().chain(dev).chain([system]).find(answers).unwrap_or(own)))
}
