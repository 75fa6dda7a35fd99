//! The keys that meshnode passes straight to the container engine.

use std::collections::BTreeMap;

use serde_json::{Value as Json, json};

use crate::{error::Result, fields::Fields, source, yaml::Node};

type Read = fn(&Node) -> Result<Json>;

/// Each key, its place in the engine's request to create a container, and how to read it.
pub(super) const ENGINE_KEYS: &[(&str, &str, Read)] = &[
    ("annotations", "HostConfig.Annotations", mapping),
    ("cap_add", "HostConfig.CapAdd", list),
    ("cap_drop", "HostConfig.CapDrop", list),
    ("cgroup", "HostConfig.CgroupnsMode", |it| word(it, &["host", "private"])),
    ("cgroup_parent", "HostConfig.CgroupParent", text),
    ("cpu_period", "HostConfig.CpuPeriod", microseconds),
    ("cpu_quota", "HostConfig.CpuQuota", microseconds),
    ("cpu_rt_period", "HostConfig.CpuRealtimePeriod", microseconds),
    ("cpu_rt_runtime", "HostConfig.CpuRealtimeRuntime", microseconds),
    ("cpu_shares", "HostConfig.CpuShares", integer),
    ("cpuset", "HostConfig.CpusetCpus", text),
    ("device_cgroup_rules", "HostConfig.DeviceCgroupRules", list),
    ("devices", "HostConfig.Devices", |it| Ok(it.each(device)?.into())),
    ("dns_opt", "HostConfig.DnsOptions", list),
    ("dns_search", "HostConfig.DnsSearch", list),
    ("domainname", "Domainname", text),
    ("extra_hosts", "HostConfig.ExtraHosts", hosts),
    ("gpus", "HostConfig.DeviceRequests", gpus),
    ("group_add", "HostConfig.GroupAdd", list),
    ("init", "HostConfig.Init", boolean),
    ("ipc", "HostConfig.IpcMode", |it| word(it, &["host", "private", "shareable", "none"])),
    ("logging", "HostConfig.LogConfig", logging),
    ("mem_swappiness", "HostConfig.MemorySwappiness", integer),
    ("memswap_limit", "HostConfig.MemorySwap", |it| integer(it).or_else(|_| bytes(it))),
    ("oom_kill_disable", "HostConfig.OomKillDisable", boolean),
    ("oom_score_adj", "HostConfig.OomScoreAdj", integer),
    ("pid", "HostConfig.PidMode", |it| word(it, &["host"])),
    ("privileged", "HostConfig.Privileged", boolean),
    ("read_only", "HostConfig.ReadonlyRootfs", boolean),
    ("runtime", "HostConfig.Runtime", text),
    ("security_opt", "HostConfig.SecurityOpt", |it| Ok(it.each(security_option)?.into())),
    ("shm_size", "HostConfig.ShmSize", bytes),
    ("stdin_open", "OpenStdin", boolean),
    ("storage_opt", "HostConfig.StorageOpt", mapping),
    ("sysctls", "HostConfig.Sysctls", mapping),
    ("tmpfs", "HostConfig.Tmpfs", tmpfs),
    ("tty", "Tty", boolean),
    ("ulimits", "HostConfig.Ulimits", ulimits),
    ("userns_mode", "HostConfig.UsernsMode", |it| word(it, &["host"])),
    ("uts", "HostConfig.UTSMode", |it| word(it, &["host"])),
];

pub(super) fn read(fields: &mut Fields) -> Result<BTreeMap<String, String>> {
    let mut options = BTreeMap::new();
    for (key, place, read) in ENGINE_KEYS {
        options.extend(fields.get(key, read)?.map(|value| ((*key).into(), at(place, value))));
    }
    Ok(options)
}

/// The JSON text that has `value` at `place`, and nothing else.
pub(super) fn at(place: &str, value: Json) -> String {
    place.rsplit('.').fold(value, |value, key| json!({key: value})).to_string()
}

fn text(node: &Node) -> Result<Json> {
    node.text().map(Json::from)
}

fn word(node: &Node, words: &[&str]) -> Result<Json> {
    node.one_of(&words.iter().map(|word| (*word, *word)).collect::<Vec<_>>()).map(Json::from)
}

fn list(node: &Node) -> Result<Json> {
    node.each(text).map(Json::from)
}

fn mapping(node: &Node) -> Result<Json> {
    Ok(json!(node.texts()?))
}

fn boolean(node: &Node) -> Result<Json> {
    node.boolean().map(Json::from)
}

fn integer(node: &Node) -> Result<Json> {
    node.integer().map(Json::from)
}

fn bytes(node: &Node) -> Result<Json> {
    node.bytes().map(|bytes| bytes.min(i64::MAX as u64).into())
}

fn microseconds(node: &Node) -> Result<Json> {
    integer(node).or_else(|_| Ok(json!(node.duration()?.as_micros() as u64)))
}

fn hosts(node: &Node) -> Result<Json> {
    Ok(node.each(|entry| Ok(entry.text()?.replacen('=', ":", 1)))?.into())
}

fn device(node: &Node) -> Result<Json> {
    node.fields(|fields| {
        let source = fields.get("source", Node::text)?;
        Ok(json!({
            "PathOnHost": source,
            "PathInContainer": fields.get("target", Node::text)?.or(source),
            "CgroupPermissions": fields.get("permissions", Node::text)?.unwrap_or("rwm"),
        }))
    })
}

fn gpus(node: &Node) -> Result<Json> {
    match node.list() {
        Ok(_) => device_requests(node),
        Err(_) => word(node, &["all"]).map(|_| json!([{"Count": -1, "Capabilities": [["gpu"]]}])),
    }
}

pub(super) fn device_requests(node: &Node) -> Result<Json> {
    let request = |fields: &mut Fields| {
        let ids = fields.get("device_ids", list)?;
        let count = fields
            .get("count", |it| word(it, &["all"]).map_or_else(|_| it.integer(), |_| Ok(-1)))?;
        Ok(json!({
            "Count": count.unwrap_or(if ids.is_some() { 0 } else { -1 }),
            "DeviceIDs": ids,
            "Driver": fields.get("driver", text)?,
            "Capabilities": [fields.get("capabilities", list)?.unwrap_or(json!(["gpu"]))],
            "Options": fields.get("options", mapping)?,
        }))
    };
    Ok(node.each(|item| item.fields(request))?.into())
}

fn logging(node: &Node) -> Result<Json> {
    node.fields(|fields| {
        Ok(json!({"Type": fields.get("driver", text)?, "Config": fields.get("options", mapping)?}))
    })
}

/// The Docker engine needs a seccomp profile's contents, not its path.
fn security_option(node: &Node) -> Result<String> {
    let option = node.text()?;
    match option.split_once(['=', ':']) {
        Some(("seccomp", path)) if !["unconfined", "builtin"].contains(&path) => {
            let profile = source::read_text(&node.at.base.join(path));
            Ok(format!("seccomp={}", profile.map_err(|error| error.or_at(&node.at))?))
        }
        _ => Ok(option.into()),
    }
}

fn tmpfs(node: &Node) -> Result<Json> {
    let mounts = node.list()?.iter().map(|item| {
        let text = item.text()?;
        Ok(text.split_once(':').unwrap_or((text, "")))
    });
    mounts.collect()
}

fn ulimits(node: &Node) -> Result<Json> {
    let limit = |(name, (soft, hard))| json!({"Name": name, "Soft": soft, "Hard": hard});
    Ok(node.each_value::<_, Vec<_>>(soft_and_hard)?.into_iter().map(limit).collect())
}

pub(super) fn soft_and_hard(node: &Node) -> Result<(i64, i64)> {
    let limits = match node.integer() {
        Ok(both) => Some((both, both)),
        Err(_) => node
            .fields(|it| Ok(it.get("soft", Node::integer)?.zip(it.get("hard", Node::integer)?)))?,
    };
    limits.ok_or_else(|| node.error("a ulimit needs both `soft` and `hard`"))
}
