//! Deleting a volume or its unused copies. The data goes first and the record last, so that a
//! deletion that fails can be repeated.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use mesh_api::{Changed, Failure, FailureKind};
use mesh_core::{
    catalog::{Catalog, Command, check, state, view},
    ids::NodeId,
};
use mesh_wire::peer::DeleteVolume;

use crate::{
    admission::{Admission, Holder, facts::copies},
    catalog::{proposal, write_deadline},
    net::Net,
};

const TIMEOUT: Duration = Duration::from_secs(600);

pub async fn remove(admission: &Admission, name: String) -> Result<Changed, Failure> {
    let catalog = admission.replica.fresh(write_deadline()).await?;
    if let Some(Holder { credential, .. }) = &admission.caller.holder {
        check::check_volume_deletion(&catalog, credential, &name)?;
    }
    let nodes = state::unused_volume(&catalog, &name)?.nodes().collect();
    remove_set_aside(admission, &catalog, &name).await?;
    delete_on(&admission.net, &catalog, &name, nodes).await?;
    admission.write(|_| Ok(Command::ForgetVolume(name))).await
}

/// Deletes the volumes that belong to `project` alone, once its services are gone.
pub async fn remove_of_project(
    admission: &Admission,
    project: &str,
    is_dry_run: bool,
) -> Result<Changed, Failure> {
    admission.caller.check_project(project)?;
    let catalog = admission.replica.fresh(write_deadline()).await?;
    if let Some(service) = catalog.services_of(project).next() {
        return Err(FailureKind::Refused.because(format!(
            "no volume was deleted, because project {project} still has the service {}; remove the \
             project first",
            service.name.name
        )));
    }
    let volumes = view::previews::own_volumes(&catalog, project);
    for name in volumes.iter().filter(|_| !is_dry_run) {
        remove(admission, name.clone()).await?;
    }
    Ok(Changed { volumes, ..Changed::default() })
}

/// Deletes what restores replaced in `name`.
async fn remove_set_aside(
    admission: &Admission,
    catalog: &Catalog,
    name: &str,
) -> Result<(), Failure> {
    for other in Vec::from_iter(catalog.volumes.set_aside_from(name).map(|(it, _)| it.clone())) {
        let nodes = state::unused_volume(catalog, &other)?.nodes().collect();
        delete_on(&admission.net, catalog, &other, nodes).await?;
        admission.write(|_| Ok(Command::ForgetVolume(other))).await?;
    }
    Ok(())
}

pub async fn remove_unused_copies(admission: &Admission, name: String) -> Result<Changed, Failure> {
    let catalog = admission.replica.fresh(write_deadline()).await?;
    let (nodes, mut changed) = (state::spare_copies(&catalog, &name)?, Changed::default());
    view::replication::refuse_if_witness(&catalog, &name, nodes)?;
    let holders = &catalog.volume(&name)?.holders;
    if let Some(lost) = holders.iter().find(|id| catalog.is_out_of_reach(**id)) {
        return Err(FailureKind::Refused.because(format!(
            "the copy of {name} that is in use is on the lost node {}, so the others may be all \
             that is left",
            catalog.node_name(*lost)
        )));
    }
    remove_set_aside(admission, &catalog, &name).await?;
    for &node in nodes {
        let forget = proposal(Command::ForgetCopy(name.clone(), node));
        let latest = admission.replica.fresh(write_deadline()).await?;
        // A refusal must come before the data is gone.
        let change = admission.check(&latest, forget).await?;
        if !copies::is_shared_with_holder(&admission.net, &catalog, &name, node).await? {
            delete_on(&admission.net, &catalog, &name, [node].into()).await?;
        }
        changed.warnings.extend(admission.commit_late(change).await?.warnings);
    }
    Ok(changed)
}

async fn delete_on(
    net: &Arc<Net>,
    catalog: &Catalog,
    name: &str,
    nodes: BTreeSet<NodeId>,
) -> Result<(), Failure> {
    let nodes = Vec::from_iter(nodes.iter().filter_map(|id| catalog.nodes.get(id)));
    if let Some(lost) = nodes.iter().find(|it| it.is_lost()).map(|it| it.name()) {
        return Err(FailureKind::Refused.because(format!(
            "volume {name} is on the lost node {lost}; wait for that node to return, or give up \
             all of its data with `meshnode node rm --force {lost} --discard-volumes`"
        )));
    }
    for node in nodes {
        let call = DeleteVolume { name: name.into(), index: catalog.index };
        net.ask(node.id, call, TIMEOUT).await.map_err(|error| {
            error.context(format!("cannot delete volume {name} on {}", node.name()))
        })?;
    }
    Ok(())
}
