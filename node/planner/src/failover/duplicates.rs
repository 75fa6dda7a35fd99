//! A node has come back with a task that was replaced in the meantime.

use mesh_core::{
    model::{PlanEvent, Role, Task, TaskState},
    policy::{Action, Context, DuplicateQuestion, Question, Topic, Twin},
};

use crate::{Draft, Outbox, TaskEdit, readings};

/// The superseded tasks that their agents report again.
pub fn duplicates(draft: &Draft) -> Vec<Task> {
    let tasks = draft.tasks_where(|it| it.is(Role::Superseded) && draft.report(it).is_some());
    tasks.into_iter().cloned().collect()
}

/// Asks `on-duplicate` which task to keep. Returns `None` while that cannot be decided.
pub fn resolve_duplicate(
    draft: &Draft,
    original: &Task,
    out: &mut Outbox,
) -> Option<Vec<TaskEdit>> {
    let replacement = draft.primary(original.slot)?;
    if draft.template(replacement).singleton {
        return Some(vec![TaskEdit::Stop(original.id)]);
    }
    let healthy = [draft.is_up(original), draft.is_up(replacement)];
    let is_outdated = original.revision != replacement.revision;
    // An outdated original cannot take its slot back, but it serves until its replacement is up.
    if draft.state(replacement) == TaskState::Unknown || is_outdated && healthy == [true, false] {
        return None;
    }
    let topic = Topic::Duplicate { task: original.id, healthy };
    let answer =
        out.ask(draft, topic, |context| question(draft, context, original, replacement))?;
    let (action, objection) = match (answer.action, healthy) {
        (Action::KeepOriginal, _) if is_outdated => {
            (Action::KeepReplacement, Some("the original runs an outdated revision"))
        }
        (Action::KeepOriginal, [false, true]) => {
            (Action::KeepReplacement, Some("only the replacement is healthy"))
        }
        (Action::KeepReplacement, [true, false]) => {
            (Action::KeepOriginal, Some("only the original is healthy"))
        }
        (action, _) => (action, None),
    };
    objection.into_iter().for_each(|it| out.overrule(it));
    let (task, reason) = (draft.describe(original), objection.unwrap_or(&answer.reason));
    out.event(PlanEvent::TaskBack(task.into(), action, reason.into()));
    let keep_as = |role, instead_of: Option<&Task>| {
        let stop = instead_of.map(|it| TaskEdit::Stop(it.id));
        stop.into_iter().chain([TaskEdit::SetRole(original.id, role)]).collect()
    };
    // A slot keeps one extra task at most, or a flapping node would multiply them without limit.
    let extra = draft.tasks_in(original.slot).find(|it| it.is(Role::Extra));
    Some(match action {
        Action::KeepOriginal => keep_as(Role::Primary, Some(replacement)),
        Action::KeepBoth if healthy[0] || !extra.is_some_and(|it| draft.is_up(it)) => {
            keep_as(Role::Extra, extra)
        }
        _ => vec![TaskEdit::Stop(original.id)],
    })
}

fn question(draft: &Draft, context: Context, original: &Task, replacement: &Task) -> Question {
    let twin = |task: &Task| Twin {
        node: readings::node_facts(draft, task),
        revision: task.revision,
        healthy: draft.is_up(task),
        restarts: draft.report(task).map_or(0, |report| report.restarts),
        created_at_ms: task.created_at.0,
    };
    Question::OnDuplicate(DuplicateQuestion {
        context,
        slot: original.slot,
        original: twin(original),
        replacement: twin(replacement),
        has_local_state: draft.service.has_data(original.slot, original.revision),
        on_duplicate: draft.service.settings.on_duplicate,
    })
}
