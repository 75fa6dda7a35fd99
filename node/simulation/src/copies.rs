//! The copies of replicated services on one node: idle databases whose recipe never fails.

use std::collections::BTreeMap;

use mesh_core::{
    agent::Assignment,
    ids::{ServiceId, SlotNo},
    model::{CopyState, Position, RecipeStep},
};

const EMPTY: Position = Position { state: CopyState::Empty, term: 0, offset: None };

#[derive(Default)]
pub struct Copies(BTreeMap<(ServiceId, SlotNo), Position>);

impl Copies {
    pub fn run(&mut self, task: &Assignment, step: RecipeStep) -> Position {
        let copy = self.0.entry((task.service, task.slot)).or_insert(EMPTY);
        let term = task.duty.as_ref().map_or(0, |it| it.replication.timelines.term());
        // Each term writes one record.
        let in_term = |state| Position { state, term, offset: Some(term) };
        *copy = match step {
            RecipeStep::Promote => in_term(CopyState::Primary),
            RecipeStep::Follow | RecipeStep::Rewind | RecipeStep::Clone => {
                in_term(CopyState::Following)
            }
            RecipeStep::Start | RecipeStep::Fence if !copy.is_empty() => {
                Position { state: CopyState::Fenced, ..*copy }
            }
            _ => *copy,
        };
        *copy
    }

    pub fn set_aside(&mut self, task: &Assignment) {
        self.0.remove(&(task.service, task.slot));
    }
}
