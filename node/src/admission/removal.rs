//! A removal: the whole cascade is put to the policies before anything is touched.

use std::collections::BTreeSet;

use mesh_api::{Changed, Failure, FailureKind, Remove, Removed, Unbound};
use mesh_core::{
    cascade::{self, Cascade, Outcome},
    catalog::{Catalog, Command, RemovalOrder},
    ids::ServiceId,
};
use mesh_os::clock;
use tokio::time::{Duration, Instant};

use super::Admission;
use crate::catalog::{proposal, write_deadline};

impl Admission {
    pub async fn remove(&self, request: Remove) -> Result<Changed, Failure> {
        let deadline = write_deadline();
        let catalog = self.replica.fresh(deadline).await?;
        // The policies' time is not the write's.
        let time_left = deadline - Instant::now();
        let visible = self.restrict(catalog.clone());
        if let Some((holder, project)) = self.holder.as_ref().zip(request.project.as_ref()) {
            holder.credential.check_project(project)?;
        }
        let named = request.services.iter().map(|name| visible.find_service(name).map(|it| it.id));
        let mut named = named.collect::<Result<BTreeSet<_>, _>>()?;
        named.extend(
            catalog
                .services
                .values()
                .filter(|it| Some(&it.name.project) == request.project.as_ref())
                .map(|it| it.id),
        );
        if named.is_empty() {
            let project = request.project.unwrap_or_default();
            return Err(FailureKind::NotFound.because(format!(
                "there is no project `{project}`; `meshnode ls` lists the services"
            )));
        }
        let record_within = (!request.dry_run).then_some(time_left);
        let order = self
            .decide_removal(&catalog, named, request.cascade, request.force, record_within)
            .await?;
        let mut changed = Changed::default();
        describe(&catalog, &order, &mut changed);
        if let Some(confirmed) = &request.confirmed
            && let Some(unseen) =
                changed.bystanders().into_iter().find(|name| !confirmed.contains(name))
        {
            return Err(FailureKind::Refused
                .because(format!("{unseen} has just bound to one of these; nothing was changed")));
        }
        let (removal, deadline) =
            (self.scoped(proposal(Command::Remove(order))), Instant::now() + time_left);
        if self.holder.is_some() {
            catalog.preview(&removal)?;
        }
        changed.warnings = match request.dry_run {
            true => self.admit(&catalog, &removal, true, deadline).await?.warnings,
            false => self.commit(&removal, deadline).await?.warnings,
        };
        Ok(changed)
    }

    /// A refusal is recorded if that can be done `record_within`.
    pub(super) async fn decide_removal(
        &self,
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
                deciding.answer(
                    link,
                    self.policies.decide(catalog, &catalog.services[&link.0], question).await,
                );
            }
        }
        let Outcome { order, refusals } = deciding.finish();
        if refusals.is_empty() {
            return Ok(order);
        }
        if let Some(limit) = record_within {
            self.record(order.decisions, Instant::now() + limit).await;
        }
        let name = |id: &ServiceId| &catalog.services[id].name;
        let lines: String = refusals
            .iter()
            .map(|((provider, consumer), why)| {
                format!("\n  {} is used by {}: {why}", name(provider), name(consumer))
            })
            .collect();
        Err(FailureKind::Refused.because(format!(
            "refused, and nothing was changed:{lines}\nRemove the consumers first, name them too, \
         give `rm` --cascade, or set the provider's x-mesh.on_delete to unbind"
        )))
    }
}

pub(super) fn describe(catalog: &Catalog, order: &RemovalOrder, changed: &mut Changed) {
    let name = |id: &ServiceId| catalog.services[id].name.to_string();
    let removed = |id| Removed { id, service: name(&id), cascaded: !order.named.contains(&id) };
    changed.removed = cascade::sequence(catalog, order).into_iter().map(removed).collect();
    changed.unbound = order
        .severed
        .iter()
        .map(|(provider, consumer)| Unbound { consumer: name(consumer), provider: name(provider) })
        .collect();
}
