//! Imports point one way: between the daemon's parts, and between the modules of any directory.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

/// A part may import only those in the rows below its own. Crates come below them all.
const LAYERS: &[&[&str]] = &[
    &["host"],
    &["daemon"],
    &["api"],
    &["admission", "backup", "doctor", "host_control", "monitor"],
    &["supervisor", "agent", "membership", "certificates", "webhooks"],
    &["traffic", "policy", "images"],
    &["catalog"],
    &["net", "http_client"],
];

fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(directory).into_iter().flatten().map(|entry| entry.unwrap().path())
}

/// The first name of each path after `prefix`, whether it stands alone or in braces.
fn names_after(prefix: &str, code: &str) -> Vec<String> {
    let word = |text: &str| {
        text.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next().map(String::from)
    };
    let mut names = Vec::new();
    for rest in code.split(prefix).skip(1) {
        let mut depth = 0;
        names.extend(word(rest));
        for (at, c) in rest.char_indices() {
            depth += i32::from(c == '{') - i32::from(c == '}');
            match (depth, c) {
                (..=0, _) => break,
                (1, '{' | ',') => names.extend(word(&rest[at + 1..])),
                _ => {}
            }
        }
    }
    names
}

/// Without comments and unit tests, which may refer to anything.
fn code(path: &Path) -> String {
    if path.is_dir() {
        return entries(path).map(|it| code(&it)).collect();
    }
    let text = fs::read_to_string(path).unwrap();
    let lines = text.lines().take_while(|line| *line != "#[cfg(test)]");
    lines.filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n")
}

/// Each module of `directory`, with those beside it that it imports.
fn imports(directory: &Path) -> BTreeMap<String, BTreeSet<String>> {
    let name = |path: &Path| path.file_stem().unwrap().to_str().unwrap().to_owned();
    let is_root = |path: &PathBuf| ["mod", "lib", "main"].contains(&name(path).as_str());
    let modules: Vec<_> = entries(directory).filter(|it| !is_root(it)).collect();
    let imported = |module: &PathBuf| {
        let names = match (directory.ends_with("src"), module.is_dir()) {
            (true, _) => names_after("crate::", &code(module)),
            (false, true) => names_after("super::", &code(&module.join("mod.rs"))),
            (false, false) => names_after("super::", &code(module)),
        };
        let is_beside =
            |it: &String| modules.iter().any(|other| other != module && name(other) == *it);
        (name(module), names.into_iter().filter(is_beside).collect())
    };
    modules.iter().map(imported).collect()
}

#[test]
fn each_part_of_the_daemon_imports_only_those_below_it() {
    let layer = |part: &str| {
        let found = LAYERS.iter().position(|layer| layer.contains(&part));
        found.unwrap_or_else(|| panic!("`{part}` needs a place among the layers"))
    };
    let parts = imports(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
    assert!(parts["catalog"].contains("net"), "no imports were found: {parts:?}");
    for (part, imported) in &parts {
        for other in imported {
            assert!(layer(part) < layer(other), "`{part}` imports `{other}`");
        }
    }
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    let node = Path::new(env!("CARGO_MANIFEST_DIR"));
    let crates = entries(node).chain([node.into()]);
    let mut directories: Vec<_> = crates.map(|it| it.join("src")).collect();
    while let Some(directory) = directories.pop() {
        let graph = imports(&directory);
        let next = |module: &String| graph[module].iter().cloned().collect();
        let circle = mesh_core::graph::find_cycle(graph.keys().cloned(), next);
        assert_eq!(circle, None, "in {}", directory.display());
        directories.extend(entries(&directory).filter(|it| it.is_dir()));
    }
}
