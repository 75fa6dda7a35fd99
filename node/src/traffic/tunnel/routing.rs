//! Routing traffic for other hosts into the tunnel, with policy rules and a separate table.
//!
//! The rules name each protocol, because a rule for all would also catch ARP's reverse-path check.
//! Behind each host's route is an `unreachable` one, which remains if the link disappears.
//!
//! Rules and routes are marked as the kernel's own, since systemd-networkd deletes all others.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt};
use ipnet::IpNet;
use mesh_core::{
    model::{VXLAN_PORT, WIREGUARD_PORT},
    routes::Tunnel,
};
use rtnetlink::{
    Handle, IpVersion, LinkUnspec, MulticastGroup, RouteMessageBuilder,
    packet_core::NetlinkPayload,
    packet_route::{
        AddressFamily, IpProtocol, RouteNetlinkMessage,
        address::AddressAttribute,
        link::{LinkAttribute, LinkFlags},
        route::{
            RouteAddress, RouteAttribute, RouteMessage, RouteMetric, RouteProtocol, RouteType,
        },
        rule::{RuleAction, RuleAttribute, RuleMessage, RulePortRange},
    },
};

use super::LINK;
use crate::traffic::netlink;

const TABLE: u32 = 7423;
/// A table for VXLAN, with the MTU of the path outside the tunnel. A connection that predates the
/// tunnel keeps its MSS, and VXLAN's "fragmentation needed" does not get back through a service's
/// address. So its packets enter whole, and are fragmented after encryption.
const VXLAN_TABLE: u32 = 7424;
/// The priorities of the rules: ahead of a VPN's, such as Tailscale's at 5210.
const EXEMPT: u32 = 742;
const DIVERT: u32 = 743;
const CARRY_ON: u32 = 744;
/// Exempt, so that a host whose tunnel is broken can still be reached from the others and fixed.
pub const SSH_PORT: u16 = 22;

fn rule(
    tunnel: &Tunnel,
    priority: u32,
    action: RuleAction,
    attributes: Vec<RuleAttribute>,
) -> RuleMessage {
    let family = if tunnel.own_host.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    let mut rule = RuleMessage::default();
    (rule.header.family, rule.header.action) = (family, action);
    let common =
        [RuleAttribute::Priority(priority), RuleAttribute::Protocol(RouteProtocol::Kernel)];
    rule.attributes = common.into_iter().chain(attributes).collect();
    rule
}

fn rules(tunnel: &Tunnel, listen_port: u16) -> Vec<RuleMessage> {
    use IpProtocol::{Tcp, Udp};
    use RuleAttribute::{
        Destination, DestinationPortRange as To, Goto, SourcePortRange as From, Table,
    };

    let icmp = if tunnel.own_host.is_ipv4() { IpProtocol::Icmp } else { IpProtocol::from(58) };
    let rule = |priority, action, attributes| rule(tunnel, priority, action, attributes);
    let port = |port| RulePortRange { start: port, end: port };
    let exempt = |protocol, port| {
        let attributes = vec![Goto(CARRY_ON), RuleAttribute::IpProtocol(protocol), port];
        rule(EXEMPT, RuleAction::Goto, attributes)
    };
    let mut rules = vec![
        rule(CARRY_ON, RuleAction::Nop, Vec::new()),
        exempt(Udp, From(port(WIREGUARD_PORT))),
        exempt(Tcp, From(port(listen_port))),
        exempt(Tcp, To(port(VXLAN_PORT))),
        exempt(Tcp, From(port(SSH_PORT))),
        exempt(Tcp, To(port(SSH_PORT))),
    ];
    // The default port is reserved on every host. Any other port may be a task's on another host.
    for node in tunnel.node_ports.iter().filter(|it| it.port() != VXLAN_PORT) {
        let mut rule = exempt(Tcp, To(port(node.port())));
        rule.header.dst_len = IpNet::from(node.ip()).prefix_len();
        rule.attributes.push(Destination(node.ip()));
        rules.push(rule);
    }
    let vxlan = vec![Table(VXLAN_TABLE), RuleAttribute::IpProtocol(Udp), To(port(VXLAN_PORT))];
    rules.push(rule(DIVERT, RuleAction::ToTable, vxlan));
    // An ICMP error quotes the packet that caused it.
    let divert = |protocol| {
        rule(DIVERT, RuleAction::ToTable, vec![Table(TABLE), RuleAttribute::IpProtocol(protocol)])
    };
    rules.extend([Tcp, Udp, icmp].map(divert));
    rules
}

fn route(host: IpAddr, priority: u32) -> Result<RouteMessageBuilder<IpAddr>> {
    let route = RouteMessageBuilder::<IpAddr>::new()
        .destination_prefix(host, IpNet::from(host).prefix_len())?;
    Ok(route.table_id(TABLE).priority(priority).protocol(RouteProtocol::Kernel))
}

/// From here on nothing for another node's host leaves in the clear.
pub async fn divert(tunnel: &Tunnel, listen_port: u16) -> Result<()> {
    let handle = netlink::connect()?;
    let hosts = BTreeSet::from_iter(tunnel.node_ports.iter().map(|it| it.ip()));
    for host in &hosts {
        let unreachable = route(*host, 2)?.kind(RouteType::Unreachable).build();
        handle.route().add(unreachable).replace().execute().await?;
    }
    set_rules(&handle, &rules(tunnel, listen_port)).await?;
    remove_routes(&handle, |host| !hosts.contains(host)).await
}

/// Sends into the tunnel only what is bound to its link.
pub async fn admit_probes(tunnel: &Tunnel) -> Result<()> {
    let bound = vec![RuleAttribute::Table(TABLE), RuleAttribute::Oifname(LINK.into())];
    set_rules(&netlink::connect()?, &[rule(tunnel, DIVERT, RuleAction::ToTable, bound)]).await
}

pub async fn connect(tunnel: &Tunnel) -> Result<()> {
    let (handle, own) = (netlink::connect()?, tunnel.own_host);
    let link = netlink::index_of(&handle, LINK).await;
    let link = link.context("the tunnel's link has been deleted")?;
    let settings = LinkUnspec::new_with_index(link).mtu(tunnel.mtu).up().build();
    handle.link().set(settings).execute().await?;
    // WireGuard checks each source itself. A strict check of the reverse path would drop the
    // probes, and the packets of a peer that has begun to encrypt a moment before this node.
    let _ = std::fs::write(format!("/proc/sys/net/ipv4/conf/{LINK}/rp_filter"), "2");
    // Peers accept only this source address, and containers' packets are translated to it.
    handle.address().add(link, own, IpNet::from(own).prefix_len()).replace().execute().await?;
    // The host would go on answering for an address that it no longer has.
    let addresses: Vec<_> =
        handle.address().get().set_link_index_filter(link).execute().try_collect().await?;
    for old in
        addresses.into_iter().filter(|it| !it.attributes.contains(&AddressAttribute::Address(own)))
    {
        handle.address().del(old).execute().await?;
    }
    for host in tunnel.peers.keys() {
        let through = || anyhow::Ok(route(*host, 1)?.output_interface(link).pref_source(own)?);
        let mut for_vxlan = through()?.table_id(VXLAN_TABLE).build();
        for_vxlan
            .attributes
            .push(RouteAttribute::Metrics(vec![RouteMetric::Mtu(tunnel.outer_mtu())]));
        for route in [through()?.build(), for_vxlan] {
            handle.route().add(route).replace().execute().await?;
        }
    }
    Ok(())
}

pub async fn remove_rules() -> Result<()> {
    set_rules(&netlink::connect()?, &[]).await
}

/// Removes the routes and the link.
pub async fn remove() -> Result<()> {
    let handle = netlink::connect()?;
    remove_routes(&handle, |_| true).await?;
    netlink::delete(&handle, LINK).await
}

/// The parts set by [`divert`] and [`connect`] that are missing from the kernel right now.
pub async fn missing(tunnel: &Tunnel, listen_port: u16) -> Result<Vec<&'static str>> {
    let handle = netlink::connect()?;
    let (present, routes) = (own_rules(&handle).await, own_routes(&handle).await?);
    let has_rules =
        rules(tunnel, listen_port).iter().all(|own| present.iter().any(|it| is_same(own, it)));
    let routes = BTreeSet::from_iter(routes.iter().filter_map(|it| {
        Some((table_of(it)?, destination(it)?, it.header.kind == RouteType::Unreachable))
    }));
    let backstops = tunnel.node_ports.iter().map(|it| (TABLE, it.ip(), true));
    let through =
        tunnel.peers.keys().flat_map(|it| [(TABLE, *it, false), (VXLAN_TABLE, *it, false)]);
    let has_routes = backstops.chain(through).all(|it| routes.contains(&it));
    let is_up = netlink::find(&handle, LINK)
        .await
        .is_some_and(|it| it.header.flags.contains(LinkFlags::Up));
    let parts = [("routing rules", has_rules), ("routes", has_routes), ("link", is_up)];
    Ok(parts.into_iter().filter(|(_, is_there)| !is_there).map(|(name, _)| name).collect())
}

/// Calls `disturbed` whenever one of those parts may have gone.
pub async fn watch(disturbed: impl Fn()) -> Result<()> {
    use MulticastGroup::{Ipv4Ifaddr, Ipv4Route, Ipv4Rule, Ipv6Route, Ipv6Rule, Link};
    use RouteNetlinkMessage::{DelAddress, DelLink, DelRoute, DelRule, NewLink};

    let groups = [Link, Ipv4Ifaddr, Ipv4Route, Ipv4Rule, Ipv6Route, Ipv6Rule];
    let (connection, _handle, mut messages) = rtnetlink::new_multicast_connection(&groups)?;
    tokio::spawn(connection);
    while let Some((message, _)) = messages.next().await {
        let matters = match message.payload {
            NetlinkPayload::InnerMessage(DelRule(rule)) => is_ours(&rule),
            NetlinkPayload::InnerMessage(DelRoute(route)) => table_of(&route).is_some(),
            // The kernel silently removes IPv4 routes along with their link or source address.
            NetlinkPayload::InnerMessage(NewLink(link) | DelLink(link)) => {
                link.attributes.contains(&LinkAttribute::IfName(LINK.into()))
            }
            NetlinkPayload::InnerMessage(DelAddress(address)) => {
                address.attributes.contains(&AddressAttribute::Label(LINK.into()))
            }
            NetlinkPayload::Overrun(_) => true,
            _ => false,
        };
        if matters {
            disturbed();
        }
    }
    Ok(())
}

fn is_ours(rule: &RuleMessage) -> bool {
    let has = |it| rule.attributes.contains(&it);
    has(RuleAttribute::Priority(EXEMPT)) && has(RuleAttribute::Goto(CARRY_ON))
        || has(RuleAttribute::Priority(DIVERT))
            && [TABLE, VXLAN_TABLE].into_iter().any(|it| has(RuleAttribute::Table(it)))
        || has(RuleAttribute::Priority(CARRY_ON)) && rule.header.action == RuleAction::Nop
}

/// The kernel lists a rule with more attributes than it was given.
fn is_same(own: &RuleMessage, listed: &RuleMessage) -> bool {
    (own.header.family, own.header.dst_len) == (listed.header.family, listed.header.dst_len)
        && own.attributes.iter().all(|it| listed.attributes.contains(it))
}

async fn own_rules(handle: &Handle) -> Vec<RuleMessage> {
    let mut present = Vec::new();
    for version in [IpVersion::V4, IpVersion::V6] {
        // A kernel may not support an address family, or routing rules at all.
        present.extend(
            handle.rule().get(version).execute().try_collect::<Vec<_>>().await.unwrap_or_default(),
        );
    }
    present.retain(is_ours);
    present
}

/// Adds before it removes, so that there is no gap.
async fn set_rules(handle: &Handle, wanted: &[RuleMessage]) -> Result<()> {
    let present = own_rules(handle).await;
    for rule in wanted.iter().filter(|own| !present.iter().any(|it| is_same(own, it))) {
        let mut request = handle.rule().add().replace();
        *request.message_mut() = rule.clone();
        request.execute().await?;
    }
    // In reverse, because the nodes' own traffic must stay exempt while any is diverted.
    for rule in
        present.into_iter().rev().filter(|listed| !wanted.iter().any(|it| is_same(it, listed)))
    {
        handle.rule().del(rule).execute().await?;
    }
    Ok(())
}

/// `None` unless the route is in one of the tunnel's tables.
fn table_of(route: &RouteMessage) -> Option<u32> {
    [TABLE, VXLAN_TABLE]
        .into_iter()
        .find(|it| route.attributes.contains(&RouteAttribute::Table(*it)))
}

fn destination(route: &RouteMessage) -> Option<IpAddr> {
    route.attributes.iter().find_map(|it| match it {
        RouteAttribute::Destination(RouteAddress::Inet(ip)) => Some(IpAddr::from(*ip)),
        RouteAttribute::Destination(RouteAddress::Inet6(ip)) => Some(IpAddr::from(*ip)),
        _ => None,
    })
}

async fn own_routes(handle: &Handle) -> Result<Vec<RouteMessage>> {
    let routes = handle.route().get(RouteMessageBuilder::<IpAddr>::new().build()).execute();
    Ok(routes.try_filter(|it| std::future::ready(table_of(it).is_some())).try_collect().await?)
}

async fn remove_routes(handle: &Handle, is_gone: impl Fn(&IpAddr) -> bool) -> Result<()> {
    for route in own_routes(handle).await? {
        if destination(&route).as_ref().is_some_and(&is_gone) {
            handle.route().del(route).execute().await?;
        }
    }
    Ok(())
}
