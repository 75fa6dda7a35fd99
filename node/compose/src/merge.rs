//! Merges one file over another, or a service over the one that it extends.

use crate::yaml::{Merging, Node, Value};

/// Lists that a later file replaces. It appends to all others.
const REPLACED: &[&str] = &["command", "entrypoint", "test", "bind", "unbind", "settings"];
/// Lists in which a later entry replaces an earlier one with the same target.
const BY_TARGET: &[&str] = &["volumes", "configs", "secrets", "devices"];
/// Mappings whose keys are the user's own, and so may be anything, `test` included.
const NAMED: &[&str] = &["services", "depends_on", "networks", "volumes", "configs", "secrets"];
/// Mappings in which a null replaces an earlier value.
const NULLABLE_VALUES: &[&str] = &["environment", "labels", "args", "sysctls", "annotations"];

/// Merges `over`, the value of `key`, over `base`.
pub fn merge(base: &mut Node, over: Node, key: &str) {
    // One driver's options mean nothing to another.
    let drivers = base.text_at("driver").zip(over.text_at("driver"));
    let is_other_driver = key == "logging" && drivers.is_some_and(|(old, new)| old != new);
    if is_other_driver
        || over.merging != Merging::Merge
        || base.merging == Merging::Reset
        || REPLACED.contains(&key)
    {
        *base = over;
        return;
    }
    match (&mut base.value, over.value) {
        (Value::Map(_) | Value::List(_), Value::Null) => {}
        (Value::Map(base), Value::Map(over)) => {
            for (name, (at, node)) in over {
                let role = if NAMED.contains(&key) { "" } else { &name };
                let is_unset = node.is_null()
                    && node.merging == Merging::Merge
                    && !NULLABLE_VALUES.contains(&key)
                    && (role == "test" || !REPLACED.contains(&role));
                match base.get_mut(&name) {
                    Some((_, existing)) if is_unset && existing.merging != Merging::Reset => {}
                    Some((_, existing)) => merge(existing, node, role),
                    None => drop(base.insert(name, (at, node))),
                }
            }
        }
        (Value::List(base), Value::List(over)) => {
            base.extend(over);
            keep_last(base, key);
        }
        (_, value) => *base = Node { value, ..over },
    }
}

/// Merges each of `trees` over those before it.
pub fn all(trees: Vec<Node>) -> Option<Node> {
    let mut merged = trees.into_iter().reduce(|mut base, over| {
        merge(&mut base, over, "");
        base
    })?;
    settle_tags(&mut merged);
    Some(merged)
}

/// Drops the `!reset` values and clears all tags, so that they do not affect a later merge.
pub fn settle_tags(node: &mut Node) {
    node.merging = Merging::Merge;
    if let Value::Map(map) = &mut node.value {
        map.retain(|_, (_, child)| child.merging != Merging::Reset);
        map.values_mut().for_each(|(_, child)| settle_tags(child));
    }
}

/// Removes duplicates from the list at `key`. The last one is kept, at the position of the first.
pub fn keep_last(items: &mut Vec<Node>, key: &str) {
    let identity = |item: &Node| match key {
        "ports" => ["host_ip", "published", "target", "protocol"]
            .map(|field| item.text_at(field).filter(|it| *it != "0.0.0.0").unwrap_or_default())
            .join(" ")
            .into(),
        "ingress" => item.text_at("host").map(|host| {
            host.to_lowercase() + item.text_at("path").unwrap_or_default().trim_end_matches('/')
        }),
        "env_file" | "label_file" => {
            let path = item.text_at("path").or(item.text().ok());
            path.map(|path| item.at.base.join(path).display().to_string())
        }
        "tmpfs" => item.text().ok().and_then(|it| it.split(':').next()).map(String::from),
        "secrets" | "configs" if item.get("target").is_none() => {
            let directory = if key == "secrets" { "/run/secrets" } else { "" };
            item.text_at("source").map(|source| format!("{directory}/{source}"))
        }
        _ if BY_TARGET.contains(&key) => {
            item.text_at("target").or(item.text_at("source")).map(String::from)
        }
        _ => item.owned().ok(),
    };
    let mut unique = indexmap::IndexMap::new();
    for (position, item) in items.drain(..).enumerate() {
        unique.insert(identity(&item).ok_or(position), item);
    }
    items.extend(unique.into_values());
}
