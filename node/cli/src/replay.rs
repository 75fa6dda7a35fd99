//! Replaying a recorded question with another policy.

use std::sync::Arc;

use anyhow::Result;
use mesh_api::{DecisionView, OpinionView};
use mesh_core::{
    ids::Digest,
    policy::{Answer, Question},
};
use mesh_policy_host::Program;
use serde_json::{Map, Value};

use crate::exit::invalid;

/// Fills in defaults for fields that were left out, or were added after it was recorded.
pub fn complete(mut question: Value) -> Result<Value> {
    // People write these as objects, though the contract has them as text.
    for path in ["/context/settings", "/context/extra"] {
        question
            .pointer_mut(path)
            .filter(|it| it.is_object())
            .into_iter()
            .for_each(|it| *it = it.to_string().into());
    }
    let mut question: Question = serde_json::from_value(question)?;
    let context = question.context_mut();
    for json in [&mut context.settings, &mut context.extra].into_iter().filter(|it| it.is_empty()) {
        *json = "{}".into();
    }
    Ok(serde_json::to_value(question)?)
}

/// If `module` was one of several policies, the decision as it alone saw and answered it.
pub fn part_of(mut decision: DecisionView, module: &str, digest: Digest) -> DecisionView {
    let stem = std::path::Path::new(module).file_stem().and_then(|it| it.to_str());
    let is_own = |it: &&OpinionView| {
        it.digest == Some(digest) || it.policy == module || Some(&*it.policy) == stem
    };
    // A hook can have the same module twice.
    if let Some(own) = decision.answers.iter().filter(is_own).min_by_key(|it| !it.won).cloned() {
        decision.question["context"]["settings"] = own.settings.into();
        decision.question["context"]["memo"] = own.memo.into();
        (decision.policy, decision.digest, decision.answer, decision.error) =
            (own.policy, own.digest, own.answer, own.error);
    }
    decision
}

#[derive(serde::Serialize)]
pub struct Replayed {
    pub recorded: DecisionView,
    pub answer: Option<Value>,
    pub error: Option<String>,
    /// A different reason alone does not count.
    pub differs: bool,
}

impl Replayed {
    /// `settings` replace those that were recorded.
    pub async fn by(
        program: &Arc<Program>,
        recorded: DecisionView,
        settings: Option<&Map<String, Value>>,
    ) -> Result<Self> {
        let mut question =
            complete(recorded.question.clone()).unwrap_or_else(|_| recorded.question.clone());
        if let Some(held) = question.pointer_mut("/context/settings") {
            let text = settings.map_or_else(
                || held.as_str().unwrap_or("{}").into(),
                |it| Value::from(it.clone()).to_string(),
            );
            *held = match program.check_settings(recorded.hook, &text).await {
                Ok(()) => text.into(),
                Err(why) if settings.is_some() => {
                    return Err(invalid(format!("invalid settings for {}: {why}", recorded.hook)));
                }
                // They were another policy's.
                Err(_) => "{}".into(),
            };
        }
        let answer = program.ask(recorded.hook, question, None).await.answer;
        let before = serde_json::from_value::<Answer>(recorded.answer.clone());
        let differs = match &answer {
            Ok(answer) => {
                recorded.error.is_some() || !before.is_ok_and(|it| it.agrees_with(answer))
            }
            Err(_) => recorded.error.is_none(),
        };
        Ok(Self {
            recorded,
            answer: answer.as_ref().ok().map(Answer::to_json),
            error: answer.err(),
            differs,
        })
    }
}
