//! A deploy, including the removal of the services that it prunes.

mod pins;
mod preflight;
mod survey;
mod volumes;

use std::collections::BTreeSet;

use mesh_api::{Changed, Deploy, Failure, FailureKind};
use mesh_core::{
    catalog::{Command, Lifetime, Options, Proposal, RemovalOrder, view},
    codec::Since,
    model::{EnvValues, ImagePin, ServiceSpec},
};
use tokio::time::{Duration, Instant};

use super::{
    Admission, caller::Caller, change::Change, facts::INVENTORY_TIMEOUT, ingress, policies, removal,
};
use crate::catalog::{proposal, write_deadline};

pub async fn deploy(admission: &Admission, mut request: Deploy) -> Result<Changed, Failure> {
    let Admission { replica, caller, .. } = admission;
    if request.atomic && request.prune.is_some() {
        return Err(FailureKind::Invalid.because(
            "a removal cannot be rolled back; deploy with --atomic, and then again with --prune",
        ));
    }
    // Before the nodes are asked anything on the caller's behalf.
    let mut projects = request.services.iter().map(|it| &it.name.project).chain(&request.prune);
    projects.try_for_each(|it| caller.check_project(it))?;
    request.services.iter_mut().for_each(|it| drop_claimed_facts(it, caller));

    let feature = policies::prepare(admission, &request).await?;
    let deadline = write_deadline();
    if request.services.iter().any(|it| !it.template.networking.ingress.is_empty()) {
        let visible = caller.restrict(&replica.fresh(deadline).await?);
        ingress::check_rules(&visible, &request.services)?;
        ingress::check_certificates(&visible, &request.services)?;
    }
    let began = Instant::now();
    let mut warnings = preflight::run(admission, &mut request).await?;
    // Waiting for silent nodes counts against the deadline. Waiting for images does not.
    let deadline = deadline + began.elapsed().saturating_sub(INVENTORY_TIMEOUT);

    let Deploy { services, prune, message, atomic, dry_run, show_env, expires_in_seconds, .. } =
        request;
    warnings
        .extend(view::previews::sharing_warnings(&caller.restrict(&replica.catalog()), &services));
    let command = Command::Deploy { services, prune: prune.as_ref().map(|_| Default::default()) };
    let lifetime = Since(expires_in_seconds.map(|seconds| match seconds {
        0 => Lifetime::Unlimited,
        _ => Lifetime::For(Duration::from_secs(seconds.into())),
    }));
    let options = Options { message, is_atomic: atomic, lifetime, ..Options::default() };
    let proposal = feature.into_iter().fold(proposal(command).with(options), Proposal::needing);
    let catalog = replica.fresh(deadline).await?;
    let time_left = deadline - Instant::now();
    let mut change = admission.check(&catalog, proposal).await?;
    warnings.extend(ingress::label_warnings(change.after(), &change.checked.receipt.services));
    warnings.extend(volumes::availability_warnings(&change, replica.voters().len()));
    for (old, new) in change.after().services_changed_since(&catalog) {
        warnings.extend(
            new.into_iter().flat_map(|new| view::policies::replaced_defaults(&catalog, old, new)),
        );
    }

    let mut described = Changed::default();
    if dry_run {
        let env = if show_env { EnvValues::Shown } else { EnvValues::Hidden };
        let changed = change.after().services_changed_since(&catalog);
        let updated = changed.filter_map(|(old, new)| old.zip(new));
        described.differences =
            updated.flat_map(|(old, new)| new.differences_from(old, env)).collect();
    }
    let record_within = (!dry_run).then_some(time_left);
    if let Some(project) = &prune
        && let Some(order) = decide_pruning(admission, &change, project, record_within).await?
    {
        let differences = described.differences;
        described = Changed { differences, ..removal::describe(change.after(), &order) };
        // The order depends on the deploy's result, and makes it another command to check.
        if let Command::Deploy { prune, .. } = &mut change.proposal.command {
            *prune = Some(order);
        }
        change = admission.check(&catalog, change.proposal).await?;
    }

    let done = match dry_run {
        true => admission.dry_run(&change).await?,
        false => admission.commit(&change, change.began + time_left).await?,
    };
    warnings.extend(done.warnings);
    Ok(Changed { services: done.services, release: done.release, warnings, ..described })
}

/// Only the nodes may say where volumes are, and which ids an image's name stands for. A
/// credential could otherwise claim another project's.
fn drop_claimed_facts(spec: &mut ServiceSpec, caller: &Caller) {
    if caller.holder.is_some() {
        spec.found = Default::default();
    }
    if let Some(container) = spec.template.container_mut().filter(|_| caller.tenant().is_some())
        && matches!(container.image.pin, ImagePin::Local(_))
    {
        container.image.pin = ImagePin::Unknown;
    }
}

/// The removal of the project's services that the deploy leaves out, if there are any.
async fn decide_pruning(
    admission: &Admission,
    deploy: &Change,
    project: &str,
    record_within: Option<Duration>,
) -> Result<Option<RemovalOrder>, Failure> {
    let mut left_out = BTreeSet::from_iter(deploy.after().services_of(project).map(|it| it.id));
    for deployed in &deploy.checked.receipt.services {
        left_out.remove(&deployed.id);
    }
    if left_out.is_empty() {
        return Ok(None);
    }
    let (cascade, force) = (false, false);
    let order = removal::decide(admission, deploy.after(), left_out, cascade, force, record_within);
    order.await.map(Some)
}
