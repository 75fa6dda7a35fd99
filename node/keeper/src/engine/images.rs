//! Pulling images, and removing those that this node pulled or loaded once nothing needs them.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::PathBuf,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use bollard::{
    Docker,
    auth::DockerCredentials,
    models::{CreateImageInfo, ImageInspect},
    query_parameters::CreateImageOptions,
};
use futures::TryStreamExt;
use mesh_core::{
    catalog::{Catalog, view},
    ids::Digest,
    model::{Image, ImagePin, Login, PullPolicy},
};
use mesh_engine::{explain, found, untag};
use mesh_os::data_dir::{DataDir, write_durably};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::logins;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);

pub struct Images {
    /// A directory with one file for each name that this node gave an image.
    records: PathBuf,
    pulls: Mutex<BTreeMap<String, Weak<Pull>>>,
}

/// Shared by the tasks that want one image, because registries rate-limit pulls.
#[derive(Default)]
struct Pull {
    turn: tokio::sync::Mutex<()>,
    progress: watch::Sender<String>,
}

impl Images {
    pub fn new(data: &DataDir) -> Self {
        Self { records: data.images(), pulls: Mutex::default() }
    }

    pub async fn ensure(
        &self,
        docker: &Docker,
        image: &Image,
        login: Option<&Login>,
        progress: &watch::Sender<String>,
    ) -> Result<ImageInspect> {
        let may_pull = image.pull != PullPolicy::Never && !matches!(image.pin, ImagePin::Local(_));
        let is_right = |found: &ImageInspect| !may_pull || is_for_platform(found, image);
        if let Some(present) = present(docker, image).await?.filter(is_right) {
            return Ok(present);
        }
        if image.pull == PullPolicy::Never {
            bail!(
                "the image {} is not on this node, and `pull_policy` forbids pulling it",
                image.name
            );
        }
        let pull = self.join_pull(image.reference());
        let pulling = async {
            let _turn = pull.turn.lock().await;
            if present(docker, image).await?.filter(is_right).is_none() {
                let attempt = |credentials| self.pull(docker, image, credentials, &pull.progress);
                logins::try_each(image, login, attempt).await?;
            }
            present(docker, image).await?.context("the image was removed right after the pull")
        };
        let (mut pulling, mut updates) = (std::pin::pin!(pulling), pull.progress.subscribe());
        loop {
            let amount = updates.borrow_and_update().clone();
            progress.send_replace(format!("pulling {}{amount}", image.name));
            tokio::select! {
                it = &mut pulling => return it.context(format!("cannot pull {}", image.name)),
                _ = updates.changed() => {}
            }
        }
    }

    fn join_pull(&self, reference: String) -> Arc<Pull> {
        let mut pulls = self.pulls.lock();
        pulls.retain(|_, pull| pull.strong_count() > 0);
        let pull = pulls.get(&reference).and_then(Weak::upgrade).unwrap_or_default();
        pulls.insert(reference, Arc::downgrade(&pull));
        pull
    }

    async fn pull(
        &self,
        docker: &Docker,
        image: &Image,
        credentials: Option<DockerCredentials>,
        progress: &watch::Sender<String>,
    ) -> Result<()> {
        let options = CreateImageOptions {
            from_image: Some(image.reference()),
            platform: image.platform.clone().unwrap_or_default(),
            ..CreateImageOptions::default()
        };
        let mut reports = docker.create_image(Some(options), None, credentials);
        let (mut layers, mut reported_at) = (BTreeMap::new(), None::<Instant>);
        while let Some(report) = reports.try_next().await.map_err(explain)? {
            if reported_at.is_none() {
                // Only once the pull has begun: an image of this name from elsewhere is not ours.
                self.record(image.reference()).await?;
            }
            track_download(&mut layers, report);
            if reported_at.is_none_or(|at| at.elapsed() >= PROGRESS_INTERVAL) {
                reported_at = Some(Instant::now());
                let (done, size) = layers.values().fold((0.0, 0.0), |(a, b), (done, size)| {
                    (a + *done as f64 / 1e6, b + *size as f64 / 1e6)
                });
                let amount = (size > 0.0).then(|| format!(": {done:.1} of {size:.1} MB"));
                progress.send_replace(amount.unwrap_or_default());
            }
        }
        Ok(())
    }

    /// Records that this node is about to give an image this name, and so may remove it later.
    pub async fn record(&self, reference: String) -> Result<()> {
        let entry = self.records.join(Digest::of(reference.as_bytes()).hex());
        Ok(tokio::task::spawn_blocking(move || write_durably(&entry, reference.as_bytes()))
            .await??)
    }

    /// The records of the images that no kept revision uses.
    pub fn unneeded(&self, catalog: &Catalog) -> Vec<(PathBuf, String)> {
        let entries = fs::read_dir(&self.records).into_iter().flatten().flatten();
        let mut pulled: Vec<_> = entries
            .filter_map(|it| Some((it.path(), fs::read_to_string(it.path()).ok()?)))
            .collect();
        if !pulled.is_empty() {
            let loaded = view::images::image_keys(catalog).into_iter().map(|key| key.tag());
            let needed: BTreeSet<_> = view::images::kept_images(catalog)
                .map(|(_, it)| it.reference())
                .chain(loaded)
                .collect();
            pulled.retain(|(_, reference)| !needed.contains(reference));
        }
        pulled
    }
}

/// Records a layer's downloaded and total bytes. The engine gives its status only as text.
fn track_download(layers: &mut BTreeMap<Option<String>, (i64, i64)>, report: CreateImageInfo) {
    let progress = report.progress_detail.and_then(|it| it.current.zip(it.total));
    match report.status.as_deref() {
        Some("Downloading") => layers.extend(progress.map(|it| (report.id, it))),
        Some("Download complete") => {
            _ = layers.entry(report.id).and_modify(|(done, size)| *done = *size)
        }
        _ => {}
    }
}

/// Removes the name that the image was pulled by, unless it also has a tag: given a digest, the
/// containerd store would remove the tags too. The engine refuses if a container uses the image.
pub async fn remove(docker: &Docker, (entry, reference): (PathBuf, String)) -> Result<()> {
    let tags = found(docker.inspect_image(&reference).await)?.and_then(|image| image.repo_tags);
    if reference.contains('@') && tags.iter().flatten().any(|tag| !tag.contains('@')) {
        return Ok(());
    }
    untag(docker, &reference).await?;
    Ok(fs::remove_file(entry)?)
}

async fn present(docker: &Docker, image: &Image) -> Result<Option<ImageInspect>> {
    let named = found(docker.inspect_image(&image.reference()).await)?;
    let ImagePin::Local(ids) = &image.pin else { return Ok(named) };
    if named.as_ref().and_then(|it| it.id.as_ref()).is_none_or(|id| !ids.contains(id)) {
        // The image has been rebuilt since, and a rollback needs the earlier build.
        for id in ids {
            if let Some(earlier) = found(docker.inspect_image(id).await)? {
                return Ok(Some(earlier));
            }
        }
    }
    Ok(named)
}

/// Whether the image matches the file's `platform`, if there is one.
fn is_for_platform(found: &ImageInspect, image: &Image) -> bool {
    image.architecture().zip(found.architecture.as_deref()).is_none_or(|(wanted, it)| wanted == it)
}

/// The digest that `image`'s tag has in its registry.
pub async fn digest(docker: &Docker, image: &Image, login: Option<&Login>) -> Result<String> {
    let ask = |credentials| async move {
        docker.inspect_registry_image(&image.reference(), credentials).await.map_err(explain)
    };
    let answer = logins::try_each(image, login, ask).await?;
    answer.descriptor.digest.context("the registry returned no digest")
}
