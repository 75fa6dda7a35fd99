//! Pins each image's tag to what it stands for now: a registry's digest, or the nodes' own ids.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use futures::future::join_all;
use mesh_api::{Failure, FailureKind};
use mesh_core::{
    catalog::{Catalog, view::images::architectures_for},
    ids::NodeId,
    model::{Image, ImageKey, ImagePin, PullPolicy, ServiceSpec, image_architecture},
    text,
};

use super::survey::{Survey, unpinned};
use crate::{admission::facts, net::Net};

pub struct Pins<'a> {
    survey: &'a Survey<'a>,
    /// The registries' answers, by image name.
    digests: BTreeMap<String, anyhow::Result<String>>,
    /// The images that only one container engine has, by name.
    pub scarce: BTreeMap<String, ImageKey>,
    pub warnings: Vec<String>,
}

impl<'a> Pins<'a> {
    pub async fn ask_registries(
        net: &Arc<Net>,
        survey: &'a Survey<'a>,
        specs: &[ServiceSpec],
    ) -> Self {
        let mut wanted = BTreeMap::new();
        for spec in specs {
            if let Some(image) = unpinned(spec).filter(|it| needs_registry(survey, it)) {
                let login = spec.logins.get(image.registry()).cloned();
                wanted.insert(image.name.clone(), (image.clone(), login));
            }
        }
        let asking = wanted.into_iter().map(async |(name, (image, login))| {
            (name, facts::registry_digest(net, survey.asker, image, login).await)
        });
        let digests = join_all(asking).await.into_iter().collect();
        Self { survey, digests, scarce: BTreeMap::new(), warnings: Vec::new() }
    }

    /// If no registry has the service's image, returns the nodes that have it or can fetch it.
    pub fn pin(&mut self, spec: &mut ServiceSpec) -> Result<Option<BTreeSet<NodeId>>, Failure> {
        let Some(image) = unpinned(spec) else { return Ok(None) };
        let (name, holders) = (&image.name, self.survey.holders_of(image));
        let running = self.survey.catalog.service_named(&spec.name);
        let running = running.and_then(|it| it.target().container()).map(|it| &it.image);
        let old_pin = running.filter(|it| it.name == *name).map(|it| &it.pin);

        match self.digests.get(name).filter(|_| needs_registry(self.survey, image)) {
            Some(Ok(digest)) => {
                set_pin(spec, ImagePin::Digest(digest.clone()));
                return Ok(None);
            }
            Some(Err(error)) => self.warnings.extend(no_digest(image, old_pin, &holders, error)?),
            None => {}
        }
        if holders.is_empty() {
            return Ok(None);
        }
        let ids = BTreeSet::from_iter(holders.values().cloned());
        if ids.len() > 1 {
            self.warnings.push(format!("{name} differs between the nodes, and each runs its own"));
        }
        let has_silent_node = self.survey.silent_nodes().next().is_some();
        let pin = match old_pin {
            // A node that does not answer today is no reason for an update.
            Some(ImagePin::Local(old)) if has_silent_node && ids.is_subset(old) => old.clone(),
            _ => ids,
        };
        let nodes = self.able_to_fetch(image, &holders);
        set_pin(spec, ImagePin::Local(pin));
        Ok(Some(nodes))
    }

    /// Pins the service to its registry's image after all.
    pub fn replace(&mut self, spec: &mut ServiceSpec, digest: String) {
        if let Some(container) = spec.template.container() {
            self.scarce.remove(&container.image.name);
        }
        set_pin(spec, ImagePin::Digest(digest));
    }

    fn able_to_fetch(
        &mut self,
        image: &Image,
        holders: &BTreeMap<NodeId, String>,
    ) -> BTreeSet<NodeId> {
        let Survey { catalog, inventories, .. } = self.survey;
        let architecture = |id: &NodeId| {
            image.architecture().unwrap_or(image_architecture(&catalog.nodes[id].profile.arch))
        };
        if let [(node, id)] = Vec::from_iter(holders)[..] {
            let (reference, architecture) = (id.clone(), architecture(node).into());
            self.scarce.insert(image.name.clone(), ImageKey::Engine { reference, architecture });
        }
        let available = BTreeSet::from_iter(holders.keys().map(architecture));
        inventories.keys().filter(|id| available.contains(architecture(id))).copied().collect()
    }
}

fn needs_registry(survey: &Survey, image: &Image) -> bool {
    match image.pull {
        PullPolicy::Always => true,
        PullPolicy::Missing => survey.holders_of(image).is_empty(),
        PullPolicy::Never => false,
    }
}

fn set_pin(spec: &mut ServiceSpec, pin: ImagePin) {
    if let Some(container) = spec.template.container_mut() {
        container.image.pin = pin;
    }
}

/// The refusal or the warning for an image whose registry answered with an `error`.
fn no_digest(
    image: &Image,
    old_pin: Option<&ImagePin>,
    holders: &BTreeMap<NodeId, String>,
    error: &anyhow::Error,
) -> Result<Option<String>, Failure> {
    let name = &image.name;
    let doubt = format!("cannot tell whether {name} has changed; its registry says: {error:#}");
    // A tag that has a new image would pass for unchanged.
    if image.pull == PullPolicy::Always && matches!(old_pin, Some(ImagePin::Digest(_))) {
        return Err(FailureKind::Refused.because(format!(
            "{doubt}. Nothing was changed. Run `docker login`, try again later, or keep the \
             running image with `pull_policy: missing`"
        )));
    }
    if holders.is_empty() {
        return Ok(Some(format!("{name} is on no node, and looking it up failed: {error:#}")));
    }
    // A name without a registry is usually that of an image that was built on the nodes.
    Ok((image.registry() != "docker.io").then_some(doubt))
}

/// Refuses an uploaded image that no node can run, and warns of one that only some can.
pub fn check_architectures(
    catalog: &Catalog,
    spec: &ServiceSpec,
) -> Result<Option<String>, Failure> {
    let pin = spec.template.container().map(|it| &it.image.pin);
    let Some(ImagePin::Stored(images)) = pin else { return Ok(None) };
    let wanted = architectures_for(catalog, &spec.template.placement.constraints);
    let missing = Vec::from_iter(wanted.iter().filter(|it| !images.contains_key(**it)));
    let fact = format!("the image of {} is for {}", spec.name, text::list(images.keys()));
    let others = text::list(&missing);
    match missing.len() {
        0 => Ok(None),
        count if count < wanted.len() => {
            Ok(Some(format!("{fact}, so it will not run on the {others} nodes")))
        }
        _ => Err(FailureKind::Invalid.because(format!(
            "{fact}, and the nodes that may run it are {others}; build it for those, and check \
             the service's `platform` and `build.platforms`"
        ))),
    }
}
