//! A task's state, according to the agents' reports.

use mesh_core::{
    catalog::Catalog,
    model::{Intent, Service, Task, TaskState},
    report::{Reports, TaskReport},
    time::Timestamp,
};

pub fn task_state(catalog: &Catalog, reports: &Reports, task: &Task) -> TaskState {
    if let Some(end) = &task.end {
        return end.state;
    }
    let Some(node) = task.node else { return TaskState::Pending };
    let Some(node) = catalog.nodes.get(&node).filter(|node| !node.is_lost()) else {
        return TaskState::Lost;
    };
    match reports.fresh(node, task).map(|report| report.state) {
        Some(state) if state.has_ended() => state,
        _ if task.intent == Intent::Stop => TaskState::Stopping,
        state => state.unwrap_or(TaskState::Unknown),
    }
}

/// Whether a task in `state` is serving, or has completed.
pub fn is_up(service: &Service, state: TaskState) -> bool {
    state == TaskState::Completed || state == TaskState::Running && !service.settings.must_complete
}

/// Why a task will never become healthy, if that is so. Completes "the task …".
pub fn trouble(
    service: &Service,
    task: &Task,
    report: Option<&TaskReport>,
    now: Timestamp,
) -> Option<String> {
    let failure = match (&task.end, report) {
        (Some(end), _) if end.state == TaskState::Failed => &end.failure,
        (None, Some(report)) if report.state == TaskState::Failed => &report.last_failure,
        (None, Some(report)) if report.overdue && report.state != TaskState::Running => {
            &report.last_failure
        }
        _ if task.node.is_none() && now >= task.created_at + service.settings.start_timeout => {
            return Some("fits on no node".into());
        }
        _ => return None,
    };
    Some(failure.as_ref().map_or("failed", |failure| &failure.message).into())
}
