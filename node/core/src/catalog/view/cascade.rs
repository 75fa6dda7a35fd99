//! Deciding a whole removal before anything is touched.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    catalog::{Catalog, RemovalOrder, state},
    ids::ServiceId,
    model::Service,
    policy::{self, Action, Consumer, Context, Decision, DeleteQuestion, Question},
    time::Timestamp,
};

/// A provider and one of its consumers.
pub type Link = (ServiceId, ServiceId);

/// A removal, decided one level of consumers at a time: take [`Self::questions`], put each to its
/// provider's policy, pass the decisions to [`Self::answer`], and repeat until no question is left.
pub struct Cascade<'a> {
    catalog: &'a Catalog,
    requested: bool,
    order: RemovalOrder,
    /// The services to be removed whose bindings have yet to be asked about.
    frontier: Vec<ServiceId>,
    depth: u32,
    answers: BTreeMap<Link, Decision>,
}

pub struct Outcome {
    pub order: RemovalOrder,
    /// If there are any, nothing at all may change.
    pub refusals: Vec<(Link, String)>,
}

impl<'a> Cascade<'a> {
    pub fn new(
        catalog: &'a Catalog,
        named: BTreeSet<ServiceId>,
        requested: bool,
        force: bool,
    ) -> Self {
        let frontier = named.iter().copied().collect();
        let order = RemovalOrder { named, force, ..RemovalOrder::default() };
        Self { catalog, requested, order, frontier, depth: 0, answers: BTreeMap::new() }
    }

    pub fn questions(&mut self, now: Timestamp) -> Vec<(Link, Question)> {
        let catalog = self.catalog;
        let (frontier, mut questions) = (std::mem::take(&mut self.frontier), Vec::new());
        for provider in frontier.iter().filter_map(|id| catalog.services.get(id)) {
            let consumers = state::dependents(catalog, provider);
            for it in consumers.filter(|it| !self.is_removed(it.id)) {
                questions.push(((provider.id, it.id), self.question(provider, it, now)));
            }
        }
        self.depth += 1;
        questions
    }

    pub fn answer(&mut self, link: Link, mut decision: Decision) {
        if decision.answer.action != Action::Refuse
            && self.catalog.settings.disable_cascading_deletion
        {
            decision.overruled = Some("the mesh has disable-cascading-deletion set".into());
        } else if decision.answer.action == Action::Cascade && self.order.cascaded.insert(link.1) {
            self.frontier.push(link.1);
        }
        self.answers.insert(link, decision);
    }

    pub fn finish(mut self) -> Outcome {
        let mut refusals = Vec::new();
        for (link, decision) in std::mem::take(&mut self.answers) {
            match (&decision.overruled, decision.answer.action) {
                // In a diamond, the consumer may be removed anyway by another path. That overrides
                // the built-in policy, which only objects to stranding it, but not a chosen
                // policy's refusal.
                (_, action)
                    if self.is_removed(link.1)
                        && (action != Action::Refuse || decision.policy == policy::BUILT_IN) => {}
                (Some(reason), _) => refusals.push((link, reason.clone())),
                (None, Action::Unbind) => _ = self.order.severed.insert(link),
                (None, _) => refusals.push((link, decision.answer.reason.clone())),
            }
            self.order.decisions.push((link.0, decision));
        }
        policy::keep_recordable(&mut self.order.decisions, |(_, decision)| decision);
        Outcome { order: self.order, refusals }
    }

    fn is_removed(&self, id: ServiceId) -> bool {
        self.order.named.contains(&id) || self.order.cascaded.contains(&id)
    }

    fn question(&self, provider: &Service, consumer: &Service, now: Timestamp) -> Question {
        Question::OnDelete(DeleteQuestion {
            context: Context::new(self.catalog, provider, now),
            consumer: Consumer {
                project: consumer.name.project.clone(),
                service: consumer.name.name.clone(),
                labels: policy::labels(&consumer.settings.labels),
                slots: consumer.slots.len() as u32,
            },
            depth: self.depth,
            cascade_requested: self.requested,
            on_delete: provider.settings.on_delete,
        })
    }
}

/// The services of `order` in the order of their removal: each after all of its consumers.
pub fn sequence(catalog: &Catalog, order: &RemovalOrder) -> Vec<ServiceId> {
    let mut unvisited: BTreeSet<_> = order.named.union(&order.cascaded).copied().collect();
    let roots = catalog.services_by_name().map(|it| it.id).filter(|id| unvisited.contains(id));
    let mut stack: Vec<_> = roots.map(|id| (id, false)).collect();
    stack.reverse();
    let mut sequence = Vec::new();
    while let Some((id, consumers_done)) = stack.pop() {
        if consumers_done {
            sequence.push(id);
        } else if unvisited.remove(&id) {
            stack.push((id, true));
            stack.extend(catalog.services[&id].bindings.keys().map(|consumer| (*consumer, false)));
        }
    }
    sequence
}
