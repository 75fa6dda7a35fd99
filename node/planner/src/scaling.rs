//! Autoscaling: the number of replicas follows the `scale` policy.

use std::time::Duration;

use mesh_core::{
    model::{PlanEvent, Scale, ScaleBounds},
    policy::{Action, Hook, Question, ScaleQuestion, Signal, Topic},
    signals::Traffic,
};

use crate::{Draft, Outbox, ServiceEdit, readings};

const INTERVAL: Duration = Duration::from_secs(3);
/// A rate measured over less time than this is mostly noise.
const SHORTEST_SPAN: Duration = Duration::from_secs(2);

pub fn autoscale(draft: &Draft, out: &mut Outbox) -> Option<ServiceEdit> {
    let service = &draft.service;
    let bounds @ ScaleBounds { min, max } = (*service.settings.scale_bounds)?;
    let Scale::Replicas(replicas) = service.scale else { return None };
    let is_consulted = draft.catalog.policies.is_consulted(service, Hook::Scale);
    if service.removal.is_some() || service.is_stopped() || !is_consulted {
        return None;
    }
    let latest = draft.input.decisions.get(&Topic::Scale);
    let recorded = service.decisions_on(Hook::Scale).next();
    out.outcome.scaling = latest.or(recorded).map(|it| it.answer.reason.clone());
    if let Some(decision) = latest {
        let answer = &decision.answer;
        let asked = answer.replicas.filter(|_| answer.action == Action::Set);
        let wanted = asked.map_or(replicas, |it| bounds.nearest(it));
        if wanted != replicas || recorded.is_none_or(|it| !decision.repeats(it)) {
            out.record(decision);
            if asked.is_some_and(|it| it != wanted) {
                out.overrule(&format!("`x-mesh.scale` allows {min} to {max} replicas"));
            }
            // No new question yet: it needs the memo that this plan records.
            return (wanted != replicas).then(|| {
                out.event(PlanEvent::Autoscaled(replicas, wanted, answer.reason.as_str().into()));
                ServiceEdit::Scale(wanted)
            });
        }
    }
    // A decision stamped by a clock that runs ahead must not delay the next one.
    let asked_at = latest.or(recorded).map(|it| it.at).filter(|at| *at <= draft.now);
    if asked_at.is_none_or(|at| out.has_passed(at + INTERVAL)) {
        let (healthy, rolling_out) = (draft.healthy_slots(), service.rollout.is_active());
        let mut signals = readings::gauges(draft, &readings::live_tasks(draft));
        signals.extend(rates(draft, healthy).unwrap_or_default());
        out.send(draft, Topic::Scale, |context| {
            let question =
                ScaleQuestion { context, replicas, healthy, min, max, rolling_out, signals };
            Question::Scale(question)
        });
    }
    None
}

/// `None` while any node is silent, because its missing requests would look like a drop in load.
fn rates(draft: &Draft, tasks: u32) -> Option<Vec<Signal>> {
    let signals = readings::signals(draft)
        .filter(|it| tasks > 0 && it.has_traffic(draft.now) && it.silent_nodes(draft.now) == 0)?;
    let seconds = Some(signals.span()).filter(|it| *it >= SHORTEST_SPAN)?.as_secs_f64();
    let Traffic { requests, errors, latency } =
        Traffic::sum(signals.requests().map(|(.., traffic)| traffic));
    let mean_ms = (latency.count() > 0)
        .then(|| latency.total_micros as f64 / 1000.0 / latency.count() as f64);
    let rates = [("requests", requests as f64 / seconds), ("errors", errors as f64 / seconds)];
    let all = rates.into_iter().chain(mean_ms.map(|ms| ("latency", ms * f64::from(tasks))));
    Some(all.map(|(name, sum)| Signal { name: name.into(), sum, tasks }).collect())
}
