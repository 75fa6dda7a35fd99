//! Asking the `judge` policy about an update's traffic, and following its answers.
//!
//! The supervisor keeps the latest answer. Only one that changes something is recorded.

use std::time::Duration;

use mesh_core::{
    catalog::{state, view},
    ids::RevisionNo,
    model::{Intent, Judgement, Phase, PlanEvent, Task, TaskState},
    policy::{Action, Context, Decision, Hook, JudgeQuestion, PeriodFacts, Question, Side, Topic},
    signals::{Evidence, Period, Traffic, Trial},
    time::{Timestamp, millis},
};

use super::{
    failures,
    progress::{awaits_judge, trial, watch_end},
};
use crate::{Draft, Outbox, RolloutEdit, Waiting, readings};

const INTERVAL: Duration = Duration::from_secs(1);
const INTERVAL_AFTER_NEWS: Duration = Duration::from_millis(100);
const WITHHELD: Judgement = Judgement::Waiting { share: Some(0.0) };

/// Returns no edits unless the latest answer is worth recording.
pub fn follow_answer(draft: &Draft, out: &mut Outbox) -> Vec<RolloutEdit> {
    let (service, rollout) = (&draft.service, draft.rollout());
    let latest = draft.input.decisions.get(&Topic::Judge);
    let Some(decision) = latest.filter(|_| view::rollouts::is_being_judged(draft.catalog, service))
    else {
        return Vec::new();
    };
    let (answer, before) = (&decision.answer, rollout.judgement);
    let answered = match answer.action {
        Action::Pass if !state::is_judged(draft.catalog, service) => before,
        Action::Pass => Judgement::Passed,
        Action::Wait => Judgement::Waiting { share: *answer.share },
        _ => {
            out.record(decision);
            let mut edits = failures::record_unhandled(draft, out);
            edits.push(failures::give_up(draft, answer, out));
            return edits;
        }
    };
    // Either holds the share. A judge can still end the rollout, as that protects the visitors.
    if rollout.phase() == Phase::Paused || rollout.is_promoted {
        return Vec::new();
    }
    let judgement = if precedes_replay(draft, decision) { WITHHELD } else { answered };
    let repeats =
        |it: &Decision| it.at >= rollout.started_at.min(decision.at) && decision.repeats(it);
    if judgement == before && service.decisions_on(Hook::Judge).next().is_some_and(repeats) {
        return Vec::new();
    }
    if judgement == Judgement::Passed && before != judgement {
        out.event(PlanEvent::Passed(rollout.target, answer.reason.as_str().into()));
    }
    out.record(decision);
    if judgement != answered && state::is_judged(draft.catalog, service) {
        out.overrule("the new revision gets no visitor until the sample has been replayed to it");
    }
    vec![RolloutEdit::Judge(judgement)]
}

/// Whether the new revision has had no visitor, and the judge had not yet seen it answer every
/// route of the sample.
fn precedes_replay(draft: &Draft, decision: &Decision) -> bool {
    let replay = trial(draft).and_then(|it| it.replay.as_ref());
    draft.service.settings.replay.is_some()
        && [Judgement::Unasked, WITHHELD].contains(&draft.rollout().judgement)
        && replay.and_then(|it| it.covered_at).is_none_or(|at| decision.at < at)
}

/// Sends the next question when it is due, unless this plan records an answer: the question needs
/// that answer's memo.
pub fn ask(draft: &Draft, records_answer: bool, out: &mut Outbox) {
    let (service, rollout) = (&draft.service, draft.rollout());
    let is_new = |it: &&Task| it.revision == rollout.target && it.intent == Intent::Run;
    let is_serving =
        || service.tasks.values().filter(is_new).any(|it| draft.state(it) == TaskState::Running);
    let watch_end = rollout.replaced_at.map(|at| watch_end(draft, at));
    if !view::rollouts::is_being_judged(draft.catalog, service)
        || watch_end.is_none() && !is_serving()
    {
        return;
    }
    let latest = draft.input.decisions.get(&Topic::Judge);
    out.outcome.judged = latest.map(|it| it.question.clone());
    match (latest.map(|it| it.answer.reason.clone()), watch_end) {
        _ if rollout.phase() == Phase::Paused => {}
        (Some(reason), _) if awaits_judge(draft) => out.wait_first(Waiting::Judge(reason)),
        (None, _) if awaits_judge(draft) => out.wait(Waiting::Policy(Hook::Judge)),
        (reason, Some(until)) => out.wait(Waiting::Watch { until, reason }),
        _ => {}
    }
    let due = latest.map(|it| {
        let has_news = trial(draft).is_some_and(|trial| trial.news_at >= Some(it.at));
        let next = it.at + if has_news { INTERVAL_AFTER_NEWS } else { INTERVAL };
        watch_end.filter(|end| *end > it.at).map_or(next, |end| next.min(end))
    });
    if !records_answer && due.is_none_or(|due| out.has_passed(due)) {
        out.send(draft, Topic::Judge, |context| question(draft, context, watch_end));
    }
}

/// Ends a rollback's wait for the nodes to take the traffic off the revision that it leaves.
pub fn await_withdrawal(draft: &Draft, out: &mut Outbox) -> Option<RolloutEdit> {
    let Judgement::Withdrawing { deadline } = draft.rollout().judgement else { return None };
    let is_withdrawn = readings::signals(draft).is_some_and(|it| it.is_withdrawn_everywhere());
    if is_withdrawn || out.has_passed(deadline) {
        return Some(RolloutEdit::Judge(Judgement::Withdrawn));
    }
    out.wait(Waiting::Withdrawal(draft.rollout().submitted));
    None
}

fn question(draft: &Draft, context: Context, watch_end: Option<Timestamp>) -> Question {
    let (rollout, signals, now) = (draft.rollout(), readings::signals(draft), draft.now);
    let stable_revision = draft.service.newest_stable(Some(rollout.target));
    let trial = trial(draft).filter(|_| signals.is_some_and(|it| it.has_traffic(now)));
    let (new, stable) = trial.map(Trial::totals).unzip();
    let facts = |it: &Period| PeriodFacts {
        seconds: it.until.since(it.from).as_secs_f64(),
        new: it.new.facts(),
        stable: it.stable.facts(),
    };
    let live_nodes = || draft.catalog.nodes.values().filter(|it| !it.is_lost()).count();
    let baseline = signals.zip(stable_revision).map(|(it, stable)| it.route_baseline(stable));
    let evidence = trial.map(|it| Evidence::of_trial(it, &baseline.unwrap_or_default(), now));
    Question::Judge(JudgeQuestion {
        context: Context { extra: evidence.unwrap_or_default().to_json(), ..context },
        revision: rollout.target,
        stable_revision,
        new: side(draft, Some(rollout.target), new),
        stable: side(draft, stable_revision, stable),
        periods: trial.into_iter().flat_map(|it| &it.periods).map(facts).collect(),
        baseline: signals.and_then(|it| it.recent(stable_revision?, now)).map(|it| it.facts()),
        share: match rollout.judgement {
            Judgement::Waiting { share } => share,
            _ => None,
        },
        passed: rollout.judgement == Judgement::Passed,
        watch_left_ms: watch_end.map(|end| millis(end.since(now))),
        silent_nodes: signals.map_or_else(live_nodes, |it| it.silent_nodes(now)) as u32,
    })
}

fn side(draft: &Draft, revision: Option<RevisionNo>, traffic: Option<Traffic>) -> Side {
    let mut tasks = readings::live_tasks(draft);
    tasks.retain(|it| Some(it.revision) == revision);
    let failures = |task: &&Task| match &task.end {
        Some(end) => u32::from(end.state == TaskState::Failed && task.judged != u32::MAX),
        None => draft.report(task).map_or(0, |it| it.failures.saturating_sub(task.judged)),
    };
    Side {
        tasks: tasks.len() as u32,
        healthy: readings::count_healthy(draft, &tasks),
        failures: tasks.iter().map(failures).fold(0, u32::saturating_add),
        traffic: traffic.map(|it| it.facts()),
    }
}
