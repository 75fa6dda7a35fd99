//! Sending what is for the other hosts into the tunnel, with rules and a routing table of its own.
//!
//! The rules name each protocol, since one for all would also catch the reverse-path check of ARP. Behind
//! each host's route is an `unreachable` one, which is what is left if the link goes.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::{Context, Result};
use futures::TryStreamExt;
use ipnet::IpNet;
use mesh_core::{
    model::{VXLAN_PORT, WIREGUARD_PORT},
    routes::Tunnel,
};
use rtnetlink::{
    Handle, IpVersion, LinkUnspec, RouteMessageBuilder,
    packet_route::{
        AddressFamily, IpProtocol,
        route::{RouteAddress, RouteAttribute, RouteMessage, RouteMetric, RouteType},
        rule::{RuleAction, RuleAttribute, RuleMessage, RulePortRange},
    },
};

use super::LINK;
use crate::traffic::netlink;

const TABLE: u32 = 7423;
/// For VXLAN, with the MTU of the way outside the tunnel. A connection between containers that is older
/// than the tunnel keeps its MSS, and VXLAN's "fragmentation needed" does not get back through a service's
/// address. So its packets go in whole, and are fragmented once they are encrypted.
const VXLAN_TABLE: u32 = 7424;
/// The priorities of the rules: ahead of a VPN's, such as Tailscale's at 5210.
const EXEMPT: u32 = 742;
const DIVERT: u32 = 743;
const CARRY_ON: u32 = 744;
/// So that a host whose tunnel is broken can still be reached from the others, to mend it.
const SSH_PORT: u16 = 22;

fn rules(tunnel: &Tunnel, listen_port: u16) -> Vec<RuleMessage> {
    use IpProtocol::{Tcp, Udp};
    use RuleAttribute::{
        Destination, DestinationPortRange as To, Goto, Priority, SourcePortRange as From, Table,
    };

    let (family, icmp) = match tunnel.own_host {
        IpAddr::V4(_) => (AddressFamily::Inet, IpProtocol::Icmp),
        IpAddr::V6(_) => (AddressFamily::Inet6, IpProtocol::from(58)),
    };
    let rule = |priority, action, attributes: Vec<RuleAttribute>| {
        let mut rule = RuleMessage::default();
        (rule.header.family, rule.header.action) = (family, action);
        rule.attributes = [vec![Priority(priority)], attributes].concat();
        rule
    };
    let port = |port| RulePortRange { start: port, end: port };
    let exempt = |protocol, port| {
        rule(
            EXEMPT,
            RuleAction::Goto,
            vec![Goto(CARRY_ON), RuleAttribute::IpProtocol(protocol), port],
        )
    };
    let mut rules = vec![
        rule(CARRY_ON, RuleAction::Nop, Vec::new()),
        exempt(Udp, From(port(WIREGUARD_PORT))),
        exempt(Tcp, From(port(listen_port))),
        exempt(Tcp, To(port(VXLAN_PORT))),
        exempt(Tcp, From(port(SSH_PORT))),
        exempt(Tcp, To(port(SSH_PORT))),
    ];
    // The default port is reserved on every host. Another may be a task's elsewhere.
    for node in tunnel.node_ports.iter().filter(|it| it.port() != VXLAN_PORT) {
        let mut rule = exempt(Tcp, To(port(node.port())));
        rule.header.dst_len = IpNet::from(node.ip()).prefix_len();
        rule.attributes.push(Destination(node.ip()));
        rules.push(rule);
    }
    rules.push(rule(
        DIVERT,
        RuleAction::ToTable,
        vec![Table(VXLAN_TABLE), RuleAttribute::IpProtocol(Udp), To(port(VXLAN_PORT))],
    ));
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
    Ok(route.table_id(TABLE).priority(priority))
}

/// From here on nothing for another node's host leaves in the clear.
pub async fn divert(tunnel: &Tunnel, listen_port: u16) -> Result<()> {
    let handle = netlink::connect()?;
    let hosts = BTreeSet::from_iter(tunnel.node_ports.iter().map(|it| it.ip()));
    for host in &hosts {
        handle
            .route()
            .add(route(*host, 2)?.kind(RouteType::Unreachable).build())
            .replace()
            .execute()
            .await?;
    }
    set_rules(&handle, &rules(tunnel, listen_port)).await?;
    remove_routes(&handle, |host| !hosts.contains(host)).await
}

pub async fn connect(tunnel: &Tunnel) -> Result<()> {
    let (handle, own) = (netlink::connect()?, tunnel.own_host);
    let link = netlink::find(&handle, LINK).await.context("its link has vanished")?.header.index;
    handle
        .link()
        .set(LinkUnspec::new_with_index(link).mtu(tunnel.mtu).up().build())
        .execute()
        .await?;
    // Peers take only this source, and it is the one that a container's packets are then given.
    handle.address().add(link, own, IpNet::from(own).prefix_len()).replace().execute().await?;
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

pub async fn remove() -> Result<()> {
    let handle = netlink::connect()?;
    set_rules(&handle, &[]).await?;
    remove_routes(&handle, |_| true).await?;
    if let Some(link) = netlink::find(&handle, LINK).await {
        handle.link().del(link.header.index).execute().await?;
    }
    Ok(())
}

/// It adds before it removes, so that there is no gap.
async fn set_rules(handle: &Handle, wanted: &[RuleMessage]) -> Result<()> {
    let mut present = Vec::new();
    for version in [IpVersion::V4, IpVersion::V6] {
        // A kernel may lack a family, or rules altogether.
        present.extend(
            handle.rule().get(version).execute().try_collect::<Vec<_>>().await.unwrap_or_default(),
        );
    }
    let is_ours = |rule: &RuleMessage| {
        let has = |it| rule.attributes.contains(&it);
        has(RuleAttribute::Priority(EXEMPT)) && has(RuleAttribute::Goto(CARRY_ON))
            || has(RuleAttribute::Priority(DIVERT))
                && [TABLE, VXLAN_TABLE].into_iter().any(|it| has(RuleAttribute::Table(it)))
            || has(RuleAttribute::Priority(CARRY_ON)) && rule.header.action == RuleAction::Nop
    };
    present.retain(is_ours);
    // The kernel lists a rule with more than it was given.
    let is_same = |own: &RuleMessage, listed: &RuleMessage| {
        (own.header.family, own.header.dst_len) == (listed.header.family, listed.header.dst_len)
            && own.attributes.iter().all(|it| listed.attributes.contains(it))
    };
    for rule in wanted.iter().filter(|own| !present.iter().any(|it| is_same(own, it))) {
        let mut request = handle.rule().add().replace();
        *request.message_mut() = rule.clone();
        request.execute().await?;
    }
    // From the last, as the nodes' own traffic must stay exempt for as long as any is diverted.
    for rule in
        present.into_iter().rev().filter(|listed| !wanted.iter().any(|it| is_same(it, listed)))
    {
        handle.rule().del(rule).execute().await?;
    }
    Ok(())
}

async fn remove_routes(handle: &Handle, is_gone: impl Fn(&IpAddr) -> bool) -> Result<()> {
    let host = |route: &RouteMessage| {
        route.attributes.iter().find_map(|it| match it {
            RouteAttribute::Destination(RouteAddress::Inet(ip)) => Some(IpAddr::from(*ip)),
            RouteAttribute::Destination(RouteAddress::Inet6(ip)) => Some(IpAddr::from(*ip)),
            _ => None,
        })
    };
    let routes = handle.route().get(RouteMessageBuilder::<IpAddr>::new().build()).execute();
    let is_ours = |it: &RouteMessage| {
        std::future::ready(
            [TABLE, VXLAN_TABLE]
                .into_iter()
                .any(|table| it.attributes.contains(&RouteAttribute::Table(table))),
        )
    };
    for route in routes.try_filter(is_ours).try_collect::<Vec<_>>().await? {
        if host(&route).as_ref().is_some_and(&is_gone) {
            handle.route().del(route).execute().await?;
        }
    }
    Ok(())
}
