//! Keeps a deploy from starting a service away from its data, and warns of what that data risks.

use std::{collections::BTreeSet, sync::Arc};

use futures::future::join_all;
use mesh_api::{Failure, FailureKind};
use mesh_core::{
    catalog::view::standby,
    ids::NodeId,
    model::{Node, Scale, ServiceSpec},
    text,
};
use mesh_wire::peer::FindData;

use super::survey::{Survey, volume_names};
use crate::{
    admission::{change::Change, facts::INVENTORY_TIMEOUT},
    net::Net,
};

/// A volume that was not `found` may be on a node that did not answer. Unless the deploy
/// `creates_volumes`, such a volume is not created elsewhere. Returns warnings.
pub fn check_silent_nodes(
    survey: &Survey,
    spec: &ServiceSpec,
    found: &BTreeSet<(String, NodeId)>,
    creates_volumes: bool,
) -> Result<Vec<String>, Failure> {
    let (catalog, template) = (survey.catalog, &spec.template);
    let is_unknown = |name: &String| {
        !catalog.volumes.0.contains_key(name) && found.iter().all(|(it, _)| it != name)
    };
    // If each node or slot has its own copy, one that is missing does not matter to the others.
    let is_single = |name: &String| {
        let scale = spec.scale.unwrap_or(Scale::Replicas(1));
        let mut volumes = template.local_volumes();
        volumes.any(|it| it.name == *name && it.copies_wanted(scale, &template.placement) == 1)
    };
    // A node whose container engine is down answers, but cannot list the engine's volumes.
    let is_engine_down = |node: &&Arc<Node>| {
        template.container().is_some() && node.profile.has_engine && !node.has_engine
    };
    let unsure = survey.silent_nodes().chain(catalog.nodes.values().filter(is_engine_down));
    let mut warnings = Vec::new();
    for node in
        unsure.filter(|node| template.placement.constraints.iter().all(|it| it.admits(node)))
    {
        let mut names = volume_names(catalog, spec, node);
        names.retain(is_unknown);
        let (node, list) = (node.name(), text::list(&names));
        let doubt = format!("node {node} did not say whether it has volume {list}");
        if names.iter().any(is_single) && !creates_volumes {
            return Err(FailureKind::Refused.because(format!(
                "{doubt}, so {} could start empty while its data is there. Try again when that \
                 node and its container engine are running. If the volume is new, deploy with \
                 --create-volumes",
                spec.name
            )));
        }
        if !names.is_empty() {
            warnings.push(format!("{doubt}, which will start empty elsewhere"));
        }
    }
    Ok(warnings)
}

/// A service that was removed and is deployed again has forgotten its node. If it has one task,
/// that task prefers the nodes where the host paths that it writes to are not empty.
pub async fn prefer_nodes_with_data(net: &Arc<Net>, survey: &Survey<'_>, spec: &mut ServiceSpec) {
    let paths = BTreeSet::from_iter(spec.template.data_paths().cloned());
    let has_home = survey.catalog.service_named(&spec.name).is_some_and(|it| !it.homes.is_empty());
    if paths.is_empty() || has_home || spec.scale.is_some_and(|it| it != Scale::Replicas(1)) {
        return;
    }
    let equipped = &spec.found.equipped;
    let nodes = survey.inventories.keys().filter(|it| equipped.is_empty() || equipped.contains(it));
    let asking = nodes.map(async |node| {
        let answer = net.call(*node, FindData { paths: paths.clone() }, INVENTORY_TIMEOUT).await;
        Some((*node, answer.ok()?.len()))
    });
    let answers = join_all(Vec::from_iter(asking)).await;
    // A node that did not answer may be the one with the data.
    let Some(counts) = Option::<Vec<_>>::from_iter(answers) else { return };
    let most = counts.iter().map(|(_, count)| *count).max().unwrap_or(0);
    let best = BTreeSet::from_iter(counts.iter().filter(|it| it.1 == most).map(|it| it.0));
    if best.len() < counts.len() {
        spec.found.equipped = best;
    }
}

/// For the services that the deploy changes.
pub fn availability_warnings(change: &Change, voters: usize) -> Vec<String> {
    let after = change.after();
    let changed = standby::redeployed(&change.before, after);
    let of_standbys = changed.flat_map(|it| standby::deploy_warnings(after, it, voters));
    of_standbys.chain(change.service_warnings(voters)).collect()
}
