//! Draining a node, and removing one without giving up data that another node still has.

use std::{collections::BTreeMap, sync::Arc};

use mesh_api::{Changed, Failure, FailureKind};
use mesh_core::{
    catalog::{
        Catalog, Command, DataCommand, NodeCommand, state,
        view::{
            data::waits_for_lost_data,
            node_removal::{self, RemovalMode},
        },
    },
    codec::Feature,
    ids::NodeId,
    model::Node,
    text,
};
use mesh_os::clock;
use mesh_planner::DrainPreview;
use mesh_wire::peer::TakeInventory;

use super::{
    Admission,
    facts::{
        self,
        copies::{self, Copies},
    },
    images::replication,
    volumes::choice,
};
use crate::{
    catalog::{proposal, write_deadline},
    net::Net,
    policy::PolicyLibrary,
};

pub async fn preview_drain(
    policies: &Arc<PolicyLibrary>,
    catalog: &Arc<Catalog>,
    node: &Node,
) -> Result<DrainPreview, Failure> {
    let preview = |answers: &_| mesh_planner::preview_drain(catalog, node, answers, clock::wall());
    let mut answers = BTreeMap::new();
    let mut first = preview(&answers)?;
    for (id, question) in std::mem::take(&mut first.questions) {
        answers.insert(id, policies.decide(catalog, &catalog.services[&id], question).await.answer);
    }
    Ok(if answers.is_empty() { first } else { preview(&answers)? })
}

/// The tasks go where the preview says, as long as they still fit there.
pub async fn drain(admission: &Admission, name: &str) -> Result<Changed, Failure> {
    let catalog = admission.replica.fresh(write_deadline()).await?;
    let node = catalog.find_node(name)?;
    let command = match catalog.has(Feature::Health) {
        true => {
            // Without the policies, which are asked again anyway and must not hold up a drain.
            let preview =
                mesh_planner::preview_drain(&catalog, node, &BTreeMap::new(), clock::wall())?;
            NodeCommand::DrainTo(preview.destinations.into())
        }
        false => NodeCommand::Drain(true),
    };
    admission.write(|_| Ok(Command::Node(node.id, command))).await
}

pub async fn remove(
    admission: &Admission,
    name: &str,
    mode: RemovalMode,
) -> Result<Changed, Failure> {
    let (force, discards) = (mode != RemovalMode::Orderly, mode == RemovalMode::DiscardingData);
    let (net, catalog) = (&admission.net, admission.replica.fresh(write_deadline()).await?);
    if discards && let Some(former) = node_removal::find_former_node(&catalog, name) {
        return discard_data(admission, &catalog, former).await;
    }
    let node = catalog.find_node(name)?;
    if discards {
        node_removal::refuse_reused_name(&catalog, name, node)?;
        node_removal::refuse_if_standby(&catalog, node.id)?;
    }
    let (mut copies, has_paths) = find_data(net, &catalog, node, force).await?;
    let commands = node_removal::removal_of(&catalog, node, mode, &copies.found, has_paths)?;
    // All are checked before the first is proposed, so that a refused removal changes nothing.
    let (mut after, mut changes) = (catalog.clone(), Vec::new());
    for command in commands {
        let mut change = admission.check(&after, proposal(command)).await?;
        // Only the first saw a real catalog. The leader may have another at a scratch one's index.
        change.checked_at = change.checked_at.filter(|_| changes.is_empty());
        after = Arc::new(change.after().clone());
        changes.push(change);
    }

    let mut warnings = Vec::new();
    if force && after.nodes.contains_key(&node.id) {
        warnings = prepare_for_loss(net, &after, node.id, discards).await?;
    }
    if !node.is_lost()
        && let Err(error) = replication::keep_without(&admission.images, &catalog, node.id).await
    {
        if !force {
            let why = format!("{error:#}; fix that, or use --force");
            return Err(FailureKind::Refused.because(why));
        }
        warnings.push(format!("{error:#}"));
    }

    for change in changes {
        warnings.extend(admission.commit_late(change).await?.warnings);
    }
    copies.silent.retain(|it| *it != node.id);
    warnings.extend(copies.warning(&catalog).filter(|_| discards));
    Ok(Changed { warnings, ..Changed::default() })
}

/// Returns the copies of the node's volumes, and whether the node that its host has rejoined as has
/// the host paths that its tasks wrote to.
async fn find_data(
    net: &Arc<Net>,
    catalog: &Catalog,
    node: &Node,
    force: bool,
) -> Result<(Copies, bool), Failure> {
    let successor = state::successor_of(catalog, node);
    let find_paths = async {
        let paths = node_removal::data_paths_on(catalog, node.id);
        facts::inventory(net, successor?.id, TakeInventory { paths, ..facts::nothing() }).await
    };
    let (copies, paths) = tokio::join!(find_copies(net, catalog, node.id), find_paths);
    let is_silent = |it: &Node| paths.is_none() || copies.silent.contains(&it.id);
    if successor.is_some_and(|it| is_silent(it) && (it.has_engine || !force)) {
        return Err(FailureKind::Refused.because(format!(
            "the new {} did not say whether it has the data of the old one; check that its daemon \
             and its container engine are running, and try again",
            node.name()
        )));
    }
    Ok((copies, paths.is_some_and(|it| it.missing_paths.is_empty())))
}

async fn find_copies(net: &Arc<Net>, catalog: &Catalog, node: NodeId) -> Copies {
    let volumes = node_removal::volumes_on(catalog, node).map(|it| (it.name, it.in_engine));
    copies::find(net, catalog, &volumes.collect()).await
}

/// For a node that has already been removed.
async fn discard_data(
    admission: &Admission,
    catalog: &Catalog,
    node: NodeId,
) -> Result<Changed, Failure> {
    node_removal::refuse_if_standby(catalog, node)?;
    let copies = find_copies(&admission.net, catalog, node).await;
    choice::record(admission, catalog, &copies, write_deadline()).await?;
    let catalog = admission.replica.fresh(write_deadline()).await?;
    let warnings = prepare_for_loss(&admission.net, &catalog, node, true).await?;
    admission.write(|_| Ok(Command::Data(DataCommand::Discard(node)))).await?;
    Ok(Changed { warnings, ..Changed::default() })
}

/// Says what happens to each volume and slot whose data is on `node`. If the removal `discards`
/// that data, also prepares the copies that replace it.
async fn prepare_for_loss(
    net: &Arc<Net>,
    catalog: &Catalog,
    node: NodeId,
    discards: bool,
) -> Result<Vec<String>, Failure> {
    let (lost, mut warnings, mut replacements) = (catalog.node_name(node), Vec::new(), Vec::new());
    for (name, volume) in state::volumes_homed_on(catalog, node) {
        let others = volume.nodes().filter(|it| *it != node && catalog.nodes.contains_key(it));
        let others =
            copies::describe_on(net, catalog, (name, volume.in_engine), others.collect()).await;
        let list = text::list(&others);
        let choose = format!("`meshnode volume use {name} NODE --accept-data-loss`");
        let has_standby = catalog.standbys.of_volume(name).is_some_and(|it| !it.nodes.is_empty());
        warnings.push(match (discards, others.is_empty()) {
            (false, _) if has_standby => format!(
                "volume {name} was on {lost}; unless it fails over by itself, run `meshnode volume \
                 failover {name}`"
            ),

            (false, true) => format!(
                "volume {name} was only on {lost}; restore it with `meshnode volume import {name} \
                 FILE`"
            ),
            (false, false) => format!(
                "volume {name} was on {lost}; import it, or go back to {list} with {choose}"
            ),
            (true, true) => format!("volume {name} starts empty, as no other node has a copy"),
            (true, false) if copies::count_distinct(net, catalog, &others).await > 1 => {
                return Err(FailureKind::Refused.because(format!(
                    "volume {name} could go back to any of {list}; choose one first, with {choose}"
                )));
            }
            (true, false) => format!(
                "volume {name} goes back to {list}, without what was written on {lost} since"
            ),
        });
        replacements.extend(others.into_iter().filter(|_| discards).map(|it| it.copy));
    }
    for copy in replacements {
        choice::accept(net, catalog, &copy).await?;
    }
    warnings.extend(warning_about_slots(catalog, node, discards));
    Ok(warnings)
}

fn warning_about_slots(catalog: &Catalog, node: NodeId, discards: bool) -> Option<String> {
    let owners = catalog.services_by_name().filter(|it| {
        it.slots_with_data_on(node).next().is_some()
            && (discards || waits_for_lost_data(catalog, it))
    });
    let (owners, lost) = (text::list(owners.map(|it| &it.name)), catalog.node_name(node));
    (!owners.is_empty()).then(|| match discards {
        true => format!("the tasks of {owners} start without the data that {lost} held"),
        false => format!(
            "the tasks of {owners} wait for the data that {lost} held; to start them without it, \
             run `meshnode node rm --force {lost} --discard-volumes`"
        ),
    })
}
