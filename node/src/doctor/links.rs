//! Checks this node's network link to every other node.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use mesh_api::Check;
use mesh_core::{
    model::{Node, VXLAN_PORT},
    routes::Overlay,
    text,
};
use mesh_gateway::dns;
use mesh_os::clock;
use mesh_wire::peer::{Echo, Echoed, Refusal};

use super::or_ok;
use crate::{
    catalog::Replica,
    net::Net,
    traffic::{Router, trial},
};

const TIMEOUT: Duration = Duration::from_secs(4);
const NODES_AT_ONCE: usize = 64;
const PADDING_BYTES: usize = 16 << 10;
/// Safety does not depend on the clocks agreeing, but timeouts, holds and the order of logs do.
const CLOCK_SKEW: Duration = Duration::from_secs(1);
/// Beyond it, a vote may not come back within an election.
const ROUND_TRIP: Duration = Duration::from_millis(700);
const PROBE_ATTEMPTS: usize = 3;
const PROBE_TIMEOUT: Duration = Duration::from_millis(500);
const IP_AND_UDP_HEADERS: usize = 28;
const MTU_REMEDY: &str =
    "lower the MTU of this host's interface to what the path carries, and restart meshnode";

pub async fn examine(net: &Arc<Net>, replica: &Replica, router: &Router) -> Vec<Check> {
    let (catalog, overlay) = (replica.catalog(), router.applied_overlay().and_then(Result::ok));
    let mut others: Vec<_> = catalog.nodes.values().filter(|node| node.id != net.me).collect();
    others.sort_by_key(|node| node.name());
    let links: Vec<_> = others.into_iter().map(|node| link(net, node, overlay.as_ref())).collect();
    stream::iter(links).buffered(NODES_AT_ONCE).concat().await
}

async fn link(net: &Arc<Net>, node: &Node, overlay: Option<&Overlay>) -> Vec<Check> {
    let (subject, address) = (&format!("link to {}", node.name()), node.profile.address);
    let echo = |bytes| net.call(node.id, Echo { padding: vec![0; bytes].into() }, TIMEOUT);
    // The first call also connects, and so is not timed.
    let timed = async {
        echo(0).await?;
        let sent = clock::wall();
        echo(0).await.map(|echoed| (sent, echoed, clock::wall()))
    };
    let (sent, Echoed { at, gateway }, received) = match timed.await {
        Ok(timed) => timed,
        Err(error) if matches!(error.downcast_ref(), Some(Refusal::Unreadable(_))) => {
            let message = "that node runs meshnode 0.1, which cannot work with this version";
            return vec![Check::warning(subject, message, "upgrade that node to 0.2 first")];
        }
        Err(error) => {
            let remedy = format!(
                "check that its daemon is running, and that TCP port {} is open to this host",
                address.port()
            );
            return vec![Check::problem(
                subject,
                format!("cannot reach {address}: {error:#}"),
                &remedy,
            )];
        }
    };
    let (round_trip, skew) = (received.since(sent), sent.since(at).max(at.since(received)));
    let mut findings = Vec::new();
    if skew > CLOCK_SKEW {
        let message = format!("the two clocks are {} apart", text::duration(skew));
        findings.push(Check::problem(
            subject,
            message,
            "run an NTP client on both hosts, for example with `timedatectl set-ntp true`",
        ));
    }
    if round_trip > ROUND_TRIP {
        let message = format!(
            "a round trip takes {}, which may make leader elections fail",
            text::duration(round_trip)
        );
        findings.push(Check::warning(subject, message, "run a separate mesh at that site"));
    }
    let mut state =
        format!("a round trip takes {}, and the clocks agree", text::duration(round_trip));
    if echo(PADDING_BYTES).await.is_err() {
        findings.push(Check::problem(
            subject,
            "small packets get through, and full ones do not",
            MTU_REMEDY,
        ));
    } else if let Some((overlay, gateway)) = overlay.zip(gateway) {
        findings.extend(containers(net, subject, gateway, overlay).await);
        state += &format!("; containers' packets of {} bytes get through", overlay.path_mtu());
    }
    or_ok(findings, subject, state)
}

async fn containers(
    net: &Net,
    subject: &str,
    gateway: std::net::Ipv4Addr,
    overlay: &Overlay,
) -> Option<Check> {
    let mtu = overlay.path_mtu();
    let gets_through = async |bytes| {
        for _ in 0..PROBE_ATTEMPTS {
            if dns::probe(gateway, bytes, net.allowing_for_distance(PROBE_TIMEOUT)).await {
                return true;
            }
        }
        false
    };
    if !gets_through(0).await {
        let remedy = &match overlay.is_encrypted {
            true => trial::remedy(),
            false => format!("open UDP port {VXLAN_PORT} between the two hosts, both ways"),
        };
        return Some(Check::problem(subject, "containers' packets do not get through", remedy));
    }
    let is_too_large = !gets_through((mtu as usize).saturating_sub(IP_AND_UDP_HEADERS)).await;
    is_too_large.then(|| {
        Check::problem(
            subject,
            format!("containers' packets of {mtu} bytes do not get through"),
            MTU_REMEDY,
        )
    })
}
