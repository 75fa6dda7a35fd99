//! A service's record: what its owner asked for, and what its supervisor has done about it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use super::{
    Binding, Condition, Course, EndedTask, History, JobState, Login, Maintenance, OneOff,
    PastRollout, Phase, RUNS_KEPT, Replication, Rollout, RolloutConfig, RolloutState, Scale,
    Settings, Task, Template,
};
use crate::{
    codec::Since,
    ids::{Index, NodeId, RevisionNo, ServiceId, ServiceName, SlotNo, TaskId},
    policy::{Decision, Hook},
    time::Timestamp,
};

/// Bounds the history even where a policy preserves everything.
pub const MAX_REVISIONS: usize = 256;
const PAST_ROLLOUTS: usize = 16;
/// Per hook, so that a long rollout's steps do not push out its one failure.
const DECISIONS_PER_HOOK: usize = 32;
/// Counts the questions' bytes. The newest decision is kept whatever its size.
const DECISION_BYTES_PER_HOOK: usize = 256 << 10;
const ENDED_TASKS: usize = 256;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Service {
    pub id: ServiceId,
    pub name: ServiceName,
    /// The index of its last change. A plan applies only to the version that it was made for.
    pub version: Index,
    pub supervisor: Supervisor,

    // Written by commands.
    pub scale: Scale,
    pub settings: Arc<Settings>,
    pub needs: BTreeMap<ServiceId, Condition>,
    /// By registry.
    pub logins: Arc<BTreeMap<String, Login>>,
    /// The preferred nodes: those that had the image and the bind mounts' sources at deploy time.
    pub equipped: BTreeSet<NodeId>,
    pub removal: Option<Removal>,
    pub last_revision: RevisionNo,
    pub past_rollouts: History<PastRollout>,

    // Started by commands, and continued by plans.
    #[serde(deserialize_with = "crate::codec::collected")]
    pub revisions: OrdMap<RevisionNo, Revision>,
    pub rollout: Rollout,
    pub rebalancing: bool,
    /// By consumer.
    #[serde(deserialize_with = "crate::codec::collected")]
    pub bindings: OrdMap<ServiceId, Binding>,

    // Written by plans.
    /// The revision of each slot.
    #[serde(deserialize_with = "crate::codec::collected")]
    pub slots: OrdMap<SlotNo, RevisionNo>,
    /// The node of each global slot, and of each slot's local data. It outlives the slot.
    #[serde(deserialize_with = "crate::codec::collected")]
    pub homes: OrdMap<SlotNo, NodeId>,
    #[serde(deserialize_with = "crate::codec::collected")]
    pub tasks: OrdMap<TaskId, Task>,
    pub ended: History<EndedTask>,
    pub decisions: History<Arc<Decision>>,

    /// It runs no task, whatever its scale.
    pub is_suspended: Since<2, bool>,
    /// The slots that are to get a new task outside any rollout, each with its revision.
    pub replacements: Since<2, BTreeMap<SlotNo, RevisionNo>>,
    pub job: Since<2, JobState>,
    pub one_offs: Since<2, BTreeMap<TaskId, OneOff>>,
    pub replication: Since<3, Option<Arc<Replication>>>,
    /// When `rebalance` was last run. No task that is newer is moved by it.
    pub rebalanced_at: Since<3, Option<Timestamp>>,
    pub maintenance: Since<3, Option<Arc<Maintenance>>>,
    pub sleep: Since<3, Sleep>,
}

/// Where a service is between `x-mesh.sleep_after` and the next request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Sleep {
    #[default]
    Awake,
    Asleep,
    /// Its consumers start no task until it is healthy.
    Waking,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Supervisor {
    pub node: NodeId,
    /// Grows each time a new actor takes over, on this node or another.
    pub epoch: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Removal {
    /// Wait neither for lost nodes nor for a failing `unbind`.
    pub force: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Revision {
    pub template: Arc<Template>,
    pub created_at: Timestamp,
    /// When it last became stable. This, not its number, decides which stable revision is newest.
    pub stable_at: Option<Index>,
    /// It has run to completion, so going back to it would run it a second time.
    pub ran_to_completion: bool,
    /// The service's labels when this revision was last deployed. Changing a label creates no
    /// revision, but policies use labels, and the ingress rules made from them must follow a
    /// rollback.
    pub labels: Since<2, Option<Arc<BTreeMap<String, String>>>>,
    /// Who gave the command that created it.
    pub actor: Since<2, Option<String>>,
}

impl Service {
    /// # Panics
    /// If the revision is gone. One that the rollout, a slot or a task refers to never is.
    pub fn template(&self, revision: RevisionNo) -> &Arc<Template> {
        &self.revisions[&revision].template
    }

    pub fn target(&self) -> &Arc<Template> {
        self.template(self.rollout.target)
    }

    /// The revision that the service runs or is rolling out. One that was abandoned before it
    /// reached any slot does not count.
    pub fn current_revision(&self) -> RevisionNo {
        let (target, mut running) = (self.rollout.target, self.slots.values().copied());
        if self.rollout.is_active() || running.any(|revision| revision == target) {
            return target;
        }
        self.slots.values().copied().max().unwrap_or(target)
    }

    /// The kept revision that the service ran when `revision` was first rolled out, or the best
    /// guess if there is no record of that.
    pub fn predecessor(&self, revision: RevisionNo) -> Option<RevisionNo> {
        let earlier = self.past_rollouts.iter().take_while(|it| it.revision < revision);
        let went_through = |it: &&PastRollout| {
            matches!(it.state, RolloutState::Completed | RolloutState::Unstable)
        };
        let ran = earlier.filter(went_through).last().map(|it| it.revision);
        let older = || self.revisions.range(..revision).rev();
        let stable = || older().find(|(_, it)| it.stable_at.is_some()).or(older().next());
        ran.filter(|it| self.revisions.contains_key(it)).or_else(|| Some(*stable()?.0))
    }

    /// The default target of `rollout undo`.
    pub fn undo_target(&self) -> Option<RevisionNo> {
        let current = self.rollout.target;
        // Repeating an undo must not toggle back to what was undone.
        if self.rollout.goes_back() && self.revisions[&current].stable_at.is_some() {
            return Some(current);
        }
        self.newest_stable(Some(current))
    }

    /// Whether going to `revision` would repeat work that has been completed.
    pub fn would_run_again(&self, revision: RevisionNo) -> bool {
        self.revisions[&revision].ran_to_completion && self.slots.values().any(|it| *it != revision)
    }

    pub fn labels_of(&self, revision: RevisionNo) -> &BTreeMap<String, String> {
        self.revisions[&revision].labels.as_deref().unwrap_or(&self.settings.labels)
    }

    /// The templates that its tasks have or will have, the target first.
    pub fn templates_in_use(&self) -> impl Iterator<Item = &Arc<Template>> {
        self.revisions_in_use().map(|revision| self.template(revision))
    }

    pub fn revisions_in_use(&self) -> impl Iterator<Item = RevisionNo> {
        let tasks = (self.revisions.len() > 1).then(|| self.tasks.values()).into_iter().flatten();
        let others = tasks.map(|task| task.revision).filter(|it| *it != self.rollout.target);
        let others: BTreeSet<_> = others.collect();
        [self.rollout.target].into_iter().chain(others)
    }

    /// Each task and each one-off, with its revision and its node.
    pub fn placements(&self) -> impl Iterator<Item = (TaskId, RevisionNo, Option<NodeId>)> {
        let one_offs = self.one_offs.iter().map(|(id, it)| (*id, it.revision, Some(it.node)));
        self.tasks.values().map(|it| (it.id, it.revision, it.node)).chain(one_offs)
    }

    pub fn config(&self) -> &RolloutConfig {
        if self.rollout.goes_back() { &self.settings.rollback } else { &self.settings.update }
    }

    /// How long a new task must stay healthy to count as a success.
    pub fn monitor(&self) -> Duration {
        if self.settings.must_complete { Duration::MAX } else { self.config().monitor }
    }

    /// The newest stable revision other than `except`.
    pub fn newest_stable(&self, except: Option<RevisionNo>) -> Option<RevisionNo> {
        let others = self.revisions.iter().filter(|(number, _)| Some(**number) != except);
        let stable = others.filter_map(|(number, revision)| Some((revision.stable_at?, *number)));
        stable.max().map(|(_, number)| number)
    }

    /// The revisions that no cleanup may delete.
    pub fn protected_revisions(&self) -> BTreeSet<RevisionNo> {
        let placed = self.placements().map(|(_, revision, _)| revision);
        let wanted = self.slots.values().chain(self.replacements.values()).copied();
        placed.chain(wanted).chain([self.rollout.target]).chain(self.newest_stable(None)).collect()
    }

    pub fn is_scheduled(&self) -> bool {
        self.settings.schedule.is_some()
    }

    /// Whether it is to run no task for now.
    pub fn is_stopped(&self) -> bool {
        *self.is_suspended || self.rollout.runs_nothing() || self.is_asleep()
    }

    pub fn is_asleep(&self) -> bool {
        *self.sleep == Sleep::Asleep
    }

    /// The revision that rolling back the next release would return to.
    pub fn settled_revision(&self) -> Option<RevisionNo> {
        match self.rollout.phase() {
            _ if self.rollout.runs_nothing() => None,
            Phase::Completed => Some(self.rollout.target),
            _ if self.rollout.goes_back() => Some(self.rollout.target),
            _ => self.newest_stable(None).or(Some(self.current_revision())),
        }
    }

    pub fn slot_name(&self, slot: SlotNo) -> String {
        format!("{}.{slot}", self.name.name)
    }

    pub(crate) fn begin(&mut self, rollout: Rollout, keeps_origin: bool) {
        self.replacements.clear();
        let old = std::mem::replace(&mut self.rollout, rollout);
        let state = if old.is_active() { RolloutState::Superseded } else { old.state() };
        let origin = Since(keeps_origin.then(|| old.origin()));
        self.past_rollouts
            .push_bounded(PastRollout { state, origin, ..old.summary() }, PAST_ROLLOUTS);
    }

    /// What runs while the latest rollout may not start. A scheduled service's revision becomes
    /// stable only with its first run, so there it is the one that was last rolled out.
    pub fn revision_before_rollout(&self) -> Option<RevisionNo> {
        use RolloutState::{Completed, RolledBack};
        let last =
            self.past_rollouts.iter().rev().find(|it| matches!(it.state, Completed | RolledBack));
        let last =
            last.filter(|it| it.state == Completed && self.is_scheduled()).map(|it| it.revision);
        last.filter(|it| self.revisions.contains_key(it)).or(self.newest_stable(None))
    }

    /// Whether going back to `revision` starts nothing new.
    pub fn was_in_service(&self, revision: RevisionNo) -> bool {
        let is_its_rollout =
            |it: &PastRollout| (it.revision, it.state) == (revision, RolloutState::Completed);
        self.revisions.get(&revision).is_some_and(|it| it.stable_at.is_some())
            || self.is_scheduled() && self.past_rollouts.iter().any(is_its_rollout)
    }

    /// The latest rollout's last `pace` decision.
    pub fn latest_pace(&self) -> Option<&Decision> {
        self.decisions_on(Hook::Pace).next().filter(|it| it.at >= self.rollout.started_at)
    }

    /// The reason of the `approval` policy, while that holds the rollout.
    pub fn awaited_approval(&self) -> Option<&str> {
        let is_held = self.rollout.is_active() && self.rollout.steps.hold_until.is_some();
        self.latest_pace().filter(|_| is_held)?.awaited_approval()
    }

    /// Whether the `judge` hook applies to the latest rollout.
    pub fn has_unproven_update(&self) -> bool {
        self.rollout.course == Course::Update
            && !self.settings.must_complete
            && !self.is_scheduled()
            && self.revisions[&self.rollout.target].stable_at.is_none()
    }

    /// The latest first.
    pub fn decisions_on(&self, hook: Hook) -> impl Iterator<Item = &Decision> {
        self.decisions.iter().rev().map(|it| &**it).filter(move |it| it.hook == hook)
    }

    /// The last memo that policy `name` left for `hook`, as a shadow or as the active policy.
    pub fn memo(&self, hook: Hook, name: &str, is_shadow: bool) -> Option<String> {
        let answer = self.decisions_on(hook).find_map(|decision| match is_shadow {
            false if !decision.opinions.is_empty() => {
                let mut opinions = decision.opinions.iter();
                opinions.find(|it| it.key == name && it.error.is_none()).map(|it| &it.answer)
            }
            false => {
                (decision.policy == name && decision.error.is_none()).then_some(&decision.answer)
            }
            true => decision.shadow.as_ref().filter(|it| it.policy == name)?.answer.as_ref().ok(),
        });
        answer?.memo.0.clone()
    }

    pub(crate) fn record_decision(&mut self, decision: Arc<Decision>, bounds_bytes: bool) {
        let hook = decision.hook;
        let mut bytes = decision.recorded_bytes();
        let fits = |it: &&Decision| {
            bytes += it.recorded_bytes();
            !bounds_bytes || bytes <= DECISION_BYTES_PER_HOOK
        };
        let kept = self.decisions_on(hook).take(DECISIONS_PER_HOOK - 1).take_while(fits).count();
        for _ in kept..self.decisions_on(hook).count() {
            let oldest = self.decisions.iter().position(|it| it.hook == hook);
            oldest.and_then(|at| self.decisions.remove(at));
        }
        self.decisions.push_back(decision);
    }

    /// When full, it drops the oldest task of the revision with the most, so that every preserved
    /// revision keeps some logs.
    pub(crate) fn record_ended(&mut self, task: EndedTask) {
        self.ended.push_back(task);
        if self.ended.len() <= ENDED_TASKS {
            return;
        }
        let mut counts = BTreeMap::<RevisionNo, usize>::new();
        self.ended.iter().for_each(|task| *counts.entry(task.revision).or_default() += 1);
        let most = counts.values().max();
        let oldest = self.ended.iter().position(|task| counts.get(&task.revision) == most);
        oldest.and_then(|at| self.ended.remove(at));
    }

    /// So that ticks from before the schedule took effect do not count as missed.
    pub(crate) fn skip_ticks_until(&mut self, now: Timestamp) {
        match self.is_scheduled() {
            true => self.job.handled_until = self.job.handled_until.max(now),
            false => *self.job = JobState::default(),
        }
    }

    pub(crate) fn record_runs(&mut self, job: &JobState) {
        job.clone_into(&mut self.job);
        if let Some(oldest) = job.runs.first().filter(|_| job.runs.len() == RUNS_KEPT) {
            self.ended.retain(|it| it.created_at >= oldest.started_at);
        }
    }

    pub(crate) fn delete_revision(&mut self, number: RevisionNo) {
        self.revisions.remove(&number);
        self.ended.retain(|task| task.revision != number);
    }
}
