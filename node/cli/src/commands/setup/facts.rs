//! What `inspect.sh` has found on a host.

use std::net::IpAddr;

use ipnet::IpNet;
use mesh_api::{CallerView, NodeView};

#[derive(Clone, Debug, Default)]
pub struct Facts {
    /// The host, as the user named it.
    pub label: String,
    pub ssh_name: String,
    pub ssh_address: Option<IpAddr>,
    lines: Vec<(String, String)>,
}

/// A mesh, as one of its nodes sees it.
#[derive(Clone, Debug)]
pub struct Mesh {
    pub nodes: Vec<NodeView>,
}

impl Facts {
    /// Anything else that a login prints is ignored.
    pub fn new(
        label: String,
        ssh_name: String,
        ssh_address: Option<IpAddr>,
        printed: &str,
    ) -> Self {
        let lines = printed.lines().filter_map(|it| it.split_once('='));
        let lines = lines.map(|(key, value)| (key.into(), value.into())).collect();
        Self { label, ssh_name, ssh_address, lines }
    }

    fn all<'a>(&'a self, wanted: &'a str) -> impl Iterator<Item = &'a str> {
        self.lines.iter().filter(move |(key, _)| key == wanted).map(|(_, value)| &**value)
    }

    pub fn get<'a>(&'a self, key: &'a str) -> Option<&'a str> {
        self.all(key).next()
    }

    pub fn has(&self, thing: &str) -> bool {
        self.all("has").any(|it| it == thing)
    }

    /// Each with its subnet.
    pub fn addresses(&self) -> impl Iterator<Item = IpNet> {
        self.all("address")
            .filter_map(|it| it.parse().or_else(|_| it.parse::<IpAddr>().map(IpNet::from)).ok())
    }

    /// The mesh of the node that runs there, and that node.
    pub fn membership(&self) -> Option<(Mesh, NodeView)> {
        let caller: CallerView = serde_json::from_str(self.get("caller")?).ok()?;
        let nodes: Vec<NodeView> = serde_json::from_str(self.get("nodes")?).ok()?;
        let (_, name) = caller.actor.rsplit_once('@')?;
        let own = nodes.iter().find(|it| it.name == name && it.state != "lost")?.clone();
        Some((Mesh { nodes }, own))
    }
}
