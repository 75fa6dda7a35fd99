//! Writes the part of the SDK that follows from the contract: a module for each hook, a plain way
//! to make its answer, and blank questions, so that a test need only give the fields it cares about.

use std::{error::Error, fmt::Write, path::Path};

use heck::{ToSnakeCase, ToUpperCamelCase};
use wit_parser::{Field, Resolve, Type, TypeDefKind};

/// Any other enum is blank at its first case.
const BLANK_CASES: [(&str, &str); 1] = [("on_duplicate::Action", "keep-replacement")];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=../../wit");
    write_hooks("../../wit", "1.0.0", "policy", "", "hooks.rs")?;
    write_hooks("../../wit/2", "2.0.0", "hook", "v2::", "hooks_v2.rs")
}

/// `world` ends the name of each hook's world, and `parent` is the path of the module that includes `file`.
fn write_hooks(
    directory: &str,
    version: &str,
    world: &str,
    parent: &str,
    file: &str,
) -> Result<(), Box<dyn Error>> {
    let (mut wit, mut code) = (Resolve::new(), String::new());
    wit.push_file(Path::new(directory).join("policy.wit"))?;
    for (_, interface) in &wit.interfaces {
        let word = interface.name.as_deref().unwrap_or_default();
        let module = word.to_snake_case();
        if interface.functions.contains_key("decide") {
            let export = format!("export_{}{module}", parent.replace("::", "_"));
            let bindings = format!("mesh_policy::{parent}{module}");
            let types = format!(r#""mesh:policy/types@{version}": crate::{parent}types"#);
            writeln!(
                code,
                r#"hook!({module}, {directory:?}, "{word}-{world}", {export:?}, {export}, {bindings:?}, {types});"#
            )?;
        }
        for (name, id) in &interface.types {
            let TypeDefKind::Record(record) = &wit.types[*id].kind else { continue };
            let blank = |field: &Field| blank(&wit, &module, field);
            let path = format!("{module}::{}", name.to_upper_camel_case());
            let (header, fields): (_, String) = if name == "answer" {
                let others =
                    record.fields.iter().filter(|it| it.name != "action" && it.name != "reason");
                let new =
                    format!("pub fn new(action: {module}::Action, reason: impl Into<String>)");
                let given = ["action, reason: reason.into(),".into()];
                (
                    format!("impl {path} {{ {new}"),
                    given.into_iter().chain(others.map(blank)).collect(),
                )
            } else {
                (
                    format!(
                        "#[allow(clippy::derivable_impls)] impl Default for {path} {{ fn default()"
                    ),
                    record.fields.iter().map(blank).collect(),
                )
            };
            writeln!(code, "{header} -> Self {{ Self {{ {fields} }} }} }}")?;
        }
    }
    Ok(std::fs::write(Path::new(&std::env::var("OUT_DIR")?).join(file), code)?)
}

fn blank(wit: &Resolve, module: &str, field: &Field) -> String {
    let case = || {
        let Type::Id(id) = field.ty else { return None };
        let TypeDefKind::Enum(cases) = &wit.types[id].kind else { return None };
        let path = format!("{module}::{}", wit.types[id].name.as_ref()?.to_upper_camel_case());
        let chosen = BLANK_CASES.iter().find(|(it, _)| *it == path).map(|(_, case)| *case);
        Some(format!(
            "{path}::{}",
            chosen.unwrap_or(&cases.cases.first()?.name).to_upper_camel_case()
        ))
    };
    format!("{}: {},", field.name.to_snake_case(), case().unwrap_or("Default::default()".into()))
}
