//! The node's nftables rules, in the JSON that `nft` takes. `nft list ruleset` shows them plainly.
//!
//! They live in tables of their own, so they let nothing through that another firewall drops.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr},
};

use ipnet::Ipv4Net;
use mesh_core::{
    model::{BRIDGE, DNS_PORT, VXLAN_PORT},
    routes::{Overlay, Virtual},
};
use serde::Serialize;
use serde_json::{Value, json};

use super::{links::VXLAN, ports::Bindings};
use crate::traffic::{
    nft::{Table, any_of, delete, field, has, is, is_not, jump, meta, then},
    tunnel,
};

pub const TABLE: &str = "meshnode";
/// A separate table, because it changes whenever a container starts.
const PORTS_TABLE: &str = "meshnode-ports";
const WALLS: &str = "walls";
const FORMER_PRIMARIES: &str = "former-primaries";
const FAMILIES: [&str; 3] = ["bridge", "inet", "ip"];

fn from(addresses: impl Serialize) -> Value {
    is(field("ip", "saddr"), addresses)
}

fn to(addresses: impl Serialize) -> Value {
    is(field("ip", "daddr"), addresses)
}

fn within(subnet: Ipv4Net) -> Value {
    json!({"prefix": {"addr": subnet.network(), "len": subnet.prefix_len()}})
}

fn to_port(protocol: &str, port: u16) -> Value {
    is(field(protocol, "dport"), port)
}

/// The conntrack mark on a service's UDP flows, so that they can be found again.
pub fn mark(service: Ipv4Addr) -> u32 {
    service.to_bits()
}

pub fn removal() -> Vec<Value> {
    delete_tables().chain(delete("bridge", PORTS_TABLE)).collect()
}

fn delete_tables() -> impl Iterator<Item = Value> {
    FAMILIES.into_iter().flat_map(|it| delete(it, TABLE))
}

/// Lets a container send only IPv4 and ARP, from its own addresses. Isolation relies on those.
pub fn bindings(overlay: &Overlay, bindings: &Bindings) -> Vec<Value> {
    let (port, accept, drop) = (meta("iifname"), then("accept"), then("drop"));
    let (hardware, ip, arp) =
        (field("ether", "saddr"), field("ip", "saddr"), field("arp", "saddr ip"));
    let bound = Vec::from_iter(bindings.iter().filter_map(|(name, it)| {
        let (hardware, address) = it.as_ref()?;
        Some((name, hardware.map(|it| format!("{it:02x}")).join(":"), *address))
    }));
    let among = |key: &Value, items: Vec<Value>| {
        (!items.is_empty()).then(|| is(key.clone(), any_of(items)))
    };
    let each = |item: fn(&str, &str, Ipv4Addr) -> Value| {
        Vec::from_iter(bound.iter().map(|(name, hardware, ip)| item(name, hardware, *ip)))
    };
    let packets = among(
        &json!({"concat": [port, hardware, ip]}),
        each(|port, hardware, ip| json!({"concat": [port, hardware, ip]})),
    );
    let announcements = among(
        &json!({"concat": [port, hardware, field("arp", "saddr ether"), arp]}),
        each(|port, hardware, ip| json!({"concat": [port, hardware, hardware, ip]})),
    );
    // A container that has just started is not known yet, and may use any unclaimed address.
    let unclaimed = Vec::from_iter(
        overlay.local.iter().filter(|ip| bound.iter().all(|it| it.2 != **ip)).map(|it| json!(it)),
    );
    let (known, ours) =
        (Vec::from_iter(bindings.keys().map(|it| json!(it))), within(overlay.subnet.0));
    let rules = [
        (packets, &accept),
        (announcements, &accept),
        (among(&port, known), &drop),
        (Some(is(port.clone(), VXLAN)), &accept),
        (among(&hardware, each(|_, hardware, _| json!(hardware))), &drop),
        (among(&ip, unclaimed.clone()), &accept),
        (among(&arp, unclaimed), &accept),
        (Some(is(ip.clone(), &ours)), &drop),
        (Some(is(arp.clone(), &ours)), &drop),
    ];
    let mut table = Table::new("bridge", PORTS_TABLE);
    let rules = rules
        .into_iter()
        .filter_map(|(condition, verdict)| Some(vec![condition?, verdict.clone()]));
    table.hook("filter", "prerouting", -200, rules);
    delete("bridge", PORTS_TABLE).into_iter().chain(table.commands).collect()
}

/// `source` is the advertised address, if this host can send from it.
pub fn ruleset(overlay: &Overlay, source: Option<IpAddr>) -> Vec<Value> {
    let tables = [bridged(overlay), routed(overlay), translated(overlay, source)];
    delete_tables().chain(tables.into_iter().flat_map(|table| table.commands)).collect()
}

/// The commands that turn the ruleset of `old` into that of `new`, if only tasks have changed.
pub fn changes(old: &Overlay, new: &Overlay) -> Option<Vec<Value>> {
    if !old.has_wiring_of(new)
        || old.sealed != new.sealed
        || !old.virtuals.keys().eq(new.virtuals.keys())
    {
        return None;
    }
    let families = ["bridge", "inet"].into_iter().filter(|_| old.networks != new.networks);
    let walls = families.flat_map(|family| Table::refill(family, TABLE, WALLS, walls(new)));
    let services =
        new.virtuals.iter().zip(old.virtuals.values()).filter(|((_, new), old)| new != old);
    let services = services.flat_map(|((address, new), _)| {
        Table::refill("ip", TABLE, &service_chain(*address), service_rules(*address, new))
    });
    let resets = Some(former_primaries(new)).filter(|it| *it != former_primaries(old));
    let resets =
        resets.into_iter().flat_map(|it| Table::refill("inet", TABLE, FORMER_PRIMARIES, it));
    Some(walls.chain(services).chain(resets).collect())
}

/// Hosts reach every container, and a container reaches those that share a network with it.
fn walls(overlay: &Overlay) -> Vec<Vec<Value>> {
    let (gateways, accept) = (within(overlay.subnet.gateways()), then("accept"));
    let hosts = [vec![from(&gateways), accept.clone()], vec![to(&gateways), accept.clone()]];
    let shared =
        overlay.networks.iter().map(|it| vec![from(any_of(it)), to(any_of(it)), accept.clone()]);
    hosts.into_iter().chain(shared).chain([vec![then("drop")]]).collect()
}

/// Resets the connections that were made to a service's address while it had another primary.
fn former_primaries(overlay: &Overlay) -> Vec<Vec<Value>> {
    let replicated = overlay.virtuals.iter().filter(|(_, it)| it.is_replicated);
    let rule = |(address, service): (&Ipv4Addr, &Virtual)| {
        let conditions = [
            is(meta("l4proto"), "tcp"),
            is(json!({"ct": {"key": "direction"}}), "original"),
            is(json!({"ct": {"key": "ip daddr", "dir": "original"}}), address),
        ];
        let others = service.tasks.iter().map(|it| is_not(field("ip", "daddr"), it.address));
        conditions
            .into_iter()
            .chain(others)
            .chain([json!({"reject": {"type": "tcp reset"}})])
            .collect()
    };
    replicated.map(rule).collect()
}

fn bridged(overlay: &Overlay) -> Table {
    let mut table = Table::new("bridge", TABLE);
    table.chain(WALLS, walls(overlay));
    let ours = from(within(overlay.subnet.segment()));
    // A container keeps the MTU that it started with, and a host with a smaller one may join later.
    let opens = json!({"match": {"op": "in", "left": field("tcp", "flags"), "right": "syn"}});
    let key = json!({"tcp option": {"name": "maxseg", "field": "size"}});
    let clamp = json!({"mangle": {"key": key, "value": overlay.path_mtu().saturating_sub(40)}});
    table.hook("filter", "forward", 0, [vec![ours.clone(), opens, clamp], vec![ours, jump(WALLS)]]);
    table
}

fn routed(overlay: &Overlay) -> Table {
    let mut table = Table::new("inet", TABLE);
    let (enters, leaves, drop) =
        (is(meta("iifname"), BRIDGE), is(meta("oifname"), BRIDGE), then("drop"));
    let (vxlan, family) =
        (to_port("udp", VXLAN_PORT), if overlay.own_host.is_ipv4() { "ip" } else { "ip6" });
    let members =
        any_of(BTreeSet::from_iter(overlay.other_hosts.iter().chain([&overlay.own_host])));
    let link = match overlay.accepts_clear {
        true => is_not(meta("iifname"), BRIDGE),
        false => is(meta("iifname"), tunnel::LINK),
    };
    let from_member =
        vec![vxlan.clone(), link, is(field(family, "saddr"), &members), then("accept")];
    table.hook("filter", "input", -1, [from_member, vec![vxlan.clone(), drop.clone()]]);

    table.chain(WALLS, walls(overlay));
    table.chain(FORMER_PRIMARIES, former_primaries(overlay));
    let forward = [
        // A container's packets leave with its host's address, so peers would trust them.
        Some(vec![vxlan, is(field(family, "daddr"), &members), drop.clone()]),
        Some(vec![has("status", &["dnat"]), jump(FORMER_PRIMARIES)]),
        Some(vec![has("state", &["established", "related"]), then("accept")]),
        // By now, only a service with no healthy task still has its address untranslated.
        Some(vec![enters.clone(), to(within(overlay.subnet.services())), json!({"reject": {}})]),
        Some(vec![enters, leaves.clone(), jump(WALLS)]),
        (!overlay.sealed.is_empty()).then(|| vec![from(any_of(&overlay.sealed)), drop.clone()]),
        // From outside, only through a port that the engine publishes.
        Some(vec![leaves.clone(), has("status", &["dnat"]), then("accept")]),
        Some(vec![leaves, drop]),
    ];
    table.hook("filter", "forward", -1, forward.into_iter().flatten());
    table
}

fn translated(overlay: &Overlay, source: Option<IpAddr>) -> Table {
    let mut table = Table::new("ip", TABLE);
    let (enters, gateway) = (is(meta("iifname"), BRIDGE), overlay.gateway);
    let to_names = |protocol| {
        let redirect = json!({"dnat": {"addr": gateway, "port": DNS_PORT}});
        vec![enters.clone(), to(gateway), to_port(protocol, 53), redirect]
    };
    let mut rules = Vec::from(["udp", "tcp"].map(to_names));
    for (address, service) in &overlay.virtuals {
        let name = service_chain(*address);
        table.chain(&name, service_rules(*address, service));
        rules.push(vec![enters.clone(), to(address), jump(&name)]);
    }
    // Run before the engine's own rules.
    table.hook("nat", "prerouting", -101, rules);
    // The reply must come back through this host, to be translated back.
    let rule = vec![
        is(meta("oifname"), BRIDGE),
        from(within(overlay.subnet.segment())),
        has("status", &["dnat"]),
        then("masquerade"),
    ];
    // The engine would masquerade these, and the kernel ends a masqueraded connection when its
    // route changes, as it does when encryption is turned on.
    let to_hosts =
        source.filter(|it| it.is_ipv4() && !overlay.other_hosts.is_empty()).map(|source| {
            let ours = from(within(overlay.subnet.segment()));
            vec![ours, to(any_of(&overlay.other_hosts)), json!({"snat": {"addr": source}})]
        });
    table.hook("nat", "postrouting", 99, [rule].into_iter().chain(to_hosts));
    table
}

fn service_chain(address: Ipv4Addr) -> String {
    format!("service-{address}")
}

fn service_rules(address: Ipv4Addr, service: &Virtual) -> Vec<Vec<Value>> {
    let marking = vec![
        is(meta("l4proto"), "udp"),
        json!({"mangle": {"key": {"ct": {"key": "mark"}}, "value": mark(address)}}),
    ];
    [marking].into_iter().chain(balance(service)).collect()
}

/// Round robin: the first of n tasks takes every nth connection, and leaves the rest to the others.
fn balance(Virtual { tasks, is_awaited, .. }: &Virtual) -> Vec<Vec<Value>> {
    let take_turns = |conditions: Vec<Value>, destinations: Vec<Value>| {
        let count = destinations.len();
        destinations.into_iter().enumerate().map(move |(position, destination)| {
            let is_its_turn = is(json!({"numgen": {"mode": "inc", "mod": count - position}}), 0);
            [conditions.clone(), vec![is_its_turn, json!({"dnat": destination})]].concat()
        })
    };
    // Drop rather than refuse, so that the client's kernel retries until the task is there.
    let mut rules = Vec::from_iter(is_awaited.then(|| vec![then("drop")]));
    // A process's ports are mapped to host ports. A container gets every port unchanged.
    for port in tasks.iter().flat_map(|task| task.ports.keys()).collect::<BTreeSet<_>>() {
        let sockets = tasks.iter().filter_map(|task| task.socket(*port));
        let sockets: Vec<_> =
            sockets.map(|it| json!({"addr": it.ip(), "port": it.port()})).collect();
        rules.extend(
            ["tcp", "udp"]
                .into_iter()
                .flat_map(|it| take_turns(vec![to_port(it, *port)], sockets.clone())),
        );
    }
    let whole = tasks.iter().filter(|task| task.ports.is_empty());
    rules.extend(take_turns(Vec::new(), whole.map(|task| json!({"addr": task.address})).collect()));
    rules
}
