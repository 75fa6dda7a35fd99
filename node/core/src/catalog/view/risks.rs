//! What would stop, and what would be lost, if a node died now.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    backups::{self, Source, Timetable},
    data::waits_for_lost_data,
    replication::survives_a_loss,
    standby::{WantedSet, set_of},
};
use crate::{
    catalog::{Catalog, Location, NodeCapacity, StandbySet},
    ids::{NodeId, SlotNo, StandbyId},
    model::{Replication, Role, Scale, Service},
    policy::Reschedule,
    text,
    time::Timestamp,
    words::words,
};

/// The age of each whole standby copy, as its node has reported.
pub type StandbyAges = BTreeMap<(StandbyId, NodeId), Duration>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NodeRisk {
    pub node: String,
    /// The mesh would have no quorum, so nothing would be rescheduled or fail over.
    pub loses_quorum: bool,
    pub stops: Vec<Stoppage>,
    pub loses: Vec<DataLoss>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Stoppage {
    pub service: String,
    /// Empty if the whole service would stop.
    pub slots: Vec<SlotNo>,
    pub recovery: Recovery,
    /// The same, for people.
    pub message: String,
}

words! {
    /// How a service would run again, by what its file says. A policy may decide otherwise.
    Recovery {
        Rescheduled = "rescheduled",
        Failover = "failover",
        ManualFailover = "manual-failover",
        /// It waits for the node, or for a person.
        None = "none",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DataLoss {
    /// A volume, or a host path.
    pub name: String,
    pub best_copy: BestCopy,
    /// The age of that copy.
    pub age_seconds: Option<u64>,
    /// The same, for people.
    pub message: String,
}

words! {
    BestCopy {
        Standby = "standby",
        Backup = "backup",
        None = "none",
    }
}

impl NodeRisk {
    /// Whether the mesh would not get over the loss by itself.
    pub fn is_single_point_of_failure(&self) -> bool {
        let needs_person = |it: &Stoppage| it.recovery >= Recovery::ManualFailover;
        self.stops.iter().any(needs_person)
            || self.loses.iter().any(|it| it.best_copy != BestCopy::Standby)
    }
}

struct Assessment<'a> {
    catalog: &'a Catalog,
    ages: &'a StandbyAges,
    now: Timestamp,
}

/// For each node that is not lost, by name.
pub fn risks(
    catalog: &Catalog,
    voters: &BTreeSet<NodeId>,
    ages: &StandbyAges,
    now: Timestamp,
) -> Vec<NodeRisk> {
    let live_voters = voters.iter().filter(|it| !catalog.is_out_of_reach(**it)).count();
    let mut risks = BTreeMap::new();
    for node in catalog.nodes.values().filter(|it| !it.is_lost()) {
        let left = live_voters - usize::from(voters.contains(&node.id));
        let (name, loses_quorum) = (node.name().into(), left * 2 <= voters.len());
        risks.insert(node.id, NodeRisk { node: name, loses_quorum, ..NodeRisk::default() });
    }
    let (assessment, sources) = (Assessment { catalog, ages, now }, backups::sources(catalog));
    let is_replicated = |source: &&Source| {
        let mut users = source.users.iter().filter_map(|(id, _)| catalog.services.get(id));
        users.any(|it| survives_a_loss(catalog, it))
    };
    for source in sources.iter().filter(|it| !is_replicated(it)) {
        let risk = risks.get_mut(&source.node);
        risk.into_iter().for_each(|it| it.loses.push(assessment.loss_of(source)));
    }
    for service in catalog.services_by_name() {
        let nodes = slots_by_node(service);
        for (node, slots) in &nodes {
            let Some(risk) = risks.get_mut(node) else { continue };
            let is_whole = nodes.len() == 1;
            risk.stops.extend(assessment.stoppage(
                service,
                *node,
                slots,
                is_whole,
                risk.loses_quorum,
            ));
            for path in service.target().data_paths() {
                let location = Location::HostPath(path.clone());
                if !sources.iter().any(|it| (it.node, &it.location) == (*node, &location))
                    && risk.loses.iter().all(|it| it.name != *path)
                {
                    risk.loses.push(DataLoss::new(path, BestCopy::None, None));
                }
            }
        }
    }
    let mut risks = Vec::from_iter(risks.into_values());
    risks.sort_by(|a, b| a.node.cmp(&b.node));
    risks
}

/// Where each slot runs. Those of a scheduled service are where its next run has to.
fn slots_by_node(service: &Service) -> BTreeMap<NodeId, Vec<SlotNo>> {
    let tasks = service.tasks.values().filter(|it| it.is(Role::Primary) && it.end.is_none());
    let running = tasks.filter_map(|it| Some((it.slot, it.node?)));
    let pinned = service.homes.iter().filter(|_| service.is_scheduled() && !service.is_stopped());
    let mut nodes = BTreeMap::<_, Vec<_>>::new();
    for (slot, node) in
        BTreeMap::from_iter(pinned.map(|(slot, node)| (*slot, *node)).chain(running))
    {
        nodes.entry(node).or_default().push(slot);
    }
    nodes
}

impl Assessment<'_> {
    /// `None` if the service would go on serving, and replace `slots` by itself.
    fn stoppage(
        &self,
        service: &Service,
        node: NodeId,
        slots: &[SlotNo],
        is_whole: bool,
        loses_quorum: bool,
    ) -> Option<Stoppage> {
        let (catalog, template) = (self.catalog, service.target());
        let has_data = waits_for_lost_data(catalog, service) && service.keeps_data_on(node);
        let stays = service.settings.reschedule == Reschedule::Never;
        if !is_whole && (service.scale == Scale::Global || !has_data && !stays) {
            return None;
        }
        if let Some(replication) = &*service.replication {
            return self.stoppage_of_copy(service, replication, slots, loses_quorum);
        }
        let fits_elsewhere = || {
            let mut others = catalog.nodes.values().filter(|it| it.id != node);
            let mut template = (**template).clone();
            // What it runs beside is rescheduled too.
            template.placement.with.clear();
            others.any(|it| NodeCapacity::new(catalog, service, it).admits(&template).is_ok())
        };
        let of_slot = |slot: &SlotNo| {
            let set = set_of(catalog, template, *slot);
            set.and_then(|it| self.best_standby(it)).map_or(Recovery::None, |(_, it)| it)
        };
        let recovery = match has_data {
            _ if loses_quorum || service.scale == Scale::Global => Recovery::None,
            true if stays => slots.iter().map(of_slot).max()?.max(Recovery::ManualFailover),
            true => slots.iter().map(of_slot).max()?,
            false if !stays && fits_elsewhere() => Recovery::Rescheduled,
            false => Recovery::None,
        };
        let slots = if is_whole { Vec::new() } else { slots.to_vec() };
        let subject = match is_whole {
            true => service.name.to_string(),
            false => text::list(slots.iter().map(|slot| format!("{}.{slot}", service.name))),
        };
        let until = match recovery {
            Recovery::Rescheduled => "it is rescheduled",
            Recovery::Failover => "it fails over",
            Recovery::ManualFailover => "you run `meshnode volume failover`",
            Recovery::None => "the node returns or you step in",
        };
        let message = format!("{subject} would stop until {until}");
        Some(Stoppage { service: service.name.to_string(), slots, recovery, message })
    }

    fn stoppage_of_copy(
        &self,
        service: &Service,
        Replication { primary, quorum, timelines, .. }: &Replication,
        slots: &[SlotNo],
        loses_quorum: bool,
    ) -> Option<Stoppage> {
        let has_acknowledger = quorum.counted.len() > 1 || !timelines.is_synchronous;
        let is_needed =
            quorum.counted.iter().any(|it| slots.contains(&it.slot)) && !has_acknowledger;
        let goes_on = survives_a_loss(self.catalog, service) && has_acknowledger && !loses_quorum;
        let (recovery, until) = match slots.contains(primary) {
            true if goes_on => (Recovery::Failover, "it fails over"),
            false if !(is_needed || loses_quorum && quorum.waits) => return None,
            _ => (Recovery::None, "the node returns or you step in"),
        };
        let message = format!("{} would take no writes until {until}", service.name);
        Some(Stoppage { service: service.name.to_string(), slots: Vec::new(), recovery, message })
    }

    /// The age of the newest copy whose node could take over, and who would decide that.
    fn best_standby(&self, set: &StandbySet) -> Option<(Duration, Recovery)> {
        let wanted = WantedSet::of(self.catalog.whole(), set.volumes.first()?).ok()??;
        let nodes = set.nodes.iter().filter_map(|it| self.catalog.nodes.get(it));
        let usable = nodes.filter(|it| wanted.fit(it).is_ok());
        let age = usable.filter_map(|it| self.ages.get(&(set.id, it.id)).copied()).min()?;
        let is_automatic = wanted.policy.allows_failover(wanted.home, age);
        Some((age, if is_automatic { Recovery::Failover } else { Recovery::ManualFailover }))
    }

    fn loss_of(&self, source: &Source) -> DataLoss {
        let name = source.location.key();
        let standby = self.catalog.standbys.of_volume(name).and_then(|it| self.best_standby(it));
        let backup = || Some(self.now.since(Timetable::of(self.catalog, source)?.newest()?));
        match (standby, backup()) {
            (Some((age, _)), _) => DataLoss::new(name, BestCopy::Standby, Some(age)),
            (None, Some(age)) => DataLoss::new(name, BestCopy::Backup, Some(age)),
            (None, None) => DataLoss::new(name, BestCopy::None, None),
        }
    }
}

impl DataLoss {
    fn new(name: &str, best_copy: BestCopy, age: Option<Duration>) -> Self {
        let subject = if name.starts_with('/') { name.into() } else { format!("volume {name}") };
        let copy = if best_copy == BestCopy::Standby { "standby copy" } else { "last backup" };
        let message = match age.map(text::seconds) {
            Some(age) => format!("{subject} would lose the {age} of writes since its {copy}"),
            None => format!("{subject} would be lost, as it has no backup or standby copy"),
        };
        Self { name: name.into(), best_copy, age_seconds: age.map(|it| it.as_secs()), message }
    }
}
