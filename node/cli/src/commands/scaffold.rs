//! `policy new`: writes an example policy as a standalone project.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use anyhow::{Context, Result};
use mesh_core::policy::{Action, Hook};

use crate::{exit::invalid, output::say};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Language {
    Rust,
    Python,
    #[value(alias = "js")]
    Javascript,
    Go,
    C,
}

/// Each file's path in the project, and its path in this repository.
macro_rules! files {
    ($($path:literal <- $source:literal,)+) => {
        &[$(($path, include_str!(concat!("../../../../", $source))),)+]
    };
}

impl Language {
    fn files(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Rust => files! {
                "build" <- "policies/template/build",
                "Cargo.toml" <- "policies/template/workspace.toml",
                "src/lib.rs" <- "examples/policies/rust/src/lib.rs",
                "vendor/mesh-policy/Cargo.toml" <- "policies/sdk/Cargo.toml",
                "vendor/mesh-policy/src/lib.rs" <- "policies/sdk/src/lib.rs",
                "vendor/mesh-policy/src/answers.rs" <- "policies/sdk/src/answers.rs",
                "vendor/mesh-policy/src/evidence.rs" <- "policies/sdk/src/evidence.rs",
                "vendor/mesh-policy/src/extras.rs" <- "policies/sdk/src/extras.rs",
            "vendor/mesh-policy/src/standby.rs" <- "policies/sdk/src/standby.rs",
                "vendor/mesh-policy/src/v2.rs" <- "policies/sdk/src/v2.rs",
                "vendor/mesh-policy/build.rs" <- "policies/sdk/build.rs",
            },
            Self::Python => files! {
                "build" <- "examples/policies/python/build",
                "policy.py" <- "examples/policies/python/policy.py",
            },
            Self::Javascript => files! {
                "build" <- "examples/policies/javascript/build",
                "policy.js" <- "examples/policies/javascript/policy.js",
            },
            Self::Go => files! {
                "build" <- "examples/policies/go/build",
                "go.mod" <- "examples/policies/go/go.mod",
                "main.go" <- "examples/policies/go/main.go",
            },
            Self::C => files! {
                "build" <- "examples/policies/c/build",
                "policy.c" <- "examples/policies/c/policy.c",
                "question.h" <- "examples/policies/c/question.h",
            "jsmn.h" <- "examples/policies/c/jsmn.h",
            },
        }
    }

    /// The policy's source file, and the template that replaces it when a hook is chosen.
    fn template(self) -> (&'static str, &'static str) {
        const ALL: &[(&str, &str)] = files! {
            "src/lib.rs" <- "policies/template/hook.rs.in",
            "policy.py" <- "policies/template/hook.py.in",
            "policy.js" <- "policies/template/hook.js.in",
            "main.go" <- "policies/template/hook.go.in",
            "policy.c" <- "policies/template/hook.c.in",
        };
        ALL[self as usize]
    }
}

/// Fills in a template so that it gives the least disruptive answer to `hook`.
fn fill_in(template: &str, hook: Hook) -> String {
    let action = match hook {
        Hook::Pace => Action::Advance,
        Hook::Judge => Action::Pass,
        Hook::Admit => Action::Allow,
        Hook::OnNodeLost => Action::Reschedule,
        Hook::OnDuplicate => Action::KeepReplacement,
        Hook::Elect => Action::Promote,
        _ => hook.fallback().unwrap_or(Action::Place),
    };
    // A component must set every required field. In Python it must set the optional ones too.
    let (python, json, go, c) = match hook {
        Hook::Pace => {
            (", slots=1, seconds=None".into(), ", slots: 1", r#", "slots": 1"#, r#", \"slots\": 1"#)
        }
        Hook::Elect => (
            ", slot=question.candidates[0].slot, seconds=None".into(),
            ", slot: question.candidates[0].slot",
            r#", "slot": q.Candidates[0].Slot"#,
            r#", \"slot\": %lld"#,
        ),
        Hook::Placement => (", node=None, nodes=[]".into(), ", nodes: []", "", ""),
        _ => (
            String::from_iter(hook.answer_fields().iter().map(|it| format!(", {it}=None"))),
            "",
            "",
            "",
        ),
    };
    let rust = match hook {
        Hook::Pace => "Answer { slots: Some(1), ..Answer::new(Action::Advance, reason) }".into(),
        Hook::Elect => "let slot = question.candidates.first().map(|it| it.slot);\n    \
                        Answer { slot, ..Answer::new(Action::Promote, reason) }"
            .into(),
        _ => format!("Answer::new(Action::{action:?}, reason)"),
    };
    let (go_fields, c_arguments) = match hook {
        Hook::Elect => (
            "\n\tCandidates []struct {\n\t\tSlot uint32 `json:\"slot\"`\n\t} `json:\"candidates\"`",
            r#", integer(&q, "candidates.0.slot")"#,
        ),
        _ => ("", ""),
    };
    let (word, name) = (hook.word(), format!("{hook:?}"));
    let values = [
        ("{hook}", word),
        ("{snake}", &word.replace('-', "_")),
        ("{Camel}", &name),
        ("{camel}", &format!("{}{}", &word[..1], &name[1..])),
        ("{action}", action.word()),
        ("{ACTION}", &action.word().replace('-', "_").to_uppercase()),
        ("{rust}", &rust),
        ("{python}", &python),
        ("{json}", json),
        ("{go}", go),
        ("{c}", c),
        ("{go fields}", go_fields),
        ("{c arguments}", c_arguments),
    ];
    values.into_iter().fold(template.into(), |text, (name, value)| text.replace(name, value))
}

pub fn write(language: Language, hook: Option<Hook>, directory: &Path) -> Result<()> {
    const CONTRACT: &[(&str, &str)] = files! {
        "wit/2/policy.wit" <- "wit/2/policy.wit",
        "wit/extras/extras.wit" <- "wit/extras/extras.wit",
    };
    let shown = directory.display();
    if fs::read_dir(directory).is_ok_and(|mut entries| entries.next().is_some()) {
        return Err(invalid(format!("{shown} is not empty; choose a new directory")));
    }
    let write = || {
        for (name, content) in language.files().iter().chain(CONTRACT) {
            let path = directory.join(name);
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            let content = match (hook, language.template()) {
                (Some(hook), (file, template)) if file == *name => fill_in(template, hook),
                (Some(hook), _) if *name == "build" => {
                    content.replace("on-failure-hook", &format!("{hook}-hook"))
                }
                _ => (*content).into(),
            };
            fs::write(path, content)?;
        }
        fs::set_permissions(directory.join("build"), fs::Permissions::from_mode(0o755))
    };
    write().with_context(|| format!("cannot write to {shown}"))?;
    let (question, hook) = match hook {
        None => (r#"{"failed": 2, "total": 6}"#, Hook::OnFailure),
        Some(Hook::Elect) => (r#"{"candidates": [{"slot": 2}]}"#, Hook::Elect),
        Some(hook) => ("{}", hook),
    };
    say(format_args!(
        "created {shown}. Install the tools listed in its `build` script, then run:\n  \
         {shown}/build\n  echo '{question}' | meshnode policy run {shown}/policy.wasm {hook}"
    ));
    Ok(())
}
