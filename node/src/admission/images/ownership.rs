//! Stops a credential from running the images of projects that it does not cover.
//!
//! Knowing an image's name or digest proves nothing. The caller must have uploaded the image, or
//! its registry must accept the caller's login.

use std::collections::BTreeSet;

use mesh_api::Failure;
use mesh_core::{
    catalog::{
        Catalog,
        view::foreign_images::{is_foreign_image, manifests_of},
    },
    ids::{Digest, NodeId},
    model::{Image, ImagePin, PullPolicy, ServiceSpec},
};

use crate::{
    admission::{Admission, Caller, Holder, facts},
    images::{ImageLibrary, senders},
};

/// Whether the caller may be told that the mesh has a blob, and so skip uploading it.
pub async fn may_reuse_blob(admission: &Admission, digest: Digest) -> bool {
    let Some(tenant) = admission.caller.tenant() else { return true };
    let own = manifests_of(&admission.replica.catalog(), &tenant.credential);
    senders::has_all(&admission.images, tenant.key, own, [digest].into()).await
}

/// Whether the image that has these `ids` on the nodes may be another project's.
pub(super) fn is_foreign_on_nodes(
    caller: &Caller,
    catalog: &Catalog,
    project: &str,
    image: &Image,
    ids: &BTreeSet<String>,
) -> bool {
    let image = Image { pin: ImagePin::Local(ids.clone()), ..image.clone() };
    caller.tenant().is_some_and(|it| is_foreign_image(catalog, &it.credential, project, &image))
}

/// Refuses an image that the caller may not run. If the nodes have another project's image under
/// the name of a registry's, returns the digest of the registry's, to be used instead.
pub(in crate::admission) async fn check(
    Admission { net, images, caller, .. }: &Admission,
    catalog: &Catalog,
    spec: &ServiceSpec,
    asker: Option<NodeId>,
    is_dry_run: bool,
) -> Result<Option<String>, Failure> {
    let Some((tenant, container)) = caller.tenant().zip(spec.template.container()) else {
        return Ok(None);
    };
    let mut image = container.image.clone();
    let refusal = |why: &str| {
        let (name, service) = (&container.image.name, &spec.name);
        Failure::from(tenant.credential.refusal(format_args!("run {name} in {service}: {why}")))
    };
    if matches!(image.pin, ImagePin::Stored(_)) {
        // A dry run uploads nothing.
        return match is_dry_run || has_sent(images, catalog, tenant, &image).await {
            true => Ok(None),
            false => Err(refusal(
                "the credential has not sent all of that image to this node; deploy again from \
                 the machine that has the image",
            )),
        };
    }
    let running = catalog.service_named(&spec.name).and_then(|it| it.target().container());
    running.iter().for_each(|old| image.keep_pin_of(&old.image));
    if matches!(image.pin, ImagePin::Stored(_))
        || !is_foreign_image(catalog, &tenant.credential, &spec.name.project, &image)
    {
        return Ok(None);
    }
    let is_on_nodes = matches!(image.pin, ImagePin::Local(_));
    let is_unresolved = image.pin == ImagePin::Unknown && !image.name.contains('@');
    let login = spec.logins.get(image.registry()).cloned();
    let digest = if image.pull == PullPolicy::Never || is_unresolved {
        None
    } else if catalog.nodes.get(&net.me).is_some_and(|it| it.has_engine) {
        // Unlike a call to another node, this cannot fall back to the node's own login.
        senders::digest_with(images, &image, login).await
    } else {
        facts::registry_digest(net, asker, image, login).await.ok()
    };
    match digest {
        Some(digest) => Ok(is_on_nodes.then_some(digest)),
        None => Err(refusal(
            "that may be another project's image, and no registry serves it with your login; \
             build the image, run `docker login`, or have an admin deploy this once",
        )),
    }
}

async fn has_sent(
    images: &ImageLibrary,
    catalog: &Catalog,
    tenant: &Holder,
    image: &Image,
) -> bool {
    let own = manifests_of(catalog, &tenant.credential);
    let mut parts = BTreeSet::new();
    for manifest in image.manifests().into_iter().filter(|it| !own.contains(it)) {
        let Some(more) = senders::parts_of(images, manifest).await else { return false };
        parts.extend(more);
    }
    senders::has_all(images, tenant.key, own, parts).await
}
