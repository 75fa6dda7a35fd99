//! Which of a node's containers may reach the tasks that listen on a host's own network.

use super::KnownOffers;
use crate::{catalog::Catalog, ids::NodeId};

pub struct ProcessWall;

impl ProcessWall {
    pub fn plan(_: &Catalog, _: NodeId, _: &KnownOffers) -> Vec<Self> {
        Vec::new()
    }
}
