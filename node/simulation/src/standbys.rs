//! What homes and standbys do about their copies. No data is copied: a copy only has an age.

use std::{collections::BTreeMap, time::Duration};

use mesh_core::{
    catalog::{
        Catalog, Command, OfferedCopy, Outage, StandbyCommand, StandbySet, StandbyStage,
        view::standby::{self, Duty, Standing, WantedSet, volumes_wanting_standby},
    },
    ids::NodeId,
    time::{Timestamp, millis},
};

pub struct Standbys<'a> {
    pub catalog: &'a Catalog,
    pub now: Timestamp,
    /// When each node that is cut off lost contact.
    pub cut_off: BTreeMap<NodeId, Timestamp>,
    /// By default, a copy is just about to be renewed.
    pub age: Option<Duration>,
}

impl Standbys<'_> {
    /// What some node would propose now.
    pub fn next_command(&self) -> Option<Command> {
        let mut nodes = self.catalog.nodes.keys().filter(|it| !self.cut_off.contains_key(it));
        nodes.find_map(|&node| {
            let mut sets = self.catalog.standbys.values();
            let as_standby =
                |set: &StandbySet| Some(Command::Standby(set.id, self.duty(set, node)?));
            sets.find_map(|it| as_standby(it)).or_else(|| self.choose_standbys(node))
        })
    }

    fn choose_standbys(&self, home: NodeId) -> Option<Command> {
        volumes_wanting_standby(self.catalog, home).into_iter().find_map(|name| {
            let (wanted, set) =
                (WantedSet::of(self.catalog, name).ok()??, self.catalog.standbys.of_volume(name));
            let (age, idle_for) = (Some(Duration::ZERO), Duration::ZERO);
            let chosen = set.iter().flat_map(|it| &it.nodes);
            let standings =
                chosen.map(|it| (*it, Standing::Chosen { age, idle_for, problem: None }));
            let (nodes, volumes) =
                (wanted.review(&standings.collect(), false, self.now).nodes, wanted.volumes);
            let is_settled = set.is_some_and(|it| {
                it.stage != StandbyStage::Active || (&it.nodes, &it.volumes) == (&nodes, &volumes)
            });
            let id = set.map_or(self.catalog.index.into(), |it| it.id);
            (!is_settled)
                .then_some(Command::Standby(id, StandbyCommand::Assign { home, volumes, nodes }))
        })
    }

    fn duty(&self, set: &StandbySet, node: NodeId) -> Option<StandbyCommand> {
        Some(match Duty::of(self.catalog, set.id, node) {
            Duty::Offer => {
                let (home, term) = (set.home, set.term);
                let at_cut = self.age.unwrap_or_else(|| standby::interval_of(self.catalog, set));
                let since_cut = self.now.since(*self.cut_off.get(&home)?);
                let age = at_cut.saturating_add(since_cut);
                let at = Timestamp(self.now.0.saturating_sub(millis(age)));
                let loss = standby::loss(self.catalog, home, age, Duration::ZERO);
                let (outage, copy) =
                    (Outage::of(self.catalog, home)?, Some(OfferedCopy { at, loss }));
                StandbyCommand::Offer { node, term, home, outage, copy }
            }
            Duty::FailOver(offer) => StandbyCommand::FailOver { offer, by_hand: false },
            Duty::Install => StandbyCommand::Installed { node, set_aside: BTreeMap::new() },
            Duty::SetAside => StandbyCommand::SetAside { node, names: BTreeMap::new() },
            Duty::Follow { .. } | Duty::Wait | Duty::Delete => return None,
        })
    }
}
