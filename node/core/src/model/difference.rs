//! What a change does to a service, value by value, for a person to read.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Scale, Service, Template};
use crate::{
    ids::{Digest, RevisionNo},
    text,
};

const MAX_DIFFERENCES: usize = 256;
const VALUE_BYTES: usize = 200;
const HIDDEN: &str = "(hidden)";
/// A value under one of these keys may be a secret whatever its name, so it is hidden unless asked
/// for. Commands are included because of cases like `redis-server --requirepass ${PW}`.
const OPAQUE_KEYS: &[&str] = &[
    "environment",
    "driver_options",
    "logging",
    "command",
    "entrypoint",
    "bind",
    "unbind",
    "verify",
    "custom",
];
/// Dry runs end up in CI logs, so a value is always hidden if its name contains one of these.
const SECRET_WORDS: &[&str] = &[
    "auth",
    "cert",
    "content",
    "credential",
    "dsn",
    "hash",
    "key",
    "pass",
    "private",
    "pwd",
    "salt",
    "secret",
    "token",
    "webhook",
];
/// Translates the model's paths to Compose keys, where they differ most.
const SPELLINGS: &[(&str, &str)] = &[
    ("runtime.container.image.name", "image"),
    ("runtime.container.", ""),
    ("networking.", ""),
    ("recipe", "replication"),
    ("update.", "update_config."),
    ("rollback.", "rollback_config."),
];

/// Each value as text, by its dotted path.
type Values = BTreeMap<String, String>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Difference {
    pub service: String,
    pub key: String,
    pub old: Option<String>,
    pub new: Option<String>,
}

/// Whether differences show environment values, commands, and log and volume driver options.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EnvValues {
    Hidden,
    /// Values that look like secrets stay hidden.
    Shown,
}

impl Difference {
    /// Whether the values are shown only on request.
    pub fn is_of_env(&self) -> bool {
        is_opaque(&self.key)
    }

    pub fn hide_env(&mut self) {
        for value in [&mut self.old, &mut self.new].into_iter().flatten() {
            *value = shown(&self.key, value, EnvValues::Hidden);
        }
    }
}

impl Template {
    /// Its image, or a process's command.
    pub fn summary(&self) -> String {
        match self.container() {
            Some(container) => container.image.name.clone(),
            None => text::clip(&Vec::from_iter(self.argv().cloned()).join(" "), VALUE_BYTES),
        }
    }
}

impl Service {
    pub fn differences_from(&self, old: &Self, env: EnvValues) -> Vec<Difference> {
        self.differences(old.values(), self.values(), env)
    }

    /// `None` unless the service still has both revisions.
    pub fn differences_between(
        &self,
        old: RevisionNo,
        new: RevisionNo,
        env: EnvValues,
    ) -> Option<Vec<Difference>> {
        let values = |number| {
            let json = serde_json::to_value(&self.revisions.get(&number)?.template).ok()?;
            let mut values = Values::new();
            flatten("", json, &mut values);
            Some(values)
        };
        Some(self.differences(values(old)?, values(new)?, env))
    }

    fn differences(&self, old: Values, new: Values, env: EnvValues) -> Vec<Difference> {
        let keys: BTreeSet<_> = new.keys().chain(old.keys()).collect();
        let difference = |key: &String| {
            let [old, new] = [&old, &new].map(|it| it.get(key).map(|value| shown(key, value, env)));
            Difference { service: self.name.to_string(), key: spelling(key), old, new }
        };
        let changed = keys.into_iter().filter(|key| new.get(*key) != old.get(*key));
        changed.take(MAX_DIFFERENCES).map(difference).collect()
    }

    fn values(&self) -> Values {
        let mut values = BTreeMap::new();
        for part in [serde_json::to_value(self.target()), serde_json::to_value(&self.settings)] {
            flatten("", part.unwrap_or_default(), &mut values);
        }
        if let Scale::Replicas(count) = self.scale {
            values.insert("replicas".into(), count.to_string());
        }
        values
    }
}

fn flatten(path: &str, value: Value, values: &mut Values) {
    let within = |key: &str| if path.is_empty() { key.into() } else { format!("{path}.{key}") };
    let plain = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    let text = match value {
        Value::Null => return,
        Value::Array(items) if items.is_empty() => return,
        Value::Array(_) if path.ends_with(".content") => {
            Digest::of(value.to_string().as_bytes()).hex()
        }
        Value::Array(items) if items.iter().any(Value::is_object) => {
            let numbered = (1_u32..).map(|it| it.to_string()).zip(items);
            return numbered.for_each(|(key, it)| flatten(&within(&key), it, values));
        }
        Value::Array(items) => Vec::from_iter(items.iter().map(plain)).join(" "),
        Value::Object(entries) => {
            let Ok(duration) = Duration::deserialize(&entries) else {
                entries.into_iter().for_each(|(key, it)| flatten(&within(&key), it, values));
                return;
            };
            text::duration(duration).to_string()
        }
        scalar => plain(&scalar),
    };
    values.insert(path.into(), text);
}

fn is_opaque(key: &str) -> bool {
    key.split('.').any(|it| OPAQUE_KEYS.contains(&it))
}

fn shown(key: &str, value: &str, env: EnvValues) -> String {
    let is_withheld = env == EnvValues::Hidden && is_opaque(key);
    let key = key.to_lowercase();
    let has_login = value.split_once("://").is_some_and(|(_, rest)| rest.contains('@'));
    if is_withheld || has_login || SECRET_WORDS.iter().any(|word| key.contains(word)) {
        return HIDDEN.into();
    }
    text::clip(value, VALUE_BYTES)
}

fn spelling(path: &str) -> String {
    let respell =
        |(model, file): &(&str, &str)| Some(format!("{file}{}", path.strip_prefix(model)?));
    SPELLINGS.iter().find_map(respell).unwrap_or(path.into())
}
