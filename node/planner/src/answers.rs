//! Policies' answers, from their arrival until a plan has followed them or they no longer apply.

use std::{collections::BTreeMap, sync::Arc};

use mesh_core::{
    catalog::{Catalog, Policies},
    ids::{Index, RevisionNo},
    model::{Course, Phase, Scale, Service, Settings, Sleep, Steps, Task},
    policy::{Decision, Topic},
};

use crate::failover;

#[derive(Default)]
pub struct Answers {
    decisions: BTreeMap<Topic, Decision>,
    premises: BTreeMap<Topic, Premise>,
}

/// What a question assumed, besides its topic. Its answer stays valid as long as this is unchanged.
#[derive(Clone, PartialEq)]
pub struct Premise {
    policies: Arc<Policies>,
    settings: Arc<Settings>,
    facts: Facts,
}

#[derive(Clone, PartialEq)]
enum Facts {
    Rollout {
        id: Index,
        phase: Phase,
        scale: Scale,
        steps: Steps,
        approvals: usize,
        /// Those that `fact set` has given the project.
        outside: Vec<(String, String)>,
    },
    Revisions {
        rollout: Index,
        stable: Option<RevisionNo>,
    },
    Course(Index, Course),
    Scale(Scale),
    Sleep(Sleep),
    /// The topic has them all.
    None,
    /// The task, the index at which its node last changed, and its best standby copy's offer.
    Task(Option<(Task, Option<Index>, Option<Index>)>),
}

impl Premise {
    pub fn of(topic: Topic, catalog: &Catalog, service: &Service) -> Self {
        let rollout = &service.rollout;
        let facts = match topic {
            Topic::Failure { .. } | Topic::Pace { .. } | Topic::Start => Facts::Rollout {
                id: rollout.id,
                phase: rollout.phase(),
                scale: service.scale,
                steps: rollout.steps.clone(),
                approvals: rollout.approvals.len(),
                // As of the rollout's start, since a premise must not change with the time.
                outside: catalog
                    .facts
                    .of(&service.name.project, rollout.started_at)
                    .into_iter()
                    .map(|(name, value)| (name.into(), value.into()))
                    .collect(),
            },
            Topic::Cleanup(_) => {
                Facts::Revisions { rollout: rollout.id, stable: service.newest_stable(None) }
            }
            Topic::Judge | Topic::Placement(_) => Facts::Course(rollout.id, rollout.course),
            Topic::Scale => Facts::Scale(service.scale),
            Topic::Sleep => Facts::Sleep(*service.sleep),
            Topic::Elect { .. } => Facts::None,
            Topic::Loss(task) | Topic::Duplicate { task, .. } => {
                Facts::Task(service.tasks.get(&task).map(|task| {
                    let node = task.node.and_then(|node| catalog.nodes.get(&node));
                    let offer = failover::best_offer(catalog, service, task);
                    (task.clone(), node.map(|node| node.changed_at), offer)
                }))
            }
        };
        Self { policies: catalog.policies.clone(), settings: service.settings.clone(), facts }
    }

    /// Whether the same policies would be asked, with the same settings.
    pub fn has_same_policies(&self, catalog: &Catalog, service: &Service) -> bool {
        self.policies == catalog.policies && self.settings == service.settings
    }
}

impl Answers {
    pub fn decisions(&self) -> &BTreeMap<Topic, Decision> {
        &self.decisions
    }

    /// `premise` is from the time when the question was sent.
    pub fn insert(&mut self, topic: Topic, premise: Premise, decision: Decision) {
        // Only one such question is open at a time, so any other is outdated.
        if matches!(topic, Topic::Placement(_) | Topic::Elect { .. }) {
            self.premises.retain(|it, _| it.hook() != topic.hook());
        }
        self.premises.insert(topic, premise);
        self.decisions.insert(topic, decision);
    }

    pub fn drop_outdated(&mut self, catalog: &Catalog, service: &Service) {
        self.premises.retain(|topic, premise| *premise == Premise::of(*topic, catalog, service));
        self.decisions.retain(|topic, _| self.premises.contains_key(topic));
        if self.premises.is_empty() {
            // An emptied map keeps its last node, of several KiB here, and most services are idle.
            *self = Self::default();
        }
    }

    /// Drops the answers of a plan that was committed, or may have been.
    pub fn remove(&mut self, topics: &[Topic]) {
        for topic in topics {
            self.premises.remove(topic);
            self.decisions.remove(topic);
        }
    }
}
