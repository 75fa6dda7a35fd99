//! Choosing the node that an archive is imported to.

use std::{collections::BTreeSet, sync::Arc};

use mesh_api::{Changed, Failure, FailureKind};
use mesh_core::{
    catalog::{Catalog, Command, DataCommand, StandbyCommand, VolumeCopy, state, view},
    ids::NodeId,
    model::{Node, check_volume_name},
    text,
};
use mesh_wire::peer::MeasureVolumes;

use crate::{
    admission::{Admission, change::Change, facts::copies},
    catalog::{proposal, write_deadline},
};

pub struct Import {
    /// Where the archive is to be unpacked.
    pub copy: VolumeCopy,
    /// Records that copy, unless the catalog already has it.
    record: Option<Change>,
}

impl Import {
    pub async fn begin(
        admission: &Admission,
        name: &str,
        node: Option<&str>,
        in_engine: Option<bool>,
    ) -> Result<Self, Failure> {
        check_volume_name(name).map_err(|why| FailureKind::Invalid.because(why))?;
        let (catalog, me) = (admission.replica.fresh(write_deadline()).await?, admission.net.me);
        state::refuse_if_moving(&catalog, name)?;
        let chosen = node.map(|it| catalog.find_node(it)).transpose()?.map(|it| it.id);
        let known = catalog.volumes.0.get(name);
        let home = known.and_then(|it| it.home);
        let (copy, record) = match home.filter(|it| catalog.is_out_of_reach(*it)) {
            Some(lost_home) => place_elsewhere(&catalog, name, lost_home, chosen, me)?,
            None => place(&catalog, name, chosen, in_engine, me)?,
        };
        let Some(record) = record else { return Ok(Self { copy, record: None }) };
        // A refusal must come before any data is replaced.
        let record = Some(admission.check(&catalog, proposal(record)).await?);

        let VolumeCopy { node, in_engine, .. } = copy;
        if known.is_none_or(|it| it.nodes().all(|it| it != node)) {
            let call = MeasureVolumes { names: [name.into()].into(), in_engine };
            let measures = copies::measure(&admission.net, &catalog, node, call).await?;
            if measures.used.values().any(|it| it.files > 0) {
                return Err(FailureKind::Refused.because(format!(
                    "{} has a volume {name} that the mesh does not know; choose another name or \
                     another node",
                    catalog.node_name(node)
                )));
            }
        }
        Ok(Self { copy, record })
    }

    /// Call this once the archive is unpacked.
    pub async fn finish(self, admission: &Admission) -> Result<Changed, Failure> {
        let (catalog, VolumeCopy { name, node, .. }) = (admission.replica.catalog(), &self.copy);
        if let Some(set) = catalog.standbys.of_volume(name).filter(|it| it.home == *node) {
            admission.write(|_| Ok(Command::Standby(set.id, StandbyCommand::Invalidate))).await?;
        }
        if state::replicated_slot(&catalog, name).is_some() {
            admission
                .write(|_| Ok(Command::Data(DataCommand::Imported(self.copy.clone()))))
                .await?;
        }
        let Some(record) = self.record else { return Ok(Changed::default()) };
        admission.commit_late(record).await
    }
}

fn place(
    catalog: &Catalog,
    name: &str,
    chosen: Option<NodeId>,
    in_engine: Option<bool>,
    me: NodeId,
) -> Result<(VolumeCopy, Option<Command>), Failure> {
    let (known, refusal) = (catalog.volumes.0.get(name), |why| FailureKind::Refused.because(why));
    let node = match (known, chosen) {
        (None, chosen) => chosen.unwrap_or(me),
        (Some(_), None) => state::home_of(catalog, name)
            .map_err(|why| refusal(format!("{why}; choose one with --node")))?,
        (Some(volume), Some(node)) => {
            let allowed = if volume.holders.is_empty() { &volume.copies } else { &volume.holders };
            if !allowed.contains(&node) {
                return Err(refusal(format!(
                    "volume {name} is not in use on that node; leave --node out, or move the \
                     volume first"
                )));
            }
            node
        }
    };
    let users = state::users_of_copy(catalog, name, node);
    if !users.is_empty() {
        return Err(refusal(format!(
            "volume {name} is in use by {}; stop them for the import with `meshnode suspend`",
            text::list(users.iter().map(|it| &it.name))
        )));
    }
    let is_for_container = state::volume_users(catalog)
        .get(name)
        .and_then(|it| Some(it.first()?.target().container().is_some()));
    let has_engine = catalog.nodes.get(&node).is_some_and(|it| it.has_engine);
    let in_engine =
        known.map(|it| it.in_engine).or(is_for_container).or(in_engine).unwrap_or(has_engine);
    let copy = VolumeCopy { name: name.into(), in_engine, node };
    Ok((copy.clone(), view::data::record_new_copies(catalog, &[copy].into(), None)))
}

/// The archive becomes the volume, on a new home. An older copy may be all that is left, so it is
/// replaced only on a node that the caller has chosen.
fn place_elsewhere(
    catalog: &Catalog,
    name: &str,
    lost_home: NodeId,
    chosen: Option<NodeId>,
    me: NodeId,
) -> Result<(VolumeCopy, Option<Command>), Failure> {
    let volume = catalog.volume(name)?;
    let users = state::volume_users(catalog).remove(name).unwrap_or_default();
    let has_copy = |node: NodeId| volume.nodes().any(|it| it == node);
    let suits = |node: &&Arc<Node>| {
        let mut constraints = users.iter().flat_map(|it| &it.target().placement.constraints);
        node.is_available()
            && (node.has_engine || !volume.in_engine)
            && constraints.all(|it| it.admits(node))
    };
    // Prefer a node to which another volume of the same services has been restored.
    let companions = users.iter().flat_map(|it| it.target().local_volumes());
    let homes =
        BTreeSet::from_iter(companions.filter_map(|it| catalog.volume(&it.name).ok()?.home));
    let candidates = catalog.nodes.values().filter(suits).map(|it| it.id);
    let best = candidates.min_by_key(|it| (!homes.contains(it), has_copy(*it), *it != me));
    let node = chosen.or(best.filter(|it| !has_copy(*it))).ok_or_else(|| {
        FailureKind::Refused.because(format!(
            "volume {name} is on lost node {}, and no other node can take it without replacing an \
             older copy; choose one with --node",
            catalog.node_name(lost_home)
        ))
    })?;
    let copy = VolumeCopy { name: name.into(), in_engine: volume.in_engine, node };
    let record = DataCommand::UseCopy { copy: copy.clone(), replacing: Some(lost_home) };
    Ok((copy, Some(Command::Data(record))))
}
