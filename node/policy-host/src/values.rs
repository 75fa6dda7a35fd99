//! Converts between JSON and component values, guided by the contract's types. The host thus needs
//! no generated bindings, and components and WASI commands always see the same question.

use anyhow::{Context, Result, bail};
use serde_json::Value as Json;
use wasmtime::component::{Type, Val};

/// A WIT type, with its JSON names computed in advance.
#[derive(Debug, PartialEq)]
pub enum Shape {
    Bool,
    U32,
    U64,
    S32,
    F64,
    String,
    Enum(Vec<String>),
    Option(Box<Shape>),
    List(Box<Shape>),
    /// Each field's name in WIT and in JSON.
    Record(Vec<(String, String, Shape)>),
}

impl Shape {
    pub fn of(wit: &Type) -> Result<Self> {
        Ok(match wit {
            Type::Bool => Self::Bool,
            Type::U32 => Self::U32,
            Type::U64 => Self::U64,
            Type::S32 => Self::S32,
            Type::Float64 => Self::F64,
            Type::String => Self::String,
            Type::Enum(cases) => Self::Enum(cases.names().map(String::from).collect()),
            Type::Option(inner) => Self::Option(Self::of(&inner.ty())?.into()),
            Type::List(items) => Self::List(Self::of(&items.ty())?.into()),
            Type::Record(record) => {
                let fields = record.fields().map(|it| Ok((it.name, Self::of(&it.ty)?)));
                Self::record(fields.collect::<Result<_>>()?)
            }
            _ => bail!("the contract has no such type"),
        })
    }

    pub fn record(fields: Vec<(&str, Self)>) -> Self {
        let field = |(name, shape): (&str, _)| (name.into(), name.replace('-', "_"), shape);
        Self::Record(fields.into_iter().map(field).collect())
    }

    /// JSON of this shape, in which every option has a value, every list an item, and every enum
    /// all its cases, between `|`.
    pub fn example(&self) -> Json {
        match self {
            Self::Bool => false.into(),
            Self::U32 | Self::U64 | Self::S32 => 0.into(),
            Self::F64 => 0.5.into(),
            Self::String => "".into(),
            Self::Enum(cases) => cases.join("|").into(),
            Self::Option(inner) => inner.example(),
            Self::List(item) => vec![item.example()].into(),
            Self::Record(fields) => {
                fields.iter().map(|(_, key, it)| (key.clone(), it.example())).collect()
            }
        }
    }

    pub fn value(&self, json: &Json) -> Result<Val> {
        let value = match (self, json) {
            (Self::Bool, _) => json.as_bool().map(Val::Bool),
            (Self::U32, _) => json.as_u64().and_then(|it| it.try_into().ok()).map(Val::U32),
            (Self::U64, _) => json.as_u64().map(Val::U64),
            (Self::S32, _) => json.as_i64().and_then(|it| it.try_into().ok()).map(Val::S32),
            (Self::F64, _) => json.as_f64().map(Val::Float64),
            (Self::String, Json::String(text)) => Some(Val::String(text.clone())),
            (Self::Enum(_), Json::String(case)) => Some(Val::Enum(case.clone())),
            (Self::Option(_), Json::Null) => Some(Val::Option(None)),
            (Self::Option(inner), _) => Some(Val::Option(Some(inner.value(json)?.into()))),
            (Self::List(item), Json::Array(items)) => {
                Some(Val::List(items.iter().map(|it| item.value(it)).collect::<Result<_>>()?))
            }
            (Self::Record(fields), Json::Object(object)) => {
                let field = |(wit, key, shape): &(String, String, Self)| {
                    let json = object.get(key).with_context(|| format!("`{key}` is missing"))?;
                    Ok((wit.clone(), shape.value(json)?))
                };
                Some(Val::Record(fields.iter().map(field).collect::<Result<_>>()?))
            }
            _ => None,
        };
        value.with_context(|| format!("{json} does not fit the contract"))
    }
}

/// An answer as JSON. A field that is `none` becomes null.
pub fn to_json(value: Val) -> Json {
    match value {
        Val::U32(number) => number.into(),
        Val::Float64(number) => number.into(),
        Val::String(text) | Val::Enum(text) => text.into(),
        Val::Option(Some(inner)) => to_json(*inner),
        Val::List(items) => items.into_iter().map(to_json).collect(),
        Val::Record(fields) => {
            fields.into_iter().map(|(name, value)| (name, to_json(value))).collect()
        }
        _ => Json::Null,
    }
}
