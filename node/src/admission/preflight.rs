//! Before a deploy: pinning its images, and asking the nodes about its images, volumes and ports.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, OnceLock},
};

use futures::future::join_all;
use mesh_api::{Failure, FailureKind};
use mesh_core::{
    catalog::Catalog,
    codec::FIRST_FORMAT,
    ids::NodeId,
    model::{
        Image, ImageKey, ImagePin, MAX_REPLICAS, MountSource, Node, Port, PortMode, PullPolicy,
        Scale, ServiceSpec, image_architecture,
    },
    text,
};
use mesh_wire::peer::{Inventory, TakeInventory};

use super::{
    Admission,
    inquiry::{resolve, take_inventory},
};

/// What the nodes answered.
struct Preflight<'a> {
    catalog: &'a Catalog,
    inventories: BTreeMap<NodeId, Inventory>,
    warnings: BTreeSet<String>,
    /// By name, the images that one engine alone has.
    scarce: BTreeMap<String, ImageKey>,
}

impl Admission {
    /// Fills in what it finds, and returns warnings.
    pub(super) async fn preflight(
        &self,
        specs: &mut [ServiceSpec],
        is_dry_run: bool,
        creates_volumes: bool,
    ) -> Result<Vec<String>, Failure> {
        let (catalog, alive) = (self.replica.catalog(), self.alive.borrow().clone());
        self.drop_claimed_ids(specs);
        let published = OnceLock::new();
        let reachable = catalog
            .nodes
            .values()
            .filter(|node| node.id == self.net.me || alive.contains(&node.id));
        let asking = reachable.map(|node| {
            take_inventory(&self.net, node.id, question(&catalog, &published, specs, node))
        });
        let inventories =
            join_all(asking.collect::<Vec<_>>()).await.into_iter().flatten().collect();
        let warnings = network_warnings(&catalog, specs, &inventories);
        let mut preflight =
            Preflight { catalog: &catalog, inventories, warnings, scarce: BTreeMap::new() };

        // Any engine that has just answered can ask; this node's own for choice.
        let engines =
            preflight.inventories.keys().copied().filter(|id| catalog.nodes[id].has_engine);
        let asker = engines.max_by_key(|id| *id == self.net.me);
        let mut wanted = BTreeMap::new();
        for spec in &*specs {
            if let Some(image) = unpinned(spec).filter(|image| preflight.asks_registry(image)) {
                wanted.insert(
                    image.name.clone(),
                    (image.clone(), spec.logins.get(image.registry()).cloned()),
                );
            }
        }
        let resolving = wanted.into_iter().map(async |(name, (image, login))| {
            (name, resolve(&self.net, asker, image, login).await)
        });
        let digests: BTreeMap<_, _> = join_all(resolving).await.into_iter().collect();
        for spec in &mut *specs {
            preflight.find_volumes(spec, creates_volumes)?;
            let mut found = std::mem::take(&mut spec.found.volumes);
            self.refuse_ambiguous_volumes(&catalog, spec, &mut found).await?;
            spec.found.volumes = found;
            preflight.check_registry(spec, &digests)?;
            let mut with_image = preflight.pin_image(spec, &digests);
            let from_registry = self.check_image(&catalog, spec, asker, is_dry_run).await?;
            if let Some((digest, container)) = from_registry.zip(spec.template.container_mut()) {
                preflight.scarce.remove(&container.image.name);
                (container.image.pin, with_image) = (ImagePin::Digest(digest), None);
            }
            preflight.find_equipped(spec, with_image);
            let answered = Vec::from_iter(preflight.inventories.keys().copied());
            self.prefer_nodes_with_data(&catalog, spec, &answered).await;
        }
        preflight
            .warnings
            .extend(self.replicate_images(specs, &preflight.scarce, is_dry_run).await?);
        Ok(preflight.warnings.into_iter().collect())
    }
}

impl Preflight<'_> {
    /// The id that `image` has on each node that has it.
    fn holders(&self, image: &Image) -> BTreeMap<NodeId, String> {
        let reference = image.reference();
        self.inventories
            .iter()
            .filter_map(|(node, it)| Some((*node, it.images.get(&reference)?.clone())))
            .collect()
    }

    fn asks_registry(&self, image: &Image) -> bool {
        match image.pull {
            PullPolicy::Always => true,
            PullPolicy::Missing => self.holders(image).is_empty(),
            PullPolicy::Never => false,
        }
    }

    fn silent_nodes(&self) -> impl Iterator<Item = &Arc<Node>> {
        self.catalog.nodes.values().filter(|node| !self.inventories.contains_key(&node.id))
    }

    /// Unless it `creates_volumes`, a volume that may be on a silent node is not made anew elsewhere.
    fn find_volumes(
        &mut self,
        spec: &mut ServiceSpec,
        creates_volumes: bool,
    ) -> Result<(), Failure> {
        for (node, inventory) in &self.inventories {
            let held = volume_names(self.catalog, spec, &self.catalog.nodes[node]).into_iter();
            spec.found.volumes.extend(
                held.filter(|name| inventory.volumes.contains(name)).map(|name| (name, *node)),
            );
        }
        let is_unknown = |name: &String| {
            !self.catalog.volumes.0.contains_key(name)
                && spec.found.volumes.iter().all(|(it, _)| it != name)
        };
        // A node whose engine is down answers, and cannot tell.
        let lacks_engine = |node: &&Arc<Node>| {
            spec.template.container().is_some() && node.profile.has_engine && !node.has_engine
        };
        let is_possible = |node: &&Arc<Node>| {
            spec.template.placement.constraints.iter().all(|it| it.admits(node))
        };
        let unsure = self.silent_nodes().chain(self.catalog.nodes.values().filter(lacks_engine));
        let mut warnings = Vec::new();
        for node in unsure.filter(is_possible) {
            let names = Vec::from_iter(
                volume_names(self.catalog, spec, node).into_iter().filter(is_unknown),
            );
            // One that each node or slot has its own of holds up no other.
            let is_single = |name: &String| {
                let scale = spec.scale.unwrap_or(Scale::Replicas(1));
                spec.template.local_volumes().any(|it| {
                    it.name == *name && it.copies_wanted(scale, &spec.template.placement) == 1
                })
            };
            let doubt = format!(
                "node {} did not say whether it has volume {}",
                node.name(),
                text::list(&names)
            );
            if names.iter().any(is_single) && !creates_volumes {
                return Err(FailureKind::Refused.because(format!(
                    "{doubt}, so {} could start empty while its data is there. Try again once that node \
                     and its container engine run, or if the volume is new, deploy with --create-volumes",
                    spec.name
                )));
            }
            warnings.extend(
                (!names.is_empty()).then(|| format!("{doubt}, which will start empty elsewhere")),
            );
        }
        self.warnings.extend(warnings);
        Ok(())
    }

    /// Without the registry's word, a tag that has moved would pass for unchanged.
    fn check_registry(
        &mut self,
        spec: &ServiceSpec,
        digests: &BTreeMap<String, Result<String, String>>,
    ) -> Result<(), Failure> {
        let Some(image) = unpinned(spec).filter(|it| it.pull == PullPolicy::Always) else {
            return Ok(());
        };
        let Some(Err(why)) = digests.get(&image.name) else { return Ok(()) };
        let running = self.catalog.service_named(&spec.name).and_then(|it| it.target().container());
        let came_from_it = running.is_some_and(|it| {
            it.image.name == image.name && matches!(it.image.pin, ImagePin::Digest(_))
        });
        let doubt =
            format!("cannot tell whether {} has moved, as its registry says: {why}", image.name);
        if came_from_it {
            return Err(FailureKind::Refused.because(format!(
                "{doubt}. Nothing was changed. Run `docker login`, or try later; or keep the image \
                 that runs, with `pull_policy: missing`"
            )));
        }
        // A bare name is mostly that of an image that was built on the nodes.
        if image.registry() != "docker.io" && !self.holders(image).is_empty() {
            self.warnings.insert(doubt);
        }
        Ok(())
    }

    /// Returns the nodes that have the image or can fetch it, if no registry has it.
    fn pin_image(
        &mut self,
        spec: &mut ServiceSpec,
        digests: &BTreeMap<String, Result<String, String>>,
    ) -> Option<BTreeSet<NodeId>> {
        let image = unpinned(spec)?;
        let (answer, holders) =
            (digests.get(&image.name).filter(|_| self.asks_registry(image)), self.holders(image));
        let (pin, nodes) = match answer {
            Some(Ok(digest)) => (ImagePin::Digest(digest.clone()), None),
            _ if !holders.is_empty() => {
                (self.local_pin(spec, image, &holders), Some(self.able_to_fetch(image, &holders)))
            }
            answer => {
                let why = answer?.as_ref().err()?;
                self.warnings.insert(format!(
                    "{} is on no node, and its registry gave no digest: {why}",
                    image.name
                ));
                return None;
            }
        };
        spec.template.container_mut()?.image.pin = pin;
        nodes
    }

    /// The nodes of release 1 neither give nor fetch.
    fn able_to_fetch(
        &mut self,
        image: &Image,
        holders: &BTreeMap<NodeId, String>,
    ) -> BTreeSet<NodeId> {
        let architecture = |id: &NodeId| {
            let profile = &self.catalog.nodes[id].profile;
            (profile.format() > FIRST_FORMAT)
                .then(|| image.architecture().unwrap_or(image_architecture(&profile.arch)))
        };
        if let [(node, id)] = Vec::from_iter(holders)[..]
            && let Some(architecture) = architecture(node)
        {
            let key = ImageKey::Engine { reference: id.clone(), architecture: architecture.into() };
            self.scarce.insert(image.name.clone(), key);
        }
        let given: BTreeSet<_> = holders.keys().filter_map(architecture).collect();
        let can_fetch = |id: &NodeId| architecture(id).is_some_and(|it| given.contains(it));
        self.inventories.keys().filter(|it| can_fetch(it)).chain(holders.keys()).copied().collect()
    }

    fn local_pin(
        &mut self,
        spec: &ServiceSpec,
        image: &Image,
        holders: &BTreeMap<NodeId, String>,
    ) -> ImagePin {
        let ids: BTreeSet<_> = holders.values().cloned().collect();
        if ids.len() > 1 {
            self.warnings
                .insert(format!("{} differs between the nodes, and each runs its own", image.name));
        }
        let running = self.catalog.service_named(&spec.name).and_then(|it| it.target().container());
        match running.map(|it| &it.image).filter(|old| old.name == image.name).map(|old| &old.pin) {
            // A node that does not answer today is no reason for an update.
            Some(ImagePin::Local(old))
                if ids.is_subset(old) && self.silent_nodes().next().is_some() =>
            {
                ImagePin::Local(old.clone())
            }
            _ => ImagePin::Local(ids),
        }
    }

    fn find_equipped(&self, spec: &mut ServiceSpec, with_image: Option<BTreeSet<NodeId>>) {
        let lacks = |inventory: &Inventory| {
            bind_sources(spec).any(|path| inventory.missing_paths.contains(path))
        };
        let lacking: BTreeSet<_> =
            self.inventories.iter().filter(|(_, it)| lacks(it)).map(|(node, _)| *node).collect();
        let has_image = |node: &NodeId| with_image.as_ref().is_none_or(|it| it.contains(node));
        let equipped: BTreeSet<_> = self
            .inventories
            .keys()
            .copied()
            .filter(|it| has_image(it) && !lacking.contains(it))
            .collect();
        // Where all have everything, so may a node that joins later.
        spec.found.equipped =
            if equipped.len() == self.inventories.len() { BTreeSet::new() } else { equipped };
        spec.found.lacking = lacking;
    }
}

fn network_warnings(
    catalog: &Catalog,
    specs: &[ServiceSpec],
    inventories: &BTreeMap<NodeId, Inventory>,
) -> BTreeSet<String> {
    let mut unusable = BTreeMap::<_, Vec<_>>::new();
    for (node, inventory) in inventories {
        inventory
            .unusable_ports
            .iter()
            .for_each(|it| unusable.entry(it).or_default().push(catalog.node_name(*node)));
    }
    let unusable = unusable.into_iter().map(|((port, why), nodes)| {
        format!("{port} cannot be opened for now on {}: {why}", text::list(nodes))
    });
    let is_apart = |node: &&Arc<Node>| {
        node.profile.underlay.is_none() && !node.profile.address.ip().is_loopback()
    };
    let apart = text::list(catalog.nodes.values().filter(is_apart).map(|node| node.name()));
    let matters = !apart.is_empty()
        && catalog.nodes.len() > 1
        && specs.iter().any(|it| it.template.is_networked());
    let apart = matters.then(|| format!("meshnode is not root on {apart}, so containers there are cut off from those on other hosts"));
    unusable.chain(apart).collect()
}

fn unpinned(spec: &ServiceSpec) -> Option<&Image> {
    let image = &spec.template.container()?.image;
    (image.pin == ImagePin::Unknown && !image.name.contains('@')).then_some(image)
}

fn bind_sources(spec: &ServiceSpec) -> impl Iterator<Item = &String> {
    spec.template.mounts.iter().filter_map(|mount| match &mount.source {
        MountSource::Bind { path, .. } => Some(path),
        _ => None,
    })
}

/// The volumes that `spec` would use on `node`.
fn volume_names(catalog: &Catalog, spec: &ServiceSpec, node: &Node) -> BTreeSet<String> {
    let slots = match spec.scale.or_else(|| Some(catalog.service_named(&spec.name)?.scale)) {
        Some(Scale::Replicas(count)) => count.clamp(1, MAX_REPLICAS),
        Some(Scale::Global) => catalog.nodes.len() as u32,
        None => 1,
    };
    let volumes = spec.template.local_volumes();
    volumes
        .flat_map(|it| {
            (1..=if it.is_fixed() { 1 } else { slots }).map(|slot| it.name_at(slot, node))
        })
        .collect()
}

fn question(
    catalog: &Catalog,
    published: &OnceLock<BTreeSet<u16>>,
    specs: &[ServiceSpec],
    node: &Node,
) -> TakeInventory {
    let names = |in_engine: bool| {
        let specs = specs.iter().filter(|spec| spec.template.container().is_some() == in_engine);
        specs.flat_map(|spec| volume_names(catalog, spec, node)).collect()
    };
    let balanced =
        specs.iter().flat_map(|spec| spec.template.networking.ports_of(PortMode::Ingress));
    let is_new = |port: &&Port| {
        port.published
            .is_some_and(|it| !published.get_or_init(|| catalog.published_ports()).contains(&it))
    };
    TakeInventory {
        images: specs.iter().filter_map(unpinned).map(Image::reference).collect(),
        volumes: names(true),
        directories: names(false),
        paths: specs.iter().flat_map(bind_sources).cloned().collect(),
        ports: balanced.filter(is_new).copied().chain(new_ingress_ports(catalog, specs)).collect(),
    }
}

/// Those that the gateways do not have open yet.
fn new_ingress_ports(catalog: &Catalog, specs: &[ServiceSpec]) -> Vec<Port> {
    let settings = &catalog.settings.ingress;
    let mut in_use = catalog.services.values().flat_map(|it| it.templates_in_use());
    let mut rules = specs.iter().flat_map(|it| it.template.networking.ingress.iter()).peekable();
    if settings.traefik_labels
        || rules.peek().is_none()
        || in_use.any(|it| !it.networking.ingress.is_empty())
    {
        return Vec::new();
    }
    settings.ports_for(rules.map(|it| &it.tls))
}
