//! Real Compose files, beside Docker's own parser.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::Value;

use crate::harness::*;

fn compose_files(directory: &Path) -> Vec<PathBuf> {
    let within = |path: PathBuf| match path.extension().and_then(|it| it.to_str()) {
        _ if path.is_dir() => compose_files(&path),
        Some("yml" | "yaml") => vec![path],
        _ => Vec::new(),
    };
    std::fs::read_dir(directory).unwrap().flat_map(|entry| within(entry.unwrap().path())).collect()
}

pub fn run(mut command: Command, file: &Path) -> Finished {
    command.env_clear().env("PATH", std::env::var("PATH").unwrap()).env("HOME", "/home/someone");
    // The files that insist on a variable are worth reading too.
    command.envs(
        ["DOMAIN", "EMAIL", "USERNAME", "ADMIN_USER", "HASHED_PASSWORD"].map(|name| (name, "x")),
    );
    Running::start(command.current_dir(file.parent().unwrap())).finish()
}

pub fn differences(ours: &Value, theirs: &Value, path: &str) -> Vec<String> {
    match (ours, theirs) {
        (Value::Object(ours), Value::Object(theirs)) => {
            let keys: BTreeSet<_> = ours.keys().chain(theirs.keys()).collect();
            let within = |key: &String| match (ours.get(key), theirs.get(key)) {
                (Some(ours), Some(theirs)) => differences(ours, theirs, &format!("{path}.{key}")),
                (ours, theirs) => vec![format!("{path}.{key}: {ours:?}, not {theirs:?}")],
            };
            keys.into_iter().flat_map(within).collect()
        }
        _ => Vec::from_iter((ours != theirs).then(|| format!("{path}: {ours}, not {theirs}"))),
    }
}

fn compare(files: &[PathBuf], may_refuse: fn(&str) -> bool) {
    let mut complaints = Vec::new();
    for file in files {
        let tool = |program: &str, before: &[&str], after: &[&str]| {
            let mut command = Command::new(program);
            command.args(before).arg(file).args(after);
            run(command, file)
        };
        let ours = tool(env!("CARGO_BIN_EXE_meshnode"), &["check", "--json"], &[]);
        let theirs = tool("docker-compose", &["-f"], &["config", "--format", "json"]);
        let json = serde_json::from_str(&ours.stdout).unwrap_or(Value::Null);
        let mut found = Vec::new();
        if theirs.status == Some(0) {
            found = differences(&json, &serde_json::from_str(&theirs.stdout).unwrap(), "");
            found.extend(
                (ours.status != Some(0) && !may_refuse(&ours.stderr)).then_some(ours.stderr),
            );
        } else if json.is_null()
            && tool("docker", &["stack", "config", "-c"], &[]).status == Some(0)
        {
            found.push(ours.stderr);
        }
        complaints.extend(found.iter().map(|it| format!("{}: {it}", file.display())));
    }
    assert!(complaints.is_empty(), "{}", complaints.join("\n"));
}

#[test]
#[ignore = "needs docker-compose, and a directory of real files in COMPOSE_CORPUS"]
fn check_agrees_with_docker_compose_on_real_files() {
    let files = compose_files(std::env::var("COMPOSE_CORPUS").unwrap().as_ref());
    assert!(!files.is_empty());
    compare(&files, |error| error.contains("are its variables set?"));
}

#[test]
#[ignore = "needs docker-compose"]
fn check_agrees_with_docker_compose_on_every_short_form() {
    let file = Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .unwrap()
        .join("tests/fixtures/forms/compose.yaml");
    Running::start(Command::new("docker-compose").arg("-f").arg(&file).arg("config")).finish().ok();
    compare(&[file], |_| false);
}
