//! Asks every live node about the images, volumes, host paths and ports of a deploy.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use mesh_core::{
    catalog::{Catalog, state},
    ids::NodeId,
    model::{
        Image, ImagePin, MAX_REPLICAS, MountSource, Node, Port, PortMode, Presence, Scale,
        ServiceSpec,
    },
    text,
};
use mesh_wire::peer::{Inventory, TakeInventory};

use crate::{admission::facts, net::Net};

pub struct Survey<'a> {
    pub catalog: &'a Catalog,
    /// Of the nodes that answered.
    pub inventories: BTreeMap<NodeId, Inventory>,
    /// One of those whose container engine can ask a registry, preferably this node.
    pub asker: Option<NodeId>,
}

impl<'a> Survey<'a> {
    pub async fn take(
        net: &Arc<Net>,
        live: &BTreeSet<NodeId>,
        catalog: &'a Catalog,
        specs: &[ServiceSpec],
    ) -> Self {
        let ports = new_ports(catalog, specs);
        // Gossip may not have heard yet of a node that has just joined.
        let is_up = |it: &&Arc<Node>| live.contains(&it.id) || it.presence == Presence::Alive;
        let nodes = catalog.nodes.values().filter(is_up);
        let calls = nodes.map(|it| (it.id, question(catalog, specs, &ports, it))).collect();
        let inventories = BTreeMap::from_iter(facts::inventories(net, calls).await);
        let engines = inventories.keys().copied().filter(|id| catalog.nodes[id].has_engine);
        Self { catalog, asker: engines.max_by_key(|id| *id == net.me), inventories }
    }

    pub fn silent_nodes(&self) -> impl Iterator<Item = &Arc<Node>> {
        self.catalog.nodes.values().filter(|node| !self.inventories.contains_key(&node.id))
    }

    /// The id of `image` on each node that has it.
    pub fn holders_of(&self, image: &Image) -> BTreeMap<NodeId, String> {
        let (reference, inventories) = (image.reference(), self.inventories.iter());
        inventories.filter_map(|(id, it)| Some((*id, it.images.get(&reference)?.clone()))).collect()
    }

    /// Each volume of `spec` that was found, with the node that has it.
    pub fn volumes_of(&self, spec: &ServiceSpec) -> impl Iterator<Item = (String, NodeId)> {
        self.inventories.iter().flat_map(|(node, inventory)| {
            let names = volume_names(self.catalog, spec, &self.catalog.nodes[node]).into_iter();
            names.filter(|name| inventory.volumes.contains(name)).map(|name| (name, *node))
        })
    }

    /// Records which nodes have the service's host paths and image. `with_image` is None if every
    /// node can pull the image.
    pub fn find_equipped(&self, spec: &mut ServiceSpec, with_image: Option<BTreeSet<NodeId>>) {
        let (mut equipped, mut lacking) = (BTreeSet::new(), BTreeSet::new());
        for (node, inventory) in &self.inventories {
            if bind_sources(spec).any(|path| inventory.missing_paths.contains(path)) {
                lacking.insert(*node);
            } else if with_image.as_ref().is_none_or(|it| it.contains(node)) {
                equipped.insert(*node);
            }
        }
        // If every node has everything, so may one that joins later.
        if equipped.len() == self.inventories.len() {
            equipped.clear();
        }
        (spec.found.equipped, spec.found.lacking) = (equipped, lacking);
    }

    pub fn network_warnings(&self, specs: &[ServiceSpec]) -> Vec<String> {
        let mut unusable = BTreeMap::<_, Vec<_>>::new();
        for (node, inventory) in &self.inventories {
            for port in &inventory.unusable_ports {
                unusable.entry(port).or_default().push(self.catalog.node_name(*node));
            }
        }
        let mut warnings = Vec::from_iter(unusable.into_iter().map(|((port, why), nodes)| {
            format!("{port} cannot be opened for now on {}: {why}", text::list(nodes))
        }));
        let nodes = &self.catalog.nodes;
        let is_isolated = |node: &&Arc<Node>| {
            node.profile.underlay.is_none() && !node.profile.address.ip().is_loopback()
        };
        let isolated = text::list(nodes.values().filter(is_isolated).map(|node| node.name()));
        let is_networked = specs.iter().any(|it| it.template.is_networked());
        if !isolated.is_empty() && nodes.len() > 1 && is_networked {
            warnings.push(format!(
                "meshnode is not root on {isolated}, so containers there are cut off from those \
                 on other hosts"
            ));
        }
        warnings
    }
}

/// The service's image, if it is a tag that has not been resolved yet.
pub fn unpinned(spec: &ServiceSpec) -> Option<&Image> {
    let image = &spec.template.container()?.image;
    (image.pin == ImagePin::Unknown && !image.name.contains('@')).then_some(image)
}

/// The volumes that `spec` would use on `node`.
pub fn volume_names(catalog: &Catalog, spec: &ServiceSpec, node: &Node) -> BTreeSet<String> {
    let slots = match spec.scale.or_else(|| Some(catalog.service_named(&spec.name)?.scale)) {
        Some(Scale::Replicas(count)) => count.clamp(1, MAX_REPLICAS),
        Some(Scale::Global) => catalog.nodes.len() as u32,
        None => 1,
    };
    let names = spec.template.local_volumes().flat_map(|it| {
        let slots = if it.is_fixed() { 1 } else { slots };
        (1..=slots).map(|slot| it.name_at(slot, node))
    });
    names.collect()
}

fn bind_sources(spec: &ServiceSpec) -> impl Iterator<Item = &String> {
    spec.template.mounts.iter().filter_map(|mount| match &mount.source {
        MountSource::Bind { path, .. } => Some(path),
        _ => None,
    })
}

fn question(
    catalog: &Catalog,
    specs: &[ServiceSpec],
    ports: &BTreeSet<Port>,
    node: &Node,
) -> TakeInventory {
    let names = |in_engine: bool| {
        let specs = specs.iter().filter(|spec| spec.template.container().is_some() == in_engine);
        specs.flat_map(|spec| volume_names(catalog, spec, node)).collect()
    };
    TakeInventory {
        images: specs.iter().filter_map(unpinned).map(Image::reference).collect(),
        volumes: names(true),
        directories: names(false),
        paths: specs.iter().flat_map(bind_sources).cloned().collect(),
        ports: ports.clone(),
    }
}

/// The ports that the deploy needs on every gateway, and that are not open yet.
fn new_ports(catalog: &Catalog, specs: &[ServiceSpec]) -> BTreeSet<Port> {
    let networking = || specs.iter().map(|it| &it.template.networking);
    let balanced = networking().flat_map(|it| it.ports_of(PortMode::Ingress));
    let mut ports = BTreeSet::from_iter(balanced.copied());
    if !ports.is_empty() {
        let published = state::published_ports(catalog);
        ports.retain(|port| port.published.is_some_and(|it| !published.contains(&it)));
    }
    let settings = &catalog.settings.ingress;
    let mut rules = networking().flat_map(|it| it.ingress.iter()).peekable();
    let mut in_use = catalog.services.values().flat_map(|it| it.templates_in_use());
    if rules.peek().is_some()
        && !settings.traefik_labels
        && in_use.all(|it| it.networking.ingress.is_empty())
    {
        ports.extend(settings.ports_for(rules.map(|it| &it.tls)));
    }
    ports
}
