//! The slots' copies, as their agents report them.

use mesh_core::{
    ids::SlotNo,
    model::{
        CopyReport, CopyState, Intent, Member, Node, Position, Presence, Replication, Scale, Stage,
        Task, TaskState,
    },
    text,
};

use crate::Draft;

pub struct Copies<'d> {
    pub draft: &'d Draft<'d>,
    pub replication: &'d Replication,
}

#[derive(Clone, Copy)]
pub struct ReportedCopy<'d> {
    pub member: Member,
    pub task: &'d Task,
    pub node: &'d Node,
    pub position: Position,
    pub report: &'d CopyReport,
}

impl<'d> Copies<'d> {
    pub fn new(draft: &'d Draft<'d>, replication: &'d Replication) -> Self {
        Self { draft, replication }
    }

    pub fn of(&self, slot: SlotNo) -> Option<ReportedCopy<'d>> {
        let task = self.draft.primary(slot).filter(|it| it.intent == Intent::Run)?;
        let (node, report) = (self.draft.node_of(task)?, self.draft.report(task)?.copy.as_ref()?);
        let member = Member { slot, node: node.first_id() };
        Some(ReportedCopy { member, task, node, position: report.position, report })
    }

    pub fn all(&self) -> impl Iterator<Item = ReportedCopy<'d>> {
        self.draft.slots().filter_map(|slot| self.of(slot))
    }

    /// Only if it is in `state` because of the latest change to the record.
    pub fn confirmed(&self, slot: SlotNo, state: CopyState) -> Option<ReportedCopy<'d>> {
        self.of(slot).filter(|it| {
            it.position.state == state && it.report.sequence == Some(self.replication.sequence)
        })
    }

    /// The copy's position, if that can no longer change.
    pub fn answer(&self, slot: SlotNo) -> Option<ReportedCopy<'d>> {
        self.confirmed(slot, CopyState::Fenced).or_else(|| self.confirmed(slot, CopyState::Empty))
    }

    /// The replicas that are keeping up with the primary.
    pub fn followers(&self) -> impl Iterator<Item = ReportedCopy<'d>> {
        self.all().filter(|it| {
            it.position.state == CopyState::Following
                && it.report.sequence.is_some()
                && it.member.slot != self.replication.primary
                && self.replication.timelines.is_current(it.position.term)
        })
    }

    pub fn is_primary_sound(&self) -> bool {
        let primary = self.of(self.replication.primary);
        matches!(self.replication.stage, Stage::Serving { .. })
            && primary.is_some_and(|it| {
                it.position.state == CopyState::Primary
                    && self.draft.state(it.task) == TaskState::Running
            })
    }

    /// The node that has the slot's volume, unless that has been removed.
    pub fn home(&self, slot: SlotNo) -> Option<&'d Node> {
        self.draft.catalog.nodes.get(self.draft.service.homes.get(&slot)?).map(|it| &**it)
    }

    pub fn is_alive(&self, slot: SlotNo) -> bool {
        self.home(slot).is_some_and(|it| it.presence == Presence::Alive)
    }

    pub fn is_lost(&self, slot: SlotNo) -> bool {
        let home = self.draft.service.homes.get(&slot);
        home.is_some_and(|it| self.draft.catalog.is_out_of_reach(*it))
    }

    /// How many copies the service is to have.
    pub fn wanted(&self) -> u32 {
        match self.draft.service.scale {
            Scale::Replicas(count) => count,
            Scale::Global => 1,
        }
    }

    /// "db.2 on node-1".
    pub fn describe(&self, slot: SlotNo) -> String {
        let (service, catalog) = (&self.draft.service, self.draft.catalog);
        let node = service.homes.get(&slot).map(|it| format!(" on {}", catalog.node_name(*it)));
        service.slot_name(slot) + &node.unwrap_or_default()
    }

    pub fn list(&self, slots: impl IntoIterator<Item = SlotNo>) -> String {
        text::list(slots.into_iter().map(|it| self.describe(it)))
    }
}
