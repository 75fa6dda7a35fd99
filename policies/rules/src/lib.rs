//! Answers any hook by the first of its `rules` whose CEL expression holds, and else abstains.

mod check;
mod expression;
#[cfg(test)]
mod tests;
mod variables;

use expression::Expression;
use mesh_policy::extras::{export_check, json_hooks, read_settings};
use serde::Deserialize;
use serde_json::{Map, Value as Json, json};
use variables::Variables;

export_check!(|settings, example| check::check(&settings, &example));

/// For a `hold` or a `wait` with no `seconds`. A change of a fact ends either sooner.
const DEFAULT_SECONDS: u64 = 60;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    rules: Vec<Rule>,
}

#[derive(Deserialize)]
struct Rule {
    /// An expression, or YAML's own `true` or `false`. A rule with none always holds.
    #[serde(rename = "if")]
    condition: Option<Json>,
    action: String,
    reason: Option<String>,
    /// The rest of the answer, such as `seconds`.
    #[serde(flatten)]
    fields: Map<String, Json>,
}

impl Rule {
    fn source(&self) -> String {
        match &self.condition {
            Some(Json::String(text)) => text.clone(),
            Some(other) => other.to_string(),
            None => "true".into(),
        }
    }

    /// The fields that are given as expressions. Only `node` has text as its value.
    fn computed(&self) -> impl Iterator<Item = (&String, &str)> {
        let fields = self.fields.iter().filter(|(key, _)| *key != "node");
        fields.filter_map(|(key, value)| Some((key, value.as_str()?)))
    }

    /// The expressions between `{{` and `}}` in the reason.
    fn placeholders(&self) -> impl Iterator<Item = &str> {
        let parts = self.reason.iter().flat_map(|it| it.split("{{").skip(1));
        parts.filter_map(|it| Some(it.split_once("}}")?.0))
    }

    /// `None` unless the rule holds.
    fn answer(&self, question: &Json, variables: &Variables) -> Result<Option<Json>, String> {
        let (source, hook) = (self.source(), question["hook"].as_str().unwrap_or_default());
        let condition = Expression::parse(&source)?;
        // A freeze must not hold up a rollback, unless its author has thought of that.
        let is_exempt = hook == "pace"
            && question["rolling_back"] == true
            && self.action != "advance"
            && !condition.mentions("rolling_back");
        if is_exempt || !condition.holds(variables)? {
            return Ok(None);
        }
        let mut answer = Map::new();
        match (hook, &*self.action) {
            ("pace" | "on-node-lost" | "elect", "hold" | "wait") => {
                _ = answer.insert("seconds".into(), DEFAULT_SECONDS.into())
            }
            ("pace", "advance") => {
                let counts = [&question["parallelism"], &question["remaining"]];
                let slots = counts.into_iter().filter_map(Json::as_u64).find(|it| *it > 0);
                answer.insert("slots".into(), slots.unwrap_or(1).into());
            }
            _ => {}
        }
        answer.extend(self.fields.clone());
        for (key, source) in self.computed() {
            answer.insert(key.clone(), Expression::parse(source)?.evaluate(variables)?);
        }
        let mut reason =
            self.reason.clone().unwrap_or_else(|| format!("The rule `{source}` holds"));
        for source in self.placeholders() {
            let value = Expression::parse(source)?.evaluate(variables)?;
            let text = in_words(&value);
            reason = reason.replacen(&format!("{{{{{source}}}}}"), &text, 1);
        }
        answer.extend([
            ("action".into(), self.action.clone().into()),
            ("reason".into(), reason.into()),
        ]);
        Ok(Some(answer.into()))
    }
}

fn in_words(value: &Json) -> String {
    match value {
        Json::String(text) => text.trim().into(),
        Json::Array(items) => Vec::from_iter(items.iter().map(in_words)).join(", "),
        other => other.to_string(),
    }
}

fn decide(question: &Json) -> Result<Json, String> {
    let settings = question["context"]["settings"].as_str().unwrap_or_default();
    let Settings { rules } =
        read_settings(settings).map_err(|error| format!("invalid settings: {error}"))?;
    let variables = Variables::of(question);
    for (number, rule) in (1..).zip(&rules) {
        // Going on to the next rule could let through what this one was written to stop.
        let answer = rule
            .answer(question, &variables)
            .map_err(|why| format!("rule {number}, `{}`: {why}", rule.source()))?;
        if let Some(answer) = answer {
            return Ok(answer);
        }
    }
    Ok(json!({"action": "abstain", "reason": "No rule holds"}))
}

pub struct Policy;

impl json_hooks::Guest for Policy {
    fn decide(question: String) -> Result<String, String> {
        let question = serde_json::from_str(&question).map_err(|error| error.to_string())?;
        decide(&question).map(|answer| answer.to_string())
    }
}

#[cfg(target_arch = "wasm32")]
json_hooks::export!(Policy);
