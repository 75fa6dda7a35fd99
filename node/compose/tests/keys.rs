//! The table of keys in the manual says what the reader does.

use std::{collections::BTreeSet, path::Path};

use mesh_compose::{Options, Project, load, resolve};
use serde_json::Value;

const TABLE: &str = include_str!("../../../docs/keys.md");
const CONTAINER: &str = "image: base";
const PROCESS: &str = "runtime: process, command: base";
/// What the examples may refer to.
const SURROUNDINGS: &str = "
services: {db: {image: db, user: db}}
networks: {back: {}}
volumes: {data: {}}
configs: {conf: {content: text}}
secrets: {key: {content: text}}
";

struct Row {
    key: &'static str,
    example: &'static str,
    /// For a container, and for a process.
    verdicts: [&'static str; 2],
}

fn rows() -> impl Iterator<Item = Row> {
    TABLE.lines().filter(|line| line.starts_with("| `")).map(|line| {
        let cells: Vec<_> =
            line.split(" | ").map(|cell| cell.trim_matches(['|', '`', ' '])).collect();
        Row { key: cells[0], example: cells[1], verdicts: [cells[2], cells[3]] }
    })
}

/// `a.b[].c` with `1` is `{a: {b: [{c: 1}]}}`.
fn nest(path: &str, value: &str) -> String {
    path.rsplit('.').fold(value.into(), |value, key| match key.strip_suffix("[]") {
        Some(key) => format!("{{{key}: [{value}]}}"),
        None => format!("{{{key}: {value}}}"),
    })
}

/// A file that has the row's key, or that lacks only that.
fn read(row: &Row, base: &str, with_key: bool) -> Result<Project, String> {
    let (path, uses) = match row.key.split_once('.').unwrap_or((row.key, "")) {
        ("/networks", _) => (row.key.replace('*', "back"), "networks: [back]"),
        ("/volumes", _) => (row.key.replace('*', "data"), "volumes: ['data:data']"),
        ("/configs", _) => (row.key.replace('*', "conf"), "configs: [conf]"),
        ("/secrets", _) => (row.key.replace('*', "key"), "secrets: [key]"),
        _ if row.key.starts_with('/') => (row.key.into(), ""),
        ("networks", _) => (format!("services.web.{}", row.key.replace('*', "back")), ""),
        _ => (format!("services.web.{}", row.key.replace('*', "db")), ""),
    };
    // An entry of a list is given whole, as its other keys are required.
    let (path, example) = match path.split_once("[].") {
        Some((list, _)) => (format!("{list}[]"), row.example),
        None => (path, row.example),
    };
    let directory = tempfile::tempdir().unwrap();
    let web = format!("services: {{web: {{{base}, {uses}}}}}");
    let addition = if with_key { nest(path.trim_start_matches('/'), example) } else { "{}".into() };
    let others = [("app.env", "A=1"), ("more.yaml", "services: {more: {image: more}}")];
    let files = [("0.yaml", SURROUNDINGS), ("1.yaml", &web), ("2.yaml", &addition)];
    others
        .iter()
        .chain(&files)
        .for_each(|(name, text)| std::fs::write(directory.path().join(name), text).unwrap());
    let options = Options { project: None, environment: [("TOKEN".into(), "t".into())].into() };
    let name = directory.path().join("name.yaml");
    std::fs::write(&name, "name: app").unwrap();
    let paths: Vec<_> =
        [name].into_iter().chain(files.map(|(name, _)| directory.path().join(name))).collect();
    load(&paths, &options).map_err(|error| error.to_string())
}

#[test]
fn each_key_is_honoured_warned_of_or_refused_as_the_table_says() {
    let mut wrong = Vec::new();
    for row in rows() {
        for (base, said) in [CONTAINER, PROCESS].into_iter().zip(row.verdicts) {
            let without = read(&row, base, false);
            let (found, detail) = match read(&row, base, true) {
                Err(error) => ("error", error),
                Ok(with) if !with.warnings.is_empty() => {
                    ("warning", with.warnings[0].message.clone())
                }
                Ok(with) if without.is_ok_and(|it| it.services == with.services) => {
                    ("no effect", String::new())
                }
                Ok(_) => ("yes", String::new()),
            };
            // An example that is merely mistyped proves nothing.
            if found != said || detail.contains("unknown key") || detail.contains("invalid YAML") {
                wrong.push(format!("{} with {base}: {found}, not {said}. {detail}", row.key));
            }
        }
    }
    assert!(rows().count() > 100 && wrong.is_empty(), "{}", wrong.join("\n"));
}

/// The path of every key in `json`, down to those that the table has no rows beneath.
fn keys(json: &Value, path: &str, listed: &BTreeSet<&str>, missing: &mut BTreeSet<String>) {
    let is_parent = |path: &str| listed.iter().any(|key| key.starts_with(&format!("{path}.")));
    match json {
        Value::Array(items) if is_parent(&format!("{path}[]")) => {
            items.iter().for_each(|item| keys(item, &format!("{path}[]"), listed, missing));
        }
        Value::Object(entries) if is_parent(&format!("{path}.*")) => {
            entries.values().for_each(|entry| keys(entry, &format!("{path}.*"), listed, missing));
        }
        Value::Object(entries) if is_parent(path) => {
            entries
                .iter()
                .for_each(|(key, value)| keys(value, &format!("{path}.{key}"), listed, missing));
        }
        _ if listed.contains(path) || is_parent(path) => {}
        _ => drop(missing.insert(path.into())),
    }
}

fn visit(path: &Path, listed: &BTreeSet<&str>, missing: &mut BTreeSet<String>) -> usize {
    if let Ok(entries) = std::fs::read_dir(path) {
        return entries.map(|entry| visit(&entry.unwrap().path(), listed, missing)).sum();
    }
    let is_yaml = path.extension().is_some_and(|it| it == "yml" || it == "yaml");
    let Some(Ok(resolved)) = is_yaml.then(|| resolve(&[path.into()], &Options::default())) else {
        return 0;
    };
    for (section, value) in
        resolved.json().as_object().unwrap().iter().filter(|(key, _)| !key.starts_with("x-"))
    {
        let services = value.as_object().filter(|_| section == "services");
        match services {
            None => keys(value, &format!("/{section}"), listed, missing),
            Some(services) => {
                let entries = services.values().flat_map(|service| service.as_object().unwrap());
                entries.for_each(|(key, value)| keys(value, key, listed, missing));
            }
        }
    }
    1
}

#[test]
#[ignore = "needs a directory of real files in COMPOSE_CORPUS"]
fn the_table_has_every_key_that_real_files_use() {
    let (listed, mut missing) = (rows().map(|row| row.key).collect(), BTreeSet::new());
    let files = visit(std::env::var("COMPOSE_CORPUS").unwrap().as_ref(), &listed, &mut missing);
    assert!(files > 0 && missing.is_empty(), "{missing:#?}");
}
