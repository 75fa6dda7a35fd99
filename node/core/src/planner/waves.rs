//! Putting slots to the `placement` policy, many in one question.

use std::collections::BTreeMap;

use super::{Draft, Topic, placement::Where, placer::Placer};
use crate::{
    catalog::NodeCapacity,
    ids::{NodeId, mix},
    model::{Node, Resources, Task},
    policy::{
        self, Answer, BUILT_IN, Candidate, Hook, MAX_WAVE, PlacementQuestion, Question,
        ResourceFacts, SlotFacts,
    },
};

impl<'a> Draft<'a> {
    /// Gives back those that there is nothing to ask about. A plan has one wave, and the rest wait.
    pub fn place_by_policy(
        &mut self,
        placer: &mut Placer<'a>,
        tasks: Vec<Task>,
        scope: Where,
    ) -> Vec<Task> {
        let (mut rest, mut by_revision) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for task in tasks {
            match self.pin_of(&task) {
                Some(_) => rest.push(task),
                None => by_revision.entry(task.revision).or_default().push(task),
            }
        }
        for mut wave in by_revision.into_values() {
            let nodes = self.candidates(placer, &wave, scope);
            if nodes.is_empty() {
                rest.append(&mut wave);
            } else if !self.has_wave() {
                wave.truncate(MAX_WAVE);
                let tasks = wave.iter().map(|it| self.primary(it.slot).map_or(0, |it| it.id.0));
                let topic =
                    Topic::Placement(mix(&Vec::from_iter(tasks.chain([wave[0].revision.into()]))));
                if let Some(answer) =
                    self.ask(topic, |draft| draft.placement_question(placer, &wave, &nodes))
                {
                    rest.extend(self.follow_placement(placer, wave, &nodes, &answer, scope));
                }
            }
        }
        rest
    }

    fn has_wave(&self) -> bool {
        let asked = self.outcome.questions.iter().map(|(topic, _)| topic);
        asked.chain(&self.outcome.answered).any(|it| matches!(it, Topic::Placement(_)))
    }

    /// The nodes that can take a task of `wave`, by name. One that lacks its image or its files is the
    /// last resort.
    fn candidates(
        &mut self,
        placer: &Placer<'a>,
        wave: &[Task],
        scope: Where,
    ) -> BTreeMap<&'a str, &'a Node> {
        // A full node still has room for a task that replaces one there.
        let replacing: BTreeMap<NodeId, &Task> =
            wave.iter().filter_map(|it| Some((self.destination(it.slot)?, it))).collect();
        let mut fitting: Vec<_> = self.catalog.nodes.values().map(|it| &**it).collect();
        fitting.retain(|node| {
            let mut tasks = wave.iter().take(1).chain(replacing.get(&node.id).copied());
            tasks.any(|task| self.fit(node, &placer.own, task, scope).is_ok())
        });
        let lacks_files = |node: &&Node| placer.load(node.id).lacks_files;
        if !fitting.iter().all(lacks_files) {
            fitting.retain(|node| !lacks_files(node));
        }
        fitting.into_iter().map(|node| (node.name(), node)).collect()
    }

    /// Gives back those that fit nowhere after all.
    fn follow_placement(
        &mut self,
        placer: &mut Placer,
        wave: Vec<Task>,
        nodes: &BTreeMap<&str, &Node>,
        answer: &Answer,
        scope: Where,
    ) -> Vec<Task> {
        let (mut unplaced, mut chosen, mut is_overruled) = (Vec::new(), Vec::new(), false);
        for (position, task) in wave.into_iter().enumerate() {
            let name = answer.node_at(position);
            let wanted = name.and_then(|it| nodes.get(it.as_str())).copied();
            let placed = self
                .choose_node_preferring(
                    wanted,
                    placer,
                    &task,
                    self.starts_first(&task, scope),
                    scope,
                )
                .ok();
            let node = placed.as_ref().and_then(|it| self.node_of(it));
            if let Some(name) =
                name.filter(|name| !is_overruled && node.map(Node::name) != Some(name))
            {
                let why = self.objection_to(name, placer, &task, scope);
                self.overrule(&format!(
                    "{} cannot go to {name}, which {why}",
                    self.service.slot_name(task.slot)
                ));
                is_overruled = true;
            }
            chosen.push(node);
            match placed {
                Some(placed) => self.place(placer, placed),
                None => unplaced.push(task),
            }
        }
        // The built-in policy names no node, and a shadow is to be compared with what came of that.
        if let Some(decision) = self.changes.decisions.last_mut().filter(|it| it.policy == BUILT_IN)
        {
            *decision.answer.nodes =
                chosen.into_iter().map_while(|it| Some(it?.name().into())).collect();
        }
        unplaced
    }

    /// Completes "the node …".
    fn objection_to(&mut self, name: &str, placer: &Placer, task: &Task, scope: Where) -> String {
        let Ok(node) = self.catalog.find_node(name) else { return "is no candidate".into() };
        let unfit = self.fit(node, &placer.own, task, scope).err();
        unfit.map_or("lacks its files, or room beside the task that it replaces".into(), |it| {
            it.to_string()
        })
    }

    fn placement_question(
        &self,
        placer: &Placer,
        wave: &[Task],
        nodes: &BTreeMap<&str, &Node>,
    ) -> Question {
        let (revision, template) = (wave[0].revision, self.service.template(wave[0].revision));
        let facts =
            |it: Resources| ResourceFacts { millicpus: it.millicpus, memory_bytes: it.memory };
        let candidate = |node: &&Node| {
            let others = NodeCapacity::new(self.catalog, self.input.service, node).others;
            let own = placer.own.get(&node.id).cloned().unwrap_or_default();
            let (reserved, wanted) = (others.reserved + own.reserved, template.reservations);
            let free = node.profile.capacity.minus(reserved);
            let limits = [
                free.millicpus.checked_div(wanted.millicpus),
                free.memory.checked_div(wanted.memory),
                template.placement.max_per_node.map(|it| it.saturating_sub(own.tasks).into()),
                template.host_ports().next().map(|_| u64::from(own.tasks == 0)),
            ];
            Candidate {
                name: node.name().into(),
                labels: policy::labels(&node.labels),
                tasks: others.tasks + own.tasks,
                service_tasks: own.tasks,
                capacity: facts(node.profile.capacity),
                reserved: facts(reserved),
                room: limits.into_iter().flatten().fold(wave.len() as u64, u64::min) as u32,
            }
        };
        let slot = |it: &Task| SlotFacts {
            slot: it.slot,
            node: self.destination(it.slot).map(|node| self.catalog.node_name(node)),
        };
        Question::Placement(PlacementQuestion {
            context: self.context(Hook::Placement),
            revision,
            slots: wave.iter().map(slot).collect(),
            reservation: facts(template.reservations),
            candidates: nodes.values().map(candidate).collect(),
        })
    }
}
