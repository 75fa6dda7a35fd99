//! Fills in what Compose leaves implicit.

use crate::{
    Error, Variables, env_file,
    error::Result,
    interpolate::Lookup,
    long_form::{DEPENDENCY_DEFAULTS, record},
    yaml::{Node, Value},
};

fn services(root: &mut Node) -> impl Iterator<Item = (&String, &mut Node)> {
    root.get_mut("services").into_iter().flat_map(Node::entries_mut)
}

fn is_enabled(service: &Node, variables: &Variables) -> bool {
    let profiles = service.items("profiles");
    let has_profile =
        |name: &str| profiles.iter().any(|it| it.text().is_ok_and(|it| it == name.trim()));
    let mut active = variables.get("COMPOSE_PROFILES").into_iter().flat_map(|it| it.split(','));
    profiles.is_empty() || active.any(|name| name == "*" || has_profile(name))
}

/// Looks up the names in `environment` that have no value. This runs once per included project,
/// because each has its own variables.
pub fn bare_variables(root: &mut Node, variables: &Variables) {
    let environments = services(root).filter_map(|(_, service)| service.get_mut("environment"));
    for (name, value) in environments.flat_map(Node::entries_mut) {
        if let Some(text) = variables.get(name).filter(|_| value.is_null()) {
            *value = Node::string(text, &value.at);
        }
    }
}

/// Keys whose empty value, as from `${UNSET:-}`, counts as absent. `*` matches every entry.
const EMPTY_IS_ABSENT: &[&str] = &[
    "services.*.{restart network_mode ipc pid uts userns_mode stop_signal image}",
    "services.*.dns.{*}",
    "services.*.deploy.{mode endpoint_mode}",
    "services.*.deploy.update_config.{failure_action}",
    "services.*.deploy.rollback_config.{failure_action}",
    "services.*.deploy.restart_policy.{condition}",
    "services.*.ports.*.{protocol mode}",
    "services.*.volumes.*.{source}",
    "services.*.secrets.*.{uid gid target}",
    "services.*.configs.*.{uid gid target}",
    "services.*.env_file.*.{format}",
    "networks.*.{driver name}",
    "volumes.*.{driver name}",
    "secrets.*.{driver template_driver name}",
    "configs.*.{template_driver name}",
];

/// After merging, since an empty value does override an earlier one.
pub fn drop_empty_values(root: &mut Node) {
    for pattern in EMPTY_IS_ABSENT {
        drop_empty(root, &pattern.split('.').collect::<Vec<_>>());
    }
}

fn drop_empty(node: &mut Node, path: &[&str]) {
    let Some((step, rest)) = path.split_first() else { return };
    let matches =
        |key: &str| step.trim_matches(['{', '}']).split(' ').any(|it| it == "*" || it == key);
    let stays = |key: &str, child: &mut Node| {
        if matches(key) {
            drop_empty(child, rest);
        }
        !(rest.is_empty() && matches(key) && child.text().is_ok_and(str::is_empty))
    };
    match &mut node.value {
        Value::Map(map) => map.retain(|key, (_, child)| stays(key, child)),
        Value::List(items) => items.retain_mut(|item| stays("", item)),
        _ => {}
    }
}

/// Reads `env_file` and `label_file`. The service's own `environment` and `labels` override them.
pub fn read_files(root: &mut Node, variables: &Variables) -> Result<()> {
    for (name, service) in services(root) {
        let within = |error: Error, key| error.within(key).within(name).within("services");
        let (mut environment, mut labels) = (Variables::new(), Variables::new());
        let env_files = service.remove("env_file");
        let own = |name: &str| service.get("environment")?.text_at(name).map(String::from);
        let given = |name: &str| variables.get(name).cloned().or_else(|| own(name));
        if let Some(list) = &env_files {
            let result = list.each(|file| read_env_file(file, variables, &given, &mut environment));
            result.map_err(|error| within(error, "env_file"))?;
        }
        // A label file can refer only to the labels of the files before it.
        for file in service.items("label_file") {
            let mut found = Variables::new();
            let result = file.path(variables).and_then(|path| {
                env_file::read(&path, &|name| labels.get(name).cloned(), &mut found)
            });
            result.map_err(|error| within(error.or_at(&file.at), "label_file"))?;
            labels.extend(found);
        }
        for (key, read) in [("environment", environment), ("labels", labels)] {
            let Some(section) = (!read.is_empty()).then(|| service.section(key)).flatten() else {
                continue;
            };
            for (name, text) in read {
                if section.get_mut(&name).is_none() {
                    section.insert(&name, Node::string(text, &section.at));
                }
            }
        }
    }
    Ok(())
}

fn read_env_file(
    entry: &Node,
    variables: &Variables,
    given: Lookup,
    read: &mut Variables,
) -> Result<()> {
    let (path, required, is_raw) = entry.fields(|fields| {
        let is_raw = fields.get("format", |it| it.one_of(&[("raw", ())]))?;
        let path = fields.get("path", |it| it.path(variables))?;
        Ok((path, fields.get("required", Node::boolean)?, is_raw))
    })?;
    let path = path.ok_or_else(|| entry.missing("path"))?;
    if required == Some(false) && (!path.exists() || path.is_dir()) {
        return Ok(());
    }
    let reader = if is_raw.is_some() { env_file::read_raw } else { env_file::read };
    reader(&path, given, read).map_err(|error| error.or_at(&entry.at))
}

/// Drops the services that no profile enables, and gives the rest their networks and dependencies.
pub fn project(root: &mut Node, variables: &Variables) {
    if let Some(Value::Map(services)) = root.get_mut("services").map(|node| &mut node.value) {
        services.retain(|_, (_, service)| is_enabled(service, variables));
    }
    let mut uses_default = false;
    for (_, service) in services(root) {
        let has_none =
            service.get("networks").is_none_or(|it| it.map().is_ok_and(|it| it.is_empty()));
        if has_none && service.get("network_mode").is_none() {
            add_default_network(service);
        }
        uses_default |= service
            .get("networks")
            .is_some_and(|it| it.entries().any(|(name, _)| name == "default"));
        dependencies(service);
    }
    if uses_default {
        add_default_network(root);
    }
}

fn add_default_network(parent: &mut Node) {
    let nothing = Node::null(&parent.at);
    if let Some(networks) = parent.section("networks").filter(|it| it.get("default").is_none()) {
        networks.insert("default", nothing);
    }
}

fn dependencies(service: &mut Node) {
    let first_part = |node: &Node| Some(node.text().ok()?.split(':').next()?.to_owned());
    let shared = ["network_mode", "ipc", "pid"].into_iter();
    let shared =
        shared.filter_map(|key| Some(service.text_at(key)?.strip_prefix("service:")?.to_owned()));
    let linked = service.items("links").iter().filter_map(first_part).chain(shared);
    let volume_sources =
        service.items("volumes_from").iter().filter_map(first_part).filter(|it| it != "container");
    let implied: Vec<_> = linked
        .map(|name| (name, vec![("restart", "true".into())]))
        .chain(volume_sources.map(|name| (name, Vec::new())))
        .collect();
    let at = service.at.clone();
    for (name, fields) in implied {
        if let Some(known) = service.section("depends_on").filter(|it| it.get(&name).is_none()) {
            known.insert(&name, record(&at, fields));
        }
    }
    for (_, options) in service.get_mut("depends_on").into_iter().flat_map(Node::entries_mut) {
        for (key, default) in DEPENDENCY_DEFAULTS {
            if options.get(key).is_none() {
                options.insert(key, Node::string(default, &at));
            }
        }
    }
}

/// The name that a top-level network, volume, config or secret has outside its file.
pub fn resource_name(project: &str, key: &str, declaration: &Node) -> String {
    let is_external = declaration.get("external").is_some_and(|it| it.boolean().unwrap_or(false));
    let by_default = || if is_external { key.into() } else { format!("{project}_{key}") };
    declaration.text_at("name").map_or_else(by_default, String::from)
}
