//! Making up for the copies that went with a node, and deleting what no revision needs.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures::StreamExt;
use mesh_core::{
    catalog::{Catalog, IMAGE_COPIES},
    model::{ImageKey, Service},
};
use mesh_image::Store;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use super::ImageLibrary;

/// Lets the copies that a deploy is making, and a burst of changes, come first.
const DELAY: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_secs(5);
const HOUSEKEEPING: Duration = Duration::from_secs(3600);
/// For a file whose last revision has gone, since a deploy may just have been told that it is here.
const KEPT_WHEN_RELEASED: Duration = Duration::from_secs(15);
/// For one that no revision has had: an image arrives before the deploy that refers to it.
const KEPT_WHEN_NEW: Duration = Duration::from_secs(3600);

impl ImageLibrary {
    pub(super) async fn keep_up(self: Arc<Self>) {
        let (mut previous, changed) = (Arc::<Catalog>::default(), Notify::new());
        let follow = self.replica.follow(async |catalog| {
            if affects_images(&previous, &catalog) {
                changed.notify_one();
                self.needs_cleaning.notify_one();
            }
            previous = catalog;
        });
        tokio::join!(follow, self.keep_copies(&changed), self.keep_clean());
    }

    async fn keep_copies(&self, changed: &Notify) {
        changed.notified().await;
        let mut pause = RETRY_PAUSE;
        loop {
            sleep(DELAY).await;
            let mut is_complete = true;
            for keys in self.replica.catalog().images_kept_by(self.net.me) {
                if let Err(error) = self.make_copy(&keys).await {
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
    async fn make_copy(&self, keys: &[ImageKey]) -> Result<()> {
        let (mut found, mut others) = (None, BTreeSet::new());
        for key in keys {
            if self.own_copy(key).await.is_some() {
                return Ok(());
            }
            if matches!(key, ImageKey::Manifest(_)) {
                return self.hold(key).await.map(drop);
            }
            let copies: Vec<_> = self.other_copies(key).take(IMAGE_COPIES).collect().await;
            found = found.or(copies.first().map(|_| key));
            others.extend(copies.into_iter().map(|(node, _)| node));
        }
        match found.filter(|_| others.len() < IMAGE_COPIES) {
            Some(key) => self.hold(key).await.map(drop),
            None => Ok(()),
        }
    }

    async fn keep_clean(&self) {
        let changed = &self.needs_cleaning;
        let _ = self.replica.registered.subscribe().wait_for(|it| *it).await;
        let mut known = Known::default();
        loop {
            let catalog = self.replica.catalog();
            let Ok(now_known) = self.in_store(move |store| clean(store, &catalog, known)).await
            else {
                return;
            };
            known = now_known;
            let is_due_again = !known.released.is_empty();
            let _ =
                timeout(if is_due_again { RETRY_PAUSE } else { HOUSEKEEPING }, changed.notified())
                    .await;
            sleep(DELAY).await;
        }
    }
}

/// What one cleaning tells the next.
#[derive(Default)]
struct Known {
    needed: BTreeSet<PathBuf>,
    /// With when each was first found to be needed no more.
    released: BTreeMap<PathBuf, Instant>,
}

fn clean(store: &Store, catalog: &Catalog, Known { needed: before, mut released }: Known) -> Known {
    if store.is_empty() {
        return Known::default();
    }
    let needed: BTreeSet<_> =
        catalog.image_keys().iter().flat_map(|it| store.files_of(it)).collect();
    released.extend(before.into_iter().map(|file| (file, Instant::now())));
    released.retain(|file, _| !needed.contains(file));
    // One that has been claimed since is part of a deploy that is under way, and as good as new.
    let is_idle =
        |file: &PathBuf, age: Duration| released.get(file).is_some_and(|at| age > at.elapsed());
    let left = store.delete(|file, age| {
        !needed.contains(file)
            && age > if is_idle(file, age) { KEPT_WHEN_RELEASED } else { KEPT_WHEN_NEW }
    });
    released.retain(|file, at| left.contains(file) && at.elapsed() < 2 * KEPT_WHEN_RELEASED);
    Known { needed, released }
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
