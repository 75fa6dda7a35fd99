//! A node's routes, updated incrementally. Most changes affect one service's tasks, and cost time
//! in proportion to that service. Any other change recomputes all routes.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{
    backends::{Backends, Finder},
    certificates,
    ingress::{self, Ingress, Pools},
    listeners::{self, Listener},
    names::{NameChange, Names},
    offers::{KnownOffers, Offer},
    overlay::{Overlay, OverlayParts},
    targets::{Standpoint, Targets},
};
use crate::{
    catalog::{Catalog, KeyPair, view},
    ids::{NodeId, ServiceId},
    model::Service,
};

#[derive(Debug, Default, PartialEq)]
pub struct Routes {
    pub listeners: BTreeMap<Listener, Backends>,
    /// The addresses of the tasks whose nodes are silent.
    pub doubtful: BTreeSet<IpAddr>,
    /// `None` unless this node belongs on the container network.
    pub overlay: Option<Overlay>,
    pub names: Names,
    pub ingress: Ingress,
    /// By host.
    pub certificates: BTreeMap<String, Arc<KeyPair>>,
}

impl Routes {
    /// `heard` are the nodes that gossip does not suspect.
    pub fn new(
        catalog: &Catalog,
        me: NodeId,
        offers: &BTreeMap<NodeId, Offer>,
        heard: &BTreeSet<NodeId>,
    ) -> Self {
        let standpoint = &Standpoint { me, heard: heard.clone(), is_cut_off: false };
        let offers = &offers.clone().into_iter().collect();
        RouteTracker::new(&Targets { catalog, offers, standpoint }).routes
    }
}

/// The new routes of each service whose tasks have changed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RouteChanges {
    pub listeners: BTreeMap<Listener, Backends>,
    /// Keyed by index into [`Ingress::pools`].
    pub pools: BTreeMap<usize, Backends>,
    pub names: Vec<NameChange>,
}

#[derive(Default)]
pub struct RouteTracker {
    routes: Routes,
    /// The inputs that the routes were computed from.
    catalog: Catalog,
    standpoint: Standpoint,
    services: BTreeMap<ServiceId, ServiceRoutes>,
    pools: Pools,
    overlay: OverlayParts,
}

#[derive(Default)]
struct ServiceRoutes {
    listeners: Vec<Listener>,
    pools: Vec<usize>,
    doubtful: BTreeSet<IpAddr>,
}

impl RouteTracker {
    fn new(targets: &Targets) -> Self {
        let (catalog, me, finder) = (targets.catalog, targets.standpoint.me, Finder::new(targets));
        let (listeners, rules) =
            (listeners::plan(catalog, me, &finder), view::ingress::ingress_rules(catalog));
        let (ingress, pools) = ingress::plan(catalog, me, &rules, &finder);
        let (mut parts, mut names) = (OverlayParts::default(), Names::default());
        let overlay = parts.plan(targets, &mut names);

        let mut services = BTreeMap::<_, ServiceRoutes>::new();
        for service in catalog.services.values() {
            services.entry(service.id).or_default().doubtful = targets.doubtful(service);
        }
        for (listener, backends) in &listeners {
            services.entry(backends.service).or_default().listeners.push(*listener);
        }
        for (place, backends) in ingress.pools.iter().enumerate() {
            services.entry(backends.service).or_default().pools.push(place);
        }
        let doubtful = services.values().flat_map(|it| &it.doubtful).copied().collect();
        let certificates = certificates::key_pairs(catalog, &rules);
        Self {
            routes: Routes { listeners, doubtful, overlay, names, ingress, certificates },
            catalog: catalog.clone(),
            standpoint: targets.standpoint.clone(),
            services,
            pools,
            overlay: parts,
        }
    }

    pub fn routes(&self) -> &Routes {
        &self.routes
    }

    /// Returns the changes, or `None` if the routes were recomputed from scratch.
    pub fn follow(
        &mut self,
        catalog: &Catalog,
        offers: &mut KnownOffers,
        standpoint: &Standpoint,
    ) -> Option<RouteChanges> {
        let changed = offers.take_changed();
        let targets = &Targets { catalog, offers, standpoint };
        let changes = self.follow_tasks(targets, changed);
        match changes {
            Some(_) => debug_assert_eq!(self.routes, Self::new(targets).routes),
            None => *self = Self::new(targets),
        }
        changes
    }

    /// Returns `None`, leaving partial state, if more than tasks has changed.
    fn follow_tasks(
        &mut self,
        targets: &Targets,
        mut changed: BTreeSet<ServiceId>,
    ) -> Option<RouteChanges> {
        let (catalog, me) = (targets.catalog, self.standpoint.me);
        let before = std::mem::replace(&mut self.catalog, catalog.clone());
        if self.standpoint != *targets.standpoint || !is_same_but_for_services(&before, catalog) {
            return None;
        }
        for (old, new) in catalog.services_changed_since(&before) {
            let (old, new) = old.zip(new).filter(|(old, new)| is_same_but_for_tasks(old, new))?;
            let has_relays = |service| listeners::has_relays(catalog, me, service);
            changed.insert((has_relays(old) == has_relays(new)).then_some(new.id)?);
        }
        let mut changes = RouteChanges::default();
        for service in changed.iter().filter_map(|id| catalog.services.get(id)) {
            self.follow_service(targets, service, &mut changes)?;
        }
        Some(changes)
    }

    fn follow_service(
        &mut self,
        targets: &Targets,
        service: &Service,
        changes: &mut RouteChanges,
    ) -> Option<()> {
        let (own, finder, routes) =
            (self.services.get(&service.id)?, Finder::new(targets), &mut self.routes);
        if own.doubtful != targets.doubtful(service) || self.pools.has_rules_in_flux(service.id) {
            return None;
        }
        let node = targets.catalog.nodes.get(&self.standpoint.me)?;
        let behind = |it: &Listener| (*it, listeners::backends(*it, node, service, &finder));
        let listeners = Vec::from_iter(own.listeners.iter().map(behind));
        let pools = Vec::from_iter(
            own.pools.iter().map(|it| (*it, self.pools.backends(*it, service, &finder))),
        );
        if listeners.iter().any(|(listener, new)| routes.listeners[listener] != *new)
            || pools.iter().any(|(place, new)| routes.ingress.pools[*place] != *new)
        {
            routes.listeners.extend(listeners.clone());
            pools.iter().for_each(|(place, new)| routes.ingress.pools[*place] = new.clone());
            changes.listeners.extend(listeners);
            changes.pools.extend(pools);
        }
        if let Some(overlay) = &mut routes.overlay {
            let change = self.overlay.follow(targets, service, overlay)?;
            routes.names.apply(&change);
            changes.names.extend(Some(change).filter(|it| it.removed != it.added));
        }
        Some(())
    }
}

fn is_same_but_for_services(old: &Catalog, new: &Catalog) -> bool {
    old.nodes.ptr_eq(&new.nodes)
        && old.contents.ptr_eq(&new.contents)
        && Arc::ptr_eq(&old.policies, &new.policies)
        && old.settings == new.settings
        && old.certificates == new.certificates
        && old.domains.by_host.ptr_eq(&new.domains.by_host)
        && old.addresses.subnet == new.addresses.subnet
}

/// Whether the service has the same ports, rules and consumers.
fn is_same_but_for_tasks(old: &Service, new: &Service) -> bool {
    let current = |service: &Service| {
        let (current, target) = (service.current_revision(), service.rollout.target);
        (current, current == target || service.tasks.values().any(|it| it.revision == target))
    };
    old.revisions.ptr_eq(&new.revisions)
        && Arc::ptr_eq(&old.settings, &new.settings)
        && old.removal == new.removal
        && old.maintenance == new.maintenance
        && old.bindings.keys().eq(new.bindings.keys())
        && old.revisions_in_use().eq(new.revisions_in_use())
        && current(old) == current(new)
}
