//! The tasks that a node sends a service's connections to.

use std::{collections::BTreeSet, net::IpAddr};

use super::{offers::KnownOffers, tunnel::have_private_path};
use crate::{
    catalog::{Catalog, view},
    ids::NodeId,
    model::{Endpoint, Intent, Role, Service, Sleep, Task},
};

/// One node's view of the others.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Standpoint {
    pub me: NodeId,
    /// The nodes that gossip does not suspect.
    pub heard: BTreeSet<NodeId>,
    /// The node must encrypt but cannot, so it sends nothing to other nodes.
    pub is_cut_off: bool,
}

pub(super) struct Targets<'a> {
    pub catalog: &'a Catalog,
    pub offers: &'a KnownOffers,
    pub standpoint: &'a Standpoint,
}

impl<'a> Targets<'a> {
    /// Of a replicated service, only the primary.
    pub fn of(&self, service: &Service) -> Vec<&'a Endpoint> {
        self.among(service, |it| takes_clients(service, it))
    }

    pub fn all(&self, service: &Service) -> Vec<&'a Endpoint> {
        self.among(service, |_| true)
    }

    /// The tasks that wait for their judge with no traffic, if requests are replayed to them.
    pub fn withheld(&self, service: &Service) -> Vec<&'a Endpoint> {
        if service.settings.replay.is_none()
            || !view::rollouts::is_being_judged(self.catalog, service)
        {
            return Vec::new();
        }
        let is_new = |it: &&Endpoint| service.tasks[&it.task].revision == service.rollout.target;
        let mut new = self.offered(service, true);
        let is_served = self.of(service).iter().any(is_new);
        new.retain(|it| is_new(it) && !is_served);
        new
    }

    /// Never one on a silent node, which may have fallen behind since its offer.
    pub fn replicas(&self, service: &Service) -> Vec<&'a Endpoint> {
        let mut offered = self.offered(service, true);
        offered.retain(|it| !takes_clients(service, &service.tasks[&it.task]));
        offered
    }

    fn among(&self, service: &Service, is_wanted: impl Fn(&Task) -> bool) -> Vec<&'a Endpoint> {
        let offered = |is_heard| {
            let mut offered = self.offered(service, is_heard);
            offered.retain(|it| is_wanted(&service.tasks[&it.task]));
            offered
        };
        let mut targets = offered(true);
        // A silent node may only have lost its daemon, so its tasks are better than none.
        if targets.is_empty() {
            targets = offered(false);
        }
        // Done here, so that it also applies between containers, whose traffic passes no gateway.
        view::rollouts::withdraw_tasks(self.catalog, service, &mut targets, |it| {
            service.tasks[&it.task].revision
        });
        targets
    }

    /// The addresses of the service's tasks on silent nodes.
    pub fn doubtful(&self, service: &Service) -> BTreeSet<IpAddr> {
        self.offered(service, false).into_iter().map(|it| it.address).collect()
    }

    fn offered(&self, service: &Service, is_heard: bool) -> Vec<&'a Endpoint> {
        let Standpoint { me, heard, .. } = self.standpoint;
        let is_wanted = |(node, endpoint): &(NodeId, &Endpoint)| {
            (node == me || heard.contains(node)) == is_heard
                && self.may_reach(*node)
                && service.tasks.get(&endpoint.task).is_some_and(|task| {
                    // A silent node cannot report that it has withdrawn a task.
                    task.role != Role::Superseded && (is_heard || task.intent != Intent::Stop)
                })
        };
        self.offers.of(service.id).filter(is_wanted).map(|(_, endpoint)| endpoint).collect()
    }

    fn may_reach(&self, node: NodeId) -> bool {
        let (Standpoint { me, is_cut_off, .. }, nodes) = (self.standpoint, &self.catalog.nodes);
        let Some(other) = nodes.get(&node).filter(|_| !is_cut_off || node == *me) else {
            return false;
        };
        !self.catalog.encrypts_traffic()
            || nodes.get(me).is_some_and(|it| have_private_path(&it.profile, &other.profile))
    }
}

fn takes_clients(service: &Service, task: &Task) -> bool {
    let serving = service.replication.as_ref().and_then(|it| it.serving());
    service.template(task.revision).recipe.is_none()
        || serving == Some(task.slot)
            && task.role == Role::Primary
            && task.node == service.homes.get(&task.slot).copied()
}

/// Whether a task is on its way, if none is healthy.
pub(super) fn expects_tasks(service: &Service) -> bool {
    service.tasks.values().any(|task| task.intent != Intent::Stop && task.end.is_none())
        || *service.sleep != Sleep::Awake && service.removal.is_none()
}
