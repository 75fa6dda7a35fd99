//! Images that no registry has: whether one is needed, and its copies before a revision refers to it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Context;
use futures::{FutureExt, StreamExt, TryStreamExt, future::join_all, stream};
use mesh_api::{Failure, FailureKind, ImageNeeds, ImageQuestion};
use mesh_core::{
    catalog::{Catalog, IMAGE_COPIES, refuse_older_nodes},
    codec::FIRST_FORMAT,
    ids::{NodeId, ServiceName},
    model::{Image, ImageKey, ImagePin, PullPolicy, ServiceSpec},
    text,
};
use mesh_wire::peer::TakeInventory;

use super::{
    Admission,
    inquiry::{resolve, take_inventory},
};
use crate::catalog::write_deadline;

const IMAGES_AT_ONCE: usize = 4;

impl Admission {
    pub async fn image_needs(
        &self,
        questions: Vec<ImageQuestion>,
    ) -> Result<Vec<ImageNeeds>, Failure> {
        if let Some(holder) = &self.holder {
            questions
                .iter()
                .try_for_each(|it| holder.credential.check_project(&it.service.project))?;
        }
        let catalog = self.replica.fresh(write_deadline()).await?;
        let older = refuse_older_nodes(
            2,
            catalog.nodes.values().map(|it| (it.name(), it.profile.format())),
        );
        if questions.iter().any(|it| it.is_built) {
            older.clone()?;
        }
        let sought = questions.iter().filter(|it| !it.is_built).map(|it| it.image.reference());
        let (present, asker) = self.images_on_nodes(&catalog, sought.collect()).await;
        let answer = async |question: ImageQuestion| {
            let ImageQuestion { service, image, constraints, login, is_built } = question;
            let running = catalog.service_named(&service).and_then(|it| it.target().container());
            let pin =
                running.map(|it| &it.image).filter(|it| it.name == image.name).map(|it| &it.pin);
            // The caller's copy of a registry's image may be an old one.
            let is_on_nodes = present.get(&image.reference()).is_some_and(|ids| {
                !self.is_foreign_on_nodes(&catalog, &service.project, &image, ids)
            });
            let is_known = is_on_nodes || matches!(pin, Some(ImagePin::Digest(_)));
            let is_lacking = is_built
                || older.is_ok()
                    && !is_known
                    && (image.pull == PullPolicy::Never
                        || resolve(&self.net, asker, image, login).await.is_err());
            let mut stored = BTreeMap::new();
            if let Some(ImagePin::Stored(images)) = pin {
                for (architecture, image) in images {
                    if self.images.exists(&ImageKey::Manifest(image.manifest)).await {
                        stored.insert(architecture.clone(), image.clone());
                    }
                }
            }
            let architectures =
                catalog.architectures_for(&constraints).into_iter().map(String::from).collect();
            ImageNeeds { architectures, is_lacking, stored }
        };
        let answers = Vec::from_iter(questions.into_iter().map(|it| answer(it).boxed()));
        Ok(stream::iter(answers).buffered(IMAGES_AT_ONCE).collect().await)
    }

    /// Those of `references` that some node has, with their ids, and a node whose engine can ask a registry.
    async fn images_on_nodes(
        &self,
        catalog: &Catalog,
        references: BTreeSet<String>,
    ) -> (BTreeMap<String, BTreeSet<String>>, Option<NodeId>) {
        let is_up = |id: &NodeId| *id == self.net.me || self.alive.borrow().contains(id);
        let engines = catalog.nodes.values().filter(|it| it.has_engine && is_up(&it.id));
        let ask = |node| {
            let [volumes, directories, paths] = Default::default();
            let (images, ports) = (references.iter().cloned().collect(), Default::default());
            take_inventory(
                &self.net,
                node,
                TakeInventory { images, volumes, directories, paths, ports },
            )
        };
        let answers: Vec<_> = join_all(Vec::from_iter(engines.map(|it| ask(it.id))))
            .await
            .into_iter()
            .flatten()
            .collect();
        let asker = answers.iter().map(|(node, _)| *node).max_by_key(|it| *it == self.net.me);
        let mut present = BTreeMap::<_, BTreeSet<_>>::new();
        for (reference, id) in answers.into_iter().flat_map(|(_, it)| it.images) {
            present.entry(reference).or_default().insert(id);
        }
        (present, asker)
    }

    /// Checks the images that the caller has sent, and has each on enough nodes. So too, if it can,
    /// those of `scarce`, which one engine alone has. Returns warnings.
    pub(super) async fn replicate_images(
        &self,
        specs: &[ServiceSpec],
        scarce: &BTreeMap<String, ImageKey>,
        is_dry_run: bool,
    ) -> Result<Vec<String>, Failure> {
        let (catalog, mut warnings, mut copies) = (self.replica.catalog(), Vec::new(), Vec::new());
        for (spec, image) in
            specs.iter().filter_map(|it| Some((it, &it.template.container()?.image)))
        {
            warnings.extend(check_architectures(&catalog, spec, image)?);
            let keys = match &image.pin {
                ImagePin::Stored(images) => {
                    images.values().map(|it| ImageKey::Manifest(it.manifest)).collect()
                }
                _ => Vec::from_iter(scarce.get(&image.name).cloned()),
            };
            copies.extend(
                keys.into_iter()
                    .filter(|_| !is_dry_run)
                    .map(|key| self.replicate_image(&catalog, spec, image, key).boxed()),
            );
        }
        let copied: Vec<_> =
            stream::iter(copies).buffer_unordered(IMAGES_AT_ONCE).try_collect().await?;
        Ok(warnings.into_iter().chain(copied.into_iter().flatten()).collect())
    }

    /// Before `node` leaves: a node that stays gets each image that would otherwise go with it.
    pub(super) async fn keep_images_without(
        &self,
        catalog: &Catalog,
        node: NodeId,
    ) -> anyhow::Result<()> {
        let stays = |id: &NodeId| *id != node && catalog.nodes[id].removal.is_none();
        let keep = async |(key, service): (ImageKey, &ServiceName)| {
            let staying = Vec::from_iter(catalog.image_holders(service).into_iter().filter(stays));
            if staying.is_empty() {
                return Ok(());
            }
            let kept = self.images.keep_on_one_of(&key, &staying).await;
            kept.with_context(|| format!("no other node has an image of {service}, or can get it"))
        };
        let each =
            Vec::from_iter(catalog.images_of_no_registry().into_iter().map(|it| keep(it).boxed()));
        stream::iter(each).buffer_unordered(IMAGES_AT_ONCE).try_collect().await
    }

    async fn replicate_image(
        &self,
        catalog: &Catalog,
        spec: &ServiceSpec,
        image: &Image,
        key: ImageKey,
    ) -> Result<Option<String>, Failure> {
        let holders = catalog.image_holders(&spec.name);
        let (count, is_sent) =
            (holders.len().clamp(1, IMAGE_COPIES), matches!(key, ImageKey::Manifest(_)));
        if !is_sent && count < IMAGE_COPIES {
            return Ok(None);
        }
        let name = &image.name;
        match self.images.spread(&key, &holders, count).await {
            Ok(()) => {
                let is_short = count < catalog.nodes.values().filter(|it| it.profile.format() > FIRST_FORMAT).count().min(IMAGE_COPIES);
                Ok(is_short.then(|| format!("{name} is on one node alone, until another is back")))
            }
            Err(error) if is_sent => Err(FailureKind::Refused.because(format!(
                "cannot put {name} on {}: {error:#}. Nothing was changed; deploy again once that is mended",
                text::count(count, "node")
            ))),
            Err(error) => Ok(Some(format!("{name} is on one node alone, and could not be copied: {error:#}"))),
        }
    }
}

/// An image that no node can run is refused, and one that only some can is worth a warning.
fn check_architectures(
    catalog: &Catalog,
    spec: &ServiceSpec,
    image: &Image,
) -> Result<Option<String>, Failure> {
    let ImagePin::Stored(images) = &image.pin else { return Ok(None) };
    let nodes = catalog.architectures_for(&spec.template.placement.constraints);
    let others: Vec<_> = nodes.iter().filter(|it| !images.contains_key(**it)).collect();
    let fact = format!("the image of {} is for {}", spec.name, text::list(images.keys()));
    match others.len() {
        0 => Ok(None),
        count if count < nodes.len() => Ok(Some(format!("{fact}, so it will not run on the {} nodes", text::list(others)))),
        _ => Err(FailureKind::Invalid.because(format!(
            "{fact}, and the nodes that may run it are {}; build it for those, and see its `platform` and `build.platforms`",
            text::list(others)
        ))),
    }
}
