//! Recovering from a quorum that is gone for good.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::future::join_all;
use mesh_api::{Failure, FailureKind};
use mesh_core::ids::MeshId;
use mesh_os::clock;
use mesh_wire::peer::Survey;
use tokio::time::Instant;

use super::own::Membership;
use crate::catalog;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);

impl Membership {
    /// Creates a new mesh from this node's copy. The new id shuts out the old majority.
    pub async fn recover(self: Arc<Self>) -> Result<MeshId, Failure> {
        let survey = async |node| {
            Some((node, self.net.call(node, Survey {}, ANSWER_TIMEOUT).await.ok()?.last_log_index))
        };
        let surveys = join_all(self.net.peers().into_iter().chain([self.net.me]).map(survey));
        let fresh = self.replica.fresh(Instant::now() + ANSWER_TIMEOUT);
        let (surveys, fresh) = tokio::join!(surveys, fresh);
        let answered: BTreeMap<_, _> = surveys.into_iter().flatten().collect();
        let voters = self.replica.voters();
        let answering_voters = voters.iter().filter(|id| answered.contains_key(id)).count();
        if fresh.is_ok() || answering_voters * 2 > voters.len() {
            return Err(FailureKind::Refused.because(
                "the mesh has a quorum, so there is nothing to recover; remove a dead node with \
                 `node rm`",
            ));
        }
        if let Some((ahead, _)) =
            answered.iter().find(|(_, last)| **last > self.replica.last_log_index())
        {
            let name = self.replica.catalog().node_name(*ahead);
            return Err(FailureKind::Refused
                .because(format!("node {name} has a newer catalog; run `recover` there")));
        }
        let old = catalog::salvage(&self.store)?.ok_or_else(|| {
            FailureKind::Refused.because("this node has no catalog to recover from")
        })?;
        let recovered = old.recovered(MeshId(rand::random()), self.profile.clone(), clock::wall());
        let mesh = recovered.mesh;
        // Spawned, because once Raft is stopped the daemon must restart, even if the client leaves.
        let founding = tokio::spawn(async move {
            let _ = self.replica.raft.shutdown().await;
            let founded = catalog::found(&self.store, &recovered, self.net.me).await;
            tokio::spawn(async move {
                // Give the reply time to be sent.
                tokio::time::sleep(Duration::from_millis(50)).await;
                self.restart.notify_one();
            });
            founded
        });
        founding.await.map_err(anyhow::Error::from)??;
        Ok(mesh)
    }
}
