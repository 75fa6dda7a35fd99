//! Turns a question into a decision, even if the policy or its shadow fails.

use std::time::Duration;

use mesh_core::{
    catalog::Catalog,
    codec::{self, Since},
    ids::Digest,
    model::Service,
    policy::{Answer, BUILT_IN, Decision, Hook, Module, Question, Shadow},
    time::Timestamp,
};
use serde_json::Value as Json;

use crate::{program::Run, sandbox};

/// A source of policies: a node's library, or the modules that a command has loaded.
pub trait Modules: Sync {
    /// `digest` is absent for a shipped policy.
    fn run(
        &self,
        name: &str,
        digest: Option<Digest>,
        hook: Hook,
        question: &Json,
    ) -> impl Future<Output = Run> + Send;

    fn shipped_digest(&self, name: &str) -> Option<Digest>;
}

/// Known failures. A policy or shadow with one is not run, and fails with that reason.
#[derive(Clone, Default)]
pub struct Failures {
    pub policy: Option<String>,
    pub shadow: Option<String>,
}

pub async fn decide(
    modules: &impl Modules,
    catalog: &Catalog,
    service: &Service,
    mut question: Question,
    known: Failures,
) -> Decision {
    let hook = question.hook();
    let context = question.context_mut();
    let at = Timestamp(context.now_ms);
    context.utc_offset_seconds = utc_offset(catalog.settings.time_zone.as_deref(), at);
    let json = serde_json::to_value(&question).unwrap_or_default();
    let module = catalog.policies.choice(service, hook).module;
    let shadow = async {
        let choice = catalog.policies.shadow(service, hook)?;
        let (mut json, policy) = (json.clone(), choice.module.name());
        json["context"]["settings"] = choice.settings.as_str().into();
        json["context"]["memo"] = service.memo(hook, policy, true).into();
        // A shadow that is still being fetched or compiled must not delay the decision. It has
        // given no answer, so none is recorded: a failure would count as a disagreement.
        let running = tokio::time::timeout(
            sandbox::TIME + Duration::from_millis(500),
            run(modules, catalog, &choice.module, hook, &json, known.shadow),
        );
        let Run { answer, output } = running.await.ok()?;
        Some(Box::new(Shadow { policy: policy.into(), answer, output }))
    };
    let (Run { answer, output }, shadow) =
        tokio::join!(run(modules, catalog, &module, hook, &json, known.policy), shadow);
    let answer = answer.and_then(|it| it.fits(&question).and_then(|()| within_format(catalog, it)));
    let (answer, error) = match (answer, hook.fallback()) {
        (Ok(answer), _) => (answer, None),
        (Err(error), Some(action)) => {
            (Answer::new(action, format!("policy {} failed: {error}", module.name())), Some(error))
        }
        (Err(error), None) => {
            // If the built-in policy fails too, use the hook's last action, which changes nothing.
            let inert = |why| Answer::new(hook.actions()[hook.actions().len() - 1], why);
            let built_in = modules.run(BUILT_IN, None, hook, &json).await;
            (built_in.answer.unwrap_or_else(inert), Some(error))
        }
    };
    Decision {
        at,
        hook,
        policy: module.name().into(),
        digest: catalog.policies.digest(&module).or_else(|| modules.shipped_digest(module.name())),
        question: json.to_string(),
        answer,
        error,
        output,
        overruled: None,
        shadow: Since(shadow),
    }
}

async fn run(
    modules: &impl Modules,
    catalog: &Catalog,
    module: &Module,
    hook: Hook,
    question: &Json,
    failure: Option<String>,
) -> Run {
    match failure {
        Some(error) => Run::failed(error),
        None => modules.run(module.name(), catalog.policies.digest(module), hook, question).await,
    }
}

/// Only a user's command raises the mesh's format level, so an answer must fit the current one.
fn within_format(catalog: &Catalog, answer: Answer) -> Result<Answer, String> {
    let fits = |answer: &Answer| codec::format_of(answer) <= catalog.format;
    // Level 1 cannot store a `memo`.
    let answer = if fits(&answer) { answer } else { Answer { memo: Since(None), ..answer } };
    if fits(&answer) {
        return Ok(answer);
    }
    let needed = codec::format_of(&answer);
    Err(format!(
        "the answer `{}` needs format {needed}, and the mesh uses format {}; run `meshnode \
         settings set format {needed}`",
        answer.action, catalog.format
    ))
}

fn utc_offset(zone: Option<&str>, at: Timestamp) -> i32 {
    let offset = || {
        let instant = jiff::Timestamp::from_millisecond(i64::try_from(at.0).ok()?).ok()?;
        Some(jiff::tz::TimeZone::get(zone?).ok()?.to_offset(instant).seconds())
    };
    offset().unwrap_or(0)
}
