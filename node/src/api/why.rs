//! What is wrong with a service, what it waits for, and what its policies decided.

use std::collections::BTreeMap;

use axum::{
    extract::{Path, State},
    response::Response,
};
use futures::future::join_all;
use mesh_api::{DecisionView, OpinionView, Problem, ShadowSummary, ShadowView, Why};
use mesh_core::{
    catalog::view::{backups::problems_of, data::data_advice},
    ids::TaskId,
    model::{AccessRole::Read, Failure, Phase, Service, TaskState},
    policy::{Answer, Decision, Hook, Opinion},
    status::{Comparison, TaskStatus},
    text,
};
use mesh_os::clock;

use super::{
    Reply,
    handles::Handle,
    openapi::{Body, Route},
    view::{Reader, View},
};
use crate::{certificates, policy::PolicyLibrary};

const PROBLEMS_SHOWN: usize = 3;

const ASLEEP: &str = "it sleeps until the next request, or `meshnode resume`";

pub fn routes() -> Vec<Route> {
    let summary = "Explain a service: its failing tasks, what it waits for, and policy decisions";
    vec![Route::new(Read, "GET why/{*service}", why, summary).gives(Body::json::<Why>())]
}

async fn why(
    reader: Reader,
    State(library): Handle<PolicyLibrary>,
    Path(name): Path<String>,
) -> Reply<Response> {
    let mut view = reader.view().await;
    let service = view.catalog.find_service(&name)?.clone();
    let status = view.status(&service, None).await;
    view.stale = status.stale;

    let has_failed = |it: &&TaskStatus| it.error.is_some() && it.state != TaskState::Completed;
    let mut failing: Vec<_> = status.tasks.iter().filter(has_failed).collect();
    // A run's tasks end with it.
    if service.is_scheduled() && failing.is_empty() {
        let last = status.ended_tasks.iter().max_by_key(|it| it.created_at);
        failing.extend(last.filter(|it| it.state == TaskState::Failed));
    }
    // When many tasks fail, only some are recorded with their output. Show those first.
    let has_no_output =
        |task| recorded_failure(&service, task).is_some_and(|it| it.output.is_empty());
    failing.sort_by_key(|task| (task.state == TaskState::Running, has_no_output(task.id)));
    let problems = failing.into_iter().take(PROBLEMS_SHOWN).map(|it| problem(&view, &service, it));
    let problems = join_all(problems.collect::<Vec<_>>()).await;

    let mut waiting = status.waiting_for;
    waiting.extend(library.awaited_by(&service));
    if service.rollout.phase() == Phase::Aborted {
        let can_undo = service.undo_target().is_some_and(|it| !service.would_run_again(it));
        waiting.push(format!(
            "`rollout resume`{} or a new deploy, because revision {} was aborted: {}",
            if can_undo { ", `rollout undo`" } else { "" },
            service.rollout.target,
            text::one_line(&status.rollout.reason.unwrap_or_default())
        ));
    }
    let latest = service.decisions_on(Hook::Judge).next();
    let recorded = latest.filter(|it| it.at >= service.rollout.started_at);
    let comparison = status.rollout.comparison.0.map(|it| *it);
    Ok(view.reply(Why {
        health: status.health.0.unwrap_or_default(),
        comparison: comparison.or_else(|| Comparison::of(&recorded?.question)),
        problems,
        data: data_advice(&view.catalog, &service),
        backups: problems_of(&view.catalog, service.id, clock::wall()),
        ingress: maintenance_notice(&service)
            .into_iter()
            .chain(certificates::problems(&view.catalog, service.id, clock::wall()))
            .collect(),
        waiting_for: (!waiting.is_empty()).then(|| waiting.join("\n")),
        decisions: service.decisions.iter().map(|it| describe(it)).collect(),
        shadows: summarise_shadows(&service),
        scaling: service.is_asleep().then(|| ASLEEP.into()).or(status.scaling.0),
    }))
}

fn maintenance_notice(service: &Service) -> Option<String> {
    let allowed = text::list(&service.maintenance.as_ref()?.allowed);
    let except = if allowed.is_empty() { allowed } else { format!(", except for {allowed}") };
    Some(format!("in maintenance{except}; `meshnode maintenance off {}` ends that", service.name))
}

fn recorded_failure(service: &Service, task: TaskId) -> Option<&Failure> {
    let ended = || service.ended.iter().find(|it| it.id == task).map(|it| &it.ending);
    service.tasks.get(&task).map_or_else(ended, |it| it.end.as_ref())?.failure.as_ref()
}

/// A status has only the failure's message. The rest is in the task's record, or with its agent.
async fn problem(view: &View, service: &Service, task: &TaskStatus) -> Problem {
    let failure = match (recorded_failure(service, task.id).cloned(), task.node_id) {
        (None, Some(node)) => {
            let report = view.report(service, node).await;
            report.and_then(|mut it| it.tasks.remove(&task.id)?.last_failure)
        }
        (recorded, _) => recorded,
    };
    let message = task.error.clone().unwrap_or_default();
    Problem {
        slot: task.slot,
        task: task.id,
        node: task.node.clone().unwrap_or_default(),
        revision: task.revision,
        state: task.state,
        restarts: task.restarts,
        failure: failure.unwrap_or(Failure { message, ..Failure::default() }),
    }
}

fn summarise_shadows(service: &Service) -> Vec<ShadowSummary> {
    let mut counts = BTreeMap::<_, (u32, u32)>::new();
    for (decision, shadow) in
        service.decisions.iter().filter_map(|it| Some((it, it.shadow.as_ref()?)))
    {
        let (asked, disagreed) = counts.entry((decision.hook, shadow.policy.clone())).or_default();
        (*asked, *disagreed) = (*asked + 1, *disagreed + u32::from(decision.shadow_disagrees()));
    }
    counts
        .into_iter()
        .map(|((hook, policy), (asked, disagreed))| ShadowSummary {
            hook,
            policy,
            asked,
            disagreed,
        })
        .collect()
}

fn describe_opinion(opinion: &Opinion) -> OpinionView {
    let Opinion {
        policy, digest, is_required, settings, memo, answer, error, output, has_won, ..
    } = opinion.clone();
    OpinionView {
        policy,
        digest,
        required: is_required,
        settings,
        memo,
        answer: answer.to_json(),
        error,
        output,
        won: has_won,
    }
}

fn describe(decision: &Decision) -> DecisionView {
    let question: serde_json::Value = serde_json::from_str(&decision.question).unwrap_or_default();
    let revision = question.get("revision").or(question.pointer("/original/revision"));
    DecisionView {
        at: decision.at,
        hook: decision.hook,
        policy: decision.policy.clone(),
        digest: decision.digest,
        revision: revision.and_then(|it| it.as_u64()?.try_into().ok()),
        question,
        comparison: Some(decision)
            .filter(|it| it.hook == Hook::Judge)
            .and_then(|it| Comparison::of(&it.question)),
        answers: decision.opinions.iter().map(describe_opinion).collect(),
        answer: decision.answer.to_json(),
        error: decision.error.clone(),
        output: decision.output.clone(),
        overruled: decision.overruled.clone(),
        shadow: decision.shadow.as_ref().map(|it| ShadowView {
            policy: it.policy.clone(),
            answer: it.answer.as_ref().ok().map(Answer::to_json),
            error: it.answer.as_ref().err().cloned(),
            output: it.output.clone(),
            disagrees: decision.shadow_disagrees(),
        }),
    }
}
