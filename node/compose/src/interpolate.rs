//! Compose's `$VARIABLE` and `${VARIABLE:-default}`.

use std::collections::BTreeMap;

use crate::{
    Warning,
    error::Result,
    yaml::{Node, Value},
};

const MAX_NESTING: usize = 16;
/// The kernel's limit on one argument or variable.
const MAX_VALUE_BYTES: usize = 128 << 10;
/// The most text that variables may add to one file.
const MAX_GROWTH: usize = 64 << 20;

pub type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

pub fn tree(
    root: &mut Node,
    environment: &BTreeMap<String, String>,
    warnings: &mut Vec<Warning>,
) -> Result<()> {
    let (mut unvisited, mut growth) = (vec![root], 0);
    while let Some(node) = unvisited.pop() {
        match &mut node.value {
            Value::Scalar { text: value, plain } if value.contains('$') => {
                let mut unset = Vec::new();
                *value = text(value, &|name| environment.get(name).cloned(), &mut unset)
                    .map_err(|why| node.at.error(why))?;
                *plain = false;
                growth += value.len();
                if growth > MAX_GROWTH {
                    return Err(node
                        .at
                        .error("the file is too large once its variables are expanded"));
                }
                for name in unset {
                    warnings.push(node.at.warning(format!(
                        "the variable {name} is not set, so it is empty; to have the task expand \
                         it, write `$${name}`"
                    )));
                }
            }
            Value::List(items) => unvisited.extend(items.iter_mut().rev()),
            Value::Map(map) => unvisited.extend(map.values_mut().rev().map(|(_, child)| child)),
            _ => {}
        }
    }
    Ok(())
}

/// Expands `input`, noting in `unset` the variables that had no value and no default.
pub fn text(input: &str, lookup: Lookup, unset: &mut Vec<String>) -> Result<String, String> {
    expand(input, lookup, unset, 0)
}

fn expand(
    mut rest: &str,
    lookup: Lookup,
    unset: &mut Vec<String>,
    depth: usize,
) -> Result<String, String> {
    if depth > MAX_NESTING {
        return Err(format!("variables are nested more than {MAX_NESTING} levels deep"));
    }
    let limit = rest.len() + MAX_VALUE_BYTES;
    let mut output = String::new();
    while let Some((before, after)) = rest.split_once('$') {
        output.push_str(before);
        let (expression, remainder) = match after.strip_prefix('{') {
            Some(inner) => {
                let end = closing_brace(inner)
                    .ok_or("`${` has no closing `}`; write `$$` for a dollar sign")?;
                (Some(&inner[..end]), &inner[end + 1..])
            }
            None => match split_name(after) {
                ("", _) => (None, after.strip_prefix('$').unwrap_or(after)),
                (name, remainder) => (Some(name), remainder),
            },
        };
        match expression {
            Some(expression) => output.push_str(&evaluate(expression, lookup, unset, depth)?),
            None => output.push('$'),
        }
        if output.len() > limit {
            return Err(format!("variables add over {} KiB to this value", MAX_VALUE_BYTES >> 10));
        }
        rest = remainder;
    }
    Ok(output + rest)
}

fn evaluate(
    expression: &str,
    lookup: Lookup,
    unset: &mut Vec<String>,
    depth: usize,
) -> Result<String, String> {
    let invalid = || format!("invalid variable `${{{expression}}}`; write `$$` for a dollar sign");
    let (name, modifier) = split_name(expression);
    if name.is_empty() {
        return Err(invalid());
    }
    let value = lookup(name);
    if modifier.is_empty() {
        unset.extend(value.is_none().then(|| name.to_owned()));
        return Ok(value.unwrap_or_default());
    }
    // With a colon, an empty value counts as none.
    let (value, modifier) = match modifier.strip_prefix(':') {
        Some(modifier) => (value.filter(|value| !value.is_empty()), modifier),
        None => (value, modifier),
    };
    let (operator, operand) = modifier.split_at_checked(1).ok_or_else(invalid)?;
    let mut operand = || expand(operand, lookup, unset, depth + 1);
    match (operator, value) {
        ("-" | "?", Some(value)) => Ok(value),
        ("-", None) | ("+", Some(_)) => operand(),
        ("+", None) => Ok(String::new()),
        ("?", None) => Err(format!("the variable {name} is required: {}", operand()?)),
        _ => Err(invalid()),
    }
}

fn split_name(text: &str) -> (&str, &str) {
    if text.starts_with(|c: char| c.is_ascii_digit()) {
        return ("", text);
    }
    text.split_at(text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(text.len()))
}

fn closing_brace(text: &str) -> Option<usize> {
    let mut open = 1;
    text.bytes()
        .position(|byte| {
            open += i32::from(byte == b'{') - i32::from(byte == b'}');
            open == 0
        })
        .or_else(|| text.rfind('}'))
}
