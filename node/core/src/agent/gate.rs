//! Whether the mesh sends a task connections.
//!
//! A task counts as running only once its gate is open on every node, so its predecessor is never
//! withdrawn first. It is signalled only once its gate has closed on every node.

use serde::{Deserialize, Serialize};

use super::Action;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Gate {
    Closed,
    Opening,
    Open,
    Closing,
}

impl Gate {
    /// One transition at a time, so that its completion cannot be mistaken for another's.
    pub fn turn_towards(&mut self, open: bool) -> Option<Action> {
        let action;
        (*self, action) = match (*self, open) {
            (Self::Closed, true) => (Self::Opening, Action::Open),
            (Self::Open, false) => (Self::Closing, Action::Close),
            _ => return None,
        };
        Some(action)
    }

    pub fn finish_turn(&mut self) {
        *self = if matches!(self, Self::Opening | Self::Open) { Self::Open } else { Self::Closed };
    }

    /// A new daemon does not know how far the last one got, so it repeats the transition.
    pub fn undo_turn(&mut self) {
        *self = if matches!(self, Self::Closing | Self::Open) { Self::Open } else { Self::Closed };
    }
}
