//! Putting a change to the mesh's `admit` policy.

use futures::{StreamExt, stream};
use mesh_api::{Failure, FailureKind};
use mesh_core::{
    catalog::{Catalog, Command, Proposal},
    ids::ServiceId,
    model::Service,
    policy::{Action, Decision, Hook, keep_recordable},
    text,
};
use tokio::time::{Duration, Instant, timeout};

use super::Admission;
use crate::catalog::proposal;

const ASKED_AT_ONCE: usize = 8;
const REASONS_SHOWN: usize = 32;
/// For all of a command's questions, and for a module that has yet to be compiled.
const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Admitted {
    pub warnings: Vec<String>,
    /// Those that are worth recording.
    pub decisions: Vec<(ServiceId, Decision)>,
}

impl Admission {
    pub(super) async fn admit(
        &self,
        catalog: &Catalog,
        change: &Proposal,
        dry_run: bool,
        deadline: Instant,
    ) -> Result<Admitted, Failure> {
        let Some(kind) = catalog.admission_of(&change.command) else {
            return Ok(Admitted::default());
        };
        let (after, _) = catalog.preview(change)?;
        let questions = catalog.admit_questions(
            &after,
            kind,
            self.actor.as_deref().unwrap_or_default(),
            dry_run,
            change.at,
        );
        let asking = questions.into_iter().map(|(service, question)| async move {
            let decision = self.policies.decide(catalog, &service, question).await;
            (service, decision)
        });
        let answers = timeout(
            TIMEOUT,
            stream::iter(Vec::from_iter(asking)).buffered(ASKED_AT_ONCE).collect::<Vec<_>>(),
        )
        .await;
        let answers = answers.map_err(|_| {
            refusal(format!("the admit policy gave no answer in {}", text::duration(TIMEOUT)))
        })?;
        let reasons = |action| {
            let said =
                answers.iter().filter(|(_, it)| it.answer.action == action).take(REASONS_SHOWN);
            Vec::from_iter(said.map(|(service, it)| {
                text::one_line(&format!("{}: {}", service.name, it.answer.reason))
            }))
        };
        let (denials, warnings) = (reasons(Action::Deny), reasons(Action::Warn));
        let policy = answers.first().map(|(_, it)| it.policy.clone()).unwrap_or_default();
        let is_news = |service: &Service, decision: &Decision| {
            decision.answer.action != Action::Allow
                || service.decisions_on(Hook::Admit).next().is_none_or(|it| !decision.repeats(it))
        };
        let decisions = answers
            .into_iter()
            .filter(|(service, it)| !dry_run && is_news(service, it))
            .map(|(service, it)| (service.id, it))
            .collect();
        if denials.is_empty() {
            return Ok(Admitted { warnings, decisions });
        }
        self.record(decisions, deadline).await;
        Err(refusal(format!("the admit policy {policy} denies it:\n  {}", denials.join("\n  "))))
    }

    /// What was decided stands whether or not its record does.
    pub(super) async fn record(
        &self,
        mut decisions: Vec<(ServiceId, Decision)>,
        deadline: Instant,
    ) {
        keep_recordable(&mut decisions, |(_, it)| it);
        if !decisions.is_empty() {
            let _ = self.replica.submit(&proposal(Command::Record(decisions)), deadline).await;
        }
    }
}

fn refusal(why: String) -> Failure {
    FailureKind::Refused.because(format!("nothing was changed, as {why}"))
}
