//! Fills nodes one at a time, fullest first, so that the others stay free.

use std::cmp::Reverse;

use mesh_policy::v2::placement::{Action, Answer, Question};
use serde::Deserialize;

mesh_policy::v2::export!(placement);
mesh_policy::extras::export_check!(mesh_policy::v2::Context::settings::<Settings>);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    /// Per node, counting all services. Without it, tasks that reserve nothing never fill a node.
    max_tasks: Option<u32>,
}

fn placement(question: Question) -> Answer {
    let max_tasks = match question.context.settings::<Settings>() {
        Ok(settings) => settings.max_tasks.unwrap_or(100),
        Err(error) => {
            let reason = format!("Invalid settings for pack, so tasks are spread: {error}");
            return Answer::new(Action::Place, reason);
        }
    };
    let mut candidates: Vec<_> = question.candidates.iter().collect();
    candidates
        .sort_by_key(|it| Reverse((it.reserved.memory_bytes, it.reserved.millicpus, it.tasks)));
    let mut places = candidates.iter().flat_map(|it| {
        std::iter::repeat_n(&it.name, it.room.min(max_tasks.saturating_sub(it.tasks)) as usize)
    });
    // A slot that is being updated stays on its node.
    let nodes = question.slots.iter().map_while(|slot| {
        let stays = slot.node.as_ref().filter(|node| candidates.iter().any(|it| it.name == **node));
        stays.or_else(|| places.next()).cloned()
    });
    Answer {
        nodes: nodes.collect(),
        ..Answer::new(Action::Place, "Filling the fullest nodes first")
    }
}

#[cfg(test)]
mod tests {
    use mesh_policy::v2::placement::{Candidate, Slot};

    use super::*;

    #[test]
    fn nodes_are_filled_in_turn_up_to_their_room_and_the_setting() {
        let candidate = |(name, tasks, room): (&str, _, _)| Candidate {
            name: name.into(),
            tasks,
            room,
            ..Candidate::default()
        };
        let slot = |node: Option<&str>| Slot { slot: 1, node: node.map(String::from) };
        let mut question = Question {
            candidates: [("a", 0, 9), ("b", 1, 1), ("c", 2, 9)].map(candidate).into(),
            slots: [None, Some("a"), Some("drained"), None, None].map(slot).into(),
            ..Question::default()
        };
        question.context.settings = r#"{"max_tasks": 4}"#.into();
        assert_eq!(placement(question).nodes, ["c", "a", "c", "b", "a"]);
    }
}
