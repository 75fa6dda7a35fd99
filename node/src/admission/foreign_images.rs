//! Keeping a project's credential from other projects' images.
//!
//! Knowing an image's name or digest shows nothing. The caller must have sent its bytes, or be given it
//! by its registry.

use std::collections::BTreeSet;

use mesh_api::Failure;
use mesh_core::{
    catalog::Catalog,
    ids::{Digest, NodeId},
    model::{Image, ImagePin, Login, PullPolicy, ServiceSpec},
};

use super::{Admission, Holder, inquiry::resolve};
use crate::images::senders;

impl Admission {
    /// The caller, if it is held to some of the projects.
    fn tenant(&self) -> Option<&Holder> {
        self.holder.as_ref().filter(|it| !it.credential.projects.is_empty())
    }

    /// Only the nodes say which ids a name stands for.
    pub(super) fn drop_claimed_ids(&self, specs: &mut [ServiceSpec]) {
        let containers = specs.iter_mut().filter_map(|it| it.template.container_mut());
        for container in containers.filter(|_| self.tenant().is_some()) {
            if matches!(container.image.pin, ImagePin::Local(_)) {
                container.image.pin = ImagePin::Unknown;
            }
        }
    }

    /// Whether the caller may not have what the nodes know by this name, which is `ids`.
    pub(super) fn is_foreign_on_nodes(
        &self,
        catalog: &Catalog,
        project: &str,
        image: &Image,
        ids: &BTreeSet<String>,
    ) -> bool {
        let image = Image { pin: ImagePin::Local(ids.clone()), ..image.clone() };
        self.tenant().is_some_and(|it| catalog.is_foreign_image(&it.credential, project, &image))
    }

    /// Refuses an image that is not the caller's to run. Where the nodes have another project's under
    /// the name of a registry's image, it returns the digest of the registry's, to be used instead.
    pub(super) async fn check_image(
        &self,
        catalog: &Catalog,
        spec: &ServiceSpec,
        asker: Option<NodeId>,
        is_dry_run: bool,
    ) -> Result<Option<String>, Failure> {
        let Some((tenant, container)) = self.tenant().zip(spec.template.container()) else {
            return Ok(None);
        };
        let mut image = container.image.clone();
        let refusal = |why: &str| {
            let (name, service) = (&container.image.name, &spec.name);
            Failure::from(tenant.credential.refusal(format_args!("run {name} in {service}: {why}")))
        };
        if matches!(image.pin, ImagePin::Stored(_)) {
            // A dry run sends nothing.
            return match is_dry_run || self.has_sent(catalog, tenant, &image).await {
                true => Ok(None),
                false => Err(refusal(
                    "it has not sent all of that image to this node; deploy again from the machine \
                     that has the image",
                )),
            };
        }
        let running = catalog.service_named(&spec.name).and_then(|it| it.target().container());
        running.iter().for_each(|old| image.keep_pin_of(&old.image));
        if matches!(image.pin, ImagePin::Stored(_))
            || !catalog.is_foreign_image(&tenant.credential, &spec.name.project, &image)
        {
            return Ok(None);
        }
        let (is_on_nodes, is_unresolved) = (
            matches!(image.pin, ImagePin::Local(_)),
            image.pin == ImagePin::Unknown && !image.name.contains('@'),
        );
        let login = spec.logins.get(image.registry()).cloned();
        let digest = match image.pull == PullPolicy::Never || is_unresolved {
            true => None,
            false => self.digest_for_caller(catalog, asker, image, login).await,
        };
        match digest {
            Some(digest) => Ok(is_on_nodes.then_some(digest)),
            None => Err(refusal(
                "that may be another project's image, and no registry gives it with your login; \
                 build the image, run `docker login`, or have an admin deploy this once",
            )),
        }
    }

    /// Without this node's own login, if it has an engine to ask with.
    async fn digest_for_caller(
        &self,
        catalog: &Catalog,
        asker: Option<NodeId>,
        image: Image,
        login: Option<Login>,
    ) -> Option<String> {
        match catalog.nodes.get(&self.net.me).is_some_and(|it| it.has_engine) {
            true => senders::digest_with(&self.images, &image, login).await,
            false => resolve(&self.net, asker, image, login).await.ok(),
        }
    }

    async fn has_sent(&self, catalog: &Catalog, tenant: &Holder, image: &Image) -> bool {
        let own = catalog.manifests_of(&tenant.credential);
        let mut parts = BTreeSet::new();
        for manifest in image.manifests().into_iter().filter(|it| !own.contains(it)) {
            let Some(more) = senders::parts_of(&self.images, manifest).await else { return false };
            parts.extend(more);
        }
        senders::has_all(&self.images, tenant.key, own, parts).await
    }

    /// Whether the caller may be told that the mesh has a blob, and so be spared sending it.
    pub async fn may_reuse_blob(&self, digest: Digest) -> bool {
        let Some(tenant) = self.tenant() else { return true };
        let own = self.replica.catalog().manifests_of(&tenant.credential);
        senders::has_all(&self.images, tenant.key, own, [digest].into()).await
    }

    /// The key of a caller that has to show that it has an image.
    pub fn sender(&self) -> Option<Digest> {
        self.tenant().map(|it| it.key)
    }
}
