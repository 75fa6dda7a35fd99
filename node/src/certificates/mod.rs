//! The ACME client. It runs on the leader, and orders certificates for the whole mesh.
//!
//! What to order and when is decided in [`view::certificates`].

mod account;
mod added_hosts;
mod authority;
mod dns;
mod dns_command;
mod order;
mod renewal_info;
mod report;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use account::Accounts;
use futures::{StreamExt, stream::FuturesUnordered};
use mesh_core::catalog::{
    Catalog, CertificateCommand, Command,
    view::{
        self,
        certificates::{Validation, challenge_name},
    },
};
use mesh_os::clock;
use order::AcmeClient;
use renewal_info::Suggestions;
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
    let (accounts, suggestions) = (Accounts::new(&replica), Suggestions::default());
    let client = AcmeClient { replica: &replica, net: &net, alive, accounts: &accounts };
    tokio::join!(
        keep_ordering(&client, &suggestions),
        suggestions.keep_current(&replica, &accounts),
        added_hosts::keep_looking_up(&replica),
    );
}

async fn keep_ordering(client: &AcmeClient<'_>, suggestions: &Suggestions) {
    let replica = client.replica;
    let (mut ordering, mut orders) = (BTreeSet::new(), FuturesUnordered::new());
    let (mut wanted, mut wanted_at) = (BTreeMap::new(), None);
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
            Some(name) = orders.next() => drop(ordering.remove(&name)),
            () = tick => {}
        }
        if !is_in_charge(replica) {
            // Running orders continue: one that the next leader restarts can record nothing.
            continue;
        }
        let catalog = replica.catalog();
        if wanted_at.replace(catalog.index) != Some(catalog.index) {
            wanted = view::certificates::hosts_to_certify(&catalog);
            forget_one(replica, &catalog, &wanted);
        }
        let suggested = |host: &str| suggestions.renewal_of(&catalog, host);
        for (host, validation) in
            view::certificates::due(&catalog, &wanted, suggested, clock::wall())
        {
            // A wildcard and its domain have one record, which many providers can only overwrite.
            let name = challenge_name(host);
            if ordering.len() < ORDERS_AT_ONCE && ordering.insert(name.clone()) {
                let (catalog, host) = (catalog.clone(), host.clone());
                orders.push(async move {
                    client.order(&catalog, &host, validation).await;
                    name
                });
            }
        }
    }
}

fn is_in_charge(replica: &Replica) -> bool {
    replica.leads_a_quorum() && *replica.registered.borrow()
}

/// Waits for `pause`, and then until this node is in charge of a catalog that `has_work`.
async fn next_round(
    replica: &Replica,
    pause: Duration,
    has_work: impl Fn(&Catalog) -> bool,
) -> Arc<Catalog> {
    loop {
        sleep(pause).await;
        let _ = replica.subscribe().wait_for(|it| has_work(&it.catalog)).await;
        if replica.until_leading().await && is_in_charge(replica) {
            return replica.catalog();
        }
    }
}

/// Forgets one obsolete host. The write changes the catalog, which triggers the next call.
fn forget_one(replica: &Arc<Replica>, catalog: &Catalog, wanted: &BTreeMap<String, Validation>) {
    if let Some(host) = view::certificates::obsolete(catalog, wanted, clock::wall()) {
        let (replica, command) = (replica.clone(), CertificateCommand::Forget(host.clone()));
        tokio::spawn(async move { replica.write(Command::Certificate(command)).await });
    }
}
