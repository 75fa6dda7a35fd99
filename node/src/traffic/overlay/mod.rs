//! The containers' network in the kernel: a bridge on each host, joined to the others by VXLAN, and
//! nftables for who may reach whom. No packet between containers passes through the daemon.

mod conntrack;
mod links;
mod ports;
mod rules;

use std::{collections::BTreeSet, net::Ipv4Addr, time::Instant};

use anyhow::{Context, Result};
pub use links::{allow_hairpins, gateway_in_use, underlay};
use mesh_core::{
    model::{BRIDGE, DNS_PORT},
    routes::Overlay,
};
pub use ports::watch_links;
use tokio::process::Command;

use super::{
    REPAIR_INTERVAL, REPAIR_PAUSE,
    nft::{self, apply},
};

/// What the kernel was last told, and when it was last told all of it.
#[derive(Default)]
pub struct Kernel {
    applied: Option<(Overlay, Instant)>,
    was_touched: bool,
    /// Another program has deleted the rules since.
    pub was_flushed: bool,
    /// The containers' addresses that the ports were last bound for.
    bound: Option<BTreeSet<Ipv4Addr>>,
}

impl Kernel {
    pub async fn follow(&mut self, overlay: &Overlay, links_changed: bool) -> Result<()> {
        self.was_touched = true;
        let before = self.applied.take();
        let was_flushed = std::mem::take(&mut self.was_flushed);
        let fresh =
            before.as_ref().filter(|(_, at)| !was_flushed && at.elapsed() < REPAIR_INTERVAL);
        // The rules first, so that the network is never up without them.
        let is_changed = match fresh.and_then(|(old, _)| rules::changes(old, overlay)) {
            // It fails if a firewall's reload has flushed them.
            Some(changes) => changes.is_empty() || apply(changes).await.is_ok(),
            None => false,
        };
        if !is_changed {
            apply(rules::ruleset(overlay, links::source(overlay).await)).await?;
        }
        let bound = self
            .bound
            .take()
            .filter(|it| *it == overlay.local && fresh.is_some() && !links_changed);
        if bound.is_none() {
            let bindings = ports::read(&overlay.local)
                .await
                .context("cannot read its containers' addresses")?;
            apply(rules::bindings(overlay, &bindings)).await?;
        }
        self.bound = Some(overlay.local.clone());
        if fresh.is_none_or(|(old, _)| !old.has_wiring_of(overlay)) {
            let same_peers =
                before.as_ref().is_some_and(|(old, _)| old.other_hosts == overlay.other_hosts);
            links::ensure(overlay, same_peers)
                .await
                .context("cannot make its bridge and its VXLAN")?;
            open_firewall(true).await;
        }
        for (address, service) in &overlay.virtuals {
            let earlier = before.as_ref().and_then(|(old, _)| old.virtuals.get(address));
            if earlier.is_some_and(|old| old.tasks.iter().any(|task| !service.tasks.contains(task)))
            {
                // A steady stream of datagrams would go to the withdrawn task for ever.
                conntrack::forget(rules::mark(*address))
                    .context("cannot reset a service's UDP flows")?;
            }
        }
        self.applied = Some((overlay.clone(), fresh.map_or_else(Instant::now, |(_, at)| *at)));
        Ok(())
    }

    pub async fn clear(&mut self) -> Result<()> {
        if self.was_touched {
            open_firewall(false).await;
            links::remove().await?;
            apply(rules::removal()).await?;
        }
        Ok(())
    }
}

/// Calls `flushed` whenever the rules have been deleted, as a firewall's reload does. Without them any
/// host could send into the containers' network.
pub async fn watch_rules(flushed: impl Fn()) {
    let watcher = nft::Watcher::new(rules::TABLE);
    loop {
        watcher.changed().await;
        if !nft::exists("inet", rules::TABLE).await {
            flushed();
        }
        // The daemon's own changes come in bursts, and one look covers them all.
        tokio::time::sleep(REPAIR_PAUSE).await;
    }
}

/// A firewall that denies by default, as ufw does, would keep containers from their name server and
/// from the services that listen on their host, and no table can accept what another drops. A host
/// without iptables has no such rule to get round.
async fn open_firewall(wanted: bool) {
    let port = DNS_PORT.to_string();
    let matches = [
        ["-p", "udp", "--dport", &port],
        ["-p", "tcp", "--dport", &port],
        // Only what was sent to a service's address, and led here.
        ["-m", "conntrack", "--ctstate", "DNAT"],
    ];
    for rule in matches {
        let run = async |verb: &str| {
            let mut iptables = Command::new("iptables");
            iptables
                .args(["-w", "2", verb, "INPUT", "-i", BRIDGE])
                .args(rule)
                .args(["-j", "ACCEPT"]);
            iptables.output().await.is_ok_and(|done| done.status.success())
        };
        if run("--check").await != wanted {
            run(if wanted { "--insert" } else { "--delete" }).await;
        }
    }
}
