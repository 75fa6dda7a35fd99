//! Where a node sends traffic: from the catalog, and from what each node offers.
//!
//! Health never passes through the catalog. Each node tells every other which of its tasks take
//! connections, and each works out its own routes from that.

mod backends;
mod ingress;
mod listeners;
mod overlay;
mod tunnel;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

pub use backends::{BackendTask, Backends};
pub use ingress::{Ingress, Route};
pub(crate) use listeners::gateway_port;
pub use listeners::{Listener, relay_address};
pub use overlay::{Client, Names, Overlay, Virtual};
use serde::{Deserialize, Serialize};
pub use tunnel::Tunnel;

use crate::{
    catalog::{Catalog, KeyPair},
    ids::{NodeId, ServiceId},
    model::{Endpoint, Intent, Node, Role, Service, Task, Template},
};

/// All of one node's healthy tasks. Each replaces the one before.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    /// The node's generation and a counter, which order offers that overtake each other.
    pub sequence: (u64, u64),
    pub endpoints: Vec<Endpoint>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Routes {
    pub listeners: BTreeMap<Listener, Backends>,
    /// The addresses of the tasks whose nodes are silent.
    pub doubtful: BTreeSet<IpAddr>,
    /// Absent unless this node is to be on the containers' network.
    pub overlay: Option<Overlay>,
    pub names: Names,
    pub ingress: Ingress,
    /// By host.
    pub certificates: BTreeMap<String, Arc<KeyPair>>,
}

/// The tasks to send each service's connections to.
struct Targets<'a>(BTreeMap<ServiceId, Vec<(&'a Endpoint, &'a Template)>>);

impl<'a> Targets<'a> {
    fn of(&self, service: &Service) -> &[(&'a Endpoint, &'a Template)] {
        self.0.get(&service.id).map_or(&[], Vec::as_slice)
    }

    /// Here, so that it holds for the connections between containers too, which pass no gateway.
    fn drop_those_without_a_share(&mut self, catalog: &Catalog) {
        for (id, targets) in &mut self.0 {
            let service = &catalog.services[id];
            catalog.withdraw(service, targets, |(it, _)| service.tasks[&it.task].revision);
        }
    }
}

impl Routes {
    /// `heard` are the nodes that gossip does not suspect.
    pub fn new(
        catalog: &Catalog,
        me: NodeId,
        offers: &BTreeMap<NodeId, Offer>,
        heard: &BTreeSet<NodeId>,
    ) -> Self {
        let (mut sure, mut unsure) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
        let is_encrypted = catalog.encrypts_traffic();
        let is_usable = |node: &NodeId| {
            let is_private = |other: &Arc<Node>| {
                catalog.nodes.get(&me).is_some_and(|own| own.reaches_privately(other))
            };
            catalog.nodes.get(node).is_some_and(|it| !is_encrypted || is_private(it))
        };
        for (node, offer) in offers.iter().filter(|(node, _)| is_usable(node)) {
            for endpoint in &offer.endpoints {
                let Some(service) = catalog.services.get(&endpoint.service) else { continue };
                let is_heard = *node == me || heard.contains(node);
                // A silent node could not say that it has withdrawn one.
                let is_wanted = |task: &&Task| {
                    task.role != Role::Superseded && (is_heard || task.intent != Intent::Stop)
                };
                let task = service.tasks.get(&endpoint.task).filter(is_wanted);
                let group = if is_heard { &mut sure } else { &mut unsure };
                if let Some(task) = task {
                    group
                        .entry(service.id)
                        .or_default()
                        .push((endpoint, &**service.template(task.revision)));
                }
            }
        }
        let doubtful = unsure.values().flatten().map(|(endpoint, _)| endpoint.address).collect();
        // A silent node may only have lost its daemon, so its tasks are better than none.
        unsure.append(&mut sure);
        let mut targets = Targets(unsure);
        targets.drop_those_without_a_share(catalog);
        let (overlay, names) = overlay::plan(catalog, me, &targets).unzip();
        let finder = backends::Finder::new(catalog, me, &targets);
        let (listeners, rules) = (listeners::plan(catalog, me, &finder), catalog.ingress());
        Self {
            ingress: ingress::plan(catalog, me, &rules, &finder),
            certificates: ingress::certificates(catalog, &rules),
            listeners,
            doubtful,
            overlay,
            names: names.unwrap_or_default(),
        }
    }
}

/// Whether a task is on its way, if none is healthy.
fn expects_tasks(service: &Service) -> bool {
    service.tasks.values().any(|task| task.intent != Intent::Stop && task.end.is_none())
}
