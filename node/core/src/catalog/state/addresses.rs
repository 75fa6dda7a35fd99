//! The addresses of the containers' network.
//!
//! It is one /16 for the whole mesh. The lower half is a single segment that spans the hosts, with
//! each node's gateway and each container. The upper half has one virtual address for each service.

use std::{net::Ipv4Addr, ops::Range};

use imbl::{OrdMap, OrdSet, ordmap::DiffItem};
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::{
    ids::{NodeId, ServiceId, TaskId},
    model::{Node, Service, Task},
};

pub const SUBNET_PREFIX: u8 = 16;
const GATEWAYS: Range<u16> = 1..0x400;
const TASKS: Range<u16> = 0x400..0x7fff;
const SERVICES: Range<u16> = 0x8001..0xffff;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Holder {
    Node(NodeId),
    Task(TaskId),
    Service(ServiceId),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Addresses {
    /// Chosen when the first container is deployed.
    pub subnet: Option<Subnet>,
    /// Counted from the start of the subnet.
    #[serde(deserialize_with = "crate::codec::collected")]
    offsets: OrdMap<Holder, u16>,
    #[serde(deserialize_with = "crate::codec::collected")]
    taken: OrdSet<u16>,
    /// The last offset granted of each kind. Wrapping around leaves a freed address unused for as
    /// long as possible, so that no cache still has it.
    latest: [u16; 3],
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Subnet(pub Ipv4Net);

impl Subnet {
    fn at(self, offset: u16) -> Ipv4Addr {
        (self.0.network().to_bits() | u32::from(offset)).into()
    }

    pub fn segment(self) -> Ipv4Net {
        Ipv4Net::new_assert(self.at(0), 17)
    }

    pub fn gateways(self) -> Ipv4Net {
        Ipv4Net::new_assert(self.at(0), 22)
    }

    pub fn services(self) -> Ipv4Net {
        Ipv4Net::new_assert(self.at(0x8000), 17)
    }

    /// A network of `node` that this subnet overlaps.
    pub fn clash_on(self, node: &Node) -> Option<Ipv4Net> {
        let mut subnets = node.profile.underlay.iter().flat_map(|it| &it.subnets);
        subnets.find(|other| other.contains(&self.0) || self.0.contains(*other)).copied()
    }
}

impl Addresses {
    pub fn of(&self, holder: Holder) -> Option<Ipv4Addr> {
        Some(self.subnet?.at(*self.offsets.get(&holder)?))
    }

    /// The node that `address` is the gateway of.
    pub fn gateway_holder(&self, address: Ipv4Addr) -> Option<NodeId> {
        let node = |it: &Holder| if let Holder::Node(id) = it { Some(*id) } else { None };
        let mut nodes = self.offsets.keys().map_while(node);
        nodes.find(|id| self.of(Holder::Node(*id)) == Some(address))
    }

    /// Whether `node` can be on the containers' network.
    pub fn has_room_for(&self, node: &Node) -> bool {
        node.profile.underlay.is_some() && self.subnet.is_some_and(|it| it.clash_on(node).is_none())
    }

    /// If no address is left, the holder gets none, and its node reports that.
    pub(crate) fn grant(&mut self, holder: Holder) {
        let (pool, latest) = match holder {
            _ if self.offsets.contains_key(&holder) => return,
            Holder::Node(_) => (GATEWAYS, &mut self.latest[0]),
            Holder::Task(_) => (TASKS, &mut self.latest[1]),
            Holder::Service(_) => (SERVICES, &mut self.latest[2]),
        };
        let next = latest.saturating_add(1).clamp(pool.start, pool.end);
        let mut candidates = (next..pool.end).chain(pool.start..next);
        if let Some(offset) = candidates.find(|it| !self.taken.contains(it)) {
            *latest = offset;
            self.taken.insert(offset);
            self.offsets.insert(holder, offset);
        }
    }

    pub(crate) fn revoke(&mut self, holder: Holder) {
        self.offsets.remove(&holder).map(|offset| self.taken.remove(&offset));
    }

    /// Follows a change of a service's record.
    pub(crate) fn replace(&mut self, id: ServiceId, old: Option<&Service>, new: Option<&Service>) {
        match new {
            Some(_) => self.grant(Holder::Service(id)),
            None => self.revoke(Holder::Service(id)),
        }
        let one_offs = old.iter().flat_map(|it| it.one_offs.keys());
        for task in one_offs.filter(|task| new.is_none_or(|it| !it.one_offs.contains_key(task))) {
            self.revoke(Holder::Task(*task));
        }
        let tasks = |it: Option<&Service>| it.map(|it| it.tasks.clone()).unwrap_or_default();
        let is_networked =
            |task: &Task| new.is_some_and(|it| it.template(task.revision).is_networked());
        for change in tasks(old).diff(&tasks(new)) {
            match change {
                DiffItem::Add(id, task) if is_networked(task) => self.grant(Holder::Task(*id)),
                DiffItem::Remove(id, _) => self.revoke(Holder::Task(*id)),
                _ => {}
            }
        }
    }
}
