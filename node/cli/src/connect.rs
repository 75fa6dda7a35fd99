//! Finding the node to call.

use std::{
    io::ErrorKind,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::Result;
use clap::{ArgMatches, parser::ValueSource};
use mesh_api::client::Client;
use mesh_os::data_dir::{DataDir, SYSTEM_DIR};

use crate::{
    contexts::{self, Context, Contexts},
    exit::invalid,
    output,
    remote::Remote,
};

/// The prefix of the temporary directory that holds the nodes of `meshnode dev`.
pub const DEV_PREFIX: &str = "meshnode-dev-";

#[derive(clap::Args)]
pub struct Destination {
    /// The node's socket [default: meshnode.sock in the data directory]
    #[arg(long, global = true, env = "MESHNODE_SOCKET", value_name = "PATH")]
    pub socket: Option<PathBuf>,
    /// A remote mesh: HOST:PORT with a credential in MESHNODE_ACCESS, or ssh://[USER@]HOST.
    /// Separate several with commas
    #[arg(long = "host", global = true, env = "MESHNODE_HOST", value_name = "HOSTS")]
    pub hosts: Option<String>,
    /// A remote mesh that was saved with `context add`
    #[arg(long, global = true, env = "MESHNODE_CONTEXT", value_name = "NAME")]
    pub context: Option<String>,
}

impl Destination {
    /// Any of the three flags overrides all three environment variables.
    pub fn prefer_flags(&mut self, matches: &ArgMatches) -> Result<()> {
        let given = ["socket", "hosts", "context"]
            .map(|id| matches.value_source(id) == Some(ValueSource::CommandLine));
        match given {
            [false, false, false] => {}
            [true, false, false] => (self.hosts, self.context) = (None, None),
            [false, true, false] => self.context = None,
            [false, false, true] => self.hosts = None,
            _ => return Err(invalid("give only one of --socket, --host and --context")),
        }
        // CI systems pass an unset variable as an empty one.
        self.hosts.take_if(|it| it.is_empty() && !given[1]);
        self.context.take_if(|it| it.is_empty() && !given[2]);
        Ok(())
    }

    /// The flags that point another command at the same mesh.
    pub fn flags(&self) -> Vec<String> {
        let socket = self.socket.as_ref().map(|it| it.display().to_string());
        let given = [
            ("--host", self.hosts.clone()),
            ("--context", self.context.clone()),
            ("--socket", socket),
        ];
        let first = given.into_iter().find_map(|(flag, value)| Some(vec![flag.into(), value?]));
        first.unwrap_or_default()
    }

    /// `None` for a node on this host.
    fn remote(&self) -> Result<Option<Context>> {
        if let Some(host) = self.hosts.clone() {
            return Ok(Some(Context { host, access: contexts::access_from_environment() }));
        }
        let names_node = self.socket.is_some() || std::env::var_os("MESHNODE_DATA_DIR").is_some();
        if self.context.as_ref().map_or(names_node, |it| it == contexts::LOCAL) {
            return Ok(None);
        }
        let all = Contexts::load()?;
        let name = self.context.as_ref().or(all.current.as_ref());
        name.map(|name| all.get(name).cloned()).transpose()
    }

    /// Runs `work` with a client, and a flag that is true if the node is remote.
    pub async fn call<T>(self, work: impl AsyncFnOnce(&Client, bool) -> Result<T>) -> Result<T> {
        let Some(context) = self.remote()? else {
            return work(&at(find_socket(self.socket)?), false).await;
        };
        let (hosts, secret) = context.parse()?;
        let remote = Remote::new(hosts, secret)?;
        let client = Client::over(remote.clone()).on_warning(|warning| output::warn(warning));
        match work(&client, true).await {
            Err(error) => Err(remote.explain(error).await),
            done => done,
        }
    }
}

pub fn at(socket: PathBuf) -> Client {
    Client::at(socket).on_warning(|warning| output::warn(warning))
}

/// The given socket, or else the first of these that responds: the user's own node, a running
/// `meshnode dev`, the system's node.
pub fn find_socket(socket: Option<PathBuf>) -> Result<PathBuf> {
    let in_directory = |directory: &Path| DataDir::at(directory).map(|data| data.socket());
    let from_variable =
        std::env::var_os("MESHNODE_DATA_DIR").map(|it| in_directory(it.as_ref())).transpose()?;
    if let Some(socket) = socket.or(from_variable) {
        return Ok(socket);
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
    // A socket that denies permission counts, so that the user sees that error.
    let answers = |socket: &PathBuf| {
        std::os::unix::net::UnixStream::connect(socket)
            .err()
            .is_none_or(|error| error.kind() == ErrorKind::PermissionDenied)
    };
    Ok([own.clone()].into_iter().chain(dev).chain([system]).find(answers).unwrap_or(own))
}
