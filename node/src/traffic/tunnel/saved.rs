//! The tunnel's last configuration, on disk. A stored catalog may be missing its last changes, and
//! a booting host has no daemon yet. Neither case may let traffic out in the clear.

use std::{io, path::PathBuf};

use mesh_core::{codec, ids::Index, routes::Tunnel};
use mesh_os::data_dir::{DataDir, write_durably};

use crate::traffic::nft::Table;

pub struct SavedTunnel {
    plan_file: PathBuf,
    /// For `nft --json --file`. `meshnode-guard.service` loads it before the network is up.
    guard_file: PathBuf,
    /// The tunnel, with the index of the catalog that it first came from.
    plan: Option<(Index, Tunnel)>,
    /// This daemon has written or deleted the files.
    is_stored: bool,
}

impl SavedTunnel {
    pub fn load(data: &DataDir) -> Self {
        let [plan_file, guard_file] =
            ["tunnel", "tunnel-guard.json"].map(|it| data.path().join(it));
        let plan = std::fs::read(&plan_file).ok().and_then(|bytes| codec::decode(&bytes).ok());
        Self { plan_file, guard_file, plan, is_stored: false }
    }

    /// The tunnel, if it came from a later catalog than that of `index`.
    pub fn newer_than(&self, index: Index) -> Option<&Tunnel> {
        self.plan.as_ref().filter(|(since, _)| *since > index).map(|(_, tunnel)| tunnel)
    }

    pub async fn store(&mut self, index: Index, tunnel: &Tunnel, guard: &Table) -> io::Result<()> {
        if self.plan.as_ref().is_none_or(|(_, known)| known != tunnel) {
            (self.plan, self.is_stored) = (Some((index, tunnel.clone())), false);
        }
        if let Some(plan) = self.plan.as_ref().filter(|_| !self.is_stored) {
            let files = [
                (self.guard_file.clone(), guard.script().into_bytes()),
                (self.plan_file.clone(), codec::encode(plan)),
            ];
            let write = move || files.iter().try_for_each(|(path, it)| write_durably(path, it));
            tokio::task::spawn_blocking(write).await??;
        }
        self.is_stored = true;
        Ok(())
    }

    pub fn forget(&mut self) {
        self.plan = None;
        for path in [&self.guard_file, &self.plan_file] {
            let _ = std::fs::remove_file(path);
        }
    }
}
