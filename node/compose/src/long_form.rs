//! Expands Compose's short syntax to the long one, so that merging and reading see only one form.

use std::ops::RangeInclusive;

use crate::{
    Position,
    error::Result,
    merge::keep_last,
    yaml::{Map, Node, Value},
};

/// Per service. Each port is a socket on every node.
const MAX_PORTS: usize = 1024;
pub const DEPENDENCY_DEFAULTS: [(&str, &str); 2] =
    [("condition", "service_started"), ("required", "true")];

pub fn to_long_form(root: &mut Node) -> Result<()> {
    for (section, entries) in root.entries_mut() {
        for (_, entry) in entries.entries_mut() {
            match section.as_str() {
                "services" => service(entry)?,
                "networks" | "volumes" | "configs" | "secrets" => resource(entry)?,
                _ => {}
            }
        }
    }
    Ok(())
}

fn resource(entry: &mut Node) -> Result<()> {
    if let Some(name) = entry.get("external").and_then(|it| it.get("name")).cloned() {
        entry.insert("external", Node::string("true", &name.at));
        entry.insert("name", name);
    }
    entry.get_mut("labels").map_or(Ok(()), pairs)
}

fn service(service: &mut Node) -> Result<()> {
    for (key, node) in service.entries_mut().filter(|(_, node)| !node.is_null()) {
        match key.as_str() {
            "environment" | "labels" | "sysctls" | "annotations" => pairs(node)?,
            "deploy" => node.get_mut("labels").map_or(Ok(()), pairs)?,
            "dns" | "dns_search" | "tmpfs" | "label_file" => listed(node),
            "extra_hosts" => hosts(node)?,
            "extends" => short(node, |text| Ok(vec![("service", text.into())]))?,
            "build" => build(node)?,
            "networks" => list_to_map(node, |it| Ok((it.owned()?, Node::null(&it.at))))?,
            "depends_on" => list_to_map(node, |it| {
                let defaults = DEPENDENCY_DEFAULTS.map(|(key, text)| (key, text.into()));
                Ok((it.owned()?, record(&it.at, defaults.into())))
            })?,
            "env_file" => {
                listed(node);
                each_short(node, |text| Ok(vec![("path", text.into())]))?;
            }
            "configs" | "secrets" => each_short(node, |text| Ok(vec![("source", text.into())]))?,
            "volumes" => each_short(node, volume)?,
            "devices" => each_short(node, device)?,
            "ports" => ports(node)?,
            "post_start" | "pre_stop" => hooks(node)?,
            _ => {}
        }
        if let (
            Value::List(items),
            "volumes" | "ports" | "env_file" | "tmpfs" | "devices" | "secrets",
        ) = (&mut node.value, key.as_str())
        {
            keep_last(items, key);
        }
    }
    Ok(())
}

fn build(node: &mut Node) -> Result<()> {
    short(node, |text| Ok(vec![("context", text.into())]))?;
    for (key, node) in node.entries_mut() {
        match key.as_str() {
            "args" | "labels" => pairs(node)?,
            "extra_hosts" => hosts(node)?,
            "secrets" => each_short(node, |text| Ok(vec![("source", text.into())]))?,
            _ => {}
        }
    }
    Ok(())
}

fn hooks(list: &mut Node) -> Result<()> {
    let Value::List(items) = &mut list.value else { return Ok(()) };
    items.iter_mut().filter_map(|hook| hook.get_mut("environment")).try_for_each(pairs)
}

pub fn listed(node: &mut Node) {
    if matches!(node.value, Value::Scalar { .. }) {
        node.value = Value::List(vec![Node::new(node.value.clone(), &node.at)]);
    }
}

fn list_to_map(node: &mut Node, entry: impl Fn(&Node) -> Result<(String, Node)>) -> Result<()> {
    if let Value::List(items) = &node.value {
        let entries = items
            .iter()
            .map(|item| entry(item).map(|(key, value)| (key, (item.at.clone(), value))));
        node.value = Value::Map(entries.collect::<Result<Map, _>>()?);
    }
    Ok(())
}

pub fn pairs(node: &mut Node) -> Result<()> {
    list_to_map(node, |item| {
        let text = item.text()?;
        Ok(match text.split_once('=') {
            Some((key, value)) => (key.into(), Node::string(value, &item.at)),
            None => (text.into(), Node::null(&item.at)),
        })
    })
}

/// A list of `HOST=ADDRESS`.
fn hosts(node: &mut Node) -> Result<()> {
    let entry = |host: &str, address: &str, at: &Position| {
        Node::string(format!("{host}={}", address.trim_matches(['[', ']'])), at)
    };
    let mut entries = Vec::new();
    for (host, addresses) in node.entries_mut() {
        listed(addresses);
        entries.extend(addresses.each(|address| Ok(entry(host, address.text()?, &address.at)))?);
    }
    for item in if node.map().is_ok() { &[] } else { node.list()? } {
        let text = item.text()?;
        let (host, address) = text
            .split_once('=')
            .or(text.split_once(':'))
            .ok_or_else(|| item.expected("HOST:ADDRESS"))?;
        entries.push(entry(host, address, &item.at));
    }
    node.value = Value::List(entries);
    Ok(())
}

/// Each key with its value. `bind.selinux` is a key within `bind`, and `bind.` only makes `bind`.
pub type Record = Vec<(&'static str, String)>;

pub fn record(at: &Position, fields: Record) -> Node {
    let mut record = Node::new(Value::Map(Map::new()), at);
    for (key, text) in fields {
        let (parent, key) = match key.split_once('.') {
            Some((section, key)) => (record.section(section), key),
            None => (Some(&mut record), key),
        };
        if let Some(parent) = parent.filter(|_| !key.is_empty()) {
            parent.insert(key, Node::string(text, at));
        }
    }
    record
}

fn short(node: &mut Node, long: fn(&str) -> Result<Record, String>) -> Result<()> {
    if let Value::Scalar { text, .. } = &node.value {
        node.value = record(&node.at, long(text).map_err(|why| node.error(why))?).value;
    }
    Ok(())
}

fn each_short(list: &mut Node, long: fn(&str) -> Result<Record, String>) -> Result<()> {
    let Value::List(items) = &mut list.value else { return Ok(()) };
    items.iter_mut().try_for_each(|item| short(item, long))
}

fn volume(text: &str) -> Result<Record, String> {
    let parts: Vec<_> = text.split(':').collect();
    let (source, target, options) = match parts[..] {
        [target] => ("", target, ""),
        [source, target] if !source.is_empty() => (source, target, ""),
        [source, target, options] if !source.is_empty() => (source, target, options),
        _ => return Err(format!("`{text}` is not `SOURCE:TARGET[:OPTIONS]`")),
    };
    let (kind, section) =
        if source.starts_with(['/', '.', '~']) { ("bind", "bind.") } else { ("volume", "volume.") };
    let target = if target.len() > 1 { target.trim_end_matches('/') } else { target };
    let mut fields = vec![("type", kind), ("source", source), ("target", target), (section, "")];
    fields.retain(|(key, text)| *key != "source" || !text.is_empty());
    for option in options.split(',') {
        fields.extend(match option {
            // The last three only ever meant anything on macOS.
            "" | "rw" | "cached" | "delegated" | "consistent" => None,
            "ro" => Some(("read_only", "true")),
            "nocopy" => Some(("volume.nocopy", "true")),
            "z" | "Z" => Some(("bind.selinux", option)),
            "shared" | "slave" | "private" | "rshared" | "rslave" | "rprivate" => {
                Some(("bind.propagation", option))
            }
            _ => return Err(format!("unknown mount option `{option}` in `{text}`")),
        });
    }
    Ok(fields.into_iter().map(|(key, text)| (key, text.into())).collect())
}

fn device(text: &str) -> Result<Record, String> {
    let mut parts = text.splitn(3, ':');
    let source = parts.next().unwrap_or_default();
    let (target, permissions) =
        (parts.next().filter(|it| !it.is_empty()).unwrap_or(source), parts.next().unwrap_or("rwm"));
    Ok(vec![
        ("source", source.into()),
        ("target", target.into()),
        ("permissions", permissions.into()),
    ])
}

fn ports(list: &mut Node) -> Result<()> {
    let mut long = Vec::new();
    for item in list.list()? {
        match &item.value {
            Value::Scalar { text, .. } => {
                let ports = short_ports(text).ok_or_else(|| {
                    item.expected("[[ADDRESS:]PUBLISHED:]TARGET[/udp], with ranges of equal length")
                })?;
                long.extend(ports.take(MAX_PORTS + 1).map(|port| record(&item.at, port)));
            }
            _ => long.push(item.clone()),
        }
        if long.len() > MAX_PORTS {
            let why =
                format!("the limit is {MAX_PORTS} ports per service; use `network_mode: host`");
            return Err(item.error(why));
        }
    }
    for port in &mut long {
        for (key, default) in [("mode", "ingress"), ("protocol", "tcp")] {
            if port.get(key).is_none() {
                port.insert(key, Node::string(default, &port.at));
            }
        }
    }
    list.value = Value::List(long);
    Ok(())
}

fn short_ports(text: &str) -> Option<impl Iterator<Item = Record>> {
    let (text, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
    let mut parts = text.rsplitn(3, ':');
    let targets = port_range(parts.next()?)?;
    let (published, address) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    let choices = if published.is_empty() { None } else { Some(port_range(published)?) };
    // One target with a range takes any port of it.
    let paired = choices.filter(|_| targets.len() > 1);
    if paired.as_ref().is_some_and(|it| it.len() != targets.len()) {
        return None;
    }
    Some(targets.enumerate().map(move |(position, target)| {
        let own = paired.clone().and_then(|mut it| it.nth(position));
        let mut port = vec![
            ("host_ip", address.trim_matches(['[', ']']).into()),
            ("target", target.to_string()),
            ("published", own.map_or(published.into(), |port| port.to_string())),
            ("protocol", protocol.to_lowercase()),
        ];
        port.retain(|(_, text)| !text.is_empty());
        port
    }))
}

/// `80` or `8000-8010`.
pub fn port_range(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some(first.trim().parse().ok()?..=last.trim().parse().ok()?).filter(|it| !it.is_empty())
}
