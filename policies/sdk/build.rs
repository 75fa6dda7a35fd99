//! Generates the part of the SDK that follows from the contract: a module for each hook, its
//! `Answer::new`, and `Default` for questions, so that a test sets only the fields it cares about.

use std::{error::Error, fmt::Write, path::Path};

use heck::{ToSnakeCase, ToUpperCamelCase};
use wit_parser::{Field, Resolve, Type, TypeDefKind};

/// Any other enum defaults to its first case.
const DEFAULT_CASES: [(&str, &str); 1] = [("on_duplicate::Action", "keep-replacement")];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=../../wit/2");
    let (mut wit, mut code) = (Resolve::new(), String::new());
    wit.push_file("../../wit/2/policy.wit")?;
    for (_, interface) in &wit.interfaces {
        let hook = interface.name.as_deref().unwrap_or_default();
        let module = hook.to_snake_case();
        if interface.functions.contains_key("decide") {
            let export = format!("export_v2_{module}");
            let bindings = format!("mesh_policy::v2::{module}");
            writeln!(
                code,
                r#"hook!({module}, "{hook}-hook", {export:?}, {export}, {bindings:?});"#
            )?;
        }
        for (name, id) in &interface.types {
            let TypeDefKind::Record(record) = &wit.types[*id].kind else { continue };
            let path = format!("{module}::{}", name.to_upper_camel_case());
            let is_parameter =
                |field: &Field| name == "answer" && ["action", "reason"].contains(&&*field.name);
            let defaulted = record.fields.iter().filter(|field| !is_parameter(field));
            let defaults: String = defaulted.map(|it| default_field(&wit, &module, it)).collect();
            match name.as_str() {
                "answer" => writeln!(
                    code,
                    "impl {path} {{
                        pub fn new(action: {module}::Action, reason: impl Into<String>) -> Self {{
                            Self {{ action, reason: reason.into(), {defaults} }}
                        }}
                    }}"
                )?,
                _ => writeln!(
                    code,
                    "#[allow(clippy::derivable_impls)]
                    impl Default for {path} {{ fn default() -> Self {{ Self {{ {defaults} }} }} }}"
                )?,
            }
        }
    }
    Ok(std::fs::write(Path::new(&std::env::var("OUT_DIR")?).join("hooks.rs"), code)?)
}

/// `name: value,`
fn default_field(wit: &Resolve, module: &str, field: &Field) -> String {
    let case = || {
        let Type::Id(id) = field.ty else { return None };
        let TypeDefKind::Enum(cases) = &wit.types[id].kind else { return None };
        let path = format!("{module}::{}", wit.types[id].name.as_ref()?.to_upper_camel_case());
        let chosen = DEFAULT_CASES.iter().find(|(it, _)| *it == path).map(|(_, case)| *case);
        let case = chosen.unwrap_or(&cases.cases.first()?.name);
        Some(format!("{path}::{}", case.to_upper_camel_case()))
    };
    format!("{}: {},", field.name.to_snake_case(), case().unwrap_or("Default::default()".into()))
}
