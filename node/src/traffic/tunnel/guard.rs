//! The firewall table that drops traffic that should have gone into the tunnel. It holds even if
//! other programs delete the routing rules, or put their own ahead of them.

use std::collections::BTreeSet;

use mesh_core::{
    model::{VXLAN_PORT, WIREGUARD_PORT},
    routes::Tunnel,
};
use serde_json::json;

use super::{LINK, routing::SSH_PORT};
use crate::traffic::nft::{Table, any_of, field, is, is_local, jump, meta, then};

pub const TABLE: &str = "meshnode-tunnel";
const OUTSIDE: &str = "outside";

/// The table lets out exactly what the routing rules exempt.
pub fn table(tunnel: &Tunnel, listen_port: u16) -> Table {
    let (ip, icmp) = if tunnel.own_host.is_ipv4() { ("ip", 1) } else { ("ip6", 58) };
    let hosts = BTreeSet::from_iter(tunnel.node_ports.iter().map(|it| it.ip()));
    let nodes = BTreeSet::from_iter(&tunnel.node_ports);
    let nodes = Vec::from_iter(nodes.iter().map(|it| json!({"concat": [it.ip(), it.port()]})));
    let discovery = ["nd-neighbor-solicit", "nd-neighbor-advert", "nd-router-advert"];
    let exempt = [
        is(field("udp", "sport"), WIREGUARD_PORT),
        is(field("tcp", "sport"), any_of(BTreeSet::from([listen_port, SSH_PORT]))),
        is(field("tcp", "dport"), any_of([VXLAN_PORT, SSH_PORT])),
        is(json!({"concat": [field(ip, "daddr"), field("tcp", "dport")]}), any_of(nodes)),
        is(field("icmpv6", "type"), any_of(discovery)),
    ];
    let exempt = exempt.map(|it| vec![it, then("accept")]);
    let rest = vec![is(meta("l4proto"), any_of([6, 17, icmp])), then("drop")];

    let mut table = Table::new("inet", TABLE);
    table.chain(OUTSIDE, exempt.into_iter().chain([rest]));
    // Run after source NAT, so that a container's packets count as this host's, and those of a
    // bridged virtual machine do not.
    table.hook(
        "filter",
        "postrouting",
        110,
        [
            vec![is(meta("oifname"), any_of([LINK, "lo"])), then("accept")],
            vec![is(field(ip, "daddr"), any_of(hosts)), is_local("saddr"), jump(OUTSIDE)],
        ],
    );
    table
}
