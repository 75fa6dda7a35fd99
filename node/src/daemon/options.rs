//! The flags of `meshnode start`.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use mesh_cli::flags;

use crate::catalog::store_key::{StoreKey, StoreKeys};

#[derive(Clone, clap::Args)]
pub struct Options {
    /// Where the node keeps its key, catalog and logs [default: /var/lib/meshnode for root,
    /// else ~/.local/state/meshnode]
    #[arg(long, env = "MESHNODE_DATA_DIR", value_name = "DIR")]
    pub(super) data_dir: Option<PathBuf>,
    /// The node's name [default: the last one used, or the host name]
    #[arg(long, env = "MESHNODE_NAME")]
    pub(super) name: Option<String>,
    /// Address to listen on for other nodes [default: the last one used, or 0.0.0.0:7421]
    #[arg(long, env = "MESHNODE_LISTEN", value_name = "IP:PORT")]
    pub(super) listen: Option<SocketAddr>,
    /// Address at which other nodes reach this one, if it differs from --listen
    #[arg(long, env = "MESHNODE_ADVERTISE", value_name = "IP:PORT")]
    pub(super) advertise: Option<SocketAddr>,
    /// Address of a mesh member to join through, or to find the mesh again if addresses changed
    #[arg(long, env = "MESHNODE_JOIN", value_name = "HOST:PORT")]
    #[arg(value_delimiter = ',', value_parser = flags::host_and_port)]
    pub(super) join: Vec<String>,
    /// A file with the join token, instead of MESHNODE_TOKEN
    #[arg(long, env = "MESHNODE_TOKEN_FILE", value_name = "FILE")]
    pub(super) token_file: Option<PathBuf>,
    /// A label for placement constraints
    #[arg(long, env = "MESHNODE_LABEL", value_name = "K=V")]
    #[arg(value_delimiter = ',', value_parser = flags::pair)]
    pub(super) label: Vec<(String, String)>,
    /// How long this node may be silent before it is lost [default: the last one used, or 5s]
    #[arg(long, env = "MESHNODE_FAILURE_TIMEOUT", value_name = "T")]
    #[arg(value_parser = flags::failure_timeout)]
    pub(super) failure_timeout: Option<Duration>,
    /// The Docker engine's URL [default: the last one used, DOCKER_HOST, or
    /// unix:///var/run/docker.sock]
    #[arg(long, env = "MESHNODE_DOCKER_HOST", value_name = "URL")]
    pub(super) docker_host: Option<String>,
    /// Also serve /metrics and /v1/health over TCP, to anyone who can connect
    #[arg(long, env = "MESHNODE_METRICS_LISTEN", value_name = "IP:PORT")]
    pub(super) metrics_listen: Option<SocketAddr>,
    /// The format of the daemon's own log
    #[arg(long, env = "MESHNODE_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,
    /// Create a mesh from a backup, in an empty data directory
    #[arg(long, env = "MESHNODE_RESTORE", value_name = "BACKUP", conflicts_with = "join")]
    pub(super) restore: Option<PathBuf>,
    /// Create a mesh from the newest catalog in this restic repository, in an empty data directory.
    /// The storage's variables come from the environment
    #[arg(long, env = "MESHNODE_RESTORE_FROM", value_name = "URL", hide_env_values = true)]
    #[arg(conflicts_with_all = ["join", "restore"], requires = "restore_key_file")]
    pub(super) restore_from: Option<String>,
    /// Which mesh to restore, if the repository holds several
    #[arg(long, env = "MESHNODE_RESTORE_MESH", value_name = "ID", requires = "restore_from")]
    pub(super) restore_mesh: Option<String>,
    /// A file with the repository's password, or an encrypted backup's age key or passphrase
    #[arg(long, env = "MESHNODE_RESTORE_KEY_FILE", value_name = "FILE")]
    pub(super) restore_key_file: Option<PathBuf>,
    /// A file with a key that encrypts the node's store [default: the systemd credential store-key,
    /// if any]
    #[arg(long, env = "MESHNODE_STORE_KEY_FILE", value_name = "FILE")]
    store_key_file: Option<PathBuf>,
    /// A file with the store's current key, when changing or removing the key
    #[arg(long, env = "MESHNODE_OLD_STORE_KEY_FILE", value_name = "FILE")]
    old_store_key_file: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    /// One object per line
    Json,
}

impl Options {
    pub(super) fn store_keys(&self) -> Result<StoreKeys> {
        let credential =
            std::env::var_os("CREDENTIALS_DIRECTORY").map(|it| PathBuf::from(it).join("store-key"));
        let read = |path: Option<PathBuf>| {
            path.map(|it| StoreKey::read(&it)).transpose().context("cannot read the store's key")
        };
        let current = self.store_key_file.clone().or(credential.filter(|it| it.exists()));
        Ok(StoreKeys { current: read(current)?, old: read(self.old_store_key_file.clone())? })
    }

    pub(super) fn token(&self) -> Result<Option<String>> {
        let token = match &self.token_file {
            Some(path) => {
                let bytes =
                    mesh_compose::read_bytes(path, 4096).context("cannot read the token file")?;
                Some(String::from_utf8_lossy(&bytes).into_owned())
            }
            None => std::env::var("MESHNODE_TOKEN").ok(),
        };
        Ok(token
            .map(|token| token.trim_start_matches('\u{feff}').trim().to_owned())
            .filter(|token| !token.is_empty()))
    }
}
