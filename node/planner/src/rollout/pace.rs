//! Asking the `pace` policies whether a rollout may start, and how many slots its next step takes.

use std::ops::ControlFlow::{self, Break, Continue};

use mesh_core::{
    ids::SlotNo,
    model::{AlertKind, Course, Order, Phase, PlanEvent, Scale},
    policy::{Action, BEFORE_START, Context, Decision, Hook, PaceQuestion, Question, Topic},
    time::millis,
};

use crate::{Draft, Outbox, RolloutEdit, Waiting};

/// If no slot may go, it breaks with any new hold or pause.
type Pace = ControlFlow<Option<RolloutEdit>, usize>;

/// For a rollout whose dependencies are ready. The required policies are asked even before a first
/// deployment, which has no steps.
pub fn open_gate(draft: &Draft, out: &mut Outbox) -> Option<RolloutEdit> {
    let service = &draft.service;
    if !draft.catalog.policies.requires(service, Hook::Pace) || service.rollout.goes_back() {
        return Some(RolloutEdit::OpenGate);
    }
    if draft.rollout().phase() != Phase::Running {
        return None;
    }
    let question = |context| {
        let extra = format!(r#"{{"{BEFORE_START}":true}}"#);
        let mut question =
            question(draft, Context { extra, ..context }, &Vec::from_iter(draft.slots()));
        // A new service has no slots until its gate is open.
        if let (0, Scale::Replicas(count)) = (question.total, service.scale) {
            (question.total, question.remaining) = (count, count);
        }
        question
    };
    match ask(draft, Topic::Start, question, out) {
        Continue(_) => Some(RolloutEdit::OpenGate),
        Break(halt) => halt,
    }
}

/// A revision that was deployed with no replicas has not run, so the required policies are asked
/// again before it does.
pub fn close_gate(Draft { catalog, service, .. }: &Draft) -> Option<RolloutEdit> {
    let rollout = &service.rollout;
    let is_untried = rollout.phase() == Phase::Completed
        && !rollout.goes_back()
        && service.slots.is_empty()
        && service.revisions[&rollout.target].stable_at.is_none();
    let is_starting = matches!(service.scale, Scale::Replicas(1..))
        && !service.is_stopped()
        && !service.is_scheduled();
    (is_untried && is_starting && catalog.policies.requires(service, Hook::Pace))
        .then_some(RolloutEdit::CloseGate)
}

/// How many of the `due` slots may go now.
pub fn of_step(draft: &Draft, due: &[SlotNo], out: &mut Outbox) -> Pace {
    let rollout = draft.rollout();
    if rollout.course == Course::Initial {
        return Continue(due.len());
    }
    let topic = Topic::Pace { rolling_back: rollout.goes_back(), failed: rollout.failed.len() };
    let slots = ask(draft, topic, |context| question(draft, context, due), out)?;
    // A judge needs old tasks to compare with, and to give the traffic back to.
    let limit = if draft.needs_pass() { (draft.service.slots.len() / 2).max(1) } else { due.len() };
    Continue(slots.min(limit))
}

fn ask(
    draft: &Draft,
    topic: Topic,
    question: impl FnOnce(Context) -> PaceQuestion,
    out: &mut Outbox,
) -> Pace {
    let (service, rollout) = (&draft.service, draft.rollout());
    if let Some(until) = rollout.steps.hold_until.filter(|until| !out.has_passed(*until)) {
        let (approval, reason) =
            (service.awaited_approval(), service.latest_pace().map(|it| &*it.answer.reason));
        if let Some(reason) = approval {
            out.wait(Waiting::Approval { service: service.name.clone(), reason: reason.into() });
        }
        if approval.is_none() || approval != reason {
            out.wait(Waiting::Hold { until, reason: reason.map(String::from) });
        }
        return Break(None);
    }
    let Some(answer) = out.ask(draft, topic, |context| Question::Pace(question(context))) else {
        return Break(None);
    };
    if let Some(reason) = draft.input.decisions.get(&topic).and_then(Decision::awaited_approval)
        && service.latest_pace().and_then(Decision::awaited_approval).is_none()
    {
        let event = PlanEvent::ApprovalNeeded(rollout.target, reason.into());
        out.event(event.clone());
        out.alert(AlertKind::ApprovalNeeded, event);
    }
    match answer.action {
        Action::Advance => Continue(answer.slots as usize),
        Action::Hold => {
            let expiry = draft.catalog.facts.next_expiry(&service.name.project, draft.now);
            let until = expiry.into_iter().fold(draft.now + answer.delay(), Ord::min);
            out.wake_at(until);
            Break(Some(RolloutEdit::Hold(until)))
        }
        _ => {
            out.event(PlanEvent::Paused(answer.reason.as_str().into()));
            Break(Some(RolloutEdit::Pause(answer.reason.clone())))
        }
    }
}

fn question(draft: &Draft, context: Context, due: &[SlotNo]) -> PaceQuestion {
    let (rollout, config, slots) = (draft.rollout(), draft.service.config(), &draft.service.slots);
    let updated = slots.values().filter(|revision| **revision == rollout.target).count();
    PaceQuestion {
        context,
        revision: rollout.target,
        total: slots.len() as u32,
        updated: updated.min(slots.len() - due.len()) as u32,
        remaining: due.len() as u32,
        remaining_unhealthy: due.iter().filter(|slot| !draft.is_sound(**slot)).count() as u32,
        failed: rollout.failed.len() as u32,
        // The same test as for `remaining_unhealthy`, which a policy may treat as free to replace.
        healthy: draft.slots().filter(|slot| draft.is_sound(*slot)).count() as u32,
        steps_taken: rollout.steps.taken,
        since_last_step_ms: rollout.steps.last_finished_at.map(|at| millis(draft.now.since(at))),
        resumed: rollout.steps.resumed,
        rolling_back: rollout.goes_back(),
        start_first: config.order == Order::StartFirst,
        started_at_ms: rollout.started_at.0,
        parallelism: config.parallelism,
        delay_ms: millis(config.delay),
    }
}
