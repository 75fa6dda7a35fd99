//! Where a node keeps volumes: in its data directory for processes, in its engine for containers.
//!
//! Incoming data is staged in a temporary volume, which then atomically replaces the real one.

use std::{collections::BTreeMap, fs, path::PathBuf, sync::Arc};

use anyhow::{Context, Result, ensure};
use bollard::Docker;
use mesh_core::{catalog::Location, model::check_volume_name};
use mesh_engine::found;
use mesh_keeper::engine::{containers, volumes};
use mesh_os::data_dir::{create_private, sync_parent};
use mesh_wire::volume::Contents;
use tokio::task::spawn_blocking;

use super::notes::{self, Note};
use crate::agent::host::Host;

const STAGED: &str = "meshnode-incoming";

pub struct Store {
    host: Arc<Host>,
    engine: Option<Docker>,
}

pub struct Staged {
    name: String,
    pub path: PathBuf,
}

impl Store {
    pub async fn open(host: &Arc<Host>, in_engine: bool) -> Result<Self> {
        let engine = if in_engine { Some(host.docker().await?) } else { None };
        Ok(Self { host: host.clone(), engine })
    }

    /// A path on the store's file system.
    pub async fn root(&self) -> Result<PathBuf> {
        match &self.engine {
            Some(docker) => volumes::root(docker).await,
            None => Ok(self.host.data.volumes()),
        }
    }

    pub async fn find(&self, name: &str) -> Result<Option<PathBuf>> {
        check_volume_name(name).map_err(anyhow::Error::msg)?;
        match &self.engine {
            Some(docker) => volumes::directory(docker, name).await,
            None => Ok(Some(self.host.data.volumes().join(name)).filter(|it| it.is_dir())),
        }
    }

    /// Where the data is. `None` for a volume that no task has created yet.
    pub async fn locate(&self, location: &Location) -> Result<Option<PathBuf>> {
        match location {
            Location::Volume { name, .. } => {
                let path = self.find(name).await?;
                let has_vanished = path.is_none() && Note::of(&self.host.data, name).is_some();
                ensure!(!has_vanished, "volume {name} has been deleted from its node");
                Ok(path)
            }
            Location::HostPath(path) => {
                let real = fs::canonicalize(path).with_context(|| format!("cannot read {path}"))?;
                ensure!(
                    real.is_dir(),
                    "{path} is not a directory; mount the directory that holds it"
                );
                let own = fs::canonicalize(self.host.data.volumes())?;
                ensure!(!own.starts_with(&real), "{path} contains meshnode's own data directory");
                Ok(Some(real))
            }
        }
    }

    /// Whether a volume that was in use here has been deleted outside meshnode.
    pub async fn has_vanished(&self, name: &str) -> Result<bool> {
        Ok(Note::of(&self.host.data, name).is_some() && self.find(name).await?.is_none())
    }

    pub async fn measure(&self, name: &str) -> Result<Option<Contents>> {
        let Some(path) = self.find(name).await? else { return Ok(None) };
        spawn_blocking(move || mesh_volume::measure(&path)).await?.map(Some)
    }

    /// Unlike [`Self::find`], it needs no access to the volume's files.
    pub async fn exists(&self, name: &str) -> Result<bool> {
        match &self.engine {
            Some(docker) => Ok(found(docker.inspect_volume(name).await)?.is_some()),
            None => Ok(self.host.data.volumes().join(name).is_dir()),
        }
    }

    pub async fn make(&self, name: &str) -> Result<()> {
        match &self.engine {
            Some(docker) => volumes::create(docker, name, self.host.me, self.labels_of(name)).await,
            None => Ok(create_private(&self.host.data.volumes().join(name))?),
        }
    }

    /// The name of a container that can write to the volume and is not a task.
    pub async fn foreign_writer(&self, name: &str) -> Result<Option<String>> {
        let Some(docker) = &self.engine else { return Ok(None) };
        containers::foreign_writer(docker, name).await
    }

    pub async fn find_or_make(&self, name: &str) -> Result<PathBuf> {
        if let Some(path) = self.find(name).await? {
            return Ok(path);
        }
        self.make(name).await?;
        let path =
            self.find(name).await?.context("the volume disappeared right after it was created")?;
        path.ancestors().take(2).try_for_each(sync_parent)?;
        Ok(path)
    }

    fn labels_of(&self, name: &str) -> BTreeMap<String, String> {
        let catalog = self.host.replica.catalog();
        let mut declared = catalog.services.values().flat_map(|it| it.target().local_volumes());
        declared.find(|it| it.name == name).map(|it| it.labels.clone()).unwrap_or_default()
    }

    /// Name prefixes for this daemon's and this node's staging, as `dev` nodes share an engine.
    fn prefixes(&self) -> (String, String) {
        let any = format!("{STAGED}-{}-", self.host.me);
        (format!("{any}{:x}-", self.host.instance), any)
    }

    /// The next daemon deletes a volume with such a name.
    pub fn scratch_name(&self) -> String {
        format!("{}{:x}", self.prefixes().0, rand::random::<u64>())
    }

    pub async fn stage(&self) -> Result<Staged> {
        let name = self.scratch_name();
        Ok(Staged { path: self.find_or_make(&name).await?, name })
    }

    /// Swaps `staged` with the volume, so `staged` then holds the old data.
    pub async fn install(&self, staged: &Staged, name: &str) -> Result<()> {
        let (new, old) = (staged.path.clone(), self.find_or_make(name).await?);
        spawn_blocking(move || mesh_volume::exchange(&new, &old)).await??;
        Ok(notes::set(&self.host.data, name, Some(Note::InUse))?)
    }

    /// If this fails, the next daemon tries again.
    pub async fn discard(&self, staged: &Staged) {
        self.discard_named(&staged.name).await;
    }

    pub async fn discard_named(&self, name: &str) {
        let _ = notes::set(&self.host.data, name, None);
        if let Err(error) = self.remove(name).await {
            tracing::warn!("cannot delete the scratch volume {name}: {error:#}");
        }
    }

    pub async fn remove(&self, name: &str) -> Result<()> {
        let directory = self.host.data.volumes().join(name);
        match &self.engine {
            Some(docker) => volumes::remove(docker, name).await,
            None => spawn_blocking(move || mesh_volume::remove_all(&directory)).await?,
        }
    }

    /// In an engine, only those that this node has made.
    pub async fn names(&self) -> Result<Vec<String>> {
        let Some(docker) = &self.engine else {
            let entries = fs::read_dir(self.host.data.volumes())?.flatten();
            return Ok(entries.flat_map(|it| it.file_name().into_string()).collect());
        };
        volumes::names(docker, Some(self.host.me)).await
    }

    /// Deletes what earlier daemons of this node had staged.
    pub async fn discard_leftovers(&self) -> Result<()> {
        let names = self.names().await?;
        let (own, any) = self.prefixes();
        for name in names.iter().filter(|it| it.starts_with(&any) && !it.starts_with(&own)) {
            self.discard_named(name).await;
        }
        Ok(())
    }
}
