//! Stopping a service that nobody uses, and starting it when it is needed. A request starts it
//! through a command of the node that holds the request.

use std::time::Duration;

use mesh_core::{
    catalog::view::sleep::{main_of, needed_by},
    ids::ServiceName,
    model::{Phase, PlanEvent, Role, Scale, Sleep},
    policy::{Action, Context, Decision, Hook, Question, ScaleQuestion, Topic},
    report::Idleness,
    time::{Timestamp, millis},
};
use serde_json::{Map, Value, json};

use crate::{Draft, Outbox, ServiceEdit};

/// How old the nodes' answers, and then the policy's, may be when they put the service to sleep.
const FRESH: Duration = Duration::from_secs(2);
/// How often a policy is asked again about an idle service, awake or not.
const INTERVAL: Duration = Duration::from_secs(30);

pub fn advance(draft: &Draft, out: &mut Outbox) -> Option<ServiceEdit> {
    let service = &draft.service;
    let next = match (main_of(draft.catalog, service), *service.settings.sleep_after) {
        _ if *service.is_suspended || service.rollout.runs_nothing() => Sleep::Awake,
        _ if service.scale == Scale::Replicas(0) => Sleep::Awake,
        (Some(main), _) if main.is_asleep() => Sleep::Asleep,
        (Some(_), _) | (_, None) => Sleep::Awake,
        (None, Some(after)) => match *service.sleep {
            Sleep::Awake => fall_asleep(draft, after, out)?,
            Sleep::Asleep => wake(draft, after, out)?,
            Sleep::Waking => has_woken(draft).then_some(Sleep::Awake)?,
        },
    };
    (next != *service.sleep).then_some(ServiceEdit::Sleep(next))
}

/// A provider that has to wake up before the service starts a task. A sidecar does not wait for its
/// main service, which may need it to become healthy.
pub fn awaited_provider<'a>(draft: &Draft<'a>) -> Option<&'a ServiceName> {
    let main = main_of(draft.catalog, &draft.service).map(|it| it.id);
    let mut providers = draft.catalog.providers_of(draft.service.id).map(|(it, _)| it);
    providers.find(|it| *it.sleep != Sleep::Awake && Some(it.id) != main).map(|it| &it.name)
}

/// A task that fails does not keep the consumers waiting either.
fn has_woken(draft: &Draft) -> bool {
    let service = &draft.service;
    let has_primary = service.replication.as_ref().is_none_or(|it| it.serving().is_some());
    let mut tasks = service.tasks.values().filter(|it| it.is(Role::Primary));
    tasks.any(|it| draft.is_up(it) && has_primary || draft.trouble(it).is_some())
}

fn fall_asleep(draft: &Draft, after: Duration, out: &mut Outbox) -> Option<Sleep> {
    let service = &draft.service;
    let running = service.tasks.values().filter(|it| it.end.is_none());
    let started_at = running.map(|it| it.created_at).max()?.max(service.rollout.started_at);
    if service.rollout.is_active() || service.removal.is_some() || !service.one_offs.is_empty() {
        return None;
    }
    if let Some(other) = needed_by(draft.catalog, service) {
        out.outcome.scaling = Some(format!("Staying awake for {other}"));
        return None;
    }
    // The nodes are not asked before the service can have been idle for long enough.
    let idleness = draft.input.reports.idleness;
    let used_at = idleness.map(|it| Timestamp(it.at.0.saturating_sub(millis(it.idle_for))));
    let used_at = used_at.into_iter().fold(started_at, Ord::max);
    out.has_passed(used_at + after).then_some(())?;

    let answer = latest_answer(draft, out).filter(|it| it.at >= used_at + after);
    if let Some(it) = answer.filter(|it| !says_sleep(it)) {
        record_if_new(draft, it, out);
        out.has_passed(it.at + INTERVAL).then_some(())?;
    }
    let is_proof = |it: &Idleness| draft.now.since(it.at) < FRESH && it.at >= used_at + after;
    let Some(idleness) = idleness.filter(is_proof) else {
        out.outcome.wants_idleness = true;
        return None;
    };
    let Some(decision) = answer.filter(|it| says_sleep(it) && it.at >= idleness.at) else {
        ask(draft, after, idleness.idle_for.min(draft.now.since(started_at)), out);
        return None;
    };
    out.record(decision);
    out.event(PlanEvent::FellAsleep(decision.answer.reason.as_str().into()));
    Some(Sleep::Asleep)
}

fn wake(draft: &Draft, after: Duration, out: &mut Outbox) -> Option<Sleep> {
    let service = &draft.service;
    let reason = match needed_by(draft.catalog, service) {
        Some(other) => format!("{other} needs it"),
        None if service.rollout.phase() == Phase::Running => "it has a rollout".into(),
        None => {
            draft.catalog.policies.is_chosen(service, Hook::Scale).then_some(())?;
            let answer = latest_answer(draft, out);
            let Some(decision) = answer.filter(|it| !says_sleep(it)) else {
                if answer.is_none_or(|it| out.has_passed(it.at + INTERVAL)) {
                    ask(draft, after, after, out);
                }
                return None;
            };
            out.record(decision);
            decision.answer.reason.clone()
        }
    };
    out.event(PlanEvent::Woke(reason.into()));
    Some(Sleep::Waking)
}

fn latest_answer<'a>(draft: &Draft<'a>, out: &mut Outbox) -> Option<&'a Decision> {
    let decision = draft.input.decisions.get(&Topic::Sleep).filter(|it| it.at <= draft.now)?;
    out.outcome.scaling = Some(decision.answer.reason.clone());
    Some(decision)
}

fn says_sleep(decision: &Decision) -> bool {
    (decision.answer.action, *decision.answer.replicas) == (Action::Set, Some(0))
}

fn record_if_new(draft: &Draft, decision: &Decision, out: &mut Outbox) {
    let mut recorded = draft.service.decisions_on(Hook::Scale);
    if !recorded.any(|it| it.at == decision.at || decision.repeats(it)) {
        out.record(decision);
    }
}

/// Any answer but zero replicas keeps the service awake, at the scale that it has.
fn ask(draft: &Draft, after: Duration, idle_for: Duration, out: &mut Outbox) {
    let service = &draft.service;
    let replicas = match service.scale {
        Scale::Replicas(count) => count,
        Scale::Global => (service.slots.len() as u32).max(1),
    };
    out.send(draft, Topic::Sleep, |context| {
        let mut extra: Map<_, _> = serde_json::from_str(&context.extra).unwrap_or_default();
        let (idle_ms, after_ms, asleep) = (millis(idle_for), millis(after), service.is_asleep());
        extra.insert(
            "sleep".into(),
            json!({"idle_ms": idle_ms, "after_ms": after_ms, "asleep": asleep}),
        );
        Question::Scale(ScaleQuestion {
            context: Context { extra: Value::from(extra).to_string(), ..context },
            replicas,
            healthy: draft.healthy_slots(),
            max: replicas,
            ..ScaleQuestion::default()
        })
    });
}
