//! A deploy, with the removal of what it prunes.

use std::collections::BTreeSet;

use mesh_api::{Changed, Deploy, Failure, FailureKind};
use mesh_core::{
    catalog::{Command, Options, RemovalOrder},
    ingress::has_traefik_labels,
    model::EnvValues,
};
use tokio::time::Instant;

use super::{
    Admission, check_growth, format_warning, ingress, inquiry::INVENTORY_TIMEOUT, removal::describe,
};
use crate::catalog::{proposal, write_deadline};

impl Admission {
    pub async fn deploy(&self, mut request: Deploy) -> Result<Changed, Failure> {
        if request.atomic && request.prune.is_some() {
            return Err(FailureKind::Invalid.because(
                "a removal cannot be taken back; deploy with --atomic, and then again with --prune",
            ));
        }
        if let Some(holder) = &self.holder {
            // Before the nodes are asked anything on its behalf.
            let mut projects =
                request.services.iter().map(|it| &it.name.project).chain(&request.prune);
            projects.try_for_each(|it| holder.credential.check_project(it))?;
            // It would be recorded as where volumes are, whoever's they are.
            request.services.iter_mut().for_each(|it| it.found = Default::default());
        }
        let needs_second_contract = self.replicate_modules(&request).await?;
        let deadline = write_deadline();
        if request.services.iter().any(|it| !it.template.networking.ingress.is_empty()) {
            ingress::check_certificates(
                &self.restrict(self.replica.fresh(deadline).await?),
                &request.services,
            )?;
        }
        let began = Instant::now();
        let warnings =
            self.preflight(&mut request.services, request.dry_run, request.create_volumes).await?;
        // The wait for silent nodes is part of a write's time. That for registries and images is not.
        let deadline = deadline + began.elapsed().saturating_sub(INVENTORY_TIMEOUT);
        let has_labels = request.services.iter().any(|it| has_traefik_labels(&it.settings.labels));
        // What to prune is decided on a copy of the catalog that has the deploy in it.
        let prune = request.prune.as_ref().map(|_| RemovalOrder::default());
        let options =
            Options { message: request.message, is_atomic: request.atomic, ..Options::default() };
        let mut proposal = self
            .scoped(proposal(Command::Deploy { services: request.services, prune }).with(options));
        if needs_second_contract {
            // So that the mesh rises to the level at which every node can load the module.
            proposal = self.signed(proposal);
        }
        let mut changed = Changed { warnings, ..Changed::default() };
        // Even if nothing else needs it, as `admit` may have been chosen a moment ago.
        let catalog = self.replica.fresh(deadline).await?;
        if request.dry_run || request.prune.is_some() || has_labels {
            check_growth(&catalog, &proposal).await?;
            let (scratch, receipt) = catalog.preview(&proposal)?;
            changed.services = receipt.services;
            changed.warnings.extend(ingress::label_warnings(&scratch, &changed.services));
            if request.dry_run {
                let updated =
                    scratch.services_changed_since(&catalog).filter_map(|(old, new)| old.zip(new));
                let env = if request.show_env { EnvValues::Shown } else { EnvValues::Hidden };
                changed.differences =
                    updated.flat_map(|(old, new)| new.differences_from(old, env)).collect();
            }
            changed.warnings.extend(format_warning(&catalog, &scratch).filter(|_| request.dry_run));
            let deployed: BTreeSet<_> = changed.services.iter().map(|it| it.id).collect();
            let others = scratch.services.values().filter(|it| {
                Some(&it.name.project) == request.prune.as_ref() && !deployed.contains(&it.id)
            });
            let named = others.map(|it| it.id).collect();
            let record_within = (!request.dry_run).then(|| deadline - Instant::now());
            let order = self.decide_removal(&scratch, named, false, false, record_within).await?;
            describe(&scratch, &order, &mut changed);
            if let Command::Deploy { prune: Some(prune), .. } = &mut proposal.command {
                *prune = order;
            }
            if self.holder.is_some() {
                catalog.preview(&proposal)?;
            }
        }
        if request.dry_run {
            self.check_host_ports(&catalog, &proposal).await?;
            changed
                .warnings
                .extend(self.admit(&catalog, &proposal, true, deadline).await?.warnings);
        } else {
            let committed = self.commit(&proposal, deadline).await?;
            (changed.services, changed.release) = (committed.services, committed.release);
            changed.warnings.extend(committed.warnings);
        }
        Ok(changed)
    }
}
