//! The ACME client. It runs on the leader, and orders certificates for the whole mesh.
//!
//! When to order is decided in [`mesh_core::catalog::Certificates`].

mod authority;
mod order;
mod report;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use mesh_core::catalog::{Catalog, CertificateCommand, Command, view};
use mesh_os::clock;
use order::AcmeClient;
pub use report::{check_own, describe, problems};
use tokio::time::sleep;

use crate::{
    catalog::Replica,
    net::{Alive, Net},
};

const ORDERS_AT_ONCE: usize = 16;
const TICK: Duration = Duration::from_millis(250);
/// Used while no host needs a certificate.
const IDLE_TICK: Duration = Duration::from_secs(1);

pub async fn keep_current(replica: Arc<Replica>, net: Arc<Net>, alive: Alive) {
    let client = &AcmeClient::new(replica.clone(), net, alive);
    let (mut ordering, mut orders) = (BTreeSet::new(), FuturesUnordered::new());
    let (mut wanted, mut wanted_at) = (BTreeSet::new(), None);
    loop {
        let tick = async {
            replica.until_leading().await;
            if wanted.is_empty() {
                let _ =
                    replica.subscribe().wait_for(|it| Some(it.catalog.index) != wanted_at).await;
            }
            sleep(if wanted.is_empty() { IDLE_TICK } else { TICK }).await;
        };
        tokio::select! {
            Some(host) = orders.next() => drop(ordering.remove(&host)),
            () = tick => {}
        }
        if !replica.leads_a_quorum() || !*replica.registered.borrow() {
            // Running orders continue: one that the next leader restarts can record nothing.
            continue;
        }
        let (catalog, now) = (replica.catalog(), clock::wall());
        if wanted_at.replace(catalog.index) != Some(catalog.index) {
            wanted = view::ingress::hosts_to_certify(&catalog);
            forget_one(&replica, &catalog, &wanted);
        }
        let Some(directory) = &catalog.settings.ingress.acme_directory else { continue };
        let mut due: Vec<_> = wanted
            .difference(&ordering)
            .map(|it| (catalog.certificates.due(it, directory), it.clone()))
            .collect();
        // Most overdue first, so that hosts that keep failing do not starve the others.
        due.retain(|(at, _)| *at <= now);
        due.sort();
        for (_, host) in due.into_iter().take(ORDERS_AT_ONCE - ordering.len()) {
            ordering.insert(host.clone());
            let catalog = catalog.clone();
            orders.push(async move {
                client.order(&catalog, &host).await;
                host
            });
        }
    }
}

/// Forgets one obsolete host. The write changes the catalog, which triggers the next call.
fn forget_one(replica: &Arc<Replica>, catalog: &Catalog, wanted: &BTreeSet<String>) {
    if let Some(host) = catalog.certificates.obsolete(wanted, clock::wall()).next() {
        let (replica, command) = (replica.clone(), CertificateCommand::Forget(host.clone()));
        tokio::spawn(async move { replica.write(Command::Certificate(command)).await });
    }
}
