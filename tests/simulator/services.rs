//! The services that the operator deploys, all in one project.

use std::time::Duration;

use fastrand::Rng;
use mesh_core::{
    catalog::Catalog,
    ids::ServiceName,
    model::{
        Condition, Container, ContentKind, File, Healthcheck, Missed, Mount, MountSource,
        NamedVolume, NetworkMode, Order, Overlap, Port, PortMode, Protocol, Runtime, Scale,
        ScaleBounds, Schedule, ServiceSpec, Sidecar, SignalSource, Template,
    },
    policy::Hook,
};

use super::{policy, seeds::SECRET};

pub const PROJECT: &str = "app";
/// Each may depend on those before it, which makes chains and diamonds.
pub const NAMES: [&str; 7] = ["data", "singleton", "web", "worker", "global", "job", "sidecar"];
/// The `admit` policy denies every change to this service. It has no replicas.
pub const LOCKED: &str = "locked";
/// The name of the stored secret, and of the file in which a task gets it.
pub const SECRET_NAME: &str = "password";
/// The signal `load` of a task in an odd slot. Every other signal is missing.
pub const LOAD: f64 = 7.0;
const DIGEST: &str = "sha256:0000000000000000000000000000000000000000000000000000000000000000";

/// What a revision's tasks do. It is the first argument of their command.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Behaviour {
    Good,
    /// Exits within a few seconds.
    Crash,
    /// Fails its health check.
    Unhealthy,
    /// Its program does not exist.
    Missing,
    /// Is deployed only together with a change that `admit` denies.
    Denied,
}

impl Behaviour {
    const ALL: [Self; 5] = [Self::Good, Self::Crash, Self::Unhealthy, Self::Missing, Self::Denied];
    pub const FAULTY: [Self; 3] = [Self::Crash, Self::Unhealthy, Self::Missing];

    pub fn of_command(command: &[String]) -> Self {
        Self::ALL.into_iter().find(|it| format!("{it:?}") == command[1]).unwrap()
    }

    pub fn of(template: &Template) -> Self {
        Self::of_command(&template.command)
    }
}

/// A new version, with the built-in policy and only the dependency that a sidecar must have.
pub fn spec(name: &str, behaviour: Behaviour, random: &mut Rng) -> ServiceSpec {
    let mut spec = ServiceSpec { name: ServiceName::new(PROJECT, name), ..ServiceSpec::default() };
    let ServiceSpec { template, settings, scale, needs, .. } = &mut spec;
    let program = if behaviour == Behaviour::Missing { "/missing" } else { "/bin/sh" };
    template.command = vec![program.into(), format!("{behaviour:?}"), random.u32(..).to_string()];
    template.environment.insert("PASSWORD".into(), SECRET.into());
    template.reservations.millicpus = if ["job", "sidecar"].contains(&name) { 0 } else { 100 };
    if behaviour == Behaviour::Unhealthy || random.bool() {
        let interval = Duration::from_secs(1);
        let check = Healthcheck::new(vec!["probe".into()]);
        template.healthcheck = Some(Healthcheck { interval, start_interval: interval, ..check });
    }
    if ["singleton", "web", "job"].contains(&name) {
        let stored = Some((ContentKind::Secret, SECRET_NAME.into()));
        template.files = vec![File { target: SECRET_NAME.into(), stored, ..File::default() }];
    }
    *scale = Some(Scale::Replicas(random.u32(1..=3)));
    match name {
        "data" => {
            let volume = NamedVolume { name: "data".into(), ..NamedVolume::default() };
            let (source, target) = (MountSource::Volume(volume), "data".into());
            template.mounts = vec![Mount { source, target, read_only: false, shared: false }];
            template.networking.expose = vec![5432];
            settings.bindings.bind = Some(vec!["bind".into()]);
            settings.bindings.unbind = Some(vec!["unbind".into()]);
        }
        "singleton" => (template.singleton, *scale) = (true, Some(Scale::Replicas(1))),
        "web" => {
            template.placement.constraints = vec!["node.labels.zone == 1".parse().unwrap()];
            let (protocol, mode) = (Protocol::Tcp, PortMode::Ingress);
            template.networking.ports =
                vec![Port { published: Some(8080), target: 80, protocol, host_ip: None, mode }];
        }
        "worker" => {
            template.runtime = container(None);
            template.placement.max_per_node = Some(1);
            for signal in ["load", "broken"] {
                settings.signals.insert(signal.into(), SignalSource::Command(vec![signal.into()]));
            }
        }
        "global" => *scale = Some(Scale::Global),
        "job" => {
            *scale = Some(Scale::Replicas(random.u32(1..=2)));
            *settings.schedule = Some(Schedule {
                cron: "@every 3s".into(),
                overlap: random.choice([Overlap::Skip, Overlap::Queue, Overlap::Replace]).unwrap(),
                missed: random.choice([Missed::RunOnce, Missed::Skip]).unwrap(),
                timeout: random.bool().then_some(Duration::from_secs(4)),
                replicas: None,
            });
        }
        "sidecar" => {
            let sidecar =
                Sidecar { of: "worker".into(), shares_network: true, ..Sidecar::default() };
            template.runtime = container(Some(sidecar));
            (*scale, *settings.follows_scale) = (None, true);
            needs.push((ServiceName::new(PROJECT, "worker"), Condition::Started));
        }
        LOCKED => {
            *scale = Some(Scale::Replicas(0));
            settings.labels.insert("admit".into(), policy::always_deny());
        }
        _ => unreachable!("there is no service {name}"),
    }
    settings.start_timeout = Duration::from_secs(10);
    for config in [&mut settings.update, &mut settings.rollback] {
        config.order = random.choice([Order::StopFirst, Order::StartFirst]).unwrap();
        config.monitor = Duration::from_millis(random.u64(..1000));
    }
    spec
}

/// The image has a digest, so a deploy asks no registry about it.
fn container(sidecar: Option<Sidecar>) -> Runtime {
    let mut container = Container { network_mode: NetworkMode::None, ..Container::default() };
    (container.image.name, *container.sidecar) = (format!("simulated@{DIGEST}"), sidecar);
    Runtime::Container(container.into())
}

pub fn add_scale_policy(spec: &mut ServiceSpec) {
    *spec.settings.scale_bounds = Some(ScaleBounds { min: 1, max: 3 });
    spec.settings.policies.insert(Hook::Scale, policy::choice(Hook::Scale));
}

/// Adds random policies and dependencies.
pub fn complicate(spec: &mut ServiceSpec, catalog: &Catalog, random: &mut Rng) {
    if random.bool() {
        let hooks = Hook::ALL.iter().filter(|it| ![Hook::Scale, Hook::Admit].contains(it));
        let chosen = hooks.filter(|_| random.bool()).map(|it| (*it, policy::choice(*it)));
        spec.settings.policies.extend(chosen);
    }
    if spec.name.name == "worker" && random.bool() {
        add_scale_policy(spec);
    }
    for provider in NAMES.into_iter().take_while(|it| ![&*spec.name.name, "job"].contains(it)) {
        if catalog.find_service(provider).is_ok() && random.u8(..3) == 0 {
            let conditions = [Condition::Bound, Condition::Started, Condition::Healthy];
            let condition = random.choice(conditions).unwrap();
            spec.needs.push((ServiceName::new(PROJECT, provider), condition));
        }
    }
}
