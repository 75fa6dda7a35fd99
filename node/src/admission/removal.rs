//! Removing services. The policies decide on the whole cascade before anything is changed.

use std::collections::BTreeSet;

use mesh_api::{Changed, Failure, FailureKind, Remove, Removed, Unbound};
use mesh_core::{
    catalog::{
        Catalog, Command, RemovalOrder,
        view::{
            cascade::{self, Cascade, Link, Outcome},
            previews,
        },
    },
    ids::ServiceId,
    policy::Hook,
};
use mesh_os::clock;
use tokio::time::{Duration, Instant};

use super::{Admission, admit};
use crate::catalog::{proposal, write_deadline};

pub async fn remove(admission: &Admission, request: Remove) -> Result<Changed, Failure> {
    let deadline = write_deadline();
    let catalog = admission.replica.fresh(deadline).await?;
    // The policies' time does not count against the deadline.
    let time_left = deadline - Instant::now();
    request.project.iter().try_for_each(|it| admission.caller.check_project(it))?;
    let named = named_services(&admission.caller.restrict(&catalog), &request)?;
    let record_within = (!request.dry_run).then_some(time_left);
    let order =
        decide(admission, &catalog, named, request.cascade, request.force, record_within).await?;

    let described = describe(&catalog, &order);
    if let Some(confirmed) = &request.confirmed
        && let Some(new) = described.bystanders().into_iter().find(|it| !confirmed.contains(it))
    {
        return Err(FailureKind::Refused.because(format!(
            "{new} has just bound to one of these services. Nothing was changed; try again"
        )));
    }
    let change = admission.check(&catalog, proposal(Command::Remove(order))).await?;
    let Changed { warnings, .. } = match request.dry_run {
        true => admission.dry_run(&change).await?,
        false => admission.commit(&change, change.began + time_left).await?,
    };
    let visible = admission.caller.restrict(&catalog);
    let volumes = request.project.iter().flat_map(|it| previews::own_volumes(&visible, it));
    let volumes = Vec::from_iter(volumes);
    let others = request.project.iter().flat_map(|it| previews::used_volumes(&visible, it));
    let other_volumes = others.filter(|it| !volumes.contains(it)).collect();
    Ok(Changed { warnings, volumes, other_volumes, ..described })
}

fn named_services(catalog: &Catalog, request: &Remove) -> Result<BTreeSet<ServiceId>, Failure> {
    let named = request.services.iter().map(|name| catalog.find_service(name).map(|it| it.id));
    let mut named = named.collect::<Result<BTreeSet<_>, _>>()?;
    named.extend(request.project.iter().flat_map(|it| catalog.services_of(it)).map(|it| it.id));
    if named.is_empty() {
        let project = request.project.as_deref().unwrap_or_default();
        return Err(FailureKind::NotFound.because(format!(
            "there is no project `{project}`; `meshnode ls` lists the services"
        )));
    }
    Ok(named)
}

/// Asks `on-delete` about each affected binding. With `record_within`, a refusal is recorded.
pub(super) async fn decide(
    admission: &Admission,
    catalog: &Catalog,
    named: BTreeSet<ServiceId>,
    cascade: bool,
    force: bool,
    record_within: Option<Duration>,
) -> Result<RemovalOrder, Failure> {
    let mut deciding = Cascade::new(catalog, named, cascade, force);
    loop {
        let questions = deciding.questions(clock::wall());
        if questions.is_empty() {
            break;
        }
        for (link, question) in questions {
            let provider = &catalog.services[&link.0];
            deciding.answer(link, admission.policies.decide(catalog, provider, question).await);
        }
    }
    let Outcome { order, refusals } = deciding.finish();
    if refusals.is_empty() {
        return Ok(order);
    }
    if let Some(limit) = record_within {
        admit::record(&admission.replica, order.decisions, Instant::now() + limit).await;
    }
    let name = |id: &ServiceId| &catalog.services[id].name;
    let lines = refusals.iter().map(|((provider, consumer), why)| {
        format!("\n  {} is used by {}: {why}", name(provider), name(consumer))
    });
    let is_by_policy = |((provider, _), _): &(Link, _)| {
        catalog.policies.is_chosen(&catalog.services[provider], Hook::OnDelete)
    };
    let advice = match (refusals.iter().any(is_by_policy), cascade) {
        (true, _) => "Remove the consumers first, or name them too",
        (false, true) => {
            "Remove the consumers first, name them too, or set the provider's x-mesh.on_delete to \
             unbind"
        }
        (false, false) => {
            "Remove the consumers first, name them too, pass --cascade to `rm`, or set the \
             provider's x-mesh.on_delete to unbind"
        }
    };
    Err(FailureKind::Refused.because(format!(
        "refused, and nothing was changed:{}\n{advice}",
        String::from_iter(lines)
    )))
}

/// What `order` removes and unbinds.
pub(super) fn describe(catalog: &Catalog, order: &RemovalOrder) -> Changed {
    let name = |id: &ServiceId| catalog.services[id].name.to_string();
    let removed = |id| Removed { id, service: name(&id), cascaded: !order.named.contains(&id) };
    let unbound = |(provider, consumer): &(_, _)| Unbound {
        consumer: name(consumer),
        provider: name(provider),
    };
    Changed {
        removed: cascade::sequence(catalog, order).into_iter().map(removed).collect(),
        unbound: order.severed.iter().map(unbound).collect(),
        ..Changed::default()
    }
}
