//! What a task is made from. Any change here is a new revision.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Container, ContentKind, File, ImageVolumes, Mount, MountSource, NamedVolume, NetworkMode,
    Networking, Placement, Port, PortMode, Recipe, Resources, SecretSource, Sidecar,
};
use crate::{
    codec::{self, Since},
    ids::ServiceName,
    words::words,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Template {
    pub runtime: Runtime,
    pub entrypoint: Vec<String>,
    pub command: Vec<String>,
    pub environment: BTreeMap<String, String>,
    /// If absent, the image's, or a process's own directory.
    pub working_dir: Option<String>,
    /// `USER[:GROUP]`, by name or number.
    pub user: Option<String>,
    pub stop: Stop,
    pub healthcheck: Option<Healthcheck>,
    pub restart: Restart,
    pub files: Vec<File>,
    pub mounts: Vec<Mount>,
    pub networking: Networking,
    pub limits: Limits,
    pub reservations: Resources,
    pub placement: Placement,
    pub singleton: bool,
    /// Providers whose `bind` output joins the environment. The catalog fills this in.
    pub bound_to: BTreeSet<ServiceName>,
    #[serde(skip_serializing_if = "Since::is_left_out_of_json")]
    pub post_start: Since<2, Vec<LifecycleHook>>,
    #[serde(skip_serializing_if = "Since::is_left_out_of_json")]
    pub pre_stop: Since<2, Vec<LifecycleHook>>,
    /// For a process. A container's limit is in its engine options.
    #[serde(skip_serializing_if = "Since::is_left_out_of_json")]
    pub open_files: Since<2, Option<Ulimit>>,
    /// The volumes that the image declares. The catalog fills this in without creating a revision.
    #[serde(skip_serializing_if = "codec::is_json")]
    #[schemars(skip)]
    pub image_volumes: Since<3, ImageVolumes>,
    /// From `x-mesh.replication`.
    #[serde(skip_serializing_if = "Since::is_left_out_of_json")]
    pub recipe: Since<3, Option<Recipe>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Ulimit {
    pub soft: u64,
    pub hard: u64,
}

/// A command that runs beside a task, just after it starts or just before its stop signal. Unset
/// fields are inherited from the task.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct LifecycleHook {
    pub command: Vec<String>,
    pub user: Option<String>,
    pub privileged: bool,
    pub working_dir: Option<String>,
    pub environment: BTreeMap<String, String>,
}

impl LifecycleHook {
    pub fn check(&self, template: &Template) -> Result<(), String> {
        if self.command.is_empty() {
            return Err("a `post_start` or `pre_stop` hook needs a `command`".into());
        }
        if self.privileged && template.container().is_none() {
            return Err("`privileged` is for containers; give a process's hook `user: root`".into());
        }
        Ok(())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Runtime {
    #[default]
    Process,
    Container(Box<Container>),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub millicpus: Option<u64>,
    pub memory: Option<u64>,
    pub pids: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Stop {
    /// By name, as numbers differ between architectures. If absent, the image's, or `SIGTERM`.
    pub signal: Option<String>,
    pub grace: Duration,
}

impl Default for Stop {
    fn default() -> Self {
        Self { signal: None, grace: Duration::from_secs(10) }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Healthcheck {
    pub command: Vec<String>,
    pub interval: Duration,
    pub timeout: Duration,
    pub retries: u32,
    pub start_period: Duration,
    pub start_interval: Duration,
}

impl Healthcheck {
    /// The command that Docker's `test` list stands for: none for `NONE`.
    pub fn command_of(test: &[String]) -> Result<Option<Vec<String>>, &'static str> {
        match test.split_first().map(|(form, rest)| (form.as_str(), rest)) {
            Some(("NONE", _)) => Ok(None),
            Some(("CMD", words @ [_, ..])) => Ok(Some(words.to_vec())),
            Some(("CMD-SHELL", words @ [_, ..])) => {
                Ok(Some(vec!["/bin/sh".into(), "-c".into(), words.join(" ")]))
            }
            _ => Err("the list must be NONE, or CMD or CMD-SHELL and then a command"),
        }
    }

    /// With Docker's defaults.
    pub fn new(command: Vec<String>) -> Self {
        Self {
            command,
            interval: Duration::from_secs(30),
            timeout: Duration::from_secs(30),
            retries: 3,
            start_period: Duration::ZERO,
            start_interval: Duration::from_secs(5),
        }
    }
}

words! {
    RestartCondition {
        Never = "none",
        OnFailure = "on-failure",
        Always = "any",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Restart {
    pub condition: RestartCondition,
    /// Before the first restart; it doubles with each short run that follows.
    pub delay: Duration,
    pub max_attempts: Option<u32>,
    /// A run that lasts this long resets the count of attempts.
    pub window: Option<Duration>,
}

impl Default for Restart {
    fn default() -> Self {
        Self {
            condition: RestartCondition::Always,
            delay: Duration::from_millis(100),
            max_attempts: None,
            window: None,
        }
    }
}

impl Template {
    /// The mesh's secrets and configs that its tasks or its ingress rules use.
    pub fn stored_contents(&self) -> impl Iterator<Item = (ContentKind, &str)> {
        let of_tasks = self.files.iter().filter_map(|it| it.stored.as_ref());
        let of_ingress = self.networking.ingress.iter().flat_map(|it| it.secrets());
        let of_ingress = of_ingress.filter_map(|it| match it {
            SecretSource::Stored(name) => Some((ContentKind::Secret, &**name)),
            SecretSource::Inline(_) => None,
        });
        of_tasks.map(|(kind, name)| (*kind, &**name)).chain(of_ingress)
    }

    pub fn argv(&self) -> impl Iterator<Item = &String> {
        self.entrypoint.iter().chain(&self.command)
    }

    pub fn hooks(&self) -> impl Iterator<Item = &LifecycleHook> {
        self.post_start.iter().chain(&*self.pre_stop)
    }

    pub fn container(&self) -> Option<&Container> {
        match &self.runtime {
            Runtime::Process => None,
            Runtime::Container(container) => Some(container),
        }
    }

    pub fn container_mut(&mut self) -> Option<&mut Container> {
        match &mut self.runtime {
            Runtime::Process => None,
            Runtime::Container(container) => Some(container),
        }
    }

    pub fn sidecar(&self) -> Option<&Sidecar> {
        self.container()?.sidecar.as_ref()
    }

    /// Whether a task has a network stack of its own, on the mesh's networks.
    pub fn is_networked(&self) -> bool {
        self.container().is_some_and(|it| it.network_mode == NetworkMode::Networks)
    }

    /// Whether a task can receive connections. A container need not declare its ports for that.
    pub fn may_listen(&self) -> bool {
        match self.container() {
            Some(container) => container.network_mode != NetworkMode::None,
            None => self.networking.targets().next().is_some(),
        }
    }

    /// The host port that a process's `PORT` variable fixes for its main port.
    pub fn declared_port(&self) -> Option<Port> {
        let variable = self.environment.get("PORT").filter(|_| self.container().is_none())?;
        Some(Port::tcp(variable.parse().ok()?, self.networking.targets().next()?, PortMode::Host))
    }

    /// Every host port that the service uses, on its own node or on all nodes.
    pub fn ports(&self) -> impl Iterator<Item = Port> {
        self.networking.ports.iter().copied().chain(self.declared_port())
    }

    /// The ports that a task binds on its node, so that two such tasks cannot share a node.
    pub fn host_ports(&self) -> impl Iterator<Item = u16> {
        self.ports().filter(|port| port.mode == PortMode::Host).filter_map(|port| port.published)
    }

    /// The named volumes whose data is on one node.
    pub fn local_volumes(&self) -> impl Iterator<Item = &NamedVolume> {
        let mounted = self.mounts.iter().filter_map(|mount| match &mount.source {
            MountSource::Volume(volume) if !mount.shared => Some(volume),
            _ => None,
        });
        mounted.chain(self.image_volumes.kept().map(|(_, volume)| volume))
    }

    /// The paths on its host that a task keeps data in.
    pub fn data_paths(&self) -> impl Iterator<Item = &String> {
        self.mounts.iter().filter_map(|mount| match &mount.source {
            MountSource::Bind { path, .. } if !mount.read_only && !mount.shared => Some(path),
            _ => None,
        })
    }

    /// Whether a task writes data that exists on its node alone.
    pub fn has_local_state(&self) -> bool {
        self.mounts.iter().any(|mount| !mount.read_only && !mount.shared)
            || self.image_volumes.kept().next().is_some()
    }

    /// The template as it was deployed, without what has since been learned about its image.
    #[must_use]
    pub fn as_deployed(&self) -> Self {
        Self { image_volumes: Since::default(), ..self.clone() }
    }

    /// Names what differs from `old`, without values, since any may be a secret. Applying a deploy
    /// stores these names, so the existing ones must never change.
    pub fn differences(&self, old: &Self) -> Vec<String> {
        // No `..`: a new field must be given a line below.
        let Self {
            runtime,
            entrypoint,
            command,
            environment,
            working_dir,
            user,
            stop,
            healthcheck,
            restart,
            files,
            mounts,
            networking,
            limits,
            reservations,
            placement,
            singleton,
            bound_to,
            post_start,
            pre_stop,
            open_files,
            image_volumes: _,
            recipe,
        } = self;
        let fields = [
            ("entrypoint", *entrypoint != old.entrypoint),
            ("command", *command != old.command),
            ("working_dir", *working_dir != old.working_dir),
            ("user", *user != old.user),
            ("stop_signal", stop.signal != old.stop.signal),
            ("stop_grace_period", stop.grace != old.stop.grace),
            ("healthcheck", *healthcheck != old.healthcheck),
            ("restart", *restart != old.restart),
            ("configs or secrets", *files != old.files),
            ("volumes", *mounts != old.mounts),
            ("ports", networking.ports != old.networking.ports),
            ("expose", networking.expose != old.networking.expose),
            ("networks", networking.networks != old.networking.networks),
            ("endpoint_mode", networking.round_robin != old.networking.round_robin),
            ("dns", networking.nameservers != old.networking.nameservers),
            ("ingress", networking.ingress != old.networking.ingress),
            ("app_protocol", networking.http_ports != old.networking.http_ports),
            ("proxy_protocol", networking.proxy_protocol != old.networking.proxy_protocol),
            ("limits", *limits != old.limits),
            ("reservations", *reservations != old.reservations),
            ("placement", *placement != old.placement),
            ("singleton", *singleton != old.singleton),
            ("bindings", *bound_to != old.bound_to),
            ("post_start", *post_start != old.post_start),
            ("ulimits", *open_files != old.open_files),
            ("pre_stop", *pre_stop != old.pre_stop),
            ("replication", *recipe != old.recipe),
        ];
        let variables =
            changed_keys(environment, &old.environment).map(|name| format!("environment.{name}"));
        let fields = fields.into_iter().filter(|(_, differs)| *differs).map(|(name, _)| name);
        let names = runtime.differences(&old.runtime).into_iter().chain(fields);
        names.map(String::from).chain(variables).collect()
    }
}

impl Runtime {
    fn differences<'a>(&'a self, old: &'a Self) -> Vec<&'a str> {
        let (new, old) = match (self, old) {
            (Self::Container(new), Self::Container(old)) => (&**new, old),
            (Self::Process, Self::Process) => return Vec::new(),
            _ => return vec!["runtime"],
        };
        let Container {
            image,
            replaces_entrypoint,
            image_check,
            hostname,
            labels,
            network_mode,
            options,
            sidecar,
        } = new;
        let fields = [
            ("image", *image != old.image),
            ("the image's entrypoint", *replaces_entrypoint != old.replaces_entrypoint),
            ("the image's healthcheck", *image_check != old.image_check),
            ("hostname", *hostname != old.hostname),
            ("labels", *labels != old.labels),
            ("network_mode", *network_mode != old.network_mode),
            ("what it shares with other services", *sidecar != old.sidecar),
        ];
        let fields = fields.into_iter().filter(|(_, differs)| *differs).map(|(name, _)| name);
        fields.chain(changed_keys(options, &old.options)).collect()
    }
}

fn changed_keys<'a>(
    new: &'a BTreeMap<String, String>,
    old: &'a BTreeMap<String, String>,
) -> impl Iterator<Item = &'a str> {
    let keys: BTreeSet<_> = new.keys().chain(old.keys()).collect();
    keys.into_iter().filter(|key| new.get(*key) != old.get(*key)).map(String::as_str)
}
