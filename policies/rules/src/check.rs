//! Finding a rule's mistakes when it is given, by comparing it with an example question.

use std::mem::discriminant;

use cel::common::ast::{Expr, IdedExpr, LiteralValue, operators};
use mesh_policy::extras::read_settings;
use serde::Deserialize;
use serde_json::{Map, Value as Json, json};

use crate::{
    Rule, Settings,
    expression::{Expression, children, is_function},
    variables::{TEXT_MAPS, Variables},
};

#[derive(Deserialize)]
struct Example {
    question: Json,
    actions: Vec<String>,
    fields: Vec<String>,
}

pub fn check(settings: &str, example: &str) -> Result<(), String> {
    let Settings { rules } = read_settings(settings).map_err(|error| error.to_string())?;
    let example: Example = serde_json::from_str(example).map_err(|error| error.to_string())?;
    for (number, rule) in (1..).zip(&rules) {
        check_rule(rule, &example).map_err(|why| format!("rule {number}: {why}"))?;
        if rule.condition.is_none() && number < rules.len() {
            return Err(format!(
                "rule {number} has no `if`, so the rules after it are never reached"
            ));
        }
    }
    Ok(())
}

fn check_rule(rule: &Rule, Example { question, actions, fields }: &Example) -> Result<(), String> {
    let (hook, action) = (question["hook"].as_str().unwrap_or_default(), &*rule.action);
    if action != "abstain" && !actions.contains(&rule.action) {
        return Err(format!(
            "{hook} has no action `{action}`; use one of {}, abstain",
            actions.join(", ")
        ));
    }
    if let Some(key) = rule.fields.keys().find(|it| !fields.contains(it)) {
        let known = String::from_iter(fields.iter().map(|it| format!(", {it}")));
        return Err(format!(
            "unknown key `{key}`; a rule for {hook} has if, action, reason{known}"
        ));
    }
    let needed = [("set", "replicas"), ("promote", "slot")];
    if let Some((_, key)) =
        needed.iter().find(|it| it.0 == action && !rule.fields.contains_key(it.1))
    {
        return Err(format!("`{action}` needs `{key}`"));
    }
    if let Some((key, _)) =
        rule.fields.iter().find(|(key, value)| !value.is_string() && !is_in_range(key, value))
    {
        return Err(format!("`{key}` cannot be {}; it takes {}", rule.fields[key], range_of(key)));
    }
    let (mut scope, condition) = (Variables::of(question).0, rule.source());
    scope.extend(TEXT_MAPS.map(|it| (it.into(), json!({ANY_KEY: ""}))));
    scope.insert(
        "time".into(),
        json!({"day": "mon|tue|wed|thu|fri|sat|sun", "hour": 0, "minute": 0}),
    );
    let expressions = rule
        .computed()
        .map(|(key, source)| (&**key, source))
        .chain(rule.placeholders().map(|it| ("reason", it)));
    for (key, source) in [("if", &*condition)].into_iter().chain(expressions) {
        let within = |why| format!("`{key}: {source}`: {why}");
        let value = example_of(&mut Expression::parse(source).map_err(within)?.0, &scope)
            .map_err(within)?;
        if key == "if" && !value.is_null() && !value.is_boolean() {
            return Err(within(format!(
                "it gives {}, and not true or false; compare it with something",
                kind(&value)
            )));
        }
    }
    Ok(())
}

fn is_in_range(key: &str, value: &Json) -> bool {
    match key {
        "seconds" => value.as_f64().is_some_and(|it| it > 0.0),
        "share" => value.as_f64().is_some_and(|it| (0.0..=1.0).contains(&it)),
        "slots" | "slot" => value.as_u64().is_some_and(|it| it > 0),
        "replicas" => value.is_u64(),
        _ => value.as_array().is_some_and(|names| names.iter().all(Json::is_string)),
    }
}

fn range_of(key: &str) -> &'static str {
    match key {
        "seconds" => "a number above 0",
        "share" => "a number from 0 to 1",
        "node" | "nodes" => "the names of nodes",
        _ => "a whole number",
    }
}

/// Stands for the result of dividing whole numbers.
const QUOTIENT: i64 = -1;
/// In an example of a map, it stands for every key.
const ANY_KEY: &str = "*";
const COMPARISONS: [&str; 6] = [
    operators::EQUALS,
    operators::NOT_EQUALS,
    operators::LESS,
    operators::LESS_EQUALS,
    operators::GREATER,
    operators::GREATER_EQUALS,
];
/// CEL reads these as the names of types.
const TYPES: [&str; 10] =
    ["bool", "bytes", "double", "int", "list", "map", "null_type", "string", "type", "uint"];

/// A value of the kind that `node` gives, or null if that is not known.
fn example_of(node: &mut IdedExpr, scope: &Map<String, Json>) -> Result<Json, String> {
    match &mut node.expr {
        Expr::Ident(name) if TYPES.contains(&&**name) => Ok(Json::Null),
        Expr::Ident(name) => field(scope, name),
        Expr::Literal(literal) => Ok(match literal {
            LiteralValue::Boolean(_) => json!(true),
            LiteralValue::Double(_) => json!(0.5),
            LiteralValue::Int(_) | LiteralValue::UInt(_) => json!(0),
            LiteralValue::String(text) => json!(text.inner().replace('|', "")),
            LiteralValue::Bytes(_) | LiteralValue::Null => Json::Null,
        }),
        Expr::Select(select) => {
            let value = match example_of(&mut select.operand, scope)? {
                Json::Object(fields) => field(&fields, &select.field)?,
                Json::Null => Json::Null,
                other => return Err(format!("{} has no field `{}`", kind(&other), select.field)),
            };
            Ok(if select.test { json!(true) } else { value })
        }
        Expr::Comprehension(it) => {
            let (item, mut inner) =
                (example_of(&mut it.iter_range, scope)?[0].clone(), scope.clone());
            let unknown =
                it.iter_var2.iter().chain([&it.accu_var]).map(|name| (name.clone(), Json::Null));
            inner.extend(unknown.chain([(it.iter_var.clone(), item)]));
            example_of(&mut it.loop_step, &inner).map(|_| Json::Null)
        }
        expr => {
            let parts = children(expr)
                .into_iter()
                .map(|it| example_of(it, scope))
                .collect::<Result<Vec<_>, _>>()?;
            match expr {
                Expr::Call(call) => result_of(&call.func_name, &parts),
                Expr::List(_) => Ok(parts.into()),
                _ => Ok(Json::Null),
            }
        }
    }
}

fn result_of(function: &str, arguments: &[Json]) -> Result<Json, String> {
    match arguments {
        [Json::Array(items), _] if function == operators::INDEX => {
            Ok(items.first().cloned().unwrap_or_default())
        }
        [Json::Object(fields), _] if function == operators::INDEX => {
            Ok(fields.get(ANY_KEY).cloned().unwrap_or_default())
        }
        [left, right] if COMPARISONS.contains(&function) => {
            compare(left, right).and(compare(right, left))
        }
        [item, Json::Array(items)] if function == operators::IN => {
            items.iter().try_fold(json!(true), |_, it| compare(item, it))
        }
        [left, right] if function == operators::DIVIDE && left.is_i64() && right.is_i64() => {
            Ok(json!(QUOTIENT))
        }
        _ if [operators::LOGICAL_AND, operators::LOGICAL_OR, operators::LOGICAL_NOT]
            .contains(&function) =>
        {
            match arguments.iter().find(|it| !it.is_null() && !it.is_boolean()) {
                Some(other) => Err(format!(
                    "it uses {} as true or false; compare it with something",
                    kind(other)
                )),
                None => Ok(json!(true)),
            }
        }
        _ if function.starts_with(char::is_alphabetic) && !is_function(function) => {
            Err(format!("unknown function `{function}`"))
        }
        _ => Ok(Json::Null),
    }
}

/// Refuses a comparison that CEL would quietly find false.
fn compare(left: &Json, right: &Json) -> Result<Json, String> {
    match (left, right) {
        (Json::Null, _) | (_, Json::Null) => Ok(json!(true)),
        (Json::String(cases), Json::String(text))
            if cases.contains('|')
                && !text.is_empty()
                && !text.contains('|')
                && cases.split('|').all(|it| it != text) =>
        {
            Err(format!("`{text}` is not one of {}", cases.replace('|', ", ")))
        }
        _ if *left == QUOTIENT && right.is_f64() => {
            Err("dividing whole numbers drops the fraction; write `double(a) / double(b)`".into())
        }
        _ if discriminant(left) != discriminant(right) => {
            let advice = match left.is_array() || right.is_array() {
                true => "use `size()` or `in`",
                false => "facts and labels are text, so quote the value or use `int()`",
            };
            Err(format!("it compares {} with {}; {advice}", kind(left), kind(right)))
        }
        _ => Ok(json!(true)),
    }
}

/// An empty example says nothing of its fields.
fn field(fields: &Map<String, Json>, name: &str) -> Result<Json, String> {
    let found =
        fields.get(name).or(fields.get(ANY_KEY)).or(fields.is_empty().then_some(&Json::Null));
    found.cloned().ok_or_else(|| {
        let known =
            Vec::from_iter(fields.keys().map(String::as_str).filter(|it| !it.starts_with('@')));
        format!("unknown field `{name}`; there are {}", known.join(", "))
    })
}

fn kind(value: &Json) -> &'static str {
    match value {
        Json::Null => "null",
        Json::Bool(_) => "true or false",
        Json::Number(_) => "a number",
        Json::String(_) => "text",
        Json::Array(_) => "a list",
        Json::Object(_) => "a map",
    }
}
