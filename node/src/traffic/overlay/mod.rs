//! The container network in the kernel: a bridge on each host, joined to the others by VXLAN, and
//! nftables rules for isolation. No packet between containers passes through the daemon.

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

/// What was last applied to the kernel, and when it was last applied in full.
#[derive(Default)]
pub struct Kernel {
    applied: Option<(Overlay, Instant)>,
    was_touched: bool,
    /// The containers' addresses that the ports were last bound for.
    bound: Option<BTreeSet<Ipv4Addr>>,
}

impl Kernel {
    /// `was_flushed` means that another program has deleted the rules since the last call.
    pub async fn follow(
        &mut self,
        overlay: &Overlay,
        was_flushed: bool,
        links_changed: bool,
    ) -> Result<()> {
        self.was_touched = true;
        let before = self.applied.take();
        let fresh =
            before.as_ref().filter(|(_, at)| !was_flushed && at.elapsed() < REPAIR_INTERVAL);
        // The rules first, so that the network is never up without them.
        let is_changed = match fresh.and_then(|(old, _)| rules::changes(old, overlay)) {
            // This fails if a firewall reload has flushed the rules.
            Some(changes) => changes.is_empty() || apply(changes).await.is_ok(),
            None => false,
        };
        if !is_changed {
            apply(rules::ruleset(overlay, links::source(overlay).await)).await?;
        }
        let is_bound = self.bound.take().is_some_and(|it| it == overlay.local);
        if !is_bound || fresh.is_none() || links_changed {
            let bindings = ports::read(&overlay.local).await;
            let bindings = bindings.context("cannot read the containers' addresses")?;
            apply(rules::bindings(overlay, &bindings)).await?;
        }
        self.bound = Some(overlay.local.clone());
        if fresh.is_none_or(|(old, _)| !old.has_wiring_of(overlay)) {
            let same_peers =
                before.as_ref().is_some_and(|(old, _)| old.other_hosts == overlay.other_hosts);
            links::ensure(overlay, same_peers)
                .await
                .context("cannot create the bridge and the VXLAN device")?;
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

/// Calls `flushed` whenever the rules are deleted, such as by a firewall reload. Without them any
/// host could send into the container network.
pub async fn watch_rules(flushed: impl Fn()) {
    let watcher = nft::Watcher::new(rules::TABLE);
    loop {
        watcher.changed().await;
        if !nft::exists("inet", rules::TABLE).await {
            flushed();
        }
        // The daemon's own changes come in bursts, and one check covers them all.
        tokio::time::sleep(REPAIR_PAUSE).await;
    }
}

/// A default-deny firewall such as ufw would keep containers from their name server and from
/// services on their host, and no nftables table can accept what another drops. A host without
/// iptables has no such rule to work around.
async fn open_firewall(wanted: bool) {
    let port = DNS_PORT.to_string();
    let matches = [
        ["-p", "udp", "--dport", &port],
        ["-p", "tcp", "--dport", &port],
        // Only traffic that was sent to a service's address, and translated to this host.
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
