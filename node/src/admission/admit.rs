//! Asking the mesh's `admit` policy about a change.

use std::sync::Arc;

use futures::{StreamExt, stream};
use mesh_api::{Failure, FailureKind};
use mesh_core::{
    catalog::{Catalog, Command, PolicyCommand, view},
    codec::Feature,
    ids::ServiceId,
    model::Service,
    policy::{Action, Decision, Hook, keep_recordable},
    text,
};
use tokio::time::{Duration, Instant, timeout};

use super::change::Change;
use crate::{
    catalog::{Replica, proposal},
    policy::PolicyLibrary,
};

const ASKED_AT_ONCE: usize = 8;
const REASONS_SHOWN: usize = 32;
const DENIALS_RECORDED: usize = 8;
/// For all of a command's questions, including the time to compile the module.
const TIMEOUT: Duration = Duration::from_secs(60);

/// The policy's decision on each service that would change.
pub struct Answers(Vec<(Arc<Service>, Decision)>);

pub async fn ask(
    policies: &PolicyLibrary,
    change: &Change,
    actor: &str,
    is_dry_run: bool,
) -> Result<Answers, Failure> {
    let (before, after, proposal) = (&*change.before, change.after(), &change.proposal);
    let Some(kind) = view::admit::kind(before, &proposal.command) else {
        return Ok(Answers(Vec::new()));
    };
    let questions = view::admit::questions(before, after, kind, actor, is_dry_run, proposal.at);
    let asking = questions.into_iter().map(|(service, question)| async move {
        let decision = policies.decide(before, &service, question).await;
        (service, decision)
    });
    let answers = stream::iter(Vec::from_iter(asking)).buffered(ASKED_AT_ONCE).collect();
    timeout(TIMEOUT, answers).await.map(Answers).map_err(|_| {
        refusal(format!("the admit policy gave no answer in {}", text::duration(TIMEOUT)))
    })
}

impl Answers {
    /// The policy's warnings, or its denial.
    pub fn verdict(&self) -> Result<Vec<String>, Failure> {
        let Some((_, denial)) = self.0.iter().find(|(_, it)| it.answer.action == Action::Deny)
        else {
            return Ok(self.reasons(Action::Warn));
        };
        let (policy, reasons) = (&denial.policy, self.reasons(Action::Deny).join("\n  "));
        Err(refusal(format!("the admit policy {policy} denies the change:\n  {reasons}")))
    }

    /// The decisions that are worth recording: all but an `allow` that repeats the last one.
    pub fn news(&self) -> Vec<(ServiceId, Decision)> {
        let news = self.0.iter().filter(|(service, decision)| {
            decision.answer.action != Action::Allow
                || service.decisions_on(Hook::Admit).next().is_none_or(|it| !decision.repeats(it))
        });
        news.map(|(service, decision)| (service.id, decision.clone())).collect()
    }

    /// For the denied services that do not exist, and so have nowhere to keep a decision.
    pub fn denials_of_new(&self, catalog: &Catalog) -> Vec<Command> {
        let denied = self.0.iter().filter(|(service, it)| {
            it.answer.action == Action::Deny && !catalog.services.contains_key(&service.id)
        });
        let record = |(service, Decision { policy, answer, .. }): &(Arc<Service>, _)| {
            let (service, policy, reason) =
                (service.name.clone(), policy.clone(), answer.reason.clone());
            Command::Policy(PolicyCommand::RecordDenial { service, policy, reason })
        };
        // A refused command must not raise the mesh's format.
        denied
            .filter(|_| catalog.has(Feature::TeamPolicies))
            .take(DENIALS_RECORDED)
            .map(record)
            .collect()
    }

    fn reasons(&self, action: Action) -> Vec<String> {
        let matching = self.0.iter().filter(|(_, it)| it.answer.action == action);
        let lines = matching.map(|(service, it)| format!("{}: {}", service.name, it.answer.reason));
        lines.take(REASONS_SHOWN).map(|it| text::one_line(&it)).collect()
    }
}

/// Best effort: a decision holds even if it cannot be recorded.
pub async fn record(
    replica: &Replica,
    mut decisions: Vec<(ServiceId, Decision)>,
    deadline: Instant,
) {
    keep_recordable(&mut decisions, |(_, it)| it);
    if !decisions.is_empty() {
        let _ = replica.submit(&proposal(Command::Record(decisions)), deadline).await;
    }
}

fn refusal(why: String) -> Failure {
    FailureKind::Refused.because(format!("nothing was changed, because {why}"))
}
