//! Turns the entry points in Traefik's own configuration into labels that the ingress reads.

use std::{collections::BTreeMap, path::Path};

use mesh_core::{
    ingress::{ENTRY_POINT_OPTIONS, entry_point_labels, entry_point_scheme, guards_entry_point},
    model::{MountSource, ServiceSpec, Template},
};
use serde_json::Value;

use crate::{Warning, json, parse_yaml, read_text, yaml::Node};

const USUAL_FILES: [&str; 2] = ["/etc/traefik/traefik", "/traefik"];
const EXTENSIONS: [&str; 3] = ["toml", "yaml", "yml"];
/// No label can define an `@file` middleware, so using this one closes the routers.
const UNKNOWN: &str = "unreadable-configuration@file";

/// By dotted keys in lower case, with lists joined by commas.
type Configuration = BTreeMap<String, String>;

/// If any entry point restricts access, adds a label to `spec` for each option that has none.
pub(super) fn label_entry_points(service: &Node, spec: &mut ServiceSpec) -> Option<Warning> {
    let given: Vec<_> = entry_point_labels(&spec.settings.labels).into_keys().collect();
    let mut configuration = from_arguments(&spec.template);
    let from_file = from_file(&spec.template, configuration.get("configfile"));
    let unreadable = from_file.as_ref().err().filter(|_| given.is_empty()).cloned();
    // Traefik uses only one source of configuration. Using all of them here is the safe choice.
    for (key, value) in from_file.unwrap_or_default() {
        configuration.entry(key).or_insert(value);
    }
    for name in ["web", "websecure"].into_iter().filter(|_| unreadable.is_some()) {
        configuration.insert(format!("entrypoints.{name}.http.middlewares"), UNKNOWN.into());
    }
    let (mut labels, mut is_guarded) = (Vec::new(), false);
    for (key, value) in &configuration {
        let Some((name, option)) =
            key.strip_prefix("entrypoints.").and_then(|it| it.split_once('.'))
        else {
            continue;
        };
        let label = format!("traefik.{key}");
        if !ENTRY_POINT_OPTIONS.contains(&option) || value.is_empty() {
            continue;
        }
        let guards = guards_entry_point(option)
            || option == "asdefault" && value != "false" && entry_point_scheme(name).is_none();
        is_guarded |= guards;
        if !given.contains(&label) {
            labels.push((label, value.clone()));
        }
    }
    if !is_guarded || labels.is_empty() {
        return None;
    }
    let wanted = labels.iter().map(|(key, value)| format!("`{key}={value}`"));
    let warning = service.at.warning(match unreadable {
        Some(why) => format!(
            "Traefik's configuration cannot be read ({why}). Its entry points may have \
             middlewares, so every router is closed. List them in the label \
             `traefik.entrypoints.websecure.http.middlewares`, or set it empty if there are none"
        ),
        None => format!(
            "Traefik's entry points protect every router, and only this service configures them. \
             Before you remove it, add these labels to another service: {}",
            mesh_core::text::list(wanted)
        ),
    });
    spec.settings.labels.extend(labels);
    Some(warning)
}

/// From `--a.b=c`, `--a.b c` and `TRAEFIK_A_B=c`.
fn from_arguments(template: &Template) -> Configuration {
    let variables = template.environment.iter().filter_map(|(name, value)| {
        Some((name.strip_prefix("TRAEFIK_")?.replace('_', ".").to_lowercase(), value.clone()))
    });
    let mut configuration: Configuration = variables.collect();
    // The flags may be within the script of `sh -c`.
    let split = |word: &String| match word.starts_with('-') || !word.contains(" --") {
        true => vec![word.clone()],
        false => shell_words::split(word).unwrap_or_default(),
    };
    let mut words = template.argv().flat_map(split).peekable();
    while let Some(word) = words.next() {
        let Some(flag) = word.strip_prefix('-').map(|it| it.trim_start_matches('-')) else {
            continue;
        };
        let (key, value) = match flag.split_once('=') {
            Some((key, value)) => (key, value.into()),
            None => (flag, words.next_if(|it| !it.starts_with('-')).unwrap_or("true".into())),
        };
        add(&mut configuration, key, &value);
    }
    configuration
}

fn add(configuration: &mut Configuration, key: &str, value: &str) {
    let known = configuration.entry(key.to_lowercase()).or_default();
    if known != value {
        known.extend([if known.is_empty() { "" } else { "," }, value]);
    }
}

/// Empty if the service has no configuration file. `named` is the value of `--configFile`.
fn from_file(template: &Template, named: Option<&String>) -> Result<Configuration, String> {
    let mut configuration = Configuration::new();
    let program = template.container().map(|it| it.image.repository());
    let program = program.or(template.argv().next().map(String::as_str)).unwrap_or_default();
    if program.rsplit('/').next() != Some("traefik") {
        return Ok(configuration);
    }
    let usual = USUAL_FILES.iter().flat_map(|stem| EXTENSIONS.map(|it| format!("{stem}.{it}")));
    let paths = named.map_or_else(|| usual.collect(), |it| vec![it.clone()]);
    let Some((path, text)) = paths.iter().find_map(|it| Some((it, content(template, it)?))) else {
        return named.map_or(Ok(configuration), |it| Err(format!("{it} is not mounted")));
    };
    let text = text.ok_or_else(|| format!("{path} is not on this machine"))?;
    let tree = match path.ends_with(".toml") {
        true => toml::from_str(&text).ok(),
        false => parse_yaml(&text, Path::new(path)).ok().map(|it| json::plain(&it)),
    };
    flatten(&tree.ok_or_else(|| format!("{path} has a syntax error"))?, "", &mut configuration);
    Ok(configuration)
}

/// `None` if the task has no file at `path`, and `Some(None)` if it cannot be read from here.
fn content(template: &Template, path: &str) -> Option<Option<String>> {
    let text = |file: &mesh_core::model::File| {
        file.stored.is_none().then(|| String::from_utf8_lossy(&file.content).into_owned())
    };
    let within = |target: &str| {
        Path::new("/").join(path).strip_prefix(Path::new("/").join(target)).ok().map(Path::to_owned)
    };
    let is_at = |target: &str| within(target).is_some_and(|rest| rest.as_os_str().is_empty());
    if let Some(file) = template.files.iter().find(|it| is_at(&it.target)) {
        return Some(text(file));
    }
    template.mounts.iter().find_map(|mount| {
        let rest = within(&mount.target)?;
        match &mount.source {
            MountSource::Copy(files) => {
                files.iter().find(|it| rest == Path::new(&it.target)).map(text)
            }
            MountSource::Bind { path: source, .. } => {
                let file: std::path::PathBuf = Path::new(source).iter().chain(&rest).collect();
                // If the directory exists here without the file, assume the same of the nodes.
                (file.exists() || !Path::new(source).is_dir()).then(|| read_text(&file).ok())
            }
            _ => Some(None),
        }
    })
}

fn flatten(tree: &Value, key: &str, configuration: &mut Configuration) {
    match tree {
        Value::Null => {}
        Value::Object(entries) => entries.iter().for_each(|(name, it)| {
            flatten(it, format!("{key}.{name}").trim_start_matches('.'), configuration)
        }),
        Value::Array(items) => items.iter().for_each(|it| flatten(it, key, configuration)),
        Value::String(text) => add(configuration, key, text),
        other => add(configuration, key, &other.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_entry_points_middlewares_are_found_wherever_traefik_takes_them_from() {
        let directory = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| std::fs::write(directory.path().join(name), text);
        std::fs::create_dir(directory.path().join("etc")).unwrap();
        write("etc/traefik.yml", "entryPoints: {web: {http: {middlewares: [a, b]}}}").unwrap();
        write("own.toml", "[entryPoints.web.http]\nmiddlewares = ['a', 'b']").unwrap();
        let flag = "--entryPoints.web.http.middlewares";
        for (mut service, expected) in [
            (json!({"command": [format!("{flag}=a,b")]}), Some("a,b")),
            (json!({"command": [flag, "a", flag, "b"]}), Some("a,b")),
            (json!({"command": ["sh", "-c", format!("exec traefik {flag}=a")]}), Some("a")),
            (json!({"environment": {"TRAEFIK_ENTRYPOINTS_WEB_HTTP_MIDDLEWARES": "a"}}), Some("a")),
            (json!({"volumes": ["./etc:/etc/traefik:ro"]}), Some("a,b")),
            (
                json!({"volumes": ["./own.toml:/x.toml:ro"], "command": "--configFile=/x.toml"}),
                Some("a,b"),
            ),
            (json!({"command": "--configFile=/baked-in.yml"}), Some(UNKNOWN)),
            (json!({"command": "--entrypoints.web.http.redirections.entrypoint.to=x"}), None),
        ] {
            service["image"] = "traefik:3".into();
            write(
                "compose.yaml",
                &json!({"name": "app", "services": {"proxy": service}}).to_string(),
            )
            .unwrap();
            let project =
                crate::load(&[directory.path().join("compose.yaml")], &Default::default());
            let labels = &project.unwrap().services[0].settings.labels;
            let found = labels.get("traefik.entrypoints.web.http.middlewares");
            assert_eq!(
                (found.map(String::as_str), labels.is_empty()),
                (expected, expected.is_none()),
                "{service}"
            );
        }
    }
}
