//! Whether a node may be upgraded or rebooted now.

use std::collections::BTreeSet;

use crate::{
    catalog::{Catalog, Result, refuse},
    codec::Feature,
    ids::NodeId,
    model::Node,
    text,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Absence {
    /// Of the daemon alone, for a moment.
    Restart,
    Reboot,
}

pub fn check_reachable(node: &Node) -> Result<()> {
    let name = node.name();
    if node.is_lost() {
        refuse!("node {name} is lost; bring it back, or remove it with `meshnode node rm`");
    }
    if !node.profile.supports(Feature::Health) {
        refuse!(
            "node {name} runs meshnode {}, which cannot do this; upgrade it on its host first",
            node.profile.version_number()
        );
    }
    Ok(())
}

/// `heard` are the nodes that answer, and are not being upgraded.
pub fn check_absence(
    catalog: &Catalog,
    node: &Node,
    absence: Absence,
    voters: &BTreeSet<NodeId>,
    heard: &BTreeSet<NodeId>,
) -> Result<()> {
    check_reachable(node)?;
    let is_up = |id: &&NodeId| {
        heard.contains(id)
            && catalog.nodes.get(*id).is_some_and(|it| !it.is_lost() && it.shutdown.is_none())
    };
    let (up, down): (Vec<&NodeId>, Vec<&NodeId>) =
        voters.iter().filter(|it| **it != node.id).partition(is_up);
    let name = node.name();
    match (up.len() * 2 > voters.len(), absence) {
        (true, _) => Ok(()),
        // With one voter there is no other way to upgrade, and its tasks keep running.
        (false, Absence::Restart) if down.is_empty() => Ok(()),
        (false, _) if down.is_empty() => refuse!(
            "the mesh would have no quorum without node {name}; add nodes until there are three, \
             or accept that and run `reboot` on its host"
        ),
        (false, _) => refuse!(
            "the mesh would have no quorum without node {name}, because it is already without {}; \
             try again once that is back",
            text::list(down.into_iter().map(|it| catalog.node_name(*it)))
        ),
    }
}
