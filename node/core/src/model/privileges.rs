//! The access to its host that a task has beyond the default.

use super::{MountSource, NetworkMode, Sidecar, Template};

impl Template {
    /// The Compose keys that give the task privileges.
    pub fn privileges(&self) -> Vec<String> {
        let Some(container) = self.container() else { return Vec::new() };
        let options = container.options.iter().filter(|(_, json)| is_privilege(json));
        let others = [
            ("network_mode", container.network_mode == NetworkMode::Host),
            ("network_mode or volumes_from", self.sidecar().is_some_and(|it| it.reaches_host)),
            ("post_start", self.post_start.iter().any(|hook| hook.privileged)),
            ("pre_stop", self.pre_stop.iter().any(|hook| hook.privileged)),
        ];
        let others =
            others.into_iter().filter(|(_, is_given)| *is_given).map(|(key, _)| key.into());
        options.map(|(key, _)| key.clone()).chain(others).collect()
    }

    /// The settings that make the kernel kill or starve other tasks and host programs before this
    /// one.
    pub fn priorities(&self) -> Vec<&'static str> {
        let options = self.container().into_iter().flat_map(|it| it.options.values());
        let requests = options.filter_map(|it| serde_json::from_str::<serde_json::Value>(it).ok());
        let mut keys = Vec::new();
        for request in requests {
            let host = &request["HostConfig"];
            let has_limit = |name: &str| {
                let mut limits = host["Ulimits"].as_array().into_iter().flatten();
                limits.any(|it| it["Name"] == name && it["Hard"] != 0)
            };
            let is_spared = host["OomScoreAdj"].as_i64().is_some_and(i64::is_negative);
            let given = [
                ("`oom_kill_disable`", host["OomKillDisable"] == true),
                ("a negative `oom_score_adj`", is_spared),
                ("`ulimits.rtprio`", has_limit("rtprio")),
                ("`ulimits.nice`", has_limit("nice")),
            ];
            keys.extend(given.into_iter().filter(|(_, is_given)| *is_given).map(|(key, _)| key));
        }
        keys
    }

    pub fn host_mounts(&self) -> Vec<String> {
        let paths = self.mounts.iter().filter_map(|mount| match &mount.source {
            MountSource::Bind { path, .. } => Some(path),
            MountSource::Volume(volume) => {
                let is_elsewhere =
                    |kind: &String| ["tmpfs", "nfs", "nfs4", "cifs"].contains(&kind.as_str());
                let options = &volume.driver_options;
                let is_bound = options.get("o").is_some_and(|it| it.contains("bind"));
                let is_on_host = is_bound || !options.get("type").is_some_and(is_elsewhere);
                options.get("device").filter(|_| is_on_host)
            }
            MountSource::Copy(_) => None,
        });
        paths.cloned().collect()
    }

    /// Whether the container uses the host's network, directly or through its main service.
    pub fn is_on_host_network(&self) -> bool {
        self.container().is_some_and(|it| it.network_mode == NetworkMode::Host)
            || self.sidecar().is_some_and(|it| it.shares_network && it.reaches_host)
    }
}

impl MountSource {
    pub fn is_of_host(&self) -> bool {
        match self {
            Self::Bind { .. } => true,
            Self::Volume(volume) => volume.has_driver(),
            Self::Copy(_) => false,
        }
    }
}

impl Sidecar {
    /// A sidecar that shares nothing is only placed beside its main service, so that a third
    /// service can share with both.
    pub fn shares_anything(&self) -> bool {
        self.shares_network || !self.volumes_from.is_empty()
    }

    /// Whether sharing with the service `name`, which runs `other`, gives access to the host.
    pub fn reaches_host_through(&self, name: &str, other: &Template) -> bool {
        let network = self.shares_network && self.of == name;
        let volumes = self.volumes_from.iter().any(|(it, _)| it == name);
        network && other.is_on_host_network()
            || volumes && other.mounts.iter().any(|it| it.source.is_of_host())
            || (network || volumes) && other.sidecar().is_some_and(|it| it.reaches_host)
    }
}

/// Inspects the JSON sent to the engine, since an API client may put that under any key. A field
/// counts as a privilege unless it is known to be harmless.
fn is_privilege(json: &str) -> bool {
    use serde_json::Value;
    let is_harmless = |(field, value): (&String, &Value)| match (field.as_str(), value) {
        ("Privileged", Value::Bool(false)) => true,
        // Not every empty list is harmless: an empty `MaskedPaths` exposes the host's /proc.
        ("CapAdd" | "DeviceCgroupRules" | "DeviceRequests" | "Devices", Value::Array(items)) => {
            items.is_empty()
        }
        ("CgroupnsMode" | "IpcMode", mode) => {
            ["private", "shareable", "none"].iter().any(|it| mode == it)
        }
        // Any other driver makes the engine connect to an address from the host.
        ("LogConfig", Value::Object(config)) => config.iter().all(|(key, value)| {
            let is_local = ["json-file", "local", "journald", "none"].iter().any(|it| value == it);
            key == "Config" || key == "Type" && (value.is_null() || is_local)
        }),
        ("SecurityOpt", Value::Array(options)) => options
            .iter()
            .all(|it| it.as_str().is_some_and(|it| it.starts_with("no-new-privileges"))),
        (field, _) => HARMLESS.contains(&field),
    };
    let Ok(Value::Object(request)) = serde_json::from_str(json) else { return true };
    !request.iter().all(|(field, value)| match value {
        Value::Object(host) if field == "HostConfig" => host.iter().all(is_harmless),
        _ => is_harmless((field, value)),
    })
}

const HARMLESS: &[&str] = &[
    "CapDrop",
    "CpuPeriod",
    "CpuQuota",
    "CpuShares",
    "CpusetCpus",
    "DnsOptions",
    "DnsSearch",
    "Domainname",
    "ExtraHosts",
    "GroupAdd",
    "Init",
    "MemorySwap",
    "MemorySwappiness",
    "OomKillDisable",
    "OomScoreAdj",
    "OpenStdin",
    "ReadonlyRootfs",
    "ShmSize",
    "StorageOpt",
    "Sysctls",
    "Tmpfs",
    "Tty",
    "Ulimits",
];
