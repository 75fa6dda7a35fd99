//! The images that the mesh itself has to keep, and the nodes that are to keep them.

use std::collections::{BTreeMap, BTreeSet};

use super::Catalog;
use crate::{
    codec::FIRST_FORMAT,
    ids::{NodeId, ServiceName, mix},
    model::{Constraint, Image, ImageKey, ImagePin, Node, Service, image_architecture},
};

/// Of an image that no registry has.
pub const IMAGE_COPIES: usize = 2;

impl Catalog {
    /// The image of each kept revision.
    pub fn images(&self) -> impl Iterator<Item = (&Service, &Image)> {
        self.services.values().flat_map(|service| {
            let containers = service.revisions.values().filter_map(|it| it.template.container());
            containers.map(move |it| (&**service, &it.image))
        })
    }

    /// Every key that a kept revision may be run from.
    pub fn image_keys(&self) -> BTreeSet<ImageKey> {
        let architectures = self.architectures_for(&[]);
        self.images().flat_map(|(_, image)| keys_of(image, &architectures)).flatten().collect()
    }

    /// Those that no registry has, each with a service that may run it.
    pub fn images_of_no_registry(&self) -> BTreeMap<ImageKey, &ServiceName> {
        let architectures = self.architectures_for(&[]);
        let own = self.images().filter(|(_, image)| is_of_no_registry(image));
        own.flat_map(|(service, image)| {
            keys_of(image, &architectures).into_iter().flatten().map(|key| (key, &service.name))
        })
        .collect()
    }

    /// Those that no registry has, and that `node` is to make up the copies of.
    pub fn images_kept_by(&self, node: NodeId) -> BTreeSet<Vec<ImageKey>> {
        let (architectures, mut is_chosen) = (self.architectures_for(&[]), BTreeMap::new());
        let own = self.images().filter(|(service, image)| {
            is_of_no_registry(image)
                && *is_chosen.entry(service.id).or_insert_with(|| {
                    self.image_holders(&service.name)
                        .into_iter()
                        .take(IMAGE_COPIES)
                        .any(|it| it == node)
                })
        });
        own.flat_map(|(_, image)| keys_of(image, &architectures)).collect()
    }

    /// The nodes that could keep a service's images, the first for choice. It goes by the service, so
    /// that the next image finds most of its layers there.
    pub fn image_holders(&self, service: &ServiceName) -> Vec<NodeId> {
        let seed = mix(&Vec::from_iter(service.to_string().bytes().map(u64::from)));
        let able =
            self.nodes.values().filter(|it| !it.is_lost() && it.profile.format() > FIRST_FORMAT);
        let mut nodes: Vec<_> = able.collect();
        nodes.sort_by_cached_key(|it| (it.draining, mix(&[seed, it.id.0])));
        nodes.into_iter().map(|it| it.id).collect()
    }

    /// Of the nodes that may run a container with these constraints.
    pub fn architectures_for(&self, constraints: &[Constraint]) -> BTreeSet<&str> {
        let may_run = |node: &Node| node.has_engine && constraints.iter().all(|it| it.admits(node));
        self.nodes
            .values()
            .filter(|it| may_run(it))
            .map(|it| image_architecture(&it.profile.arch))
            .collect()
    }
}

fn is_of_no_registry(image: &Image) -> bool {
    matches!(image.pin, ImagePin::Stored(_) | ImagePin::Local(_))
}

/// A list for each architecture, of which any one key will do.
fn keys_of(image: &Image, architectures: &BTreeSet<&str>) -> BTreeSet<Vec<ImageKey>> {
    match &image.pin {
        ImagePin::Stored(images) => images.keys().map(|it| image.keys(it)).collect(),
        _ => architectures.iter().map(|it| image.keys(it)).collect(),
    }
}
