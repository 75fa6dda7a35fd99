//! A provider's side of its bindings: running `bind` and `unbind`, each at least once.

use std::{collections::BTreeMap, time::Duration};

use mesh_core::{
    ids::{ServiceId, mix},
    model::{Binding, BindingState, PlanEvent, Role, Service, Setback, Task, TaskState},
    text,
    time::Timestamp,
};

use crate::{AttemptId, BindingCommand, Draft, Outbox, ServiceEdit, Waiting};

pub const COMMANDS_AT_ONCE: usize = 8;
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(30);

pub fn reconcile(draft: &Draft, out: &mut Outbox) -> Vec<ServiceEdit> {
    if draft.service.bindings.is_empty() {
        return Vec::new();
    }
    let replication = draft.service.replication.as_ref();
    let hosts = draft.tasks_where(|it| {
        it.is(Role::Primary)
            && draft.state(it) == TaskState::Running
            && replication.is_none_or(|replication| replication.serving() == Some(it.slot))
    });
    let edit = |(consumer, binding): (&ServiceId, &Binding)| {
        let next = next_state(draft, *consumer, binding.clone(), hosts.first().copied(), out);
        (next.as_ref() != Some(binding)).then_some(ServiceEdit::Binding(*consumer, next))
    };
    draft.service.bindings.iter().filter_map(edit).collect()
}

/// `None` deletes the binding. `host` is the task that commands run in.
fn next_state(
    draft: &Draft,
    id: ServiceId,
    mut binding: Binding,
    host: Option<&Task>,
    out: &mut Outbox,
) -> Option<Binding> {
    use BindingState::{Binding as InBind, Bound, Declared, Unbinding};
    let (provider, consumer) = (&draft.service, draft.catalog.services.get(&id).map(|it| &**it));
    let is_unused = binding.severed || consumer.is_none_or(|it| has_stopped_using(it, provider));
    let removals = [provider.removal, consumer.and_then(|it| it.removal)];
    let is_forced = is_unused && removals.iter().flatten().any(|removal| removal.force);
    let commands = &provider.settings.bindings;
    let advance = |binding: Binding, state| Some(Binding { state, setback: None, ..binding });

    match (binding.state, &commands.bind, &commands.unbind) {
        // With only an `unbind` command, there may be something to undo although no `bind` ran.
        (Declared, None, Some(_)) | (Bound, ..) if is_unused => advance(binding, Unbinding),
        (Declared, ..) if is_unused => unbound(provider, consumer, &binding, out),
        (Declared, Some(_), _) if host.is_some() => advance(binding, InBind),
        (Declared | Bound, ..) => Some(binding),
        (InBind, None, _) => advance(binding, Bound),
        (Unbinding, _, None) => unbound(provider, consumer, &binding, out),
        (InBind, Some(command), _) | (Unbinding, _, Some(command)) => {
            let (is_unbinding, name) = (binding.state == Unbinding, &binding.consumer);
            if is_forced && (host.is_none() || is_unbinding && binding.setback.is_some()) {
                out.event(PlanEvent::UnbindSkipped(name.clone()));
                return None;
            }
            match draft.input.results.get(&AttemptId::of(&binding)) {
                None => {
                    run_when_due(&binding, command, commands.timeout, host, out);
                    Some(binding)
                }
                Some(Ok(_)) if is_unbinding => unbound(provider, consumer, &binding, out),
                Some(Ok(output)) => {
                    out.event(PlanEvent::Bound(name.clone()));
                    binding.environment = output.lines().filter_map(variable).collect();
                    advance(binding, Bound)
                }
                // Only between attempts, so that `unbind` never overtakes a running `bind`.
                Some(Err(_)) if is_unused && !is_unbinding => advance(binding, Unbinding),
                Some(Err(error)) => Some(retry_later(binding, error, draft.now, out)),
            }
        }
    }
}

fn has_stopped_using(consumer: &Service, provider: &Service) -> bool {
    if consumer.removal.is_some() {
        return consumer.slots.is_empty()
            && consumer.tasks.is_empty()
            && consumer.bindings.is_empty();
    }
    if provider.removal.is_some_and(|removal| removal.force) {
        return true;
    }
    let uses = |revision| consumer.template(revision).bound_to.contains(&provider.name);
    // An active rollout may still go back to a revision that needs the binding.
    !consumer.needs.contains_key(&provider.id)
        && !consumer.rollout.is_active()
        && !consumer.tasks.values().any(|task| task.end.is_none() && uses(task.revision))
}

/// Returns a new binding if the consumer declared it again while it was being undone.
fn unbound(
    provider: &Service,
    consumer: Option<&Service>,
    binding: &Binding,
    out: &mut Outbox,
) -> Option<Binding> {
    if binding.has_effect() {
        out.event(PlanEvent::Unbound(binding.consumer.clone()));
    }
    consumer.filter(|it| it.removal.is_none() && it.needs.contains_key(&provider.id))?;
    Some(Binding::new(mix(&[binding.id.0]).into(), binding.consumer.clone()))
}

fn run_when_due(
    binding: &Binding,
    command: &[String],
    timeout: Duration,
    host: Option<&Task>,
    out: &mut Outbox,
) {
    if let Some(Setback { error, retry_at, .. }) = binding.setback.clone() {
        let (consumer, state) = (binding.consumer.clone(), binding.state);
        out.wait(Waiting::Retry { consumer, state, error });
        if !out.has_passed(retry_at) {
            return;
        }
    }
    let Some((node, task)) = host.and_then(|task| Some((task.node?, task.id))) else {
        return out.wait(Waiting::HealthyTask(binding.state));
    };
    if out.outcome.commands.len() < COMMANDS_AT_ONCE {
        let environment = BTreeMap::from([
            ("MESH_BINDING".into(), binding.id.to_string()),
            ("MESH_CONSUMER".into(), binding.consumer.to_string()),
        ]);
        let (id, command) = (AttemptId::of(binding), command.to_vec());
        out.outcome.commands.push(BindingCommand { id, node, task, command, environment, timeout });
    }
}

fn retry_later(binding: Binding, error: &str, now: Timestamp, out: &mut Outbox) -> Binding {
    let error = text::clip(error, 2048);
    if binding.setback.as_ref().is_none_or(|setback| setback.error != error) {
        let consumer = binding.consumer.clone();
        out.event(PlanEvent::BindingFailed(binding.state, consumer, error.as_str().into()));
    }
    let retry_at = now + (FIRST_RETRY * 2u32.pow(binding.attempts().min(8))).min(LONGEST_RETRY);
    let attempts = binding.attempts().saturating_add(1);
    Binding { setback: Some(Setback { attempts, error, retry_at }), ..binding }
}

/// Parses a `KEY=VALUE` line of a command's output. Other lines, such as psql's, are ignored.
pub fn variable(line: &str) -> Option<(String, String)> {
    let (name, value) = line.split_once('=')?;
    let is_name = name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    (is_name && !value.contains('\0')).then(|| (name.into(), value.into()))
}
