//! What an expression can read: the question's fields, and a few that are derived from its context.

use std::collections::HashMap;

use serde_json::{Map, Value as Json, json};

/// Maps of text with any keys. A key that is not there reads as empty.
pub const TEXT_MAPS: [&str; 2] = ["facts", "labels"];

pub struct Variables(pub Map<String, Json>);

impl Variables {
    pub fn of(question: &Json) -> Self {
        let (mut all, context) =
            (question.as_object().cloned().unwrap_or_default(), &question["context"]);
        let extra = context["extra"].as_str().and_then(|it| serde_json::from_str(it).ok());
        let mut extra: Map<String, Json> = extra.unwrap_or_default();
        let labels = context["labels"].as_array().into_iter().flatten();
        let labels =
            labels.filter_map(|it| Some((it["key"].as_str()?.to_owned(), it["value"].clone())));
        let derived = [
            ("facts", extra.remove("facts").unwrap_or(json!({}))),
            ("approvals", extra.remove("approvals").unwrap_or(json!([]))),
            ("labels", Map::from_iter(labels).into()),
            ("time", local_time(context)),
            ("extra", extra.into()),
        ];
        all.extend(derived.map(|(name, value)| (name.into(), value)));
        Self(all)
    }
}

fn local_time(context: &Json) -> Json {
    const FROM_EPOCH: [&str; 7] = ["thu", "fri", "sat", "sun", "mon", "tue", "wed"];
    let [now_ms, offset] =
        ["now_ms", "utc_offset_seconds"].map(|key| context[key].as_i64().unwrap_or(0));
    let minutes = (now_ms / 1000 + offset).max(0) / 60;
    let day = FROM_EPOCH[(minutes / 1440 % 7) as usize];
    json!({"day": day, "hour": minutes / 60 % 24, "minute": minutes % 60})
}

/// Whole numbers are all `int`, because CEL has no arithmetic between `int` and `uint`.
pub fn to_cel(json: &Json) -> cel::Value {
    match json {
        Json::Null => cel::Value::Null,
        Json::Bool(it) => cel::Value::Bool(*it),
        Json::Number(it) => {
            it.as_i64().map_or(cel::Value::Float(it.as_f64().unwrap_or(0.0)), cel::Value::Int)
        }
        Json::String(it) => it.as_str().into(),
        Json::Array(items) => Vec::from_iter(items.iter().map(to_cel)).into(),
        Json::Object(fields) => {
            HashMap::<_, _>::from_iter(fields.iter().map(|(key, it)| (key.clone(), to_cel(it))))
                .into()
        }
    }
}

/// For what an answer can hold.
pub fn to_json(value: &cel::Value) -> Option<Json> {
    Some(match value {
        cel::Value::Null => Json::Null,
        cel::Value::Bool(it) => json!(it),
        cel::Value::Int(it) => json!(it),
        cel::Value::UInt(it) => json!(it),
        cel::Value::Float(it) => json!(it),
        cel::Value::String(it) => json!(**it),
        cel::Value::List(items) => items.iter().map(to_json).collect::<Option<_>>()?,
        _ => return None,
    })
}
