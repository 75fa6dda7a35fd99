//! Which container is at each port of the bridge. This is read from the kernel, so it covers
//! containers that an earlier daemon started, and a container cannot forge it.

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
use crate::traffic::netlink::{attributes, index_of};

/// From the kernel's if_addr.h.
const IFA_TARGET_NETNSID: u16 = 10;
/// A container's start is a burst of changes.
const QUIET: Duration = Duration::from_millis(20);

/// For each port, its container's MAC and IP address, or `None` if the port may send nothing.
pub type Bindings = BTreeMap<String, Option<([u8; 6], Ipv4Addr)>>;

/// Reads the containers that already have an address. `local` are the addresses allowed here.
pub async fn read(local: &BTreeSet<Ipv4Addr>) -> Result<Bindings> {
    let (mut connection, handle, _) = rtnetlink::new_connection()?;
    // Without strict checking, the kernel would ignore the namespace in a request.
    let strict = connection.socket_mut().socket_mut().set_netlink_get_strict_chk(true);
    strict.context("Linux 4.20 or later is required")?;
    tokio::spawn(connection);
    let Some(bridge) = index_of(&handle, BRIDGE).await else { return Ok(Bindings::new()) };
    let mut ports = container_ports(&handle, bridge).await?;
    // The earlier container keeps its address if one with NET_ADMIN takes the same.
    ports.sort_by_key(|it| it.header.index);
    let (mut bindings, mut free) = (Bindings::new(), local.clone());
    for port in ports {
        let name = attributes!(port, LinkAttribute::IfName(it) => it.clone()).next();
        if let Some((name, (hardware, address))) = name.zip(far_end(&handle, &port).await) {
            bindings.insert(name, free.remove(&address).then_some((hardware, address)));
        }
    }
    Ok(bindings)
}

async fn far_end(handle: &Handle, port: &LinkMessage) -> Option<([u8; 6], Ipv4Addr)> {
    let namespace = attributes!(port, LinkAttribute::LinkNetNsId(it) => *it).next()?;
    let index = attributes!(port, LinkAttribute::Link(it) => *it).next()?;
    let mut link = handle.link().get().match_index(index);
    link.message_mut().attributes.push(LinkAttribute::IfNetnsId(namespace));
    let link = link.execute().try_next().await.ok()??;
    let hardware = attributes!(link, LinkAttribute::Address(it) => it).next()?;
    let hardware = hardware[..].try_into().ok()?;
    let mut addresses = handle.address().get().set_link_index_filter(index);
    addresses.message_mut().header.family = AddressFamily::Inet;
    let target = DefaultNla::new(IFA_TARGET_NETNSID, namespace.to_ne_bytes().into());
    addresses.message_mut().attributes.push(AddressAttribute::Other(target));
    let addresses: Vec<_> = addresses.execute().try_collect().await.ok()?;
    let first = addresses.first()?;
    attributes!(first, AddressAttribute::Address(IpAddr::V4(it)) => (hardware, *it)).next()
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
