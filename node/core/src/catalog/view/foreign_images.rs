//! Which images belong to another project. All projects share the nodes' container engines, which
//! give an image to whoever names it.
//!
//! An image belongs to a project that sent it, that pulled it from a registry, or that it is named
//! after (`PROJECT-…`, as a build is). Any other image that an admin put on a node is open to every
//! project.

use std::collections::BTreeSet;

use super::{images::kept_images, ownership::known_projects};
use crate::{
    catalog::{Catalog, state},
    ids::{Digest, RevisionNo, ServiceId},
    model::{Credential, Image, ImagePin, LOADED_REPOSITORY, Service},
};

/// A container engine accepts each name with or without these.
const IMPLIED_PREFIXES: &[&str] =
    &["docker.io/", "index.docker.io/", "registry-1.docker.io/", "localhost/", "library/"];

/// Whether `credential` must get `image` from its registry, with its own login or none, and not
/// from a node. `image` is pinned as the nodes answered, and is not one that the caller has
/// sent.
pub fn is_foreign_image(
    catalog: &Catalog,
    credential: &Credential,
    project: &str,
    image: &Image,
) -> bool {
    if credential.projects.is_empty() {
        return false;
    }
    let (own, others): (Vec<_>, Vec<_>) =
        kept_images(catalog).partition(|(it, _)| credential.covers(&it.name.project));
    if own.iter().any(|(_, it)| continues(image, it)) {
        return false;
    }
    let repository = canonical_repository(image);
    let is_claimed = |(service, other): &(&Service, &Image)| {
        let is_same = canonical_repository(other) == repository;
        match &other.pin {
            // So that no project can take another's names by sending an image under them.
            ImagePin::Stored(_)
                if is_named_for(project, &repository)
                    && !is_named_for(&service.name.project, &repository) =>
            {
                false
            }
            ImagePin::Stored(_) => is_same || ids_of(image).any(|id| has_id(other, id)),
            ImagePin::Local(_) => false,
            // It may be private, as a node's own login may have pulled it.
            _ if is_pulled(other) && !matches!(image.pin, ImagePin::Local(_)) => is_same,
            _ => is_same && service.logins.contains_key(other.registry()),
        }
    };
    let projects = known_projects(catalog).chain([project]);
    let namesake = projects.filter(|it| is_named_for(it, &repository)).max_by_key(|it| it.len());
    !is_plain_name(image)
        || namesake.is_some_and(|it| !credential.covers(it))
        || others.iter().any(is_claimed)
}

/// For a task that looks its image up by name as it starts, because no node had it at the
/// deploy: whether the `id` that it found is of an image that another project has sent since.
pub fn is_foreign_build(
    catalog: &Catalog,
    service: ServiceId,
    revision: RevisionNo,
    id: &str,
) -> bool {
    let revision = catalog.services.get(&service).and_then(|it| it.revisions.get(&revision));
    let Some(credential) = revision.and_then(|it| state::author_of(catalog, it)) else {
        return false;
    };
    kept_images(catalog)
        .any(|(it, image)| has_id(image, id) && !credential.covers(&it.name.project))
}

/// The manifests of the images that the mesh keeps for the projects of `credential`.
pub fn manifests_of(catalog: &Catalog, credential: &Credential) -> BTreeSet<Digest> {
    let own = kept_images(catalog).filter(|(it, _)| credential.covers(&it.name.project));
    own.flat_map(|(_, it)| it.manifests()).collect()
}

/// Whether a project that already has `kept` gains no access by `image`. An image that it sent does
/// not count, as the sender chooses its name and its id.
fn continues(image: &Image, kept: &Image) -> bool {
    match (&image.pin, &kept.pin) {
        (_, ImagePin::Stored(_)) => false,
        // An admin has let it have what the nodes know by that name.
        (ImagePin::Local(_), ImagePin::Local(_)) if is_plain_name(image) => {
            image.reference() == kept.reference()
        }
        _ if is_pulled(image) => is_pulled(kept) && image.reference() == kept.reference(),
        _ => (&image.name, &image.pin) == (&kept.name, &kept.pin),
    }
}

fn is_pulled(image: &Image) -> bool {
    match image.pin {
        ImagePin::Digest(_) => true,
        ImagePin::Unknown => image.name.contains('@'),
        ImagePin::Local(_) | ImagePin::Stored(_) => false,
    }
}

/// Whether the name is not an id or an id's prefix, nor a loaded image's name, nor anything that
/// could turn into another name in the URL of a request to the container engine.
fn is_plain_name(image: &Image) -> bool {
    let (repository, reference) = (canonical_repository(image), image.reference());
    repository != "sha256"
        && repository != LOADED_REPOSITORY
        && reference.chars().all(|it| it.is_ascii_alphanumeric() || "._-:/@[]".contains(it))
        && reference.split('/').all(|part| !["", ".", ".."].contains(&part))
}

fn canonical_repository(image: &Image) -> String {
    let repository = image.repository().to_ascii_lowercase();
    let strip = |name: String, prefix: &&str| name.strip_prefix(prefix).unwrap_or(&name).to_owned();
    IMPLIED_PREFIXES.iter().fold(repository, strip)
}

fn is_named_for(project: &str, repository: &str) -> bool {
    let rest = repository.strip_prefix(&project.to_ascii_lowercase());
    rest.is_some_and(|it| it.starts_with(['-', '_', '/']))
}

fn ids_of(image: &Image) -> impl Iterator<Item = &str> {
    let pinned = match &image.pin {
        ImagePin::Local(ids) => ids.iter().map(String::as_str).collect(),
        ImagePin::Digest(digest) => vec![digest.as_str()],
        ImagePin::Unknown | ImagePin::Stored(_) => Vec::new(),
    };
    pinned.into_iter().chain(image.name.split_once('@').map(|(_, digest)| digest))
}

/// Docker's own store knows a sent image by the id that it came with, and containerd's by its
/// manifest.
fn has_id(image: &Image, id: &str) -> bool {
    let ImagePin::Stored(images) = &image.pin else { return false };
    images.values().any(|it| it.id == id || it.manifest.to_string() == id)
}
