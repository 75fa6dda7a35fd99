//! The images that the mesh itself has to keep, and the nodes that are to keep them.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    catalog::{Catalog, MovePlan, state},
    ids::{NodeId, RevisionNo, ServiceId, ServiceName, mix},
    model::{Constraint, Image, ImageKey, ImagePin, Node, Service, image_architecture},
};

/// How many nodes keep an image that no registry has.
pub const IMAGE_COPIES: usize = 2;

/// The image of each kept revision.
pub fn kept_images(catalog: &Catalog) -> impl Iterator<Item = (&Service, &Image)> {
    catalog.services.values().flat_map(|service| {
        let containers = service.revisions.values().filter_map(|it| it.template.container());
        containers.map(move |it| (&**service, &it.image))
    })
}

/// Every key that a kept revision may be run from.
pub fn image_keys(catalog: &Catalog) -> BTreeSet<ImageKey> {
    let architectures = architectures_for(catalog, &[]);
    kept_images(catalog).flat_map(|(_, image)| keys_of(image, &architectures)).flatten().collect()
}

/// The revisions that would start if `plan` moved, and those of the services' sidecars.
pub fn revisions_to_start(catalog: &Catalog, plan: &MovePlan) -> Vec<(ServiceId, RevisionNo)> {
    let follows = |service: &Service| {
        let main = state::main_service(catalog, service, service.target());
        main.is_some_and(|it| plan.slots.contains_key(&it.id))
    };
    let services =
        catalog.services.values().filter(|it| plan.slots.contains_key(&it.id) || follows(it));
    let revisions = services.flat_map(|service| {
        let of_slots = service.slots.values().copied().chain([service.current_revision()]);
        BTreeSet::from_iter(of_slots).into_iter().map(|it| (service.id, it))
    });
    revisions.collect()
}

/// The images that no registry has, each with a service that may run it.
pub fn images_without_registry(catalog: &Catalog) -> BTreeMap<ImageKey, &ServiceName> {
    let architectures = architectures_for(catalog, &[]);
    let own = kept_images(catalog).filter(|(_, image)| has_no_registry(image));
    let keys = |image| keys_of(image, &architectures).into_iter().flatten();
    own.flat_map(|(service, image)| keys(image).map(|key| (key, &service.name))).collect()
}

/// The images that no registry has, each with the keys of each architecture.
pub fn images_to_back_up(catalog: &Catalog) -> Vec<(&Service, &Image, BTreeSet<Vec<ImageKey>>)> {
    let architectures = architectures_for(catalog, &[]);
    let own = kept_images(catalog).filter(|(_, image)| has_no_registry(image));
    own.map(|(service, image)| (service, image, keys_of(image, &architectures))).collect()
}

/// The images that no registry has, and that `node` should keep a copy of.
pub fn images_kept_by(catalog: &Catalog, node: NodeId) -> BTreeSet<Vec<ImageKey>> {
    let (architectures, mut is_chosen) = (architectures_for(catalog, &[]), BTreeMap::new());
    let holds = |name| image_holders(catalog, name).iter().take(IMAGE_COPIES).any(|it| *it == node);
    let own = kept_images(catalog).filter(|(service, image)| {
        has_no_registry(image)
            && *is_chosen.entry(service.id).or_insert_with(|| holds(&service.name))
    });
    own.flat_map(|(_, image)| keys_of(image, &architectures)).collect()
}

/// The nodes that could keep a service's images, best first. The order depends only on the service,
/// so that its next image finds most of its layers there.
pub fn image_holders(catalog: &Catalog, service: &ServiceName) -> Vec<NodeId> {
    let seed = mix(&Vec::from_iter(service.to_string().bytes().map(u64::from)));
    let mut nodes: Vec<_> = catalog.nodes.values().filter(|it| !it.is_lost()).collect();
    nodes.sort_by_cached_key(|it| (it.draining, mix(&[seed, it.id.0])));
    nodes.into_iter().map(|it| it.id).collect()
}

/// The architectures of the nodes that may run a container with these constraints.
pub fn architectures_for<'a>(
    catalog: &'a Catalog,
    constraints: &[Constraint],
) -> BTreeSet<&'a str> {
    let may_run = |node: &Node| node.has_engine && constraints.iter().all(|it| it.admits(node));
    let nodes = catalog.nodes.values().filter(|it| may_run(it));
    nodes.map(|it| image_architecture(&it.profile.arch)).collect()
}

fn has_no_registry(image: &Image) -> bool {
    matches!(image.pin, ImagePin::Stored(_) | ImagePin::Local(_))
}

/// A list for each architecture, of which any one key will do.
fn keys_of(image: &Image, architectures: &BTreeSet<&str>) -> BTreeSet<Vec<ImageKey>> {
    match &image.pin {
        ImagePin::Stored(images) => images.keys().map(|it| image.keys(it)).collect(),
        _ => architectures.iter().map(|it| image.keys(it)).collect(),
    }
}
