//! What the engine is asked to create for a task.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use bollard::models::ContainerCreateBody;
use mesh_core::{
    agent::Assignment,
    ids::{ServiceId, ServiceName, SlotNo},
    model::{Container, Mount, MountSource, NamedVolume, Node, Port},
};
use serde_json::{Value, json};

use super::{OWNER_LABEL, containers::TASK_LABEL};

pub struct Request<'a> {
    pub assignment: &'a Assignment,
    pub container: &'a Container,
    /// The whole command line, if a recipe runs the container's own.
    pub wrapped: Option<Vec<String>>,
    pub node: &'a Node,
    pub image_id: &'a str,
    pub hostname: Option<String>,
    pub environment: BTreeMap<String, String>,
    /// Where each of the template's files and copied directories is on this host, by target.
    pub written: BTreeMap<String, PathBuf>,
    /// The paths that the image declares as volumes.
    pub image_volumes: Vec<String>,
    /// The networking part of the request.
    pub networking: Value,
    /// Whether to limit the engine's own log, which by default grows without bound.
    pub caps_engine_log: bool,
    /// The engine uses SELinux, under which a container can read only what is labelled for it.
    pub relabels: bool,
    /// Set for a one-off task, whose caller attaches to it: whether the caller has a terminal.
    pub attached: Option<bool>,
}

impl Request<'_> {
    pub fn body(&self) -> Result<ContainerCreateBody> {
        let (template, container) = (&self.assignment.template, self.container);
        let environment = self.environment.iter().map(|(name, value)| format!("{name}={value}"));
        // A single empty string tells the engine to drop the image's entrypoint.
        let entrypoint = if template.entrypoint.is_empty() {
            &[String::new()][..]
        } else {
            &template.entrypoint
        };
        let mut body = json!({
            "Image": self.image_id,
            "Entrypoint": container.replaces_entrypoint.then_some(entrypoint),
            "Cmd": Some(&template.command).filter(|words| !words.is_empty()),
            "Env": environment.collect::<Vec<_>>(),
            "WorkingDir": template.working_dir,
            "User": template.user,
            "Hostname": self.hostname,
            "Labels": self.labels(),
            "StopSignal": template.stop.signal,
            "StopTimeout": template.stop.grace.as_secs_f64().ceil() as u64,
            // The agent does the health checks and the restarts.
            "Healthcheck": {"Test": ["NONE"]},
            "HostConfig": {
                "RestartPolicy": {"Name": "no"},
                "Memory": template.limits.memory,
                "NanoCpus": template.limits.millicpus.map(|it| it.saturating_mul(1_000_000)),
                "PidsLimit": template.limits.pids,
            },
        });
        if let Some(words) = &self.wrapped {
            (body["Entrypoint"], body["Cmd"]) = (json!(words), Value::Null);
        }
        if self.caps_engine_log && !container.options.contains_key("logging") {
            body["HostConfig"]["LogConfig"] =
                json!({"Config": {"max-size": "10m", "max-file": "2"}});
        }
        let files = template.files.iter().map(|file| self.written(&file.target, !file.writable));
        let parts = template.mounts.iter().map(|mount| self.mount(mount)).chain(files);
        for part in parts.chain([self.networking.clone()]) {
            merge(&mut body, part);
        }
        for (key, option) in &container.options {
            merge(
                &mut body,
                serde_json::from_str(option).with_context(|| format!("`{key}` is not JSON"))?,
            );
        }
        let given = body["HostConfig"].clone();
        let is_covered = |path: &str| {
            let tmpfs = given["Tmpfs"].as_object().into_iter().flat_map(|it| it.keys());
            let mut targets = template.mounts.iter().map(|it| &it.target).chain(tmpfs);
            targets.any(|target| Path::new(target) == Path::new(path))
        };
        if let Some(has_terminal) = self.attached {
            body["Tty"] = has_terminal.into();
            merge(&mut body, json!({"OpenStdin": true, "StdinOnce": true, "AttachStdin": true}));
        }
        // A one-off task gets anonymous volumes, which are removed with its container.
        for path in
            self.image_volumes.iter().filter(|path| !is_covered(path) && self.attached.is_none())
        {
            let Assignment { service, name, slot, .. } = self.assignment;
            merge(&mut body, self.mount(&image_volume(*service, name, *slot, path)));
        }
        request_cdi_devices(&mut body);
        serde_json::from_value(body).context("an option is not valid for the Docker API")
    }

    fn labels(&self) -> BTreeMap<String, String> {
        let Assignment { task, name, slot, revision, .. } = self.assignment;
        let own = [
            (OWNER_LABEL, self.node.id.to_string()),
            (TASK_LABEL, task.to_string()),
            ("meshnode.project", name.project.clone()),
            ("meshnode.service", name.name.clone()),
            ("meshnode.slot", slot.to_string()),
            ("meshnode.revision", revision.to_string()),
        ];
        let own = own.map(|(key, value)| (key.into(), value));
        self.container.labels.clone().into_iter().chain(own).collect()
    }

    fn written(&self, target: &str, read_only: bool) -> Value {
        let source = self.written.get(target).map_or(Path::new(""), PathBuf::as_path);
        own_file(source, target, read_only, self.relabels)
    }

    fn mount(&self, mount: &Mount) -> Value {
        let Mount { target, read_only, .. } = mount;
        match &mount.source {
            MountSource::Copy(_) => self.written(target, true),
            // Only the older form can relabel.
            MountSource::Bind { path, propagation, relabel: Some(relabel) } => {
                let options =
                    [Some(relabel.as_str()), propagation.as_deref(), read_only.then_some("ro")];
                let options: BTreeSet<_> = options.into_iter().flatten().collect();
                bound(format!("{path}:{target}:{}", Vec::from_iter(options).join(",")))
            }
            MountSource::Bind { path, propagation, relabel: None } => mounted(json!({
                "Type": "bind", "Source": path, "Target": target, "ReadOnly": read_only,
                "BindOptions": {"Propagation": propagation},
            })),
            MountSource::Volume(volume) => {
                let NamedVolume { driver, driver_options, no_copy, subpath, .. } = volume;
                let mut labels = volume.labels.clone();
                labels.insert(OWNER_LABEL.into(), self.node.id.to_string());
                let name = driver.as_deref().unwrap_or("local");
                let driver = (driver.is_some() || !driver_options.is_empty())
                    .then(|| json!({"Name": name, "Options": driver_options}));
                mounted(json!({
                    "Type": "volume", "Source": volume.name_at(self.assignment.slot, self.node),
                    "Target": target, "ReadOnly": read_only,
                    "VolumeOptions": {
                        "NoCopy": no_copy, "Subpath": subpath,
                        "Labels": labels, "DriverConfig": driver,
                    },
                }))
            }
        }
    }
}

/// Named for its slot, so that the next task there finds it, as after `docker compose up`.
pub fn image_volume(id: ServiceId, service: &ServiceName, slot: SlotNo, path: &str) -> Mount {
    let name = NamedVolume::of_image(id, service, path).name_in(slot);
    let source = MountSource::Volume(NamedVolume { name, ..NamedVolume::default() });
    Mount { source, target: path.into(), read_only: false, shared: false }
}

/// Mounts what meshnode has written for the task.
pub fn own_file(source: &Path, target: &str, read_only: bool, relabels: bool) -> Value {
    if relabels {
        let mode = if read_only { "ro" } else { "rw" };
        return bound(format!("{}:{target}:{mode},z", source.display()));
    }
    mounted(json!({"Type": "bind", "Source": source, "Target": target, "ReadOnly": read_only}))
}

/// A device named `VENDOR/CLASS=NAME` is not a path, and goes to the engine's CDI driver.
fn request_cdi_devices(body: &mut Value) {
    let Some(Value::Array(devices)) = body["HostConfig"].get_mut("Devices") else { return };
    let is_cdi = |device: &mut Value| {
        device["PathOnHost"].as_str().is_some_and(|it| !it.starts_with('/') && it.contains('='))
    };
    let names: Vec<_> =
        devices.extract_if(.., is_cdi).map(|mut it| it["PathOnHost"].take()).collect();
    if !names.is_empty() {
        merge(
            body,
            json!({"HostConfig": {"DeviceRequests": [{"Driver": "cdi", "DeviceIDs": names}]}}),
        );
    }
}

fn bound(bind: String) -> Value {
    json!({"HostConfig": {"Binds": [bind]}})
}

fn mounted(mount: Value) -> Value {
    json!({"HostConfig": {"Mounts": [mount]}})
}

/// Has the engine publish `port` on its host, as `number` or else as any free port.
pub fn binding(port: &Port, number: Option<u16>) -> Value {
    let inner = format!("{}/{}", port.target, port.protocol);
    let outer = json!({"HostIp": port.host_ip, "HostPort": number.map(|it| it.to_string())});
    json!({"ExposedPorts": {&inner: {}}, "HostConfig": {"PortBindings": {&inner: [outer]}}})
}

/// Objects merge, and lists append.
pub fn merge(base: &mut Value, part: Value) {
    match (base, part) {
        (Value::Object(base), Value::Object(part)) => {
            part.into_iter()
                .for_each(|(key, value)| merge(base.entry(key).or_insert(Value::Null), value));
        }
        (Value::Array(base), Value::Array(part)) => base.extend(part),
        (base, part) => *base = part,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cdi_device_becomes_a_request_and_a_path_stays_a_device() {
        let devices = json!([{"PathOnHost": "/dev/a=b"}, {"PathOnHost": "vendor.test/gpu=all"}]);
        let mut body = json!({"HostConfig": {"Devices": devices}});
        request_cdi_devices(&mut body);
        let requests = json!([{"Driver": "cdi", "DeviceIDs": ["vendor.test/gpu=all"]}]);
        assert_eq!(
            body["HostConfig"],
            json!({"Devices": [devices[0]], "DeviceRequests": requests})
        );
    }

    #[test]
    fn under_selinux_meshnodes_own_files_are_relabelled() {
        let mount = own_file("/data/1".as_ref(), "/run/secrets/key", true, true);
        assert_eq!(mount["HostConfig"]["Binds"], json!(["/data/1:/run/secrets/key:ro,z"]));
    }

    #[test]
    fn an_images_volume_keeps_the_name_that_version_0_1_gave_it() {
        let name =
            NamedVolume::of_image(ServiceId(1), &ServiceName::new("app", "db"), "/data").name_in(2);
        assert_eq!(name, "app_db_70abcf1cc50e_2");
    }
}
