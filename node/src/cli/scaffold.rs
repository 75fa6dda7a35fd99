//! `policy new`: the examples, as projects that stand alone.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use anyhow::{Context, Result};
use mesh_api::FailureKind;

use super::output::say;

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
        &[$(($path, include_str!(concat!("../../../", $source))),)+]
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
            },
        }
    }
}

pub fn write(language: Language, directory: &Path) -> Result<()> {
    const CONTRACT: &[(&str, &str)] = files! { "wit/policy.wit" <- "wit/policy.wit", };
    let shown = directory.display();
    if fs::read_dir(directory).is_ok_and(|mut entries| entries.next().is_some()) {
        return Err(FailureKind::Invalid
            .because(format!("{shown} is not empty; name a new directory"))
            .into());
    }
    let write = || {
        for (name, content) in language.files().iter().chain(CONTRACT) {
            let path = directory.join(name);
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            fs::write(path, content)?;
        }
        fs::set_permissions(directory.join("build"), fs::Permissions::from_mode(0o755))
    };
    write().with_context(|| format!("cannot write to {shown}"))?;
    say(format_args!(
        "wrote {shown}; its `build` script names the tools that it needs. Then:\n  {shown}/build\n  \
         echo '{{\"failed\": 2, \"total\": 6}}' | meshnode policy run {shown}/policy.wasm on-failure"
    ));
    Ok(())
}
