//! Once the faults have stopped: doing what only a person can, and waiting for the rest.

use std::collections::BTreeSet;

use mesh_core::{
    catalog::Catalog,
    model::{Phase, Role, Scale, Service},
};
use serde_json::{Value, json};

use super::{clock, world::World};

const CONVERGES_WITHIN: u64 = 120_000;
/// Outlasts the longest quarantine of a flapping node.
const HOURS: u64 = 2 * 3_600_000;

impl World {
    pub fn recover(&mut self) {
        self.heal();
        self.mend_until("the mesh converges", Self::converged);
        self.promises.calm_since = Some(clock::now());
    }

    pub fn remove_everything(&mut self) {
        self.mend_until("all is removed", |world| {
            let catalog = world.catalog();
            if catalog.services.values().any(|it| it.removal.is_none()) {
                world.command("POST remove", json!({"project": "app"}));
            }
            let left = Vec::from_iter(catalog.services.values().map(|it| it.name.to_string()));
            if left.is_empty() { world.converged() } else { Err(format!("{left:?} are left")) }
        });
    }

    fn mend_until(&mut self, what: &str, is_done: impl Fn(&mut Self) -> Result<(), String>) {
        let began = clock::now();
        for round in 1.. {
            self.run_for(500);
            let Err(why) = is_done(self) else { return tracing::info!("*** {what}") };
            if clock::now() > began + CONVERGES_WITHIN {
                let status = self.call(0, "GET services", Vec::new()).body;
                println!("{status:#}");
                panic!("timed out waiting until {what}: {why}");
            }
            if round % 20 == 0 && self.catalog().nodes.values().any(|it| it.flaps.returns >= 3) {
                self.hosts.iter_mut().for_each(|it| it.wall_offset += HOURS);
            }
            if self.history.is_quiet() {
                self.mend(round);
            }
        }
    }

    fn mend(&mut self, round: u32) {
        if self.hosts.iter().any(|it| it.refusal.is_some()) {
            self.heal();
        }
        let catalog = self.catalog();
        for node in catalog.nodes.values() {
            let action = match catalog.successor_of(node) {
                // Its data may be gone.
                Some(_) if node.is_fenced() && round.is_multiple_of(4) => "discard",
                Some(_) if node.removal.is_none() => "remove",
                None if node.draining && node.removal.is_none() => "activate",
                _ => continue,
            };
            self.command(&format!("POST nodes/{}/{action}", node.id), Value::Null);
        }
        for service in catalog.services.values() {
            for task in service.tasks.values().filter(|it| it.is(Role::Extra)) {
                self.command(&format!("POST tasks/{}/stop", task.id), Value::Null);
            }
            let remove = |force| json!({"services": [service.name.to_string()], "cascade": true, "force": force});
            match service.removal {
                None if needs_new_version(service) => self.deploy(&service.name.name, true),
                // A consumer has gone back to a revision that uses it.
                Some(_) if catalog.dependents(service).next().is_some() => {
                    self.command("POST remove", remove(false))
                }
                // It may have nothing healthy to unbind with.
                Some(_) if !service.bindings.is_empty() && round.is_multiple_of(20) => {
                    self.command("POST remove", remove(true))
                }
                _ => {}
            }
        }
    }

    /// Whether every slot runs its one task, nothing else runs, and every node knows it.
    fn converged(&mut self) -> Result<(), String> {
        let catalog = self.catalog();
        let has_catalog = |host| {
            self.has_started(host)
                && self.hosts[host].replica().unwrap().catalog().index == catalog.index
        };
        if !(0..self.hosts.len()).all(has_catalog) || !self.history.is_quiet() {
            return Err("a node is behind".into());
        }
        if catalog.nodes.len() != self.hosts.len()
            || !catalog.nodes.values().all(|it| it.is_available())
        {
            return Err("a node is not available".into());
        }
        catalog.services.values().try_for_each(|it| settled(&catalog, it))?;
        let tasks = |name: Option<&str>| {
            let services =
                catalog.services.values().filter(|it| name.is_none_or(|name| it.name.name == name));
            BTreeSet::from_iter(services.flat_map(|it| it.tasks.keys().copied()))
        };
        let running = self
            .hosts
            .iter()
            .flat_map(|it| Vec::from_iter(it.keepers.lock().running().map(|it| it.task)));
        let mut running = Vec::from_iter(running);
        running.sort();
        if !running.iter().eq(&tasks(None)) {
            return Err(format!("{running:?} run, and {:?} should", tasks(None)));
        }
        match self.hosts.iter().find(|it| it.gateway.tasks() != tasks(Some("web"))) {
            Some(host) => Err(format!("{} routes to {:?}", host.name, host.gateway.tasks())),
            None => Ok(()),
        }
    }
}

fn needs_new_version(service: &Service) -> bool {
    let is_bad = service.target().command[1] != "good"
        || service.scale == Scale::Replicas(0)
        || !service.settings.policies.is_empty();
    let is_short = service.slots.values().any(|revision| *revision != service.rollout.target);
    let is_halted = !matches!(service.rollout.phase, Phase::Running | Phase::Completed);
    is_bad || is_halted || is_short && !service.rollout.is_active()
}

fn settled(catalog: &Catalog, service: &Service) -> Result<(), String> {
    let size = match service.scale {
        Scale::Replicas(count) => count as usize,
        Scale::Global => catalog.nodes.len(),
    };
    let is_settled = service.rollout.phase == Phase::Completed
        && service.removal.is_none()
        && !needs_new_version(service)
        && service.tasks.len() == size
        && service
            .tasks
            .values()
            .all(|it| it.is(Role::Primary) && it.revision == service.rollout.target);
    is_settled
        .then_some(())
        .ok_or(format!("{} is {:?}, with {:?}", service.name, service.rollout.phase, service.tasks))
}
