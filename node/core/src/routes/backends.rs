//! The addresses at which a node reaches a service's healthy tasks.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::targets::{Targets, expects_tasks};
use crate::{
    catalog::{Catalog, Holder, view},
    codec::Since,
    ids::{RevisionNo, ServiceId, TaskId},
    model::{AppProtocol, Endpoint, ProxyProtocol, Service, Sleep},
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Backends {
    pub addresses: Vec<SocketAddr>,
    /// A task is on its way, so a connection that finds none may wait for it.
    pub are_expected: bool,
    pub service: ServiceId,
    /// The task at each of `addresses`.
    pub tasks: Vec<BackendTask>,
    /// Whether to balance by request rather than by connection.
    pub is_http: bool,
    /// A revision whose share of the traffic is limited, and that share.
    pub share: Option<(RevisionNo, f64)>,
    /// The new tasks that get only replayed requests so far.
    pub withheld: Since<3, Vec<(SocketAddr, BackendTask)>>,
    pub sleep: Since<3, Sleep>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BackendTask {
    pub id: TaskId,
    pub revision: RevisionNo,
    pub app_protocol: AppProtocol,
    pub proxy_protocol: Option<ProxyProtocol>,
    /// It is a primary, so its connections are closed once it is withdrawn.
    pub is_primary: Since<3, bool>,
}

/// The port and protocol of a task that a route leads to.
pub(super) struct Entrance {
    pub port: u16,
    /// Defaults to what the task's revision declares for the port.
    pub protocol: Option<AppProtocol>,
}

pub(super) struct Finder<'a> {
    pub catalog: &'a Catalog,
    targets: &'a Targets<'a>,
    is_on_overlay: bool,
}

impl<'a> Finder<'a> {
    pub fn new(targets: &'a Targets) -> Self {
        let (catalog, me) = (targets.catalog, targets.standpoint.me);
        let is_on_overlay =
            catalog.nodes.get(&me).is_some_and(|node| catalog.addresses.has_room_for(node));
        Self { catalog, targets, is_on_overlay }
    }

    pub fn has_tasks(&self, service: &Service, revision: RevisionNo) -> bool {
        self.targets.of(service).iter().any(|it| service.tasks[&it.task].revision == revision)
    }

    /// `entrance` gets each task's own revision, because an update may change the target port.
    pub fn backends(
        &self,
        service: &Service,
        is_http: bool,
        entrance: impl Fn(&Endpoint, RevisionNo) -> Option<Entrance>,
    ) -> Backends {
        let backend = |endpoint: &Endpoint| {
            let revision = service.tasks.get(&endpoint.task)?.revision;
            self.backend(service, endpoint, revision, entrance(endpoint, revision)?)
        };
        let (addresses, tasks) = self.targets.of(service).into_iter().filter_map(backend).unzip();
        let are_expected = expects_tasks(service);
        let share = view::rollouts::traffic_share(self.catalog, service);
        let withheld =
            Since(self.targets.withheld(service).into_iter().filter_map(backend).collect());
        let (sleep, service) = (service.sleep, service.id);
        Backends { addresses, are_expected, service, tasks, is_http, share, withheld, sleep }
    }

    fn backend(
        &self,
        service: &Service,
        endpoint: &Endpoint,
        revision: RevisionNo,
        Entrance { port, protocol }: Entrance,
    ) -> Option<(SocketAddr, BackendTask)> {
        let networking = &service.template(revision).networking;
        let protocol = protocol.or(networking.http_ports.get(&port).copied());
        let task = BackendTask {
            id: endpoint.task,
            revision,
            app_protocol: protocol.unwrap_or(AppProtocol::Http),
            proxy_protocol: networking.proxy_protocol_at(port),
            is_primary: Since(service.template(revision).recipe.is_some()),
        };
        let own = self.catalog.addresses.of(Holder::Task(endpoint.task)).map(IpAddr::V4);
        if self.is_on_overlay || own != Some(endpoint.address) {
            return Some((endpoint.socket(port)?, task));
        }
        // From outside the container network, use the port that the task's node publishes.
        let host =
            self.catalog.nodes.get(&service.tasks.get(&endpoint.task)?.node?)?.profile.address.ip();
        let public =
            networking.ports.iter().find(|it| it.target == port && it.host_ip.is_none())?;
        Some((
            SocketAddr::new(host, public.published?),
            BackendTask { proxy_protocol: None, ..task },
        ))
    }
}
