//! Who is a member, and where.

use std::{
    collections::{BTreeMap, HashMap},
    net::{IpAddr, SocketAddr},
};

use mesh_core::{
    catalog::Catalog,
    ids::{MeshId, NodeId},
};
use mesh_wire::peer::{Member, Refusal, Roster};

#[derive(Default)]
pub struct Directory {
    pub roster: Roster,
    catalog: Catalog,
    /// The addresses that members last called from, where those differ from the roster.
    hints: HashMap<NodeId, SocketAddr>,
}

impl Directory {
    /// Takes `roster` if it is newer, and returns the former members if they have changed.
    pub fn learn(&mut self, roster: Roster) -> Option<BTreeMap<NodeId, Member>> {
        let first = self.roster.members.is_empty();
        if !first && (roster.mesh != self.roster.mesh || roster.index <= self.roster.index) {
            return None;
        }
        let old = std::mem::replace(&mut self.roster, roster);
        self.hints.retain(|id, _| old.members.get(id) == self.roster.members.get(id));
        Some(old.members).filter(|old| *old != self.roster.members)
    }

    pub fn follow(&mut self, catalog: &Catalog) -> Option<BTreeMap<NodeId, Member>> {
        let same_nodes = self.catalog.nodes.ptr_eq(&catalog.nodes);
        self.catalog = catalog.clone();
        if same_nodes { None } else { self.learn(Roster::of(catalog)) }
    }

    pub fn hint(&mut self, id: NodeId, address: SocketAddr) {
        if self.roster.members.get(&id).is_some_and(|member| member.address != address) {
            self.hints.insert(id, address);
        }
    }

    /// The addresses to try, the recorded one first.
    pub fn addresses(&self, id: NodeId) -> Vec<SocketAddr> {
        let recorded = self.roster.members.get(&id).map(|member| member.address);
        recorded.into_iter().chain(self.hints.get(&id).copied()).collect()
    }

    /// Compares the whole key, because an id is too short to be secure.
    pub fn is_member(&self, key: &[u8]) -> bool {
        self.roster.members.get(&NodeId::of_key(key)).is_some_and(|member| member.key == key)
    }

    pub fn is_members_host(&self, host: IpAddr) -> bool {
        self.roster.members.values().any(|it| it.address.ip() == host)
    }

    pub fn admit(&self, key: &[u8], mesh: MeshId) -> Result<(), Refusal> {
        if self.catalog.ancestors.contains(&mesh) {
            Err(Refusal::Recovered)
        } else if mesh != self.roster.mesh {
            Err(Refusal::OtherMesh)
        } else if self.is_member(key) {
            Ok(())
        } else if self.catalog.revoked.contains(&NodeId::of_key(key)) {
            Err(Refusal::Removed)
        } else {
            Err(Refusal::Stranger)
        }
    }
}
