//! Tells the command line which images it has to build or upload before a deploy.

use std::collections::{BTreeMap, BTreeSet};

use futures::{FutureExt, StreamExt, stream};
use mesh_api::{Failure, ImageNeeds, ImageQuestion};
use mesh_core::{
    catalog::{Catalog, view::images::architectures_for},
    ids::NodeId,
    model::{ImageKey, ImagePin, PullPolicy},
};
use mesh_wire::peer::TakeInventory;

use super::{IMAGES_AT_ONCE, ownership};
use crate::{
    admission::{Admission, facts},
    catalog::write_deadline,
};

/// What the container engines have.
struct Engines {
    /// The ids that each image reference has on some node.
    ids: BTreeMap<String, BTreeSet<String>>,
    /// A node whose engine answered, and so can ask a registry.
    asker: Option<NodeId>,
}

pub async fn find(
    admission: &Admission,
    questions: Vec<ImageQuestion>,
) -> Result<Vec<ImageNeeds>, Failure> {
    questions.iter().try_for_each(|it| admission.caller.check_project(&it.service.project))?;
    let catalog = admission.replica.fresh(write_deadline()).await?;
    let sought = questions.iter().filter(|it| !it.is_built).map(|it| it.image.reference());
    let engines = ask_engines(admission, &catalog, sought.collect()).await;
    let answers = questions.into_iter().map(|it| answer(admission, &catalog, &engines, it).boxed());
    Ok(stream::iter(Vec::from_iter(answers)).buffered(IMAGES_AT_ONCE).collect().await)
}

async fn ask_engines(
    admission: &Admission,
    catalog: &Catalog,
    images: BTreeSet<String>,
) -> Engines {
    let live = admission.live_nodes();
    let nodes = catalog.nodes.values().filter(|it| it.has_engine && live.contains(&it.id));
    let call = || TakeInventory { images: images.clone(), ..facts::nothing() };
    let calls = nodes.map(|it| (it.id, call())).collect();
    let answers = facts::inventories(&admission.net, calls).await;
    let asker = answers.iter().map(|(node, _)| *node).max_by_key(|it| *it == admission.net.me);
    let mut ids = BTreeMap::<_, BTreeSet<_>>::new();
    for (reference, id) in answers.into_iter().flat_map(|(_, it)| it.images) {
        ids.entry(reference).or_default().insert(id);
    }
    Engines { ids, asker }
}

async fn answer(
    Admission { net, images, caller, .. }: &Admission,
    catalog: &Catalog,
    engines: &Engines,
    ImageQuestion { service, image, constraints, login, is_built }: ImageQuestion,
) -> ImageNeeds {
    let running = catalog.service_named(&service).and_then(|it| it.target().container());
    let pin = running.map(|it| &it.image).filter(|it| it.name == image.name).map(|it| &it.pin);
    let is_on_nodes = engines.ids.get(&image.reference()).is_some_and(|ids| {
        !ownership::is_foreign_on_nodes(caller, catalog, &service.project, &image, ids)
    });
    // The caller's copy of a registry's image may be old, so it is the last resort.
    let is_known = is_on_nodes || matches!(pin, Some(ImagePin::Digest(_)));
    let is_lacking = is_built
        || !is_known
            && (image.pull == PullPolicy::Never
                || facts::registry_digest(net, engines.asker, image, login).await.is_err());
    let mut stored = BTreeMap::new();
    if let Some(ImagePin::Stored(by_architecture)) = pin {
        for (architecture, image) in by_architecture {
            if images.exists(&ImageKey::Manifest(image.manifest)).await {
                stored.insert(architecture.clone(), image.clone());
            }
        }
    }
    let architectures = architectures_for(catalog, &constraints).into_iter().map(String::from);
    ImageNeeds { architectures: architectures.collect(), is_lacking, stored }
}
