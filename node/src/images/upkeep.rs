//! Replacing the image copies that were lost with a node, and deleting unused files.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures::StreamExt;
use mesh_core::{
    catalog::{
        Catalog,
        view::{self, images::IMAGE_COPIES},
    },
    model::{ImageKey, Service},
};
use mesh_image::Store;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use super::{ImageLibrary, fetch};

/// Lets a deploy finish making its own copies, and merges a burst of changes.
const DELAY: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_secs(5);
const HOUSEKEEPING: Duration = Duration::from_secs(3600);
/// For a file whose last revision was deleted: a deploy may just have been told that it is here.
const KEPT_WHEN_FREED: Duration = Duration::from_secs(15);
/// For a file that no revision has used yet: an image arrives before the deploy that uses it.
const KEPT_WHEN_NEW: Duration = Duration::from_secs(3600);

pub(super) async fn run(images: Arc<ImageLibrary>) {
    let (mut previous, changed) = (Arc::<Catalog>::default(), Notify::new());
    let follow = images.replica.follow(async |catalog| {
        if affects_images(&previous, &catalog) {
            changed.notify_one();
            images.needs_cleaning.notify_one();
        }
        previous = catalog;
    });
    tokio::join!(follow, keep_copies(&images, &changed), keep_clean(&images));
}

async fn keep_copies(images: &ImageLibrary, changed: &Notify) {
    changed.notified().await;
    let mut pause = RETRY_PAUSE;
    loop {
        sleep(DELAY).await;
        let mut is_complete = true;
        for keys in view::images::images_kept_by(&images.replica.catalog(), images.net.me) {
            if let Err(error) = make_copy(images, &keys).await {
                tracing::debug!("cannot make a copy of an image: {error:#}");
                is_complete = false;
            }
        }
        let wait = if is_complete { HOUSEKEEPING } else { pause };
        let has_changed = timeout(wait, changed.notified()).await.is_ok();
        pause = if has_changed { RETRY_PAUSE } else { (pause * 2).min(HOUSEKEEPING) };
    }
}

/// Any one of `keys` will do. An image that enough engines have needs no copy in a store.
async fn make_copy(images: &ImageLibrary, keys: &[ImageKey]) -> Result<()> {
    let (mut found, mut others) = (None, BTreeSet::new());
    for key in keys {
        if images.own_copy(key).await.is_some() {
            return Ok(());
        }
        if matches!(key, ImageKey::Manifest(_)) {
            return fetch::hold(images, key).await.map(drop);
        }
        let copies: Vec<_> = images.other_copies(key).take(IMAGE_COPIES).collect().await;
        found = found.or(copies.first().map(|_| key));
        others.extend(copies.into_iter().map(|(node, _)| node));
    }
    match found.filter(|_| others.len() < IMAGE_COPIES) {
        Some(key) => fetch::hold(images, key).await.map(drop),
        None => Ok(()),
    }
}

async fn keep_clean(images: &ImageLibrary) {
    let changed = &images.needs_cleaning;
    let _ = images.replica.registered.subscribe().wait_for(|it| *it).await;
    let mut known = Known::default();
    loop {
        let catalog = images.replica.catalog();
        let Ok(now_known) = images.in_store(move |store| clean(store, &catalog, known)).await
        else {
            return;
        };
        known = now_known;
        let is_due_again = !known.freed.is_empty();
        let _ = timeout(if is_due_again { RETRY_PAUSE } else { HOUSEKEEPING }, changed.notified())
            .await;
        sleep(DELAY).await;
    }
}

/// The state that one cleanup passes to the next.
#[derive(Default)]
struct Known {
    needed: BTreeSet<PathBuf>,
    /// When each file was first found to be unused.
    freed: BTreeMap<PathBuf, Instant>,
}

fn clean(store: &Store, catalog: &Catalog, Known { needed: before, mut freed }: Known) -> Known {
    if store.is_empty() {
        return Known::default();
    }
    let needed: BTreeSet<_> =
        view::images::image_keys(catalog).iter().flat_map(|it| store.files_of(it)).collect();
    freed.extend(before.into_iter().map(|file| (file, Instant::now())));
    freed.retain(|file, _| !needed.contains(file));
    // A file that was claimed since then belongs to a deploy in progress, and counts as new.
    let is_idle =
        |file: &PathBuf, age: Duration| freed.get(file).is_some_and(|at| age > at.elapsed());
    let left = store.delete(|file, age| {
        !needed.contains(file)
            && age > if is_idle(file, age) { KEPT_WHEN_FREED } else { KEPT_WHEN_NEW }
    });
    freed.retain(|file, at| left.contains(file) && at.elapsed() < 2 * KEPT_WHEN_FREED);
    Known { needed, freed }
}

fn affects_images(old: &Catalog, new: &Catalog) -> bool {
    let has_other_revisions = |(old, new): (Option<&Service>, Option<&Service>)| {
        let [old, new] = [old, new].map(|it| it.into_iter().flat_map(|it| it.revisions.keys()));
        old.ne(new)
    };
    let nodes = |catalog: &Catalog| {
        Vec::from_iter(catalog.nodes.values().map(|it| (it.id, it.is_lost(), it.draining)))
    };
    new.services_changed_since(old).any(has_other_revisions)
        || !old.nodes.ptr_eq(&new.nodes) && nodes(old) != nodes(new)
}
