//! The bridge, the VXLAN device, and the host's own links.

use std::net::{IpAddr, Ipv4Addr, UdpSocket};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt};
use ipnet::Ipv4Net;
use mesh_core::{
    model::{BRIDGE, Underlay, VXLAN_PORT},
    routes::Overlay,
};
use mesh_os::host_lock::HostLock;
use rtnetlink::{
    Handle, LinkBridge, LinkBridgePort, LinkUnspec, LinkVxlan, RouteMessageBuilder,
    packet_core::{
        NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload,
    },
    packet_route::{
        RouteNetlinkMessage,
        address::AddressAttribute,
        link::{
            InfoBridgePort, InfoData, InfoPortData, InfoVxlan, LinkAttribute, LinkInfo, LinkMessage,
        },
        neighbour::{NeighbourFlags, NeighbourMessage},
        route::{RouteAddress, RouteAttribute},
    },
};

use crate::traffic::{
    netlink::{attributes, connect, delete, find, index_of, infos},
    tunnel,
};

pub const VXLAN: &str = "meshnode-vxlan";
const VNI: u32 = 7421;
const MAX_SUBNETS: usize = 512;

/// The link that has `address`.
async fn owner(handle: &Handle, address: IpAddr) -> Option<u32> {
    // The tunnel has the host's address too.
    let tunnel = index_of(handle, tunnel::LINK).await;
    let found: Vec<_> =
        handle.address().get().set_address_filter(address).execute().try_collect().await.ok()?;
    found.iter().map(|it| it.header.index).find(|it| Some(*it) != tunnel)
}

/// `None` if this node cannot be on the container network, which needs root and its own host.
pub async fn underlay(address: IpAddr) -> Option<Underlay> {
    if !nix::unistd::geteuid().is_root() || address.is_loopback() {
        return None;
    }
    let Ok(Some(lock)) = HostLock::try_take(BRIDGE) else {
        tracing::warn!(
            "another node manages this host's part of the container network, so this node stays \
             off it"
        );
        return None;
    };
    // Hold the lock for as long as the daemon runs.
    std::mem::forget(lock);
    let handle = connect().ok()?;
    let bridge = index_of(&handle, BRIDGE).await.map(RouteAttribute::Oif);
    let all = RouteMessageBuilder::<std::net::Ipv4Addr>::new().build();
    let routes: Vec<_> = handle.route().get(all).execute().try_collect().await.ok()?;
    // A default route, or a VPN's halves of one, claims no subnet.
    let routes = routes.iter().filter(|it| it.header.destination_prefix_length >= 8);
    let subnets = routes
        .filter(|it| bridge.as_ref().is_none_or(|own| !it.attributes.contains(own)))
        .filter_map(|route| {
            let ip = attributes!(route, RouteAttribute::Destination(RouteAddress::Inet(ip)) => *ip)
                .next()?;
            Ipv4Net::new(ip, route.header.destination_prefix_length).ok()
        });
    let mut subnets = Ipv4Net::aggregate(&subnets.collect());
    subnets.truncate(MAX_SUBNETS);
    let link = match owner(&handle, address).await {
        Some(index) => handle.link().get().match_index(index).execute().try_next().await.ok()?,
        None => None,
    };
    let mtu = link.and_then(|link| attributes!(link, LinkAttribute::Mtu(it) => *it).next());
    Some(Underlay { mtu: mtu.unwrap_or(1500), subnets })
}

/// The advertised address, if this host can send from it. Behind NAT only the tunnel has that
/// address, which is useless for traffic that bypasses the tunnel during a test.
pub async fn source(overlay: &Overlay) -> Option<IpAddr> {
    let own = overlay.own_host;
    UdpSocket::bind((own, 0)).ok()?;
    (overlay.is_encrypted || owner(&connect().ok()?, own).await.is_some()).then_some(own)
}

/// Changes only what differs, as traffic may be flowing. `same_peers` skips updating the peers.
pub async fn ensure(overlay: &Overlay, same_peers: bool) -> Result<()> {
    let (handle, gateway) = (connect()?, IpAddr::from(overlay.gateway));
    let existing = index_of(&handle, BRIDGE).await;
    let bridge = match (existing, owner(&handle, gateway).await) {
        (Some(index), Some(owner)) if index == owner => index,
        (stale, _) => {
            // Fix the MAC address, or the bridge would change it as ports come and go.
            let address = [&[0x02, 0x6d][..], &overlay.gateway.octets()].concat();
            let link = LinkBridge::new(BRIDGE).address(address).build();
            let index = create(&handle, stale, BRIDGE, link).await?;
            let prefix = overlay.subnet.segment().prefix_len();
            handle.address().add(index, gateway, prefix).execute().await?;
            index
        }
    };
    let settings = LinkUnspec::new_with_index(bridge).mtu(overlay.mtu).up();
    handle.link().set(settings.build()).execute().await?;

    // Peers let in only the address that this node advertises, so it must send from that one.
    let local = source(overlay).await.map(|it| match it {
        IpAddr::V4(ip) => InfoVxlan::Local(ip),
        IpAddr::V6(ip) => InfoVxlan::Local6(ip),
    });
    let is_current = |link: &LinkMessage| {
        vxlan_settings(link).find(|it| matches!(it, InfoVxlan::Local(_) | InfoVxlan::Local6(_)))
            == local.as_ref()
    };
    let (vxlan, is_new) = match find(&handle, VXLAN).await {
        Some(link) if is_current(&link) => (link.header.index, false),
        stale => {
            let device = LinkVxlan::new(VXLAN, VNI).port(VXLAN_PORT).learning(true);
            let device = local.into_iter().fold(device, |device, it| device.append_info_data(it));
            (create(&handle, stale.map(|it| it.header.index), VXLAN, device.build()).await?, true)
        }
    };
    let settings = LinkUnspec::new_with_index(vxlan).mtu(overlay.mtu).controller(bridge).up();
    handle.link().set(settings.build()).execute().await?;
    if is_new || !same_peers {
        flood_to(handle, vxlan, overlay).await?;
    }
    Ok(())
}

fn vxlan_settings(link: &LinkMessage) -> impl Iterator<Item = &InfoVxlan> {
    infos(link)
        .filter_map(|it| if let LinkInfo::Data(InfoData::Vxlan(it)) = it { Some(it) } else { None })
        .flatten()
}

async fn create(handle: &Handle, stale: Option<u32>, name: &str, link: LinkMessage) -> Result<u32> {
    if let Some(index) = stale {
        handle.link().del(index).execute().await?;
    }
    handle.link().add(link).execute().await?;
    let index = index_of(handle, name).await;
    index.with_context(|| format!("the link {name} disappeared right after it was created"))
}

/// Floods frames for unknown addresses to every other host. The kernel learns from the replies.
async fn flood_to(mut handle: Handle, vxlan: u32, overlay: &Overlay) -> Result<()> {
    let neighbours = handle.neighbours();
    let entry = |host: Option<IpAddr>| -> NeighbourMessage {
        let request = neighbours.add_bridge(vxlan, &[0; 6]).flags(NeighbourFlags::Own);
        host.into_iter()
            .fold(request, |request, host| request.destination(host))
            .message_mut()
            .clone()
    };
    // There may be no entry to delete.
    let _ = neighbours.del(entry(None)).execute().await;
    for host in &overlay.other_hosts {
        let mut request =
            NetlinkMessage::from(RouteNetlinkMessage::NewNeighbour(entry(Some(*host))));
        request.header.flags = NLM_F_REQUEST | NLM_F_ACK | NLM_F_CREATE | NLM_F_APPEND;
        if let Some(NetlinkPayload::Error(error)) =
            handle.request(request)?.next().await.map(|it| it.payload)
            && error.code.is_some()
        {
            return Err(error.to_io()).with_context(|| format!("cannot add the host {host}"));
        }
    }
    Ok(())
}

/// Lets the bridge send a packet back to its sender, which is needed when a service's address leads
/// to the caller itself. The engine adds a port at each start, with hairpin mode off.
pub async fn allow_hairpins() -> Result<()> {
    let handle = connect()?;
    let bridge = index_of(&handle, BRIDGE).await.context("the bridge is gone")?;
    let ports = container_ports(&handle, bridge).await?;
    let hairpin = InfoBridgePort::HairpinMode(true);
    let is_on = |info: &LinkInfo| match info {
        LinkInfo::PortData(InfoPortData::BridgePort(it)) => it.contains(&hairpin),
        _ => false,
    };
    for port in ports.iter().filter(|port| !infos(port).any(is_on)) {
        let settings = LinkBridgePort::new(port.header.index).hairpin(true).build();
        // The container may just have ended.
        let _ = handle.link().set_port(settings).execute().await;
    }
    Ok(())
}

pub async fn remove() -> Result<()> {
    let handle = connect()?;
    delete(&handle, VXLAN).await?;
    delete(&handle, BRIDGE).await
}

/// The bridge's address, if containers are running on it.
pub async fn gateway_in_use() -> Option<Ipv4Addr> {
    let handle = connect().ok()?;
    let bridge = index_of(&handle, BRIDGE).await?;
    container_ports(&handle, bridge).await.ok()?.first()?;
    let address =
        handle.address().get().set_link_index_filter(bridge).execute().try_next().await.ok()??;
    attributes!(address, AddressAttribute::Address(IpAddr::V4(it)) => *it).next()
}

pub async fn container_ports(handle: &Handle, bridge: u32) -> Result<Vec<LinkMessage>> {
    let mut request = handle.link().get();
    request.message_mut().attributes.push(LinkAttribute::Controller(bridge));
    let mut ports: Vec<_> = request.execute().try_collect().await?;
    ports.retain(|port| {
        port.attributes.contains(&LinkAttribute::Controller(bridge))
            && vxlan_settings(port).next().is_none()
    });
    Ok(ports)
}
