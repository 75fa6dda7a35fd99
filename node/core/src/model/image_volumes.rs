//! The volumes that only an image declares, with `VOLUME`.
//!
//! A deploy cannot know them, as no node may have the image yet. Agents report them, and a plan
//! records them in the revision. From then on they are local volumes like any other.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{NamedVolume, Service};
use crate::ids::{Digest, RevisionNo, ServiceId, ServiceName};

/// Per image. The limits keep reports and plans small.
pub const MAX_IMAGE_VOLUMES: usize = 32;
pub const MAX_IMAGE_VOLUME_PATH_BYTES: usize = 512;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ImageVolumes {
    /// A task of this revision has reported the paths. Until then they are copied from the other
    /// revisions, so that an update keeps each slot with its data.
    pub is_confirmed: bool,
    pub by_path: BTreeMap<String, ImageVolume>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ImageVolume {
    pub volume: NamedVolume,
    /// The file lists it under `x-mesh.disposable`.
    pub is_disposable: bool,
}

impl ImageVolumes {
    /// The volumes that are not disposable, each with its path.
    pub fn kept(&self) -> impl Iterator<Item = (&str, &NamedVolume)> {
        let kept = self.by_path.iter().filter(|(_, it)| !it.is_disposable);
        kept.map(|(path, it)| (path.as_str(), &it.volume))
    }

    pub fn include(&self, paths: &BTreeSet<String>) -> bool {
        self.is_confirmed && paths.iter().all(|path| self.by_path.contains_key(path))
    }
}

impl NamedVolume {
    /// Each slot has its own volume. The name must never change, or slots would lose their data.
    pub fn of_image(id: ServiceId, service: &ServiceName, path: &str) -> Self {
        let place = Digest::of(format!("{id}{path}").as_bytes()).short();
        let name = format!("{}_{}_{place}_{}", service.project, service.name, Self::SLOT);
        Self { name, ..Self::default() }
    }
}

impl Service {
    /// Nodes may each have built their own image under one name, so later reports add to the first.
    pub(crate) fn record_image_volumes(&mut self, revision: RevisionNo, paths: &BTreeSet<String>) {
        let Some(known) = self.revisions.get(&revision).map(|it| &it.template.image_volumes) else {
            return;
        };
        let earlier = known.by_path.keys().filter(|_| known.is_confirmed);
        let paths = earlier.chain(paths).cloned().collect();
        self.set_image_volumes(revision, &paths, true);
        self.refresh_image_volumes();
    }

    /// Call this after a change to the revisions or to `x-mesh.disposable`.
    pub(crate) fn refresh_image_volumes(&mut self) {
        let all = self.revisions.values().flat_map(|it| it.template.image_volumes.by_path.keys());
        let all = BTreeSet::from_iter(all.cloned());
        for (number, revision) in self.revisions.clone().iter().filter(|_| !all.is_empty()) {
            match &*revision.template.image_volumes {
                own if own.is_confirmed => {
                    self.set_image_volumes(*number, &own.by_path.keys().cloned().collect(), true)
                }
                _ => self.set_image_volumes(*number, &all, false),
            }
        }
    }

    fn set_image_volumes(
        &mut self,
        revision: RevisionNo,
        paths: &BTreeSet<String>,
        is_confirmed: bool,
    ) {
        let template = self.template(revision);
        let is_mounted =
            |path: &str| template.mounts.iter().any(|it| Path::new(&it.target) == Path::new(path));
        let entry = |path: &String| {
            let volume = NamedVolume::of_image(self.id, &self.name, path);
            let is_disposable =
                self.settings.disposable.iter().any(|it| Path::new(it) == Path::new(path));
            (path.clone(), ImageVolume { volume, is_disposable })
        };
        let by_path =
            paths.iter().filter(|path| is_confirmed || !is_mounted(path)).map(entry).collect();
        let volumes = ImageVolumes { is_confirmed, by_path };
        if template.container().is_some() && *template.image_volumes != volumes {
            *Arc::make_mut(&mut self.revisions[&revision].template).image_volumes = volumes;
        }
    }
}
