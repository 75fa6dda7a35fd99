//! A lost node's host was wiped, and has joined as a new node.
//!
//! The new node keeps the old one's tasks running, but cannot report them, so they never come up
//! as duplicates.

use mesh_core::{
    catalog::state,
    model::{Role, Task},
};

use crate::{Draft, TaskEdit};

/// Stops each of those tasks once its replacement is up.
pub fn stop_replaced_on_wiped_hosts(draft: &Draft) -> Vec<TaskEdit> {
    let is_replaced = |task: &Task| {
        task.is(Role::Superseded)
            && draft.primary(task.slot).is_some_and(|it| draft.is_up(it))
            && draft.node_of(task).and_then(|it| state::successor_of(draft.catalog, it)).is_some()
    };
    draft.stop_where(is_replaced)
}
