//! People giving commands at any moment, through any node.

use std::time::Duration;

use mesh_core::{
    ids::ServiceName,
    model::{
        Condition, Healthcheck, Mount, MountSource, NamedVolume, Order, Port, PortMode, Protocol,
        Scale, ScaleBounds, ServiceSpec,
    },
    policy::Hook,
};
use serde_json::{Value, json};

use super::{policy, seeds::SECRET, world::World};

/// Each may depend on those before it, which makes chains and diamonds.
const SERVICES: [&str; 5] = ["data", "singleton", "web", "worker", "global"];
const ACTIONS: [&str; 6] = ["pause", "resume", "cancel", "restart", "undo", "rebalance"];

impl World {
    pub fn add_random_policy(&mut self) {
        let reply = self.call(0, &format!("POST policies/{}", policy::NAME), policy::module());
        assert!(reply.status.is_success(), "{reply:?}");
        self.history.write(&self.hosts, 0);
        SERVICES.into_iter().for_each(|name| self.deploy(name, true));
        self.run_for(1000);
        self.history.read(&self.hosts, 0);
    }

    /// For one tick.
    pub fn operate(&mut self) {
        let host = self.any_host();
        match self.random.u8(..100) {
            // A node that has just started is the likeliest to answer wrongly.
            _ if self.hosts[host].replica().is_some() && !self.has_started(host) => {
                self.history.read(&self.hosts, host)
            }
            0..3 => self.history.write(&self.hosts, host),
            3..12 => self.history.read(&self.hosts, host),
            12 | 13 => self.change_something(),
            _ => {}
        }
    }

    fn change_something(&mut self) {
        let name = self.random.choice(SERVICES).unwrap();
        if self.catalog().find_service(name).is_err() {
            return self.deploy(name, false);
        }
        let (route, body) = match self.random.u8(..12) {
            0..4 => return self.deploy(name, false),
            4 => ("remove".into(), json!({"services": [name], "cascade": self.chance(3)})),
            5 | 6 => ("scale".into(), json!({name: self.random.u32(..4)})),
            7 => {
                let node =
                    *self.random.choice(self.catalog().nodes.keys().collect::<Vec<_>>()).unwrap();
                (
                    format!("nodes/{node}/{}", if self.chance(3) { "drain" } else { "activate" }),
                    Value::Null,
                )
            }
            _ => (format!("rollouts/{}/{name}", self.random.choice(ACTIONS).unwrap()), Value::Null),
        };
        self.command(&format!("POST {route}"), body);
    }

    /// A plain one is good, needs no other, and has the built-in policy.
    pub fn deploy(&mut self, name: &str, is_plain: bool) {
        self.versions_made += 1;
        let faults = ["crash", "sick", "missing"];
        let behaviour =
            if !is_plain && self.chance(3) { self.random.choice(faults).unwrap() } else { "good" };
        let mut spec =
            ServiceSpec { name: ServiceName::new("app", name), ..ServiceSpec::default() };
        let ServiceSpec { template, settings, scale, .. } = &mut spec;
        let program = if behaviour == "missing" { "/missing" } else { "/bin/sh" };
        template.command = vec![program.into(), behaviour.into(), self.versions_made.to_string()];
        template.environment.insert("PASSWORD".into(), SECRET.into());
        template.reservations.millicpus = 100;
        let check = Healthcheck {
            interval: Duration::from_secs(1),
            ..Healthcheck::new(vec!["probe".into()])
        };
        template.healthcheck = (behaviour == "sick" || self.random.bool()).then_some(check);
        *scale = Some(Scale::Replicas(self.random.u32(1..=3)));
        match name {
            "data" => {
                let source = MountSource::Volume(NamedVolume {
                    name: "data".into(),
                    ..NamedVolume::default()
                });
                template.mounts =
                    vec![Mount { source, target: "data".into(), read_only: false, shared: false }];
                template.networking.expose = vec![5432];
                (settings.bindings.bind, settings.bindings.unbind) =
                    (Some(vec!["bind".into()]), Some(vec!["unbind".into()]));
            }
            "singleton" => (template.singleton, *scale) = (true, Some(Scale::Replicas(1))),
            "web" => {
                template.placement.constraints = vec!["node.labels.zone == 1".parse().unwrap()];
                let (protocol, mode) = (Protocol::Tcp, PortMode::Ingress);
                template.networking.ports =
                    vec![Port { published: Some(8080), target: 80, protocol, host_ip: None, mode }];
            }
            "worker" => template.placement.max_per_node = Some(1),
            _ => *scale = Some(Scale::Global),
        }
        settings.start_timeout = Duration::from_secs(10);
        for config in [&mut settings.update, &mut settings.rollback] {
            config.order = self.random.choice([Order::StopFirst, Order::StartFirst]).unwrap();
            config.monitor = Duration::from_millis(self.random.u64(..1000));
        }
        if !is_plain {
            self.complicate(&mut spec);
        }
        self.command("POST deploy", json!({"services": [spec], "create_volumes": true}));
    }

    fn complicate(&mut self, ServiceSpec { name, settings, needs, .. }: &mut ServiceSpec) {
        if self.random.bool() {
            let hooks =
                Hook::ALL.iter().copied().filter(|it| ![Hook::Scale, Hook::Admit].contains(it));
            settings
                .policies
                .extend(hooks.filter(|_| self.random.bool()).map(|it| (it, policy::choice(it))));
        }
        if name.name == "worker" && self.random.bool() {
            *settings.scale_bounds = Some(ScaleBounds { min: 1, max: 3 });
            settings.policies.insert(Hook::Scale, policy::choice(Hook::Scale));
        }
        for provider in SERVICES.into_iter().take_while(|it| *it != name.name) {
            if self.catalog().find_service(provider).is_ok() && self.chance(3) {
                let conditions = [Condition::Bound, Condition::Started, Condition::Healthy];
                needs.push((
                    ServiceName::new("app", provider),
                    self.random.choice(conditions).unwrap(),
                ));
            }
        }
    }
}
