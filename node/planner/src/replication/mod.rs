//! Keeping one primary for a replicated service, and a replica that has each of its commits.
//!
//! A failover first fences the replicas. The old primary can then acknowledge nothing more, so
//! promotion waits for no lease. A switchover fences the primary instead, and waits for one replica
//! to receive the rest of its log.

mod choice;
mod copies;
mod election;
pub mod gates;
mod handover;
mod primary;
mod quorum;
mod waits;

use std::sync::Arc;

use copies::Copies;
use mesh_core::{
    catalog::view,
    ids::Digest,
    model::{Recipe, Replication, Scale, Stage},
};
pub use waits::ReplicationWait;

use crate::{Draft, Outbox, ServiceEdit};

/// Creates the record when the file gains `x-mesh.replication`, and drops it once the file has lost
/// that and the first slot is all that is left.
pub fn follow_recipe(draft: &Draft) -> Vec<ServiceEdit> {
    let service = &draft.service;
    let first = service.slots.get(&1).map(|it| service.template(*it));
    match (&*service.target().recipe, &*service.replication) {
        (Some(recipe), None) => vec![ServiceEdit::Replication(Some(begin(draft, recipe)))],
        // Without a recipe, several tasks would share one volume.
        (None, Some(_)) if matches!(service.scale, Scale::Replicas(2..)) => {
            vec![ServiceEdit::Scale(1)]
        }
        (None, Some(it)) if it.is_single() && first.is_none_or(|it| it.recipe.is_none()) => {
            vec![ServiceEdit::Replication(None)]
        }
        _ => Vec::new(),
    }
}

fn begin(Draft { catalog, service, .. }: &Draft, recipe: &Recipe) -> Arc<Replication> {
    let left_behind = view::replication::left_with_volumes(catalog, service.target());
    left_behind.cloned().unwrap_or_else(|| {
        // The planner has no randomness, but the join token is random and secret.
        let seed = format!("replication {} {} {}", catalog.token, service.id, catalog.index);
        Arc::new(Replication::new(recipe.is_synchronous(), Digest::of(seed.as_bytes()).hex()))
    })
}

/// Takes at most one step, since each needs the copies' answers to the one before.
pub fn advance(draft: &Draft, out: &mut Outbox) -> Option<ServiceEdit> {
    let old = draft.service.replication.as_deref()?;
    let (copies, mut new) = (Copies::new(draft, old), old.clone());
    match old.stage {
        _ if draft.service.slots.is_empty() => {
            choice::refuse_switchover(&mut new, "the service is not running".into());
            new.failing_since = None;
        }
        Stage::Founding { is_restore } => primary::found(&copies, &mut new, is_restore),
        Stage::Electing { cause, since } => election::hold(&copies, &mut new, cause, since, out),
        Stage::HandingOver { .. } => handover::follow(&copies, &mut new, out),
        Stage::Promoting(_) | Stage::Serving { .. } => {
            primary::watch(&copies, &mut new, out);
            if new.sequence == old.sequence && copies.is_primary_sound() {
                handover::begin(&copies, &mut new, out);
            }
            if new.sequence == old.sequence && copies.is_primary_sound() {
                quorum::adjust(&copies, &mut new);
            }
        }
    }
    waits::report(&Copies::new(draft, &new), out);
    (new != *old).then(|| ServiceEdit::Replication(Some(Arc::new(new))))
}
