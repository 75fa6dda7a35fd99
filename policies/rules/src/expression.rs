//! Parsing and evaluating one CEL expression.

use std::sync::Arc;

use cel::{
    Context, Env,
    common::ast::{EntryExpr, Expr, IdedExpr, LiteralValue, operators},
    parser::PrattParser,
};
use serde_json::Value as Json;

use crate::variables::{TEXT_MAPS, Variables, to_cel, to_json};

thread_local! {
    /// Setting up the standard library takes longer than evaluating a rule.
    static STANDARD: Arc<Env> = Arc::new(Env::stdlib());
}

pub struct Expression(pub IdedExpr);

impl Expression {
    pub fn parse(source: &str) -> Result<Self, String> {
        PrattParser::new().parse(source).map(Self).map_err(|errors| {
            let Some(first) = errors.errors.first() else { return "syntax error".into() };
            match first.pos {
                (1, column) => format!("column {column}: {}", first.msg),
                (line, column) => format!("line {line}, column {column}: {}", first.msg),
            }
        })
    }

    pub fn mentions(&self, variable: &str) -> bool {
        self.0.references().has_variable(variable)
    }

    pub fn holds(self, variables: &Variables) -> Result<bool, String> {
        let value = self.evaluate(variables)?;
        value.as_bool().ok_or_else(|| format!("it gives {value}, and not true or false"))
    }

    pub fn evaluate(mut self, variables: &Variables) -> Result<Json, String> {
        read_missing_text_as_empty(&mut self.0, variables);
        let mut context = Context::with_env(STANDARD.with(Arc::clone));
        // A question can be large, and a rule reads little of it.
        for name in self.0.references().variables() {
            variables
                .0
                .get(name)
                .into_iter()
                .for_each(|it| context.add_variable_from_value(name, to_cel(it)));
        }
        let value = context.resolve(&self.0).map_err(|error| error.to_string())?;
        to_json(&value).ok_or_else(|| "it gives no number, text, list, true or false".into())
    }
}

/// So that `facts.incident == "on"` is false, and no error, while there is no such fact.
fn read_missing_text_as_empty(node: &mut IdedExpr, variables: &Variables) {
    let is_missing = match lookup(&node.expr) {
        Some((IdedExpr { expr: Expr::Ident(map), .. }, key)) => {
            TEXT_MAPS.contains(&&**map)
                && variables.0.get(map).is_some_and(|it| it.get(key).is_none())
        }
        _ => false,
    };
    match is_missing {
        true => node.expr = Expr::Literal(LiteralValue::String(String::new().into())),
        false => children(&mut node.expr)
            .into_iter()
            .for_each(|it| read_missing_text_as_empty(it, variables)),
    }
}

/// The two sides of `map.key` or of `map["key"]`, unless that is inside `has()`.
fn lookup(expr: &Expr) -> Option<(&IdedExpr, &str)> {
    match expr {
        Expr::Select(it) if !it.test => Some((&it.operand, &it.field)),
        Expr::Call(call) if call.func_name == operators::INDEX => match &call.args[..] {
            [map, IdedExpr { expr: Expr::Literal(LiteralValue::String(key)), .. }] => {
                Some((map, key.inner()))
            }
            _ => None,
        },
        _ => None,
    }
}

pub fn children(expr: &mut Expr) -> Vec<&mut IdedExpr> {
    match expr {
        Expr::Call(it) => it.target.as_deref_mut().into_iter().chain(&mut it.args).collect(),
        Expr::Comprehension(it) => vec![
            &mut it.iter_range,
            &mut it.accu_init,
            &mut it.loop_cond,
            &mut it.loop_step,
            &mut it.result,
        ],
        Expr::List(it) => it.elements.iter_mut().collect(),
        Expr::Map(it) => {
            let entries = it.entries.iter_mut().map(|entry| match &mut entry.expr {
                EntryExpr::MapEntry(it) => vec![&mut it.key, &mut it.value],
                EntryExpr::StructField(it) => vec![&mut it.value],
            });
            entries.flatten().collect()
        }
        Expr::Select(it) => vec![&mut it.operand],
        Expr::Ident(_) | Expr::Literal(_) | Expr::Struct(_) | Expr::Unspecified => Vec::new(),
    }
}

pub fn is_function(name: &str) -> bool {
    STANDARD.with(|it| it.function(name).is_some())
}
