//! People giving commands at any moment, and mending things once the faults have stopped.

use std::time::Duration;

use mesh_core::{
    cascade::Cascade,
    catalog::{Command, NodeCommand, ServiceCommand},
    ids::{Digest, ServiceId, ServiceName},
    model::{
        Condition, Healthcheck, Mount, MountSource, NamedVolume, Order, Phase, Scale, ScaleBounds,
        ServiceSpec,
    },
    policy::{Hook, Module, PolicyChoice},
};

use crate::world::World;

/// Each may depend on those before it, which makes chains and diamonds.
const SERVICES: [&str; 5] = ["data", "singleton", "web", "worker", "global"];

impl World {
    pub fn operate(&mut self) {
        if !self.has_quorum() || !self.chance(10) {
            return;
        }
        let name = self.random.choice(SERVICES).unwrap();
        let Ok(id) = self.catalog.find_service(name).map(|it| it.id) else {
            return self.deploy(name);
        };
        let node = *self.random.choice(self.hosts.keys()).unwrap();
        let steering = [
            ServiceCommand::Pause,
            ServiceCommand::Resume,
            ServiceCommand::Cancel,
            ServiceCommand::Restart,
            ServiceCommand::Undo { to: None },
            ServiceCommand::Rebalance,
        ];
        let command = match self.random.u8(..12) {
            0..4 => return self.deploy(name),
            4 => return self.remove(id),
            5 | 6 => Command::Scale(vec![(id, self.random.u32(..4))]),
            7 => Command::Node(node, NodeCommand::Drain(self.chance(3))),
            _ => Command::Service(id, self.random.choice(steering).unwrap()),
        };
        // A refusal is an answer too.
        let _ = self.commit(command);
    }

    fn deploy(&mut self, name: &str) {
        self.versions_made += 1;
        let behaviour = if self.chance(3) {
            self.random.choice(["crash", "sick", "missing"]).unwrap()
        } else {
            "good"
        };
        let mut spec =
            ServiceSpec { name: ServiceName::new("app", name), ..ServiceSpec::default() };
        let ServiceSpec { template, settings, scale, needs, .. } = &mut spec;
        template.command = vec![behaviour.into(), self.versions_made.to_string()];
        template.reservations.millicpus = 100;
        let check = Healthcheck {
            interval: Duration::from_secs(1),
            ..Healthcheck::new(vec!["probe".into()])
        };
        template.healthcheck = (behaviour == "sick" || self.random.bool()).then_some(check);
        *scale = Some(Scale::Replicas(self.random.u32(1..=3)));
        match name {
            "data" => {
                template.mounts = vec![Mount {
                    source: MountSource::Volume(NamedVolume {
                        name: "data".into(),
                        ..NamedVolume::default()
                    }),
                    target: "data".into(),
                    read_only: false,
                    shared: false,
                }]
            }
            "singleton" => (template.singleton, *scale) = (true, Some(Scale::Replicas(1))),
            "web" => {
                template.placement.constraints = vec!["node.labels.zone == 1".parse().unwrap()]
            }
            "worker" => template.placement.max_per_node = Some(1),
            _ => *scale = Some(Scale::Global),
        }
        settings.start_timeout = Duration::from_secs(15);
        for config in [&mut settings.update, &mut settings.rollback] {
            config.order = self.random.choice([Order::StopFirst, Order::StartFirst]).unwrap();
            config.monitor = Duration::from_secs(self.random.u64(..3));
        }
        if name == "worker" && self.random.bool() {
            *settings.scale_bounds = Some(ScaleBounds { min: 1, max: 3 });
        }
        for hook in [Hook::Judge, Hook::Placement, Hook::Scale] {
            let module = Module::File { name: "random".into(), digest: Digest::of(b"") };
            if self.random.bool() && (hook != Hook::Scale || settings.scale_bounds.is_some()) {
                settings.policies.insert(hook, PolicyChoice { module, settings: "{}".into() });
            }
        }
        if name == "data" {
            (settings.bindings.bind, settings.bindings.unbind) =
                (Some(vec!["bind".into()]), Some(vec!["unbind".into()]));
        }
        for provider in SERVICES.into_iter().take_while(|it| *it != name) {
            if self.catalog.find_service(provider).is_ok() && self.chance(3) {
                let condition = self
                    .random
                    .choice([Condition::Bound, Condition::Started, Condition::Healthy])
                    .unwrap();
                needs.push((ServiceName::new("app", provider), condition));
            }
        }
        let _ = self.commit(Command::Deploy { services: vec![spec], prune: None });
    }

    fn remove(&mut self, id: ServiceId) {
        let catalog = self.catalog.clone();
        let mut cascade = Cascade::new(&catalog, [id].into(), false, self.chance(5));
        while let questions @ [_, ..] = &cascade.questions(self.now)[..] {
            questions
                .iter()
                .for_each(|(link, _)| cascade.answer(*link, self.decide(Hook::OnDelete)));
        }
        let outcome = cascade.finish();
        // A new binding may come between the decision and its write.
        if self.chance(2) {
            self.deploy("global");
        }
        if outcome.refusals.is_empty() {
            let _ = self.commit(Command::Remove(outcome.order));
        }
    }

    /// Does what only a person can: undrains, deploys good versions, and forces a removal whose
    /// provider has nothing healthy to unbind with.
    pub fn mend(&mut self) {
        let catalog = self.catalog.clone();
        for node in catalog.nodes.values().filter(|node| node.draining) {
            self.commit(Command::Node(node.id, NodeCommand::Drain(false))).unwrap();
        }
        for service in catalog.services.values() {
            let is_bad =
                service.target().command[0] != "good" || service.scale == Scale::Replicas(0);
            let is_short =
                service.slots.values().any(|revision| *revision != service.rollout.target);
            let is_halted = !matches!(service.rollout.phase, Phase::Running | Phase::Completed);
            let needs_help = is_bad || is_halted || is_short && !service.rollout.is_active();
            match service.removal {
                None if needs_help => self.deploy(&service.name.name),
                // A consumer has gone back to a revision that uses it, so the policy is asked anew.
                Some(_) if catalog.dependents(service).next().is_some() => self.remove(service.id),
                Some(removal)
                    if !removal.force
                        && service.name.name == "data"
                        && self.random.u32(..400) == 0 =>
                {
                    let order = mesh_core::catalog::RemovalOrder {
                        named: [service.id].into(),
                        force: true,
                        ..Default::default()
                    };
                    self.commit(Command::Remove(order)).unwrap();
                }
                _ => {}
            }
        }
    }
}
