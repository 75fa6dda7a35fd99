//! What `admit` is told in `context.extra`, because its released question has no field for it.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::{Value, json};

use super::ingress::ingress_rules;
use crate::{
    catalog::Catalog,
    ids::ServiceId,
    model::{Scale, Service},
    policy::CommandKind,
};

pub(super) struct AdmitDetails<'a> {
    command: CommandKind,
    before: State<'a>,
    after: State<'a>,
}

struct State<'a> {
    catalog: &'a Catalog,
    /// Also from Traefik's labels.
    hosts: BTreeMap<ServiceId, BTreeSet<String>>,
}

/// Of one service or a whole project, with as many replicas as it can have.
#[derive(Default, Serialize)]
struct Totals {
    services: u64,
    replicas: u64,
    reserved_millicpus: u64,
    reserved_memory_bytes: u64,
    limit_millicpus: u64,
    limit_memory_bytes: u64,
    /// These replicas are in no sum of limits.
    without_cpu_limit: u64,
    without_memory_limit: u64,
    published_ports: BTreeSet<u16>,
    hosts: BTreeSet<String>,
}

impl<'a> AdmitDetails<'a> {
    pub fn new(before: &'a Catalog, after: &'a Catalog, command: CommandKind) -> Self {
        Self { command, before: State::new(before), after: State::new(after) }
    }

    pub fn of(&self, old: Option<&Service>, new: &Service) -> Value {
        let operation = match (old.map(|it| *it.is_suspended), *new.is_suspended) {
            _ if new.removal.is_some() => CommandKind::Remove.word(),
            (Some(false), true) => "suspend",
            (Some(true), false) => "resume",
            _ => self.command.word(),
        };
        let of_project =
            |it: &State| it.totals(it.catalog.services_of(&new.name.project).map(|it| &**it));
        json!({
            "operation": operation,
            "service": {"before": self.before.totals(old), "after": self.after.totals([new])},
            "project": {"before": of_project(&self.before), "after": of_project(&self.after)},
        })
    }
}

/// Has every key, for checking a policy's settings.
pub fn example_details() -> Value {
    let totals =
        Totals { published_ports: [0].into(), hosts: [String::new()].into(), ..Totals::default() };
    let change = json!({"before": totals, "after": totals});
    json!({"operation": "", "service": change, "project": change})
}

impl<'a> State<'a> {
    fn new(catalog: &'a Catalog) -> Self {
        let hosts = ingress_rules(catalog).into_iter().map(|it| {
            (it.service.id, it.current().rules.iter().map(|rule| rule.host.clone()).collect())
        });
        Self { catalog, hosts: hosts.collect() }
    }

    fn totals<'s>(&self, services: impl IntoIterator<Item = &'s Service>) -> Totals {
        let mut sum = Totals::default();
        for service in services.into_iter().filter(|it| it.removal.is_none()) {
            let (template, replicas) = (service.target(), self.most_replicas(service));
            let add =
                |sum: &mut u64, each: u64| *sum = sum.saturating_add(each.saturating_mul(replicas));
            sum.services += 1;
            add(&mut sum.replicas, 1);
            add(&mut sum.reserved_millicpus, template.reservations.millicpus);
            add(&mut sum.reserved_memory_bytes, template.reservations.memory);
            add(&mut sum.limit_millicpus, template.limits.millicpus.unwrap_or(0));
            add(&mut sum.limit_memory_bytes, template.limits.memory.unwrap_or(0));
            add(&mut sum.without_cpu_limit, template.limits.millicpus.is_none().into());
            add(&mut sum.without_memory_limit, template.limits.memory.is_none().into());
            sum.published_ports.extend(template.ports().filter_map(|it| it.published));
            sum.hosts.extend(self.hosts.get(&service.id).into_iter().flatten().cloned());
        }
        sum
    }

    fn most_replicas(&self, service: &Service) -> u64 {
        let settings = &service.settings;
        let of_runs = settings.schedule.as_ref().and_then(|it| it.replicas);
        match service.scale {
            _ if *service.is_suspended => 0,
            Scale::Global => self.catalog.nodes.len() as u64,
            Scale::Replicas(count) => {
                let most = [settings.scale_bounds.map(|it| it.max), of_runs];
                most.into_iter().flatten().fold(count, u32::max).into()
            }
        }
    }
}
