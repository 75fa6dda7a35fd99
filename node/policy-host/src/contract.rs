//! The types of each hook's question and answer, read from `wit/` itself.

use std::{collections::BTreeMap, sync::OnceLock};

use mesh_core::policy::Hook;
use wit_parser::{Resolve, Type, TypeDefKind};

use crate::values::Shape;

/// Each version of the package. A later one's questions have every field of the earlier ones.
pub const VERSIONS: [(&str, &str); 2] = [
    ("1.0.0", include_str!("../../../wit/policy.wit")),
    ("2.0.0", include_str!("../../../wit/2/policy.wit")),
];

type Hooks = BTreeMap<Hook, (Shape, Shape)>;

/// The shapes of a hook's question and of its answer.
pub fn of(hook: Hook, version: &str) -> Option<&'static (Shape, Shape)> {
    static PARSED: [OnceLock<Hooks>; VERSIONS.len()] = [const { OnceLock::new() }; VERSIONS.len()];
    let at = VERSIONS.iter().position(|(it, _)| *it == version)?;
    PARSED[at].get_or_init(|| read(VERSIONS[at].1)).get(&hook)
}

fn read(text: &str) -> Hooks {
    let mut wit = Resolve::new();
    wit.push_str("policy.wit", text).expect("the shipped policies were built from it");
    let hook = |(_, interface): (_, &wit_parser::Interface)| {
        let part = |name| shape(&wit, Type::Id(*interface.types.get(name)?));
        Some((interface.name.as_ref()?.parse().ok()?, (part("question")?, part("answer")?)))
    };
    wit.interfaces.iter().filter_map(hook).collect()
}

fn shape(wit: &Resolve, of: Type) -> Option<Shape> {
    Some(match of {
        Type::Bool => Shape::Bool,
        Type::U32 => Shape::U32,
        Type::U64 => Shape::U64,
        Type::S32 => Shape::S32,
        Type::F64 => Shape::F64,
        Type::String => Shape::String,
        Type::Id(id) => match &wit.types[id].kind {
            TypeDefKind::Type(other) => shape(wit, *other)?,
            TypeDefKind::Enum(it) => {
                Shape::Enum(it.cases.iter().map(|it| it.name.clone()).collect())
            }
            TypeDefKind::Option(inner) => Shape::Option(shape(wit, *inner)?.into()),
            TypeDefKind::List(item) => Shape::List(shape(wit, *item)?.into()),
            TypeDefKind::Record(it) => {
                let fields = it.fields.iter().map(|it| Some((&*it.name, shape(wit, it.ty)?)));
                Shape::record(fields.collect::<Option<Vec<_>>>()?)
            }
            _ => return None,
        },
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use mesh_core::policy::Question;
    use serde_json::json;

    use super::*;

    #[test]
    fn the_table_of_hooks_has_the_questions_and_actions_of_the_contract() {
        for &hook in Hook::ALL {
            let (question, Shape::Record(answer)) = of(hook, "2.0.0").unwrap() else {
                panic!("{hook}")
            };
            let blank: Question = serde_json::from_value(json!({"hook": hook})).unwrap();
            question.value(&json!(blank)).unwrap();
            of(hook, "1.0.0").inspect(|(first, _)| _ = first.value(&json!(blank)).unwrap());
            let actions = Shape::Enum(hook.actions().iter().map(ToString::to_string).collect());
            assert!(
                answer.iter().any(|(name, _, it)| name == "action" && *it == actions),
                "{hook}"
            );
        }
    }
}
