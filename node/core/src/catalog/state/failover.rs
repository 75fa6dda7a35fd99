//! Which standby copies a lost home's volumes could fail over to, and what must hold first.

use std::{collections::BTreeSet, time::Duration};

use super::{
    Catalog, Result,
    move_plan::{MovePlan, check_destination, group_of},
    refuse,
    standbys::{Offer, OfferedCopy, StandbySet},
    unfit::Unfit,
};
use crate::{
    ids::{Index, NodeId},
    model::{Presence, Reprieve, Role, StandbyPolicy, Task},
    text,
};

/// A copy that the volumes could fail over to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct UsableCopy {
    pub node: NodeId,
    pub offer: Index,
    pub copy: OfferedCopy,
}

pub struct Failover<'a> {
    catalog: &'a Catalog,
    pub set: &'a StandbySet,
    /// The most that a policy may accept.
    pub max_loss: Option<Duration>,
    /// With the least loss first.
    pub copies: Vec<UsableCopy>,
    /// The other standbys. Each reason completes "the node …".
    pub unusable: Vec<(NodeId, String)>,
    plan: MovePlan,
}

/// The strictest of what the services of `plan` say about its volumes, if any says anything.
pub fn standby_policy(catalog: &Catalog, plan: &MovePlan) -> Option<StandbyPolicy> {
    let declared = plan.slots.keys().flat_map(|id| catalog.services[id].settings.standbys.values());
    declared.copied().reduce(StandbyPolicy::strictest)
}

/// The volumes of `plan` that have data on its node.
pub fn volumes_at_home(catalog: &Catalog, plan: &MovePlan) -> BTreeSet<String> {
    let is_there = |name: &&String| catalog.volume(name).is_ok_and(|it| it.home == Some(plan.from));
    plan.volumes.iter().filter(is_there).cloned().collect()
}

impl<'a> Failover<'a> {
    /// Fails if the services could not run on any copy.
    pub fn of(catalog: &'a Catalog, set: &'a StandbySet) -> Result<Self> {
        let plan = group_of(catalog, set.volumes.clone(), set.home)?;
        if let Some(other) = volumes_at_home(catalog, &plan).difference(&set.volumes).next() {
            refuse!("volume {other} would have to fail over too, and has no standby copy yet");
        }
        let (mut copies, mut unusable) = (Vec::new(), Vec::new());
        for node in set.nodes.iter().filter_map(|id| catalog.nodes.get(id)) {
            let usable = match (node.presence, set.offers.get(&node.id)) {
                (Presence::Lost { .. }, _) => Err(Unfit::Lost.to_string()),
                (Presence::Away, _) => Err(Unfit::Away.to_string()),
                (_, None) => Err("has not reported its copy yet".into()),
                (_, Some(Offer { copy: None, .. })) => Err("has no complete copy".into()),
                (_, Some(&Offer { id: offer, copy: Some(copy) })) => {
                    let fits = check_destination(catalog, &plan, set.in_engine, node);
                    fits.map(|()| UsableCopy { node: node.id, offer, copy })
                }
            };
            match usable {
                Ok(copy) => copies.push(copy),
                Err(why) => unusable.push((node.id, why)),
            }
        }
        copies.sort_by_key(|it| (it.copy.loss, it.node));
        let max_loss = standby_policy(catalog, &plan).and_then(|it| it.max_loss);
        Ok(Self { catalog, set, max_loss, copies, unusable, plan })
    }

    /// Whether the leases of the home's tasks have run out. A home is not forgotten before that.
    pub fn is_fenced(&self) -> bool {
        self.catalog.nodes.get(&self.set.home).is_none_or(|it| it.is_fenced())
    }

    /// The file's limit, which binds every policy.
    pub fn check_loss(&self, copy: &UsableCopy) -> Result<()> {
        match self.max_loss {
            None => refuse!("without `max_loss`, only `meshnode volume failover` fails over"),
            Some(most) if copy.copy.loss > most => refuse!(
                "the copy on {} could lose {} of writes, and `max_loss` is {}",
                self.catalog.node_name(copy.node),
                text::seconds(copy.copy.loss),
                text::duration(most)
            ),
            Some(_) => Ok(()),
        }
    }

    /// The tasks that wait for the volumes. `on-node-lost` is asked about each.
    fn waiting_tasks(&self) -> impl Iterator<Item = &Task> {
        self.plan.slots.iter().flat_map(|(id, slots)| {
            let tasks = self.catalog.services[id].tasks.values();
            tasks.filter(|it| it.is(Role::Primary) && it.end.is_none() && slots.contains(&it.slot))
        })
    }

    /// The best copy, if every waiting task's policy has accepted it.
    pub fn accepted_copy(&self) -> Option<&UsableCopy> {
        let best = self.copies.first().filter(|it| self.check_loss(it).is_ok())?;
        let accepted = Some(Reprieve::Standby { offer: Some(best.offer), is_accepted: true });
        let mut tasks = self.waiting_tasks().peekable();
        (tasks.peek().is_some() && tasks.all(|it| it.reprieve == accepted)).then_some(best)
    }
}
