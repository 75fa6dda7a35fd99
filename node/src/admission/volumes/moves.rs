//! Starting and cancelling a volume's move.

use std::sync::Arc;

use mesh_api::{Changed, Failure, FailureKind};
use mesh_core::{
    catalog::{
        Catalog, Command, Effect, MoveCommand, MovePlan, VolumeCopy, state,
        view::standby::failover_hint,
    },
    codec::Feature,
    ids::{NodeId, ServiceName},
    model::{MountSource, Template},
    text,
};
use mesh_wire::{
    peer::{Collect, MeasureVolumes, TakeInventory},
    volume::Measures,
};

use crate::{
    admission::{
        Admission,
        facts::{self, INVENTORY_TIMEOUT, copies},
    },
    catalog::{proposal, write_deadline},
    net::Net,
};

/// Safe to repeat, during the move and after it. The answer lists the services that use the volume.
pub async fn begin(admission: &Admission, name: &str, node: &str) -> Result<Changed, Failure> {
    let (net, catalog) = (&admission.net, admission.replica.fresh(write_deadline()).await?);
    let (to, home) = (catalog.find_node(node)?.id, state::home_of(&catalog, name)?);
    if state::move_of(&catalog, name).is_some_and(|it| it.restore.is_some()) {
        state::refuse_if_moving(&catalog, name)?;
    }
    if state::move_of(&catalog, name).map_or(home, |it| it.to) == to {
        let users = state::volume_users(&catalog).remove(name).unwrap_or_default();
        let services = users.iter().map(|it| it.submission(Effect::Nothing, Vec::new())).collect();
        return Ok(Changed { services, ..Changed::default() });
    }
    if let Some(hint) = failover_hint(&catalog, name) {
        return Err(FailureKind::Refused.because(format!("volume {name} cannot move; {hint}")));
    }
    let begin = |bytes| Command::Move(MoveCommand::Begin { name: name.into(), to, bytes });
    // Measuring can take an hour, so the check comes first. No rule depends on the size.
    let mut change = admission.check(&catalog, proposal(begin(0))).await?;

    let plan = state::plan_move(&catalog, name, to)?;
    let in_engine = catalog.volume(name)?.in_engine;
    let measure = |node| {
        let call = MeasureVolumes { names: plan.volumes.clone(), in_engine };
        copies::measure(net, &catalog, node, call)
    };
    let (source, destination, ()) =
        tokio::try_join!(measure(plan.from), measure(to), check_paths(net, &catalog, &plan, to))?;
    let refusal = |why: &str| {
        FailureKind::Refused.because(format!("volume {name} cannot move to {node}: {why}"))
    };
    if copies::is_shared_with_holder(net, &catalog, name, to).await? {
        return Err(refusal("the two nodes share a container engine"));
    }
    if let Some(service) = with_unrecorded_volume(net, &catalog, &plan).await {
        return Err(refusal(&format!(
            "the image of {service} declares a volume too, which would stay behind; run `meshnode \
             settings set format {}`, and try again",
            Feature::VolumeSafety.level()
        )));
    }
    if !source.used.contains_key(name) {
        return Err(refusal(&format!("{} does not have it", catalog.node_name(plan.from))));
    }
    // A standby has nearly all of the data already, and sets other data under its name aside.
    let is_standby = catalog.standbys.for_move(&plan.volumes, to).is_some();
    if let Some(copy) = data_in_the_way(&catalog, &destination, to).filter(|_| !is_standby) {
        let (other, copy) = (copy.name.clone(), copies::describe(net, &catalog, copy).await);
        return Err(refusal(&format!(
            "that node has other data under the name {other}: {copy}. If you do not need that \
             data, delete it there, or delete every unused copy with `meshnode volume rm --unused \
             {other}`"
        )));
    }
    let bytes = if is_standby {
        0
    } else {
        check_room(&source, &destination).map_err(|it| refusal(&it))?
    };
    change.proposal.command = begin(bytes);

    admission.commit_late(change).await
}

pub async fn cancel(admission: &Admission, name: &str) -> Result<Changed, Failure> {
    let cancel =
        |catalog: &Catalog| match state::move_of(catalog, name).filter(|it| it.restore.is_none()) {
            Some(it) => Ok(Command::Move(MoveCommand::Abort(it.id, "an operator asked".into()))),
            None => Err(FailureKind::Refused.because(format!("volume {name} is not being moved"))),
        };
    admission.write(cancel).await
}

/// A copy at the destination that the move would overwrite, and that is not known to be outdated.
fn data_in_the_way(catalog: &Catalog, destination: &Measures, to: NodeId) -> Option<VolumeCopy> {
    destination.used.iter().filter(|(_, it)| it.files > 0).find_map(|(name, _)| {
        let known = catalog.volumes.0.get(name);
        let in_engine = known.is_some_and(|it| it.in_engine);
        let is_outdated = known.is_some_and(|it| it.outdated.contains(&to));
        (!is_outdated).then(|| VolumeCopy { name: name.clone(), in_engine, node: to })
    })
}

/// Returns the number of bytes to move, or why they do not fit.
fn check_room(source: &Measures, destination: &Measures) -> Result<u64, String> {
    let bytes = source.used.values().map(|it| it.bytes).sum();
    let files: u64 = source.used.values().map(|it| it.files).sum();
    let room = match destination.free {
        free if files > free.files => format!("room for {} files", free.files),
        free if bytes > free.bytes => format!("{} free", text::bytes(free.bytes)),
        _ => return Ok(bytes),
    };
    let (bytes, files) = (text::bytes(bytes), text::count(files as usize, "file"));
    Err(format!("the data takes {bytes} in {files}, and that node has {room}"))
}

/// A service of `plan` whose image declares a volume that the catalog does not list.
async fn with_unrecorded_volume<'a>(
    net: &Arc<Net>,
    catalog: &'a Catalog,
    plan: &MovePlan,
) -> Option<&'a ServiceName> {
    let is_recorded = |it: &Template| it.container().is_none() || it.image_volumes.is_confirmed;
    for service in plan.slots.keys().map(|id| &catalog.services[id]) {
        if service.templates_in_use().all(|it| is_recorded(it)) {
            continue;
        }
        let report = net.call(plan.from, Collect { service: service.id }, INVENTORY_TIMEOUT).await;
        let mut tasks = report.ok().flatten().into_iter().flat_map(|it| it.tasks.into_values());
        if tasks.any(|it| it.image_volumes.0.is_some_and(|paths| !paths.is_empty())) {
            return Some(&service.name);
        }
    }
    None
}

async fn check_paths(
    net: &Arc<Net>,
    catalog: &Catalog,
    plan: &MovePlan,
    to: NodeId,
) -> Result<(), Failure> {
    let mounts = plan.slots.keys().flat_map(|id| &catalog.services[id].target().mounts);
    let paths = mounts.filter_map(|it| match &it.source {
        MountSource::Bind { path, .. } => Some(path.clone()),
        _ => None,
    });
    let call = TakeInventory { paths: paths.collect(), ..facts::nothing() };
    match facts::inventory(net, to, call).await.and_then(|mut it| it.missing_paths.pop_first()) {
        Some(path) => Err(FailureKind::Refused.because(format!(
            "{} does not have {path}, which a service that uses the volume mounts",
            catalog.node_name(to)
        ))),
        None => Ok(()),
    }
}
