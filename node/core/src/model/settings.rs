//! How a service is run, apart from what it runs. A change here restarts nothing.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    BackupPolicy, BindCommands, Condition, Login, MAX_INGRESS_RULES, MountSource, Port, PortMode,
    Protocol, RESERVED_PORTS, ReplaySettings, Schedule, StandbyPolicy, Template, check_inner_path,
    check_volume_name,
};
use crate::{
    codec::Since,
    ids::{NodeId, ServiceName, check_name},
    policy::{
        DeleteAction, DuplicateAction, FailureAction, Hook, MAX_POLICIES_PER_HOOK, PolicyChoice,
        Reschedule,
    },
    words::words,
};

/// Keeps the largest plan for one service well within a message.
pub const MAX_REPLICAS: u32 = 10_000;
const MAX_SIGNALS: usize = 16;
pub const DEFAULT_DRAIN_TIMEOUT: Duration = Duration::from_secs(10);
/// The signals that meshnode measures itself.
const BUILT_IN_SIGNALS: [&str; 5] = ["cpu", "memory", "requests", "errors", "latency"];

/// One service of a deploy.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ServiceSpec {
    pub name: ServiceName,
    /// If absent, an existing service keeps its count and a new one gets one replica.
    pub scale: Option<Scale>,
    pub template: Template,
    pub settings: Settings,
    pub needs: Vec<(ServiceName, Condition)>,
    /// By registry. Logins from earlier deploys are kept, since their revisions may need them.
    pub logins: BTreeMap<String, Login>,
    /// Filled in by the node that receives the deploy.
    pub found: Found,
}

/// Which nodes already have the volumes, paths and image that a service needs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Found {
    pub volumes: BTreeSet<(String, NodeId)>,
    /// The nodes that have all of its bind mounts' sources, and its image if no registry has that.
    /// Empty if all do, or none.
    pub equipped: BTreeSet<NodeId>,
    /// The nodes that are missing a bind mount's source.
    pub lacking: BTreeSet<NodeId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Scale {
    Replicas(u32),
    /// One task on every node that can take it.
    Global,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub labels: BTreeMap<String, String>,
    pub update: RolloutConfig,
    pub rollback: RolloutConfig,
    pub start_timeout: Duration,
    /// How long a stopping task gets to finish its connections. HTTP requests that make progress
    /// get longer, unless this is below its default.
    pub drain_timeout: Duration,
    /// Another service waits for this one to complete, so being healthy is not enough.
    pub must_complete: bool,
    /// How many old revisions to keep; all if absent.
    pub keep_revisions: Option<u32>,
    pub reschedule: Reschedule,
    pub on_duplicate: DuplicateAction,
    pub on_delete: DeleteAction,
    pub bindings: BindCommands,
    pub policies: BTreeMap<Hook, PolicyChoice>,
    /// Shadow policies: their answers are recorded, but not followed.
    #[serde(skip_serializing_if = "Since::is_left_out_of_json")]
    pub shadows: Since<2, BTreeMap<Hook, PolicyChoice>>,
    #[serde(skip_serializing_if = "Since::is_left_out_of_json")]
    pub signals: Since<2, BTreeMap<String, SignalSource>>,
    /// If set, the `scale` policy controls the number of replicas, and deploys do not.
    #[serde(skip_serializing_if = "Since::is_left_out_of_json")]
    pub scale_bounds: Since<2, Option<ScaleBounds>>,
    /// How long `judge` is still asked once the last task has been replaced.
    #[serde(skip_serializing_if = "Since::is_left_out_of_json")]
    pub watch: Since<2, Duration>,
    #[serde(skip_serializing_if = "Since::is_left_out_of_json")]
    pub schedule: Since<2, Option<Schedule>>,
    /// A sidecar has as many replicas as the service that it runs beside.
    #[serde(skip_serializing_if = "Since::is_left_out_of_json")]
    pub follows_scale: Since<2, bool>,
    /// The paths of its image's volumes that may start empty.
    #[serde(skip_serializing_if = "Since::is_left_out_of_json")]
    pub disposable: Since<3, BTreeSet<String>>,
    /// The targets of the mounts that an old and a new task may write to at once.
    #[serde(skip_serializing_if = "Since::is_left_out_of_json")]
    pub concurrent: Since<3, BTreeSet<String>>,
    /// By a volume's name or a bind mount's source, for those that differ from the default.
    #[serde(skip_serializing_if = "Since::is_left_out_of_json")]
    pub backups: Since<3, BTreeMap<String, BackupPolicy>>,
    /// By a volume's name.
    #[serde(skip_serializing_if = "Since::is_left_out_of_json")]
    pub standbys: Since<3, BTreeMap<String, StandbyPolicy>>,
    /// Whether a judged update first gets a sample of recent requests.
    #[serde(skip_serializing_if = "Since::is_left_out_of_json")]
    pub replay: Since<3, Option<ReplaySettings>>,
    /// Those that a hook has besides the one in `policies`.
    #[serde(skip_serializing_if = "Since::is_left_out_of_json")]
    pub more_policies: Since<3, BTreeMap<Hook, Vec<PolicyChoice>>>,
    /// Its tasks stop once it has had no request or connection for this long.
    #[serde(skip_serializing_if = "Since::is_left_out_of_json")]
    pub sleep_after: Since<3, Option<Duration>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ScaleBounds {
    pub min: u32,
    pub max: u32,
}

impl ScaleBounds {
    pub fn nearest(self, replicas: u32) -> u32 {
        replicas.max(self.min).min(self.max)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum SignalSource {
    /// The sum of the series that have `name` and all of `labels`, in Prometheus's text format.
    Metric { name: String, labels: BTreeMap<String, String>, port: u16, path: String },
    /// A command that runs in the task and prints one number.
    Command(Vec<String>),
}

impl Settings {
    /// The chosen policies, including shadows.
    pub fn choices(&self) -> impl Iterator<Item = (&Hook, &PolicyChoice)> {
        let more =
            self.more_policies.iter().flat_map(|(hook, all)| all.iter().map(move |it| (hook, it)));
        self.policies.iter().chain(more).chain(&*self.shadows)
    }

    /// Without the shadow.
    pub fn policies_for(&self, hook: Hook) -> impl Iterator<Item = &PolicyChoice> {
        self.policies
            .get(&hook)
            .into_iter()
            .chain(self.more_policies.get(&hook).into_iter().flatten())
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            labels: BTreeMap::new(),
            update: RolloutConfig::default(),
            rollback: RolloutConfig::default(),
            start_timeout: Duration::from_secs(600),
            drain_timeout: DEFAULT_DRAIN_TIMEOUT,
            must_complete: false,
            keep_revisions: Some(5),
            reschedule: Reschedule::Auto,
            on_duplicate: DuplicateAction::KeepReplacement,
            on_delete: DeleteAction::Refuse,
            bindings: BindCommands::default(),
            policies: BTreeMap::new(),
            replay: Since(None),
            more_policies: Since::default(),
            shadows: Since::default(),
            signals: Since::default(),
            scale_bounds: Since::default(),
            watch: Since::default(),
            schedule: Since::default(),
            follows_scale: Since::default(),
            disposable: Since::default(),
            concurrent: Since::default(),
            backups: Since::default(),
            standbys: Since::default(),
            sleep_after: Since::default(),
        }
    }
}

/// Compose's `update_config` or `rollback_config`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RolloutConfig {
    /// Zero is all at once.
    pub parallelism: u32,
    pub delay: Duration,
    pub order: Order,
    pub monitor: Duration,
    pub failure_action: FailureAction,
    pub max_failure_ratio: f64,
}

impl Default for RolloutConfig {
    fn default() -> Self {
        Self {
            parallelism: 1,
            delay: Duration::ZERO,
            order: Order::StopFirst,
            monitor: Duration::from_secs(5),
            failure_action: FailureAction::Abort,
            max_failure_ratio: 0.0,
        }
    }
}

words! {
    Order {
        StopFirst = "stop-first",
        StartFirst = "start-first",
    }
}

impl Scale {
    pub fn check(self, template: &Template) -> Result<(), String> {
        match self {
            Self::Replicas(count) if count > MAX_REPLICAS => {
                Err(format!("{count} replicas are more than the limit of {MAX_REPLICAS}"))
            }
            Self::Replicas(2..) | Self::Global if template.singleton => {
                Err("a singleton has at most one replica".into())
            }
            _ if template.recipe.is_some() => self.check_copies(),
            _ => Ok(()),
        }
    }
}

impl ServiceSpec {
    /// Validates a spec from any client. The Compose reader makes the same checks, with positions.
    pub fn check(&self) -> Result<(), String> {
        self.check_form()?;
        self.check_ports(RESERVED_PORTS)?;
        self.check_policies()?;
        self.check_schedule()?;
        self.check_replication()?;
        self.check_sleep()?;
        if Hook::ALL
            .iter()
            .any(|it| self.settings.policies_for(*it).count() > MAX_POLICIES_PER_HOOK)
        {
            return Err(format!("a hook can have at most {MAX_POLICIES_PER_HOOK} policies"));
        }
        self.settings.backups.values().try_for_each(BackupPolicy::check)?;
        self.settings.standbys.values().try_for_each(StandbyPolicy::check)?;
        self.settings.replay.iter().try_for_each(ReplaySettings::check)?;
        self.check_ingress()
    }

    pub(crate) fn check_policies(&self) -> Result<(), String> {
        let has = |hook| self.settings.choices().any(|(it, _)| *it == hook);
        if has(Hook::Admit) {
            let advice = "use `meshnode policy default admit NAME`";
            return Err(format!("`admit` applies to the whole mesh; {advice}"));
        }
        match *self.settings.scale_bounds {
            None if has(Hook::Scale) && self.settings.sleep_after.is_none() => {
                Err("a `scale` policy needs `x-mesh.scale`, with its `min` and `max`".into())
            }
            None => Ok(()),
            Some(_) if self.scale == Some(Scale::Global) => {
                Err("a global service has one task per node; remove `x-mesh.scale`".into())
            }
            Some(it) if it.min > it.max => {
                Err("the `min` of `x-mesh.scale` is above its `max`".into())
            }
            Some(it) => Scale::Replicas(it.max).check(&self.template),
        }?;
        check_signals(&self.settings.signals)
    }

    pub fn check_schedule(&self) -> Result<(), String> {
        let Some(schedule) = &*self.settings.schedule else { return Ok(()) };
        if self.settings.scale_bounds.is_some() {
            return Err("`x-mesh.scale` cannot be used with a schedule".into());
        }
        schedule.replicas.map_or(Ok(()), |it| Scale::Replicas(it).check(&self.template))?;
        schedule.check()
    }

    pub fn check_sleep(&self) -> Result<(), String> {
        let Some(after) = *self.settings.sleep_after else { return Ok(()) };
        let bypasses_gateway =
            |it: &Port| it.mode == PortMode::Host || it.protocol == Protocol::Udp;
        if after < Duration::from_secs(1) {
            Err("`sleep_after` must be 1s or more".into())
        } else if self.settings.schedule.is_some() {
            Err("a scheduled service stops after each run; remove `sleep_after`".into())
        } else if let Some(port) =
            self.template.networking.ports.iter().copied().find(bypasses_gateway)
        {
            Err(format!("traffic to {port} cannot wake a service; remove it, or `sleep_after`"))
        } else {
            Ok(())
        }
    }

    /// The scale after deploying this spec to a service whose scale is `present`.
    pub(crate) fn scale_from(&self, present: Option<Scale>) -> Scale {
        let or_one = |scale: Option<Scale>| scale.unwrap_or(Scale::Replicas(1));
        match (*self.settings.scale_bounds, or_one(present.or(self.scale))) {
            (Some(bounds), Scale::Replicas(count)) => Scale::Replicas(bounds.nearest(count)),
            _ => or_one(self.scale.or(present)),
        }
    }

    pub(crate) fn check_ingress(&self) -> Result<(), String> {
        let rules = &self.template.networking.ingress;
        if rules.len() > MAX_INGRESS_RULES {
            return Err(format!("a service can have at most {MAX_INGRESS_RULES} ingress rules"));
        }
        let mut seen = BTreeSet::new();
        for rule in rules.iter() {
            rule.check()?;
            if !seen.insert((&rule.host, &rule.path)) {
                return Err(format!("two ingress rules are for {}{}", rule.host, rule.path));
            }
            if rule.redirect.is_none() && !self.template.may_listen() {
                return Err(format!("the ingress for {} needs a `port` to forward to", rule.host));
            }
        }
        Ok(())
    }

    pub(crate) fn check_ports(&self, reserved: &[u16]) -> Result<(), String> {
        match self.template.ports().filter_map(|it| it.published).find(|it| reserved.contains(it)) {
            Some(port) => Err(format!("port {port} is reserved for meshnode; publish another")),
            None => Ok(()),
        }
    }

    /// The checks that are the same in every version, and so may run while a deploy is applied.
    pub(crate) fn check_form(&self) -> Result<(), String> {
        check_name("project", &self.name.project)?;
        check_name("service", &self.name.name)?;
        let Self { template, settings, .. } = self;
        if template.container().is_none() && template.argv().next().is_none() {
            return Err("a process needs a `command` or an `entrypoint`".into());
        }
        let ratios = [&settings.update, &settings.rollback].map(|config| config.max_failure_ratio);
        if !ratios.iter().all(|ratio| (0.0..=1.0).contains(ratio)) {
            return Err("`max_failure_ratio` must be between 0 and 1".into());
        }
        if let Some(check) = &template.healthcheck
            && (check.command.is_empty() || check.interval.min(check.start_interval).is_zero())
        {
            return Err("a health check needs a command, and intervals above zero".into());
        }
        template.hooks().try_for_each(|hook| hook.check(template))?;
        if let Some(sidecar) = template.sidecar() {
            let is_needed = |name: &String| {
                self.needs.iter().any(|(it, _)| *it == ServiceName::new(&self.name.project, name))
            };
            let mut others = sidecar.volumes_from.iter().map(|(name, _)| name).chain([&sidecar.of]);
            if let Some(name) = others.find(|name| !is_needed(name)) {
                return Err(format!(
                    "the service shares a network or volumes with `{name}`, so it must depend on it"
                ));
            }
        }
        let balanced = || template.networking.ports_of(PortMode::Ingress);
        let is_balanced = |own: Port| balanced().any(|port| port.published == own.published);
        if template.declared_port().is_some_and(is_balanced) {
            return Err("meshnode listens on the published port, so the process cannot; remove \
                        `PORT` to get a free one"
                .into());
        }
        let check_target = |target: &str| match template.container() {
            None => check_inner_path(target),
            Some(_) if target.starts_with('/') => Ok(()),
            Some(_) => Err(format!("`{target}` must be an absolute path in the container")),
        };
        for mount in &template.mounts {
            match &mount.source {
                MountSource::Bind { path, .. } if *path == mount.target => continue,
                MountSource::Bind { .. } => {}
                MountSource::Volume(volume) => check_volume_name(&volume.name_for("1", "n", "n"))?,
                MountSource::Copy(files) => {
                    files.iter().try_for_each(|file| check_inner_path(&file.target))?;
                }
            }
            check_target(&mount.target)?;
        }
        template.files.iter().try_for_each(|file| check_target(&file.target))
    }
}

pub fn check_signals(signals: &BTreeMap<String, SignalSource>) -> Result<(), String> {
    if signals.len() > MAX_SIGNALS {
        return Err(format!("a service can have at most {MAX_SIGNALS} signals"));
    }
    let is_name_part = |it: char| it.is_ascii_alphanumeric() || it == '_' || it == ':';
    signals.iter().try_for_each(|(name, source)| match source {
        _ if BUILT_IN_SIGNALS.contains(&name.as_str()) => {
            Err(format!("meshnode measures the signal `{name}` itself; give this one another name"))
        }
        SignalSource::Command(argv) if argv.is_empty() => {
            Err(format!("the command of signal `{name}` is empty"))
        }
        SignalSource::Metric { path, .. }
            if !path.starts_with('/') || !path.bytes().all(|it| it.is_ascii_graphic()) =>
        {
            Err(format!("the `path` of signal `{name}` must be a path such as /metrics"))
        }
        SignalSource::Metric { name: metric, .. }
            if metric.is_empty() || !metric.chars().all(is_name_part) =>
        {
            Err(format!(
                "the `metric` of signal `{name}` may contain only letters, digits, `_` and `:`; \
                 select its series with `labels`"
            ))
        }
        _ => check_name("signal", name),
    })
}
