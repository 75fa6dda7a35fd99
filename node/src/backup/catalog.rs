//! Backing up the catalog, with the policy modules and the images that no registry has.

use std::{collections::BTreeSet, fs, path::Path, time::Duration};

use anyhow::{Context, Result, anyhow};
use mesh_core::{
    catalog::{BackupKey, Catalog, view},
    model::{Backup, BackupSubject, Retention},
};
use mesh_os::{clock, data_dir::create_private};
use mesh_restic::Activity;
use mesh_wire::backup::{JobReport, Progress};

use super::{
    file,
    volumes::describe,
    worker::{Reporter, Worker},
};
use crate::{agent::volumes::Store, images};

/// In the backup's directory. The first is what `meshnode backup` writes.
pub const CATALOG_FILE: &str = "mesh.backup";
pub const IMAGES: &str = "images";

pub async fn back_up(worker: &Worker, catalog: &Catalog, report: &Reporter) {
    let storing = async {
        let store = Store::open(&worker.host, false).await?;
        let staged = store.stage().await?;
        let stored = store_from(worker, catalog, &staged.path, report).await;
        store.discard(&staged).await;
        Ok((stored?, Duration::ZERO))
    };
    worker.conclude(BackupKey::Catalog, storing.await, Retention::STANDARD, report).await;
}

async fn store_from(
    worker: &Worker,
    catalog: &Catalog,
    parent: &Path,
    report: &Reporter,
) -> Result<Backup> {
    let progress = |it| report(JobReport::Progress(BackupKey::Catalog, it));
    let record =
        catalog.backups.records.get(&BackupKey::Catalog).context("the catalog has no record")?;
    let mut backup = Backup {
        id: String::new(),
        mesh: catalog.mesh,
        at: clock::wall(),
        node: catalog.node_name(worker.host.me),
        series: record.series,
        size: Default::default(),
        subject: BackupSubject::Catalog { ancestors: catalog.ancestors.iter().copied().collect() },
    };
    let root = parent.join(mesh_restic::directory_of(&backup));
    create_private(&root.join(IMAGES))?;
    progress(Progress::step("collecting policies and images"));
    tokio::fs::write(root.join(CATALOG_FILE), file::pack(catalog, &worker.policies).await?).await?;
    let missing = link_images(worker, catalog, &root.join(IMAGES)).await?;

    backup.size = mesh_volume::count_files(&root)?;
    let uploading = |it| progress(describe(it, backup.size.bytes));
    uploading(Activity::Uploading(0));
    let id = worker.host.repository(catalog)?.back_up(&backup, parent, &uploading).await?;
    // A catalog without an image is still far better than none.
    missing.map_or(Ok(Backup { id, ..backup }), Err)
}

/// Returns an error about one image that a service runs and that cannot be found.
async fn link_images(
    worker: &Worker,
    catalog: &Catalog,
    to: &Path,
) -> Result<Option<anyhow::Error>> {
    let (library, mut files, mut missing) = (&worker.host.library, BTreeSet::new(), None);
    for (service, image, alternatives) in view::images::images_to_back_up(catalog) {
        let mut outcome = Err(anyhow!("no node has it"));
        for keys in alternatives {
            for key in keys {
                match images::hold(library, &key).await {
                    Ok(_) => {
                        files.extend(library.store.files_of(&key));
                        outcome = Ok(());
                        break;
                    }
                    Err(error) => outcome = outcome.or(Err(error)),
                }
            }
        }
        let is_run = service
            .templates_in_use()
            .any(|it| it.container().is_some_and(|it| it.image == *image));
        let context = || {
            format!(
                "the catalog was stored, but without the image {} of {}",
                image.name, service.name
            )
        };
        missing = missing.or(outcome.with_context(context).err().filter(|_| is_run));
    }
    for file in files.iter().filter(|it| it.exists()) {
        let link = to.join(file.file_name().unwrap_or_default());
        // The volumes may be on a disk of their own.
        if fs::hard_link(file, &link).is_err() {
            tokio::fs::copy(file, &link).await.context("cannot copy an image's layer")?;
        }
    }
    Ok(missing)
}
