//! What `admit` is told in `context.extra`, because its released question has no field for it.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::{Value, json};

use super::ingress::ingress_rules;
use crate::{
    catalog::Catalog,
    ids::ServiceId,
    model::{Phase, Scale, Service, Template},
    policy::{CommandKind, Hook},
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
        let of_project = |it: &State| {
            it.totals(it.catalog.services_of(&new.name.project).map(|it| &**it), |service| {
                it.possible_templates(service)
            })
        };
        let before = self.before.totals(old, |it| vec![it.target()]);
        let after = self.after.totals([new], |it| vec![it.target()]);
        json!({
            "operation": operation,
            "service": {"before": before, "after": after},
            "project": {"before": of_project(&self.before), "after": of_project(&self.after)},
        })
    }
}

/// Has every key, for checking a policy's settings.
pub fn example_details() -> Value {
    let totals =
        Totals { published_ports: [0].into(), hosts: [String::new()].into(), ..Totals::default() };
    let commands = CommandKind::WORDS.iter().map(|(word, _)| *word);
    let operations = Vec::from_iter(commands.chain(["suspend", "resume"])).join("|");
    let change = json!({"before": totals, "after": totals});
    json!({"operation": operations, "service": change, "project": change})
}

impl<'a> State<'a> {
    fn new(catalog: &'a Catalog) -> Self {
        let hosts = ingress_rules(catalog).into_iter().map(|it| {
            (it.service.id, it.current().rules.iter().map(|rule| rule.host.clone()).collect())
        });
        Self { catalog, hosts: hosts.collect() }
    }

    fn totals<'s>(
        &self,
        services: impl IntoIterator<Item = &'s Service>,
        templates_of: impl Fn(&'s Service) -> Vec<&'s Template>,
    ) -> Totals {
        let mut sum = Totals::default();
        for service in services.into_iter().filter(|it| it.removal.is_none()) {
            let (templates, replicas) = (templates_of(service), self.most_replicas(service));
            let add = |sum: &mut u64, each: fn(&Template) -> u64| {
                let most = templates.iter().map(|it| each(it)).max().unwrap_or(0);
                *sum = sum.saturating_add(most.saturating_mul(replicas));
            };
            sum.services += 1;
            add(&mut sum.replicas, |_| 1);
            add(&mut sum.reserved_millicpus, |it| it.reservations.millicpus);
            add(&mut sum.reserved_memory_bytes, |it| it.reservations.memory);
            add(&mut sum.limit_millicpus, |it| it.limits.millicpus.unwrap_or(0));
            add(&mut sum.limit_memory_bytes, |it| it.limits.memory.unwrap_or(0));
            add(&mut sum.without_cpu_limit, |it| it.limits.millicpus.is_none().into());
            add(&mut sum.without_memory_limit, |it| it.limits.memory.is_none().into());
            sum.published_ports.extend(service.target().ports().filter_map(|it| it.published));
            sum.hosts.extend(self.hosts.get(&service.id).into_iter().flatten().cloned());
        }
        sum
    }

    /// A rollout that waits or halts leaves slots on older revisions, and gives those to new slots.
    fn possible_templates<'s>(&self, service: &'s Service) -> Vec<&'s Template> {
        let (rollout, policies) = (&service.rollout, &self.catalog.policies);
        let goes_at_once = rollout.id == self.catalog.index
            && ![Hook::Pace, Hook::Judge].iter().any(|it| policies.is_chosen(service, *it));
        let older = service.slots.values().copied().chain(service.newest_stable(None));
        let older = older.filter(|_| !goes_at_once && rollout.phase() != Phase::Completed);
        older.chain([rollout.target]).map(|it| &**service.template(it)).collect()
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
