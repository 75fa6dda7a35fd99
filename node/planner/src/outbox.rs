//! What the duties produce besides edits: events, alerts, questions and reasons for waiting.

use std::{collections::BTreeMap, mem::discriminant, time::Duration};

use mesh_core::{
    catalog::{Changes, Plan},
    codec::{Feature, Since},
    ids::{NodeId, TaskId},
    model::{AlertKind, EventData, EventKind, Message, PlanEvent},
    policy::{self, Answer, Context, Decision, Hook, Question, Topic},
    time::Timestamp,
};

use crate::{
    draft::{AttemptId, Draft, Input},
    readings,
    waiting::Waiting,
};

/// Of each kind, so that one large plan does not flush the mesh's whole event history.
const EVENTS_PER_PLAN: usize = 32;
/// Past this many reasons for waiting, only the first of each kind is kept.
const WAITING_SHOWN: usize = 16;

#[derive(Debug, Default)]
pub struct Outcome {
    pub plan: Option<Plan>,
    pub questions: Vec<(Topic, Question)>,
    /// The decisions that the plan follows. Each is valid for one plan.
    pub answered: Vec<Topic>,
    pub commands: Vec<BindingCommand>,
    pub waiting: Vec<Waiting>,
    /// When to plan again even if nothing has happened.
    pub wake_at: Option<Timestamp>,
    /// The reason of the latest `scale` answer. The catalog has only those that changed something.
    pub scaling: Option<String>,
    /// The question of the latest `judge` answer, likewise.
    pub judged: Option<String>,
    /// The nodes are to be asked how long the service has been idle.
    pub wants_idleness: bool,
}

/// A `bind` or `unbind` command to run in one of the provider's tasks.
#[derive(Clone, Debug, PartialEq)]
pub struct BindingCommand {
    pub id: AttemptId,
    pub node: NodeId,
    pub task: TaskId,
    pub command: Vec<String>,
    pub environment: BTreeMap<String, String>,
    pub timeout: Duration,
}

pub struct Outbox<'a> {
    input: &'a Input<'a>,
    pub outcome: Outcome,
    pub decisions: Vec<Decision>,
    events: Vec<(EventKind, Message)>,
    alerts: BTreeMap<AlertKind, Message>,
    /// By hook and by whether the rollout goes back. One lost node can raise thousands of questions
    /// with the same context.
    contexts: BTreeMap<(Hook, bool), Context>,
}

impl<'a> Outbox<'a> {
    pub fn new(input: &'a Input<'a>) -> Self {
        let (outcome, decisions, events, alerts, contexts) = Default::default();
        Self { input, outcome, decisions, events, alerts, contexts }
    }

    pub fn finish(self, draft: Draft) -> Outcome {
        let Self { input: Input { service, .. }, mut decisions, events, alerts, .. } = self;
        policy::keep_recordable(&mut decisions, |decision| decision);
        let changes = Changes { decisions, events, alerts: Since(alerts), ..draft.into_changes() };
        let (service, epoch, version) = (service.id, service.supervisor.epoch, service.version);
        let is_empty = changes == Changes::default();
        Outcome {
            plan: (!is_empty).then_some(Plan { service, epoch, version, changes }),
            ..self.outcome
        }
    }

    /// Returns the policy's answer and records it. If there is none yet, sends the question.
    pub fn ask(
        &mut self,
        draft: &Draft,
        topic: Topic,
        question: impl FnOnce(Context) -> Question,
    ) -> Option<&'a Answer> {
        let Some(decision) = self.input.decisions.get(&topic) else {
            self.wait(Waiting::Policy(topic.hook()));
            self.send(draft, topic, question);
            return None;
        };
        self.record(decision);
        self.outcome.answered.push(topic);
        Some(&decision.answer)
    }

    /// Sends a question without waiting for its answer.
    pub fn send(
        &mut self,
        draft: &Draft,
        topic: Topic,
        question: impl FnOnce(Context) -> Question,
    ) {
        let context = self.contexts.entry((topic.hook(), draft.rollout().goes_back()));
        let context = context.or_insert_with(|| readings::context(draft, topic.hook()));
        self.outcome.questions.push((topic, question(context.clone())));
    }

    pub fn record(&mut self, decision: &Decision) {
        if let Decision { policy, hook, answer, error: Some(error), .. } = decision {
            self.event(PlanEvent::PolicyFailed(policy.into(), *hook, answer.action, error.into()));
        }
        self.decisions.push(decision.clone());
    }

    /// Records why the last answer is not followed.
    pub fn overrule(&mut self, reason: &str) {
        if let Some(decision) = self.decisions.last_mut() {
            decision.overruled = Some(reason.into());
        }
    }

    pub fn event(&mut self, event: PlanEvent) {
        let kind = event.kind();
        if self.events.iter().filter(|(it, _)| *it == kind).count() < EVENTS_PER_PLAN {
            self.events.push((kind, self.message(event)));
        }
    }

    /// Only if a webhook wants it, so that a mesh without webhooks stays at its format level.
    pub fn alert(&mut self, kind: AlertKind, event: PlanEvent) {
        if self.input.catalog.webhooks.by_name.values().any(|it| it.kinds.contains(&kind)) {
            let message = self.message(event);
            self.alerts.entry(kind).or_insert(message);
        }
    }

    /// A plan may not raise the mesh's level, so below `TypedEvents` it carries the words.
    fn message(&self, event: PlanEvent) -> Message {
        match self.input.catalog.has(Feature::TypedEvents) {
            true => Message::typed(EventData::Plan(event)),
            false => Message::text(&event.to_string()),
        }
    }

    pub fn wait(&mut self, reason: Waiting) {
        if self.would_show(&reason) && !self.outcome.waiting.contains(&reason) {
            self.outcome.waiting.push(reason);
        }
    }

    /// For the reason that matters most to the user.
    pub fn wait_first(&mut self, reason: Waiting) {
        self.outcome.waiting.insert(0, reason);
    }

    /// No kind of reason is ever left out: the kinds decide what wakes the supervisor, and whether
    /// a waiting command gives up.
    pub fn would_show(&self, reason: &Waiting) -> bool {
        let shown = &self.outcome.waiting;
        shown.len() < WAITING_SHOWN
            || shown.iter().all(|it| discriminant(it) != discriminant(reason))
    }

    /// Has the supervisor plan again at `time`, if that is in the future.
    pub fn wake_at(&mut self, time: Timestamp) {
        if time > self.input.now {
            self.outcome.wake_at = Some(self.outcome.wake_at.map_or(time, |at| at.min(time)));
        }
    }

    /// Whether `deadline` has come. If not, the supervisor plans again when it does.
    pub fn has_passed(&mut self, deadline: Timestamp) -> bool {
        self.wake_at(deadline);
        deadline <= self.input.now
    }
}
