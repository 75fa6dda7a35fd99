//! Closing tasks' host ports to everyone except the mesh's members. A direct connection would
//! bypass the ingress and its authentication.
//!
//! Only the ports in use are closed, as other programs listen in the same range.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use mesh_core::{
    ids::Digest,
    model::{BRIDGE, Endpoint, Template},
};
use mesh_os::data_dir::DataDir;
use tokio::{sync::watch, time::sleep};

use super::{
    REPAIR_INTERVAL, REPAIR_PAUSE, RETRY_PAUSE,
    failure::SetupError,
    nft::{self, Table, any_of, field, has, is, is_local, jump, meta, then},
    tunnel::LINK,
};
use crate::{catalog::Replica, net::Net};

const MEMBERS: &str = "members";

/// Why the tasks' ports are open to anyone who can reach this host.
#[derive(Clone, Debug, PartialEq)]
pub enum Exposure {
    NotRoot,
    /// Such a node leaves its machine's firewall alone.
    OnLoopback,
    Failed(SetupError),
}

impl Exposure {
    pub fn message(&self) -> String {
        let reason = match self {
            Self::NotRoot => "meshnode does not run as root".into(),
            Self::OnLoopback => "a node on loopback leaves the host's firewall alone".into(),
            Self::Failed(why) => format!("the firewall rules cannot be set: {why}"),
        };
        format!(
            "anyone who can reach this host can reach its tasks' unpublished ports, because \
             {reason}"
        )
    }

    pub fn remedy(&self) -> &'static str {
        match self {
            Self::NotRoot => {
                "run meshnode as root, or close TCP and UDP ports 20000 to 29999 to all but the \
                 nodes"
            }
            Self::OnLoopback => {
                "have processes listen on 127.0.0.1, or close TCP and UDP ports 20000 to 29999"
            }
            Self::Failed(_) => "install nftables",
        }
    }
}

#[derive(Default)]
struct Wanted {
    version: u64,
    /// The number of holders of each port.
    ports: BTreeMap<u16, usize>,
    is_tunnel_only: bool,
}

pub struct TaskPorts {
    /// The table's name. Each node of a host has its own table.
    table: Result<String, Exposure>,
    wanted: watch::Sender<Wanted>,
    /// The version that was last applied, and the error if that failed.
    applied: watch::Sender<Option<(u64, Option<SetupError>)>>,
}

/// Keeps a task's ports closed until it is dropped.
pub struct ClosedPorts {
    owner: Arc<TaskPorts>,
    ports: Vec<u16>,
}

impl Drop for ClosedPorts {
    fn drop(&mut self) {
        self.owner.wanted.send_if_modified(|wanted| {
            for port in &self.ports {
                wanted.ports.entry(*port).and_modify(|holders| *holders -= 1);
            }
            wanted.ports.retain(|_, holders| *holders > 0);
            !self.ports.is_empty()
        });
    }
}

impl TaskPorts {
    /// `host` is the address that the node advertises.
    pub fn new(data: &DataDir, host: IpAddr) -> Self {
        let table = if host.is_loopback() {
            Err(Exposure::OnLoopback)
        } else if !nix::unistd::geteuid().is_root() {
            Err(Exposure::NotRoot)
        } else {
            let directory = Digest::of(data.path().as_os_str().as_encoded_bytes());
            Ok(format!("meshnode-tasks-{}", directory.short()))
        };
        Self { table, wanted: watch::Sender::default(), applied: watch::Sender::default() }
    }

    /// Closes the ports of `endpoint` that the file does not publish.
    pub fn close(
        self: &Arc<Self>,
        template: &Template,
        endpoint: Option<&Endpoint>,
    ) -> ClosedPorts {
        let ports = endpoint.iter().flat_map(|it| it.ports.values().copied());
        self.hold(ports.filter(|port| template.host_ports().all(|it| it != *port)).collect())
    }

    /// Keeps the last daemon's ports closed, for its tasks that have not been found yet.
    pub async fn keep_inherited(self: &Arc<Self>) -> Option<ClosedPorts> {
        Some(self.hold(nft::destination_ports("inet", self.table.as_ref().ok()?).await))
    }

    fn hold(self: &Arc<Self>, ports: Vec<u16>) -> ClosedPorts {
        self.wanted.send_if_modified(|wanted| {
            ports.iter().for_each(|port| *wanted.ports.entry(*port).or_default() += 1);
            wanted.version += u64::from(!ports.is_empty());
            !ports.is_empty()
        });
        ClosedPorts { owner: self.clone(), ports }
    }

    /// Waits until the kernel has been told of every port that is closed now.
    pub async fn until_applied(&self) {
        if self.table.is_ok() {
            let wanted = self.wanted.borrow().version;
            let mut applied = self.applied.subscribe();
            let _ = applied.wait_for(|it| it.as_ref().is_some_and(|it| it.0 >= wanted)).await;
        }
    }

    /// While the mesh encrypts, a member's source address on a cleartext packet proves nothing.
    pub(super) fn set_tunnel_only(&self, is_so: bool) {
        self.wanted
            .send_if_modified(|it| std::mem::replace(&mut it.is_tunnel_only, is_so) != is_so);
    }

    pub fn exposure(&self) -> Option<Exposure> {
        let failure = || self.applied.borrow().clone()?.1.map(Exposure::Failed);
        self.table.clone().err().or_else(failure)
    }

    /// Call once the tasks that outlived the last daemon have been found.
    pub(super) async fn keep_closed(self: Arc<Self>, replica: Arc<Replica>, net: Arc<Net>) {
        let name = match &self.table {
            Ok(name) => name,
            Err(Exposure::OnLoopback) => return,
            Err(it) => return tracing::warn!("{}; {}", it.message(), it.remedy()),
        };
        let (watcher, mut wanted) = (nft::Watcher::new(name), self.wanted.subscribe());
        let (mut catalogs, mut sources) = (replica.subscribe(), net.sources());
        let (mut in_kernel, mut is_disturbed) = (None::<Option<Table>>, false);
        loop {
            let catalog = catalogs.borrow_and_update().catalog.clone();
            let (version, table) = {
                let (wanted, sources) = (wanted.borrow_and_update(), sources.borrow_and_update());
                // A host with several addresses may connect from one that it does not advertise.
                let members = catalog.nodes.values().filter(|_| !wanted.is_tunnel_only);
                let members = members
                    .flat_map(|it| [Some(it.profile.address.ip()), sources.get(&it.id).copied()]);
                let ports = Vec::from_iter(wanted.ports.keys().copied());
                let table =
                    (!ports.is_empty()).then(|| rules(name, &ports, members.flatten().collect()));
                (wanted.version, table)
            };
            let is_current = in_kernel.as_ref() == Some(&table);
            let result = match &table {
                Some(table) if !is_current => table.replace().await,
                Some(table) if is_disturbed && !table.is_in_kernel().await => {
                    tokio::join!(table.replace(), sleep(REPAIR_PAUSE)).0
                }
                None if !is_current => nft::remove("inet", name).await,
                _ => Ok(()),
            };
            let failure = result.err().map(SetupError::from);
            let exposure = failure.clone().map(Exposure::Failed);
            if let Some(it) = exposure.as_ref().filter(|_| exposure != self.exposure()) {
                tracing::error!("{}; {}", it.message(), it.remedy());
            }
            in_kernel = failure.is_none().then_some(table);
            self.applied.send_replace(Some((version, failure)));
            let pause = if in_kernel.is_some() { REPAIR_INTERVAL } else { RETRY_PAUSE };
            let nodes_changed = async {
                let _ = catalogs.wait_for(|it| !it.catalog.nodes.ptr_eq(&catalog.nodes)).await;
            };
            is_disturbed = tokio::select! {
                _ = wanted.changed() => false,
                _ = sources.changed() => false,
                () = nodes_changed => false,
                () = watcher.changed() => true,
                () = sleep(pause) => true,
            };
        }
    }
}

fn rules(name: &str, ports: &[u16], members: BTreeSet<IpAddr>) -> Table {
    let (ipv4, ipv6): (Vec<_>, Vec<_>) = members.into_iter().partition(IpAddr::is_ipv4);
    let hosts = [("ip", ipv4), ("ip6", ipv6)].into_iter().filter(|(_, it)| !it.is_empty());
    let hosts = hosts.map(|(family, hosts)| is(field(family, "saddr"), any_of(hosts)));
    // The first also lets in the answers to what a task sends from its port.
    let inside =
        [has("state", &["established"]), is(meta("iifname"), any_of(["lo", BRIDGE, LINK]))];
    let allowed = inside.into_iter().chain(hosts).map(|it| vec![it, then("accept")]);
    let to_task = |protocol| {
        vec![is(field(protocol, "dport"), any_of(ports)), is_local("daddr"), jump(MEMBERS)]
    };

    let mut table = Table::new("inet", name);
    table.chain(MEMBERS, allowed.chain([vec![then("drop")]]));
    // Run before the engine translates a container's port, after which no input hook sees it.
    table.hook("filter", "prerouting", -140, ["tcp", "udp"].map(to_task));
    table
}
