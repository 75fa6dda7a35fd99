//! A supervisor's decisions: from a service's record, its agents' reports and the time, to a plan.
//!
//! [`plan`] keeps nothing between calls. It edits a draft of the record, one duty after another,
//! and the plan is the difference. Where it needs a policy's word or a command's result it says
//! so and leaves that matter as it is; the caller finds out, and plans again.

mod answers;
mod bindings;
mod cleanup;
mod data;
mod dependencies;
mod draft;
mod drain;
mod duplicates;
mod failures;
mod give_way;
mod judge;
mod loss;
mod moves;
mod placement;
mod placer;
mod readings;
mod replacements;
mod rollout;
mod scaling;
mod schedule;
mod sidecars;
mod slots;
pub(crate) mod tasks;
mod waiting;
mod waves;

use std::{collections::BTreeMap, time::Duration};

pub use answers::{Answers, Premise};
pub use bindings::variable;
use draft::Draft;
pub use drain::{DrainAction, DrainStep, preview_drain};
pub use waiting::{UnfitNodes, Waiting};

pub use crate::policy::Topic;
use crate::{
    catalog::{Catalog, Plan},
    ids::{BindingId, NodeId, TaskId},
    model::{Binding, BindingState, Service},
    policy::{Decision, Question},
    report::Reports,
    time::Timestamp,
};

pub struct Input<'a> {
    pub catalog: &'a Catalog,
    pub service: &'a Service,
    pub reports: &'a Reports,
    /// Those that still hold, as [`Answers`] keeps them.
    pub decisions: &'a BTreeMap<Topic, Decision>,
    /// Each job's output, or why it failed.
    pub results: &'a BTreeMap<JobId, Result<String, String>>,
    pub now: Timestamp,
}

#[derive(Debug, Default)]
pub struct Outcome {
    pub plan: Option<Plan>,
    pub questions: Vec<(Topic, Question)>,
    /// The decisions that the plan follows. Each is good for one plan.
    pub answered: Vec<Topic>,
    pub jobs: Vec<Job>,
    pub waiting: Vec<Waiting>,
    /// When to plan again even if nothing has happened.
    pub wake_at: Option<Timestamp>,
    /// The reason of the latest `scale` answer, which is recorded only when it changes something.
    pub scaling: Option<String>,
}

/// One attempt at a provider's `bind` or `unbind` command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct JobId {
    pub binding: BindingId,
    pub state: BindingState,
    pub attempt: u32,
}

impl JobId {
    /// The attempt that `binding` is at.
    pub fn of(binding: &Binding) -> Self {
        Self { binding: binding.id, state: binding.state, attempt: binding.attempts() }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Job {
    pub id: JobId,
    pub node: NodeId,
    pub task: TaskId,
    pub command: Vec<String>,
    pub environment: BTreeMap<String, String>,
    pub timeout: Duration,
}

pub fn plan(input: &Input) -> Outcome {
    let mut draft = Draft::new(input);
    draft.note_image_volumes();
    draft.forget_removed_homes();
    draft.retire_ended_tasks();
    draft.reconcile_bindings();
    if draft.is_ready_for_removal() {
        draft.stop_all_tasks();
        return draft.finish();
    }
    draft.stop_for_volume_move();
    draft.follow_main_scale();
    if let Some(schedule) = &*input.service.settings.schedule {
        draft.follow_schedule(schedule);
        return draft.finish();
    }
    draft.settle_duplicates();
    draft.handle_lost_tasks();
    draft.follow_main_tasks();
    draft.await_dependencies();
    draft.autoscale();
    draft.resize();
    draft.judge_failures();
    draft.consult_judge();
    if !draft.awaits_withdrawal() {
        draft.drop_stale_candidates();
        draft.give_way_to_moves();
        draft.promote_candidates();
        draft.advance_rollout();
    }
    draft.replace_slots();
    draft.fill_empty_slots();
    draft.place_pending_tasks();
    draft.move_tasks();
    draft.start_prepared_tasks();
    draft.note_unreachable_tasks();
    draft.record_progress();
    draft.note_later_failures();
    draft.clean_up();
    draft.finish()
}

#[deprecated = "it is named `UnfitNodes` now"]
pub type Misfits = UnfitNodes;
