//! Which of a home's volumes need standby copies, and which nodes should keep them.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use crate::{
    catalog::{Catalog, MovePlan, StandbySet, Unfit, state},
    ids::{NodeId, mix},
    model::{Node, Presence, StandbyPolicy},
    text,
    time::Timestamp,
};

/// Volumes that their files want copied together.
pub struct WantedSet<'a> {
    catalog: &'a Catalog,
    pub home: &'a Node,
    pub plan: MovePlan,
    pub volumes: BTreeSet<String>,
    pub in_engine: bool,
    pub policy: StandbyPolicy,
}

/// What a home knows of a node that is, or could be, one of its standbys.
#[derive(Clone, Debug)]
pub enum Standing {
    Chosen {
        /// Of its copy, if that is whole.
        age: Option<Duration>,
        /// How long it has made no progress.
        idle_for: Duration,
        problem: Option<String>,
    },
    /// The reason completes "the node …".
    Refused(String),
}

#[derive(Debug, PartialEq)]
pub struct Review {
    /// The nodes that the set should have. It keeps a node until a better one has a copy.
    pub nodes: BTreeSet<NodeId>,
    pub behind: Option<String>,
}

/// The volumes on `home` for which some file asks for a standby.
pub fn volumes_wanting_standby(catalog: &Catalog, home: NodeId) -> Vec<&String> {
    let declared =
        Vec::from_iter(catalog.services.values().flat_map(|it| it.settings.standbys.keys()));
    let own = state::volumes_homed_on(catalog, home).take_while(|_| !declared.is_empty());
    let is_declared = |name: &&String| declared.iter().any(|it| state::may_be_equal(it, name));
    own.map(|(name, _)| name).filter(is_declared).collect()
}

impl<'a> WantedSet<'a> {
    /// The set that the volume `name` belongs in. `None` if it needs no copy.
    pub fn of(catalog: &'a Catalog, name: &str) -> state::Result<Option<Self>> {
        let volume = catalog.volume(name)?;
        let Some(home) = volume.home.and_then(|it| catalog.nodes.get(&it)) else { return Ok(None) };
        let plan = state::group_of(catalog, [name.into()].into(), home.id)?;
        let (volumes, in_engine) = (state::volumes_at_home(catalog, &plan), volume.in_engine);
        let policy = state::standby_policy(catalog, &plan);
        Ok(policy.map(|policy| Self { catalog, home, plan, volumes, in_engine, policy }))
    }

    /// Whether `node` could take over. The error completes "the node …".
    pub fn fit(&self, node: &Node) -> Result<(), String> {
        if node.is_lost() {
            return Err(Unfit::Lost.to_string());
        }
        // A restart is no reason to choose another node.
        let node = Node { presence: Presence::Alive, ..node.clone() };
        state::check_destination(self.catalog, &self.plan, self.in_engine, &node)
    }

    /// With `is_home_failing`, no other node would do better than those that are behind.
    pub fn review(
        &self,
        standings: &BTreeMap<NodeId, Standing>,
        is_home_failing: bool,
        now: Timestamp,
    ) -> Review {
        let limit = self.policy.age_limit(self.home);
        let (mut fitting, mut troubles) = (Vec::new(), Vec::new());
        let mut is_any_late = false;
        for node in self.catalog.nodes.values().filter(|it| it.id != self.home.id) {
            let standing = standings.get(&node.id);
            let late = standing.and_then(|it| it.lateness(limit));
            let fit = self.fit(node).and_then(|()| match standing {
                Some(Standing::Chosen { .. }) => Ok(()),
                Some(Standing::Refused(why)) => Err(why.clone()),
                None if node.presence == Presence::Away => Err(Unfit::Away.to_string()),
                None if node.flaps.quarantined_until() > now => Err(Unfit::Quarantined.to_string()),
                None => Ok(()),
            });
            is_any_late |= late.is_some();
            let is_failing = late.is_some() && !is_home_failing;
            fitting.extend(fit.is_ok().then_some((&**node, is_failing)));
            let trouble = fit.err().or(late).map(|why| format!("{} {why}", node.name()));
            // The standbys' own troubles come first.
            let is_chosen = matches!(standing, Some(Standing::Chosen { .. }));
            troubles.extend(trouble.map(|it| (!is_chosen, it)));
        }

        let best = self.best_of(fitting, standings);
        let is_recent = |id: &&NodeId| standings.get(id).is_some_and(|it| it.is_recent(limit));
        let copies = self.policy.copies as usize;
        if best.iter().filter(is_recent).count() == copies {
            return Review { nodes: best, behind: None };
        }
        troubles.sort();
        let behind = (is_any_late || best.len() < copies).then(|| match &troubles[..] {
            [] => format!("the mesh needs {} for them", text::count(copies + 1, "node")),
            _ => Vec::from_iter(troubles.into_iter().take(4).map(|(_, it)| it)).join("; "),
        });
        let chosen = standings.iter().filter(|(_, it)| matches!(it, Standing::Chosen { .. }));
        Review { nodes: chosen.map(|(id, _)| *id).chain(best).collect(), behind }
    }

    /// Each of `fitting` comes with whether it has been failing as a standby.
    fn best_of(
        &self,
        mut fitting: Vec<(&Node, bool)>,
        standings: &BTreeMap<NodeId, Standing>,
    ) -> BTreeSet<NodeId> {
        let mut load = BTreeMap::<NodeId, usize>::new();
        for node in self.catalog.standbys.in_use().flat_map(|it| &it.nodes) {
            *load.entry(*node).or_default() += 1;
        }
        // Other data under a volume's name would have to be renamed.
        let has_other_data = |node| {
            let mut volumes = self.volumes.iter().filter_map(|it| self.catalog.volume(it).ok());
            volumes.any(|it| it.has_other_data_on(node))
        };
        let (mut best, mut zones) = (BTreeSet::new(), vec![self.home.zone()]);
        for _ in 0..self.policy.copies {
            let rank = |(node, is_failing): &(&Node, bool)| {
                let progress = match standings.get(&node.id) {
                    Some(Standing::Chosen { age: Some(_), .. }) => 0,
                    Some(_) => 1,
                    None => 2,
                };
                let work = (load.get(&node.id), self.catalog.ledger().tasks_on(node.id));
                let quality = (*is_failing, zones.contains(&node.zone()), progress);
                (quality, has_other_data(node.id), work, mix(&[self.home.id.0, node.id.0]))
            };
            let Some(at) = (0..fitting.len()).min_by_key(|at| rank(&fitting[*at])) else { break };
            let (node, _) = fitting.swap_remove(at);
            best.insert(node.id);
            zones.push(node.zone());
        }
        best
    }
}

impl Standing {
    fn is_recent(&self, limit: Duration) -> bool {
        matches!(self, Self::Chosen { age: Some(age), .. } if *age <= limit)
    }

    /// Completes "the node …".
    fn lateness(&self, limit: Duration) -> Option<String> {
        let Self::Chosen { idle_for, problem, .. } = self else { return None };
        (*idle_for > limit).then(|| match problem {
            Some(problem) => format!("cannot renew its copy: {problem}"),
            None => format!("has not renewed its copy for over {}", text::seconds(limit)),
        })
    }
}

/// How often the copies of `set` are to be renewed.
pub fn interval_of(catalog: &Catalog, set: &StandbySet) -> Duration {
    let wanted = set.volumes.first().and_then(|it| WantedSet::of(catalog, it).ok()?);
    wanted.map_or(StandbyPolicy::default().every, |it| it.policy.interval(it.home))
}
