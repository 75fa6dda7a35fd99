//! What the catalog asks of one copy of a replicated service.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{
    catalog::Catalog,
    model::{
        CopyState, Member, Origin, Position, Presence, RecipeStep, Repair, Replication, Role,
        Service, Stage, Task,
    },
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Duty {
    pub replication: Arc<Replication>,
    pub member: Member,
    pub is_primary: bool,
    /// The primary's daemon has stopped, so its host may be about to shut down.
    pub is_primary_away: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Order {
    Fence,
    Lead,
    Follow(SocketAddr),
}

/// What brings a copy closer to its order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Next {
    Run(RecipeStep),
    SetAside,
}

impl Duty {
    pub(super) fn of(catalog: &Catalog, service: &Service, task: &Task) -> Option<Self> {
        service.template(task.revision).recipe.as_ref()?;
        let replication = service.replication.as_ref()?.clone();
        let home = service.homes.get(&replication.primary).and_then(|it| catalog.nodes.get(it));
        Some(Self {
            member: Member { slot: task.slot, node: catalog.nodes.get(&task.node?)?.first_id() },
            is_primary: task.slot == replication.primary
                && task.role == Role::Primary
                && home.map(|it| it.id) == task.node,
            is_primary_away: home.is_some_and(|it| it.presence == Presence::Away),
            replication,
        })
    }

    /// A primary that has no replicas can have no successor.
    pub fn needs_lease(&self) -> bool {
        self.is_primary && self.replication.quorum.waits
    }

    pub(super) fn order(&self) -> Order {
        match self.replication.stage {
            Stage::Promoting(_) | Stage::Serving { .. } if self.is_primary => Order::Lead,
            Stage::Serving { address } | Stage::HandingOver { address, .. } if !self.is_primary => {
                address.map_or(Order::Fence, Order::Follow)
            }
            _ => Order::Fence,
        }
    }

    /// `is_done` if a command has already succeeded for this sequence number.
    pub(super) fn next(&self, copy: &Position, is_done: bool) -> Next {
        let Replication { timelines, quorum, .. } = &*self.replication;
        let until = |state, step| match is_done && copy.state == state {
            true => Next::Run(RecipeStep::Position),
            false => Next::Run(step),
        };
        // The catalog has been restored to before this copy's term, and must hold an election.
        let is_ahead = copy.term > timelines.term() && quorum.witnesses.contains(&self.member);
        let is_final = copy.state == CopyState::Fenced || copy.is_empty();
        let may_diverge = copy.state == CopyState::Primary || !timelines.is_current(copy.term);
        match self.order() {
            _ if copy.state == CopyState::Copying => Next::Run(RecipeStep::Position),
            Order::Lead if self.may_lead(copy) => until(CopyState::Primary, RecipeStep::Promote),
            Order::Follow(_) if !is_ahead && (is_final || !may_diverge) => {
                match timelines.repair(self.member.slot, copy) {
                    Repair::None => until(CopyState::Following, RecipeStep::Follow),
                    Repair::Rewind => Next::Run(RecipeStep::Rewind),
                    Repair::Clone => Next::Run(RecipeStep::Clone),
                    Repair::SetAside => Next::SetAside,
                }
            }
            _ if copy.is_empty() => until(CopyState::Empty, RecipeStep::Fence),
            _ => until(CopyState::Fenced, RecipeStep::Fence),
        }
    }

    /// Whether the volume still holds what was elected. Otherwise its replicas would copy the loss.
    fn may_lead(&self, copy: &Position) -> bool {
        let Replication { stage, timelines, .. } = &*self.replication;
        match stage {
            Stage::Promoting(Origin::Empty) => true,
            Stage::Promoting(Origin::Existing) => !copy.is_empty(),
            // A `follow` that was under way during a handover may have raised its term.
            Stage::Promoting(Origin::Elected(term)) => !copy.is_empty() && copy.term >= *term,
            // An asynchronous database may restart with less than its replicas have.
            _ if !timelines.is_synchronous => copy.state == CopyState::Primary,
            _ => !copy.is_empty() && timelines.is_current(copy.term),
        }
    }

    /// For a recipe's command.
    pub fn environment(&self, step: RecipeStep) -> BTreeMap<String, String> {
        let Replication { sequence, stage, timelines, quorum, .. } = &*self.replication;
        let mut variables = vec![
            ("MESH_SEQUENCE", sequence.to_string()),
            ("MESH_TERM", timelines.term().to_string()),
            ("MESH_COPY", self.member.to_string()),
        ];
        match self.order() {
            Order::Lead => variables.extend([
                ("MESH_INITIALIZE", (*stage == Stage::Promoting(Origin::Empty)).to_string()),
                ("MESH_WAIT_FOR_REPLICA", quorum.waits.to_string()),
                (
                    "MESH_REPLICAS",
                    Vec::from_iter(quorum.counted.iter().map(Member::to_string)).join(","),
                ),
            ]),
            Order::Follow(primary) => variables.extend([
                ("MESH_PRIMARY_HOST", primary.ip().to_string()),
                ("MESH_PRIMARY_PORT", primary.port().to_string()),
            ]),
            Order::Fence => {}
        }
        let is_rejoin = matches!(step, RecipeStep::Rewind | RecipeStep::Clone);
        variables.extend(is_rejoin.then(|| ("MESH_REJOIN", step.to_string())));
        variables.into_iter().map(|(name, value)| (name.into(), value)).collect()
    }
}
