//! The tree as JSON.

use std::{collections::BTreeSet, time::Duration};

use serde_json::{Map, Value as Json, json};

use crate::{
    Build, Variables,
    complete::resource_name,
    yaml::{Node, Value},
};

/// With each unquoted scalar as the type that it looks like.
pub fn plain(node: &Node) -> Json {
    match &node.value {
        Value::Null => Json::Null,
        Value::Scalar { text, plain } => match serde_json::from_str(text) {
            Ok(value @ (Json::Number(_) | Json::Bool(_))) if *plain => value,
            _ => json!(text),
        },
        Value::List(items) => items.iter().map(plain).collect(),
        Value::Map(_) => node.entries().map(|(key, node)| (key.clone(), plain(node))).collect(),
    }
}

/// The project as `docker compose config --format json` prints it. A value that does not fit its
/// key stays text; reading the project is what reports it.
pub fn resolved(root: &Node, project: &str, variables: &Variables) -> Json {
    let printer = Printer { variables };
    let services: Vec<_> = root.get("services").into_iter().flat_map(Node::entries).collect();
    let printed = services.iter().map(|(name, node)| ((*name).clone(), printer.service(node)));
    let mut json = json!({"name": project, "services": printed.collect::<Map<_, _>>()});
    for section in ["networks", "volumes", "configs", "secrets"] {
        let used: BTreeSet<_> =
            services.iter().flat_map(|(_, it)| references(it, section)).collect();
        let declared = root.get(section).into_iter().flat_map(Node::entries);
        for (key, node) in declared.filter(|(key, _)| used.contains(key.as_str())) {
            let mut entry = printer.record(node, section);
            entry.insert("name".into(), json!(resource_name(project, key, node)));
            if section == "networks" {
                entry.entry("ipam").or_insert(json!({}));
            }
            json[section][key] = entry.into();
        }
    }
    for (key, node) in root.entries().filter(|(key, _)| key.starts_with("x-")) {
        json[key] = plain(node);
    }
    escape_dollars(&mut json);
    json
}

/// The top-level entries of `section` that a service uses.
fn references<'a>(service: &'a Node, section: &str) -> impl Iterator<Item = &'a str> {
    let in_build = service.get("build").map_or(&[][..], |build| build.items(section));
    let listed =
        service.items(section).iter().chain(in_build).filter_map(|it| it.text_at("source"));
    let named = service.get(section).into_iter().flat_map(Node::entries);
    listed.chain(named.map(|(name, _)| name.as_str()))
}

/// So that the output can be read as a Compose file again.
fn escape_dollars(json: &mut Json) {
    match json {
        Json::String(text) => *text = text.replace('$', "$$"),
        Json::Array(items) => items.iter_mut().for_each(escape_dollars),
        Json::Object(map) => map.values_mut().for_each(escape_dollars),
        _ => {}
    }
}

struct Printer<'a> {
    variables: &'a Variables,
}

impl Printer<'_> {
    fn service(&self, node: &Node) -> Json {
        let mut service = self.record(node, "service");
        for key in ["command", "entrypoint"] {
            service.insert(key.into(), json!(node.get(key).and_then(|it| it.words().ok())));
        }
        // Compose drops every extension. Ours is what someone who runs `check` wants to see.
        service.extend(node.get("x-mesh").map(|it| ("x-mesh".into(), plain(it))));
        service.into()
    }

    /// A mapping with fixed keys, which is the value of `parent`.
    fn record(&self, node: &Node, parent: &str) -> Map<String, Json> {
        let entries =
            node.entries().filter(|(key, node)| !node.is_null() && !key.starts_with("x-"));
        let entries = entries.map(|(key, value)| (key.clone(), self.value(value, key, parent)));
        let mut record: Map<_, _> =
            entries.filter(|(key, value)| is_shown(key, parent, value)).collect();
        let mut by_default = |key: &str, value: Json| _ = record.entry(key).or_insert(value);
        match parent {
            "deploy" => {
                ["resources", "placement"].into_iter().for_each(|key| by_default(key, json!({})))
            }
            "build" if node.get("dockerfile_inline").is_none() => {
                by_default("context", json!(*node.at.base));
                by_default("dockerfile", json!("Dockerfile"));
            }
            "service secrets" => {
                let source = node.text_at("source").unwrap_or_default();
                by_default("target", json!(format!("/run/secrets/{source}")));
            }
            "service post_start" | "service pre_stop" => {
                record.insert(
                    "command".into(),
                    json!(node.get("command").and_then(|it| it.words().ok())),
                );
            }
            "reservations devices" if node.get("device_ids").is_none() => {
                by_default("count", json!(-1))
            }
            "service volumes" if node.text_at("type") == Some("bind") => {
                record.extend(node.get("source").map(|it| ("source".into(), self.path(it))));
            }
            _ => {}
        }
        record
    }

    fn path(&self, node: &Node) -> Json {
        let text = node.text().unwrap_or_default();
        let is_verbatim = text.starts_with('/') || Build::is_url(text);
        json!(node.path_text(self.variables).ok().filter(|_| !is_verbatim).unwrap_or(text.into()))
    }

    fn value(&self, node: &Node, key: &str, parent: &str) -> Json {
        let each = |print: &dyn Fn(&Node) -> Json| {
            node.entries().map(|(name, node)| (name.clone(), print(node))).collect()
        };
        let text_or_null = |node: &Node| json!(node.text().ok());
        match (&node.value, key) {
            (Value::Map(_), "environment") => each(&text_or_null),
            (Value::Map(_), "args") => {
                let value = |name: &String, node: &Node| {
                    node.owned().ok().or(self.variables.get(name).cloned())
                };
                node.entries()
                    .filter_map(|(name, node)| Some((name.clone(), value(name, node)?)))
                    .collect()
            }
            (
                Value::Map(_),
                "labels" | "annotations" | "sysctls" | "options" | "driver_opts" | "storage_opt",
            ) => each(&|node| json!(node.text().unwrap_or_default())),
            (Value::Map(_), "networks" | "depends_on" | "ulimits") => {
                each(&|node| match node.value {
                    Value::Map(_) => self.record(node, key).into(),
                    _ => json!(node.integer().ok()),
                })
            }
            (Value::Map(_), _) => self.record(node, key).into(),
            (Value::List(items), _) => {
                let item = |item: &Node| match item.value {
                    Value::Map(_) => self.record(item, &format!("{parent} {key}")).into(),
                    _ if key == "label_file" => self.path(item),
                    _ => text_or_null(item),
                };
                let mut items: Vec<_> = items.iter().map(item).collect();
                if ["cap_add", "cap_drop", "dns", "dns_opt", "dns_search", "expose"].contains(&key)
                {
                    let mut seen = BTreeSet::new();
                    items.retain(|item| seen.insert(item.to_string()));
                }
                if key == "extra_hosts" {
                    items.sort_by_key(Json::to_string);
                }
                items.into()
            }
            _ => self.scalar(node, key, parent).unwrap_or_else(|| text_or_null(node)),
        }
    }

    fn scalar(&self, node: &Node, key: &str, parent: &str) -> Option<Json> {
        Some(match (key, parent) {
            ("file" | "context", _) => self.path(node),
            ("test", _) => json!(["CMD-SHELL", node.text().ok()?]),
            ("gpus", _) => json!([{"count": -1}]),
            ("count", _) => json!(node.integer().unwrap_or(-1)),
            ("pull_policy", _) => json!(node.text().ok()?.replace("if_not_present", "missing")),
            ("mode", "tmpfs") => json!(node.mode().ok()?),
            ("mode", "service secrets" | "service configs") => {
                json!(format!("0{:o}", node.mode().ok()?))
            }
            ("cpus" | "max_failure_ratio", _) => {
                serde_json::from_str(&node.text().ok()?.parse::<f64>().ok()?.to_string()).ok()?
            }
            (
                "memory" | "mem_limit" | "mem_reservation" | "mem_swappiness" | "memswap_limit"
                | "shm_size" | "size",
                _,
            ) => {
                json!(node.bytes().ok()?.to_string())
            }
            (
                "interval" | "timeout" | "start_period" | "start_interval" | "stop_grace_period"
                | "delay" | "monitor" | "window",
                _,
            ) => json!(as_go_prints(node.duration().ok()?)),
            ("target", "service ports")
            | (
                "replicas"
                | "scale"
                | "parallelism"
                | "max_attempts"
                | "retries"
                | "pids"
                | "max_replicas_per_node"
                | "pids_limit"
                | "priority"
                | "gw_priority"
                | "soft"
                | "hard"
                | "cpu_shares"
                | "cpu_quota"
                | "cpu_period"
                | "oom_score_adj"
                | "value"
                | "weight",
                _,
            ) => json!(node.integer().ok()?),
            ("restart", "depends_on")
            | (
                "required" | "read_only" | "disable" | "external" | "internal" | "attachable"
                | "init" | "enable_ipv4" | "enable_ipv6" | "privileged" | "stdin_open" | "tty"
                | "nocopy" | "create_host_path" | "oom_kill_disable" | "attach" | "no_cache"
                | "pull",
                _,
            ) => json!(node.boolean().ok()?),
            _ => return None,
        })
    }
}

/// Compose omits values that are empty, zero or false, unless that differs from being absent.
fn is_shown(key: &str, parent: &str, value: &Json) -> bool {
    match value {
        Json::Bool(true) => key != "create_host_path",
        Json::Bool(false) => {
            ["required", "init", "attach", "create_host_path"].contains(&key)
                || key.starts_with("enable_")
        }
        Json::Number(number) if number.as_f64() == Some(0.0) => {
            ["replicas", "scale", "parallelism", "max_attempts", "retries"].contains(&key)
        }
        Json::String(text) if parent.ends_with("_config") => text != "0s",
        Json::String(text) => !text.is_empty() && (key, text.as_str()) != ("mem_swappiness", "0"),
        Json::Array(items) => !items.is_empty(),
        Json::Object(map) if map.is_empty() => {
            !["environment", "labels", "args", "depends_on", "sysctls", "options", "driver_opts"]
                .contains(&key)
        }
        _ => true,
    }
}

/// "1m30s", "1.5s", "100ms".
fn as_go_prints(duration: Duration) -> String {
    let (nanos, seconds) = (duration.as_nanos() as f64, duration.as_secs());
    let rest = (duration - Duration::from_secs(seconds / 60 * 60)).as_secs_f64();
    match duration.as_nanos() {
        1..1_000 => format!("{nanos}ns"),
        1_000..1_000_000 => format!("{}µs", nanos / 1e3),
        1_000_000..1_000_000_000 => format!("{}ms", nanos / 1e6),
        _ if seconds < 60 => format!("{rest}s"),
        _ if seconds < 3600 => format!("{}m{rest}s", seconds / 60),
        _ => format!("{}h{}m{rest}s", seconds / 3600, seconds / 60 % 60),
    }
}
