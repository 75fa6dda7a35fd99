//! Which container is at each port of the bridge. The kernel says, so this holds for containers that an
//! earlier daemon started, and nothing that a container sends has a part in it.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr},
    time::Duration,
};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt};
use mesh_core::model::BRIDGE;
use rtnetlink::{
    Handle, MulticastGroup,
    packet_core::DefaultNla,
    packet_route::{
        AddressFamily,
        address::AddressAttribute,
        link::{LinkAttribute, LinkMessage},
    },
    sys::AsyncSocket,
};

use super::links::container_ports;
use crate::traffic::netlink::find;

/// From the kernel's if_addr.h.
const IFA_TARGET_NETNSID: u16 = 10;
/// A container's start is a burst of changes.
const QUIET: Duration = Duration::from_millis(20);

/// By the port's name: its container's hardware address and its own, or nothing if it may send nothing.
pub type Bindings = BTreeMap<String, Option<([u8; 6], Ipv4Addr)>>;

/// Of the containers that have an address yet. `local` are those that this node's may have.
pub async fn read(local: &BTreeSet<Ipv4Addr>) -> Result<Bindings> {
    let (mut connection, handle, _) = rtnetlink::new_connection()?;
    // Or the kernel would ignore which namespace is asked about.
    connection
        .socket_mut()
        .socket_mut()
        .set_netlink_get_strict_chk(true)
        .context("it takes Linux 4.20")?;
    tokio::spawn(connection);
    let Some(bridge) = find(&handle, BRIDGE).await else { return Ok(Bindings::new()) };
    let mut ports = container_ports(&handle, bridge.header.index).await?;
    // The earlier container keeps its address, should one with NET_ADMIN take the same.
    ports.sort_by_key(|it| it.header.index);
    let (mut bindings, mut free) = (Bindings::new(), local.clone());
    for port in ports {
        let name = port.attributes.iter().find_map(|it| {
            if let LinkAttribute::IfName(it) = it { Some(it.clone()) } else { None }
        });
        if let Some((name, (hardware, address))) = name.zip(far_end(&handle, &port).await) {
            bindings.insert(name, free.remove(&address).then_some((hardware, address)));
        }
    }
    Ok(bindings)
}

async fn far_end(handle: &Handle, port: &LinkMessage) -> Option<([u8; 6], Ipv4Addr)> {
    let namespace = port
        .attributes
        .iter()
        .find_map(|it| if let LinkAttribute::LinkNetNsId(it) = it { Some(*it) } else { None })?;
    let index = port
        .attributes
        .iter()
        .find_map(|it| if let LinkAttribute::Link(it) = it { Some(*it) } else { None })?;
    let mut link = handle.link().get().match_index(index);
    link.message_mut().attributes.push(LinkAttribute::IfNetnsId(namespace));
    let link = link.execute().try_next().await.ok()??;
    let hardware = link.attributes.iter().find_map(|it| {
        if let LinkAttribute::Address(it) = it { it[..].try_into().ok() } else { None }
    })?;
    let mut addresses = handle.address().get().set_link_index_filter(index);
    addresses.message_mut().header.family = AddressFamily::Inet;
    let target = DefaultNla::new(IFA_TARGET_NETNSID, namespace.to_ne_bytes().into());
    addresses.message_mut().attributes.push(AddressAttribute::Other(target));
    let addresses: Vec<_> = addresses.execute().try_collect().await.ok()?;
    addresses.first()?.attributes.iter().find_map(|it| match it {
        AddressAttribute::Address(IpAddr::V4(address)) => Some((hardware, *address)),
        _ => None,
    })
}

/// Calls `changed` whenever one of the host's links has come, gone or changed.
pub async fn watch_links(changed: impl Fn()) -> Result<()> {
    let (connection, _handle, mut messages) =
        rtnetlink::new_multicast_connection(&[MulticastGroup::Link])?;
    tokio::spawn(connection);
    while messages.next().await.is_some() {
        tokio::time::sleep(QUIET).await;
        while messages.try_recv().is_ok() {}
        changed();
    }
    Ok(())
}
