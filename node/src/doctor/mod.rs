//! `meshnode doctor`: checks a host, and its links to the others, for common problems.

pub mod backups;
pub mod encryption;
pub mod host;
mod links;
pub mod risks;

use std::sync::Arc;

use mesh_api::{Check, CheckStatus};
use mesh_core::{catalog::Catalog, codec::Feature};
use mesh_engine::Engine;
use mesh_os::data_dir::DataDir;

use crate::{
    catalog::Replica,
    net::{Alive, Net},
    traffic::Router,
};

pub struct Doctor {
    pub alive: Alive,
    pub data: DataDir,
    pub engine: Engine,
    pub net: Arc<Net>,
    pub replica: Arc<Replica>,
    pub router: Arc<Router>,
}

impl Doctor {
    pub async fn examine(&self) -> Vec<Check> {
        let links = links::examine(&self.net, &self.replica, &self.router);
        let (catalog, alive) = (self.replica.catalog(), self.alive.borrow().clone());
        let encryption = encryption::examine(&self.net, &catalog, &self.router, &alive);
        let restic = backups::restic(catalog.backups.target.is_some());
        let (host, voters) = (host::examine(&self.data, &self.engine), self.replica.voters());
        let risks = risks::assess(&self.net, &catalog, &voters);
        let (host, restic, risks, encryption, links) =
            tokio::join!(host, restic, risks, encryption, links);
        [
            host,
            restic,
            backups::examine(&catalog),
            risks::examine(&catalog, &risks),
            alerts(&catalog),
            self.ports().await,
            encryption::task_ports(&self.router),
            encryption,
            links,
        ]
        .concat()
    }

    async fn ports(&self) -> Vec<Check> {
        let blocked = self.router.gateway.report().await.blocked.into_iter().map(|(port, why)| {
            let remedy = "stop the program that uses the port, or publish another; ports below \
                          1024 need root";
            Check::problem("ports", format!("cannot listen on {port}: {why}"), remedy)
        });
        let overlay = self.router.applied_overlay().and_then(Result::err).map(|why| {
            let remedy =
                "check that nftables is installed, and that UDP ports 7421 and 7422 are free";
            Check::problem("ports", format!("cannot set up the containers' network: {why}"), remedy)
        });
        or_ok(blocked.chain(overlay).collect(), "ports", "all of this node's ports are open")
    }
}

fn alerts(catalog: &Catalog) -> Vec<Check> {
    let is_missed = !catalog.has(Feature::Health) && !catalog.webhooks.by_name.is_empty();
    let message = "the webhooks get no alert for a service that is down, or for a full disk";
    let remedy = "upgrade every node, and run `meshnode settings set format 3`";
    Vec::from_iter(is_missed.then(|| Check::warning("alerts", message, remedy)))
}

/// Returns `findings`, or one passed check if there are none.
fn or_ok(mut findings: Vec<Check>, subject: &str, message: impl Into<String>) -> Vec<Check> {
    if findings.is_empty() {
        let (subject, message) = (subject.into(), message.into());
        findings.push(Check { subject, status: CheckStatus::Ok, message, remedy: None });
    }
    findings
}
