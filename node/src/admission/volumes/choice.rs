//! Choosing between the copies of a volume. Only a person does that.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use mesh_api::{Changed, Failure, FailureKind, UseVolume};
use mesh_core::{
    catalog::{Catalog, Command, DataCommand, VolumeCopy, state, view},
    codec::Feature,
    ids::NodeId,
    model::{Node, Scale, ServiceSpec, check_volume_name},
    text,
};
use mesh_wire::peer::AcceptVolume;
use tokio::time::Instant;

use crate::{
    admission::{
        Admission,
        facts::copies::{self, Copies, Described},
    },
    catalog::{proposal, write_deadline},
    net::Net,
};

const ACCEPT_TIMEOUT: Duration = Duration::from_secs(10);

/// Volumes' names, each with a node that has it.
type Found = BTreeSet<(String, NodeId)>;

/// Makes one node's copy the volume. The answer lists the services that then run on that copy.
pub async fn use_copy(
    admission: &Admission,
    name: &str,
    request: UseVolume,
) -> Result<Changed, Failure> {
    check_volume_name(name).map_err(|why| FailureKind::Invalid.because(why))?;
    let (net, catalog) = (&admission.net, admission.replica.fresh(write_deadline()).await?);
    let node = catalog.find_running_node(&request.node)?;
    state::check_copy_choice(&catalog, name, node.id)?;
    view::replication::refuse_other_copy(&catalog, name)?;
    let hint = view::standby::failover_hint(&catalog, name);
    if let Some(hint) = hint.filter(|_| !request.empty && !request.accept_data_loss) {
        return Err(FailureKind::Refused.because(format!(
            "volume {name} was not changed: {hint}. To use other data instead, add \
             --accept-data-loss or --empty"
        )));
    }
    let (copy, data) = copy_on(net, &catalog, name, node, request.empty).await?;

    let home = catalog.volumes.0.get(name).and_then(|it| it.home);
    let replaced = home.filter(|it| *it != node.id).map(|it| catalog.node_name(it));
    if let Some(home) = replaced.as_ref().filter(|_| !request.empty && !request.accept_data_loss) {
        return Err(FailureKind::Refused.because(format!(
            "volume {name} would go back to {data}, without what was written on {home} since; to \
             do that, add --accept-data-loss"
        )));
    }

    let mut changed = Changed::default();
    if home == Some(node.id) {
        accept(net, &catalog, &copy).await?;
    } else {
        let command = Command::Data(DataCommand::UseCopy { copy: copy.clone(), replacing: home });
        let change = admission.check(&catalog, proposal(command)).await?;
        accept(net, &catalog, &copy).await?;
        changed = admission.commit_late(change).await?;
    }
    changed.warnings.push(match replaced {
        None => format!("volume {name} is now {data}"),
        Some(home) => format!(
            "volume {name} is now {data}; what was written on {home} is not in it, and that copy \
             is never used again unless you choose it"
        ),
    });
    Ok(changed)
}

/// The copy that the volume would have on `node`, and a description of it.
async fn copy_on(
    net: &Arc<Net>,
    catalog: &Catalog,
    name: &str,
    node: &Node,
    wants_empty: bool,
) -> Result<(VolumeCopy, String), Failure> {
    let refuse = |why| Err(FailureKind::Refused.because(why));
    let (known, node_name) = (catalog.volumes.0.get(name), node.name());
    let kinds = known.map_or(vec![false, true], |it| vec![it.in_engine]);
    let kinds = kinds.into_iter().filter(|in_engine| node.has_engine || !in_engine);
    let copies = copies::find(net, catalog, &kinds.map(|it| (name.into(), it)).collect()).await;
    let needs_engine = known.is_some_and(|it| it.in_engine);
    if copies.silent.contains(&node.id) || needs_engine && !node.has_engine {
        return refuse(format!(
            "node {node_name} did not say whether it has volume {name}; check that its daemon and \
             its container engine are running"
        ));
    }
    let Some(copy) = copies.found.into_iter().rfind(|it| it.node == node.id) else {
        let in_engine = catalog.volume(name)?.in_engine;
        if !wants_empty {
            return refuse(format!(
                "node {node_name} has no copy of volume {name}; choose another node, or add \
                 --empty to start without the data"
            ));
        }
        let copy = VolumeCopy { name: name.into(), in_engine, node: node.id };
        return Ok((copy, format!("an empty volume on {node_name}")));
    };
    let found = copies::describe(net, catalog, copy).await;
    if wants_empty && !found.is_empty() {
        return refuse(format!(
            "volume {name} would not start empty, but on {found}; leave --empty out, or choose \
             another node"
        ));
    }
    Ok((found.copy.clone(), found.to_string()))
}

/// Tells the copy's node to start tasks on it, even if that node has marked it as unsafe to use.
pub(in crate::admission) async fn accept(
    net: &Arc<Net>,
    catalog: &Catalog,
    copy: &VolumeCopy,
) -> Result<(), Failure> {
    let VolumeCopy { name, in_engine, node } = copy;
    if !catalog.nodes.get(node).is_some_and(|it| it.profile.supports(Feature::VolumeSafety)) {
        return Ok(());
    }
    let call = AcceptVolume { name: name.clone(), in_engine: *in_engine };
    net.ask(*node, call, ACCEPT_TIMEOUT).await.map_err(|error| {
        let node = catalog.node_name(*node);
        FailureKind::Refused.because(format!("cannot use volume {name} on {node}: {error:#}"))
    })
}

/// Records the copies that are new to `catalog`, so that tasks are placed with them. Returns
/// warnings.
pub(in crate::admission) async fn record(
    admission: &Admission,
    catalog: &Catalog,
    copies: &Copies,
    deadline: Instant,
) -> Result<Vec<String>, Failure> {
    let mut warnings = Vec::from_iter(copies.warning(catalog));
    if let Some(command) = view::data::record_new_copies(catalog, &copies.found, None) {
        warnings.extend(admission.write_by(deadline, proposal(command)).await?.warnings);
    }
    Ok(warnings)
}

/// Refuses a volume that has no home yet, if too many nodes have data in it. Returns `found`
/// without the empty copies of volumes that have data elsewhere.
pub(in crate::admission) async fn refuse_ambiguous(
    net: &Arc<Net>,
    catalog: &Catalog,
    spec: &ServiceSpec,
    mut found: Found,
) -> Result<Found, Failure> {
    let in_engine = spec.template.container().is_some();
    for (name, (nodes, wanted)) in contested_volumes(catalog, spec, &found) {
        let mut copies = copies::describe_on(net, catalog, (&name, in_engine), nodes).await;
        if copies.iter().all(Described::is_empty) {
            continue;
        }
        // A task may be placed with any copy that the catalog has recorded.
        let is_recorded = |node| catalog.volume(&name).is_ok_and(|it| it.copies.contains(&node));
        for empty in copies.extract_if(.., |it| it.is_empty() && !is_recorded(it.copy.node)) {
            found.remove(&(name.clone(), empty.copy.node));
        }
        if copies::count_distinct(net, catalog, &copies).await > wanted {
            let command = format!("`meshnode volume use {name} NODE`, or with ");
            return Err(FailureKind::Refused.because(format!(
                "several nodes have a volume {name}, and {} cannot tell which is the right one: \
                 {}. Choose with {}a placement constraint, and then try again",
                spec.name,
                text::list(&copies),
                if wanted == 1 { &command } else { "" }
            )));
        }
    }
    Ok(found)
}

/// The volumes that no task has used yet, and that are on more eligible nodes than necessary. Each
/// comes with those nodes, and with the number of copies that is needed.
fn contested_volumes(
    catalog: &Catalog,
    spec: &ServiceSpec,
    found: &Found,
) -> BTreeMap<String, (BTreeSet<NodeId>, usize)> {
    let (placement, scale) = (&spec.template.placement, spec.scale.unwrap_or(Scale::Replicas(1)));
    let copies_wanted = |name: &str| {
        // A slot's own volume has the slot in its name.
        let volumes = spec.template.local_volumes().filter(|it| it.name == name || !it.is_fixed());
        volumes.map(|it| it.copies_wanted(scale, placement)).max().unwrap_or(1)
    };
    let is_eligible = |id: &NodeId| {
        let node = catalog.nodes.get(id);
        node.is_some_and(|node| placement.constraints.iter().all(|it| it.admits(node)))
    };
    let mut contested = BTreeMap::new();
    for (name, node) in found {
        let known = catalog.volumes.0.get(name);
        if known.is_none_or(|it| it.holders.is_empty()) {
            let (nodes, _) = contested
                .entry(name.clone())
                .or_insert_with(|| (BTreeSet::new(), copies_wanted(name)));
            let recorded = known.into_iter().flat_map(|it| it.nodes());
            nodes.extend(recorded.chain([*node]).filter(is_eligible));
        }
    }
    contested.retain(|_, (nodes, wanted)| nodes.len() > *wanted);
    contested
}
