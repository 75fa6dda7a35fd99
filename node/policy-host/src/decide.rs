//! Turns a question into a decision, even if a policy or the shadow fails.

use std::{collections::BTreeMap, time::Duration};

use futures::future::join_all;
use mesh_core::{
    catalog::{Asked, Catalog, view::policies::common_extra},
    codec::{self, Feature, Since},
    ids::Digest,
    model::Service,
    policy::{
        Action, Answer, BEFORE_START, BUILT_IN, Decision, Hook, Module, Opinion, Question, Shadow,
        most_cautious,
    },
    time::Timestamp,
};
use serde_json::{Map, Value as Json};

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
    /// By [`Opinion::key`].
    pub policies: BTreeMap<String, String>,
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
    let mut extra: Map<String, Json> = serde_json::from_str(&context.extra).unwrap_or_default();
    let asked = catalog.policies.asked(service, hook, extra.contains_key(BEFORE_START));
    extra.extend(common_extra(catalog, service, asked.len(), at));
    context.extra = Json::from(extra).to_string();
    let json = serde_json::to_value(&question).unwrap_or_default();
    let round = Round { modules, catalog, service, question: &question, json, known };

    let (mut opinions, shadow) =
        tokio::join!(join_all(asked.into_iter().map(|it| round.opinion(it))), round.shadow());
    let winner = match most_cautious(&question, &opinions) {
        Some(winner) => winner,
        None => {
            opinions.push(round.opinion(Asked::built_in()).await);
            opinions.len() - 1
        }
    };
    opinions[winner].has_won = true;
    let Opinion { policy, digest, settings, memo, answer, error, output, is_required, .. } =
        opinions[winner].clone();
    if opinions.len() == 1 && !is_required || !catalog.has(Feature::TeamPolicies) {
        opinions.clear();
    }
    let question = round.question_with(&settings, memo).to_string();
    let (shadow, opinions) = (Since(shadow), Since(opinions));
    Decision {
        at,
        hook,
        policy,
        digest,
        question,
        answer,
        error,
        output,
        overruled: None,
        shadow,
        opinions,
    }
}

/// One question, on its way to each policy.
struct Round<'a, M> {
    modules: &'a M,
    catalog: &'a Catalog,
    service: &'a Service,
    question: &'a Question,
    json: Json,
    known: Failures,
}

impl<M: Modules> Round<'_, M> {
    fn question_with(&self, settings: &str, memo: Option<String>) -> Json {
        let mut json = self.json.clone();
        json["context"]["settings"] = settings.into();
        json["context"]["memo"] = memo.into();
        json
    }

    async fn opinion(&self, Asked { choice, is_required, key }: Asked) -> Opinion {
        let (hook, name) = (self.question.hook(), choice.module.name());
        let memo = self.service.memo(hook, &key, false);
        let json = self.question_with(&choice.settings, memo.clone());
        let Run { answer, output } =
            self.run(&choice.module, &json, self.known.policies.get(&key)).await;
        let answer = answer
            .and_then(|it| it.fits(self.question).and_then(|()| within_format(self.catalog, it)));
        let (answer, error) = match (answer, hook.fallback()) {
            (Ok(answer), _) => (answer, None),
            (Err(error), Some(action)) => {
                (Answer::new(action, format!("policy {name} failed: {error}")), Some(error))
            }
            (Err(error), None) => {
                // If the built-in policy fails too, use the hook's last action, which changes
                // nothing.
                let inert = |why| Answer::new(hook.actions()[hook.actions().len() - 1], why);
                let built_in = self.modules.run(BUILT_IN, None, hook, &json).await;
                (built_in.answer.unwrap_or_else(inert), Some(error))
            }
        };
        let digest = self
            .catalog
            .policies
            .digest(&choice.module)
            .or_else(|| self.modules.shipped_digest(name));
        let (policy, settings) = (name.into(), choice.settings);
        Opinion {
            policy,
            key,
            digest,
            is_required,
            settings,
            memo,
            answer,
            error,
            output,
            has_won: false,
        }
    }

    async fn shadow(&self) -> Option<Box<Shadow>> {
        let hook = self.question.hook();
        let choice = self.catalog.policies.shadow(self.service, hook)?;
        let policy = choice.module.name();
        let json = self.question_with(&choice.settings, self.service.memo(hook, policy, true));
        // A shadow that is still being fetched or compiled must not delay the decision. It has
        // given no answer, so none is recorded: a failure would count as a disagreement.
        let running = self.run(&choice.module, &json, self.known.shadow.as_ref());
        let Run { answer, output } =
            tokio::time::timeout(sandbox::TIME + Duration::from_millis(500), running).await.ok()?;
        let answer = answer.and_then(|it| match it.action {
            Action::Abstain => within_format(self.catalog, it),
            _ => Ok(it),
        });
        Some(Box::new(Shadow { policy: policy.into(), answer, output }))
    }

    async fn run(&self, module: &Module, question: &Json, failure: Option<&String>) -> Run {
        let digest = self.catalog.policies.digest(module);
        match failure {
            Some(error) => Run::failed(error),
            None => self.modules.run(module.name(), digest, self.question.hook(), question).await,
        }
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
