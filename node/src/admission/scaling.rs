//! Scaling and suspending services.

use std::collections::{BTreeMap, BTreeSet};

use mesh_api::{Changed, Failure};
use mesh_core::{
    catalog::{Command, view},
    model::{Scale, ServiceSpec, Template},
};
use tokio::time::{Instant, timeout_at};

use super::{Admission, facts::copies, volumes::choice};
use crate::catalog::{WriteError, proposal, write_deadline};

/// New slots may have volumes on the nodes already. Those are recorded first, so that the slots'
/// tasks are placed with their data.
pub async fn scale(
    admission: &Admission,
    counts: BTreeMap<String, u32>,
) -> Result<Changed, Failure> {
    let (Admission { net, replica, .. }, deadline) = (admission, write_deadline());
    let catalog = replica.fresh(deadline).await?;
    let visible = admission.caller.restrict(&catalog);
    let (mut scaled, mut specs, mut volumes) = (Vec::new(), Vec::new(), BTreeSet::new());
    for (name, count) in counts {
        let service = visible.find_service(&name)?;
        scaled.push((service.id, count));
        volumes.extend(view::data::volumes_of_new_slots(service, count));
        specs.push(ServiceSpec {
            name: service.name.clone(),
            scale: Some(Scale::Replicas(count)),
            template: Template::clone(service.target()),
            ..ServiceSpec::default()
        });
    }
    let copies = timeout_at(deadline, copies::find(net, &catalog, &volumes)).await;
    let mut copies = copies.map_err(|_| WriteError::NoQuorum(replica.missing_voters()))?;

    let time_left = deadline - Instant::now();
    let mut found = copies.found.iter().map(|it| (it.name.clone(), it.node)).collect();
    for spec in specs.iter().filter(|it| it.template.local_volumes().next().is_some()) {
        found = choice::refuse_ambiguous(net, &catalog, spec, found).await?;
    }
    copies.found.retain(|it| found.contains(&(it.name.clone(), it.node)));

    let deadline = Instant::now() + time_left;
    let mut warnings = choice::record(admission, &catalog, &copies, deadline).await?;
    let catalog = replica.fresh(deadline).await?;
    let change = admission.check(&catalog, proposal(Command::Scale(scaled))).await?;
    warnings.extend(change.service_warnings(replica.voters().len()));
    let changed = admission.commit(&change, deadline).await?;
    Ok(Changed { warnings: [warnings, changed.warnings].concat(), ..changed })
}

pub async fn suspend(
    admission: &Admission,
    names: &[String],
    is_suspended: bool,
) -> Result<Changed, Failure> {
    let writing = admission.write(|catalog| {
        let ids = names.iter().map(|name| catalog.find_service(name).map(|it| it.id));
        Ok(Command::Suspend(ids.collect::<Result<_, _>>()?, is_suspended))
    });
    writing.await
}
