//! A provider's side of its bindings: running `bind` and `unbind`, each at least once.

use std::{collections::BTreeMap, time::Duration};

use super::{Draft, Job, JobId, Waiting};
use crate::{
    ids::{ServiceId, mix},
    model::{Binding, BindingState, EventKind, Role, Service, Setback, Task, TaskState},
    text,
};

/// How many commands a provider is made to run at once.
const JOBS: usize = 8;
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(30);

impl<'a> Draft<'a> {
    pub fn reconcile_bindings(&mut self) {
        if self.service.bindings.is_empty() {
            return;
        }
        let host =
            self.tasks_where(|it| it.is(Role::Primary) && self.state(it) == TaskState::Running);
        for (consumer, binding) in self.service.bindings.clone() {
            match self.reconcile_binding(consumer, binding.clone(), host.first()) {
                Some(tended) if tended == binding => {}
                Some(tended) => drop(self.service.bindings.insert(consumer, tended)),
                None => drop(self.service.bindings.remove(&consumer)),
            }
        }
    }

    /// The binding's next state, or nothing if it is gone.
    fn reconcile_binding(
        &mut self,
        id: ServiceId,
        mut binding: Binding,
        host: Option<&Task>,
    ) -> Option<Binding> {
        let consumer = self.catalog.services.get(&id).map(|service| &**service);
        let released = binding.severed || consumer.is_none_or(|it| self.is_released_by(it));
        let removals = [self.service.removal, consumer.and_then(|it| it.removal)];
        let forced = released && removals.iter().flatten().any(|removal| removal.force);
        let commands = self.service.settings.bindings.clone();
        let advance = |binding: Binding, state| Some(Binding { state, setback: None, ..binding });

        match (binding.state, &commands.bind, &commands.unbind) {
            // With an `unbind` alone, there may be something to undo though nothing was done.
            (BindingState::Declared, None, Some(_)) | (BindingState::Bound, ..) if released => {
                advance(binding, BindingState::Unbinding)
            }
            (BindingState::Declared, ..) if released => self.unbound(id, &binding),
            (BindingState::Declared, Some(_), _) if host.is_some() => {
                advance(binding, BindingState::Binding)
            }
            (BindingState::Declared | BindingState::Bound, ..) => Some(binding),
            (BindingState::Binding, None, _) => advance(binding, BindingState::Bound),
            (BindingState::Unbinding, _, None) => self.unbound(id, &binding),
            (BindingState::Binding, Some(command), _)
            | (BindingState::Unbinding, _, Some(command)) => {
                let unbinding = binding.state == BindingState::Unbinding;
                if forced && (host.is_none() || unbinding && binding.setback.is_some()) {
                    let message = format!("gave up unbinding {}, as forced", binding.consumer);
                    self.event(EventKind::Binding, message);
                    return None;
                }
                match self.run(&binding, command, host) {
                    None => Some(binding),
                    Some(Ok(_)) if unbinding => self.unbound(id, &binding),
                    Some(Ok(output)) => {
                        self.event(EventKind::Binding, format!("bound {}", binding.consumer));
                        binding.environment = output.lines().filter_map(variable).collect();
                        advance(binding, BindingState::Bound)
                    }
                    // Only between attempts, so that `unbind` never overtakes a running `bind`.
                    Some(Err(_)) if released && !unbinding => {
                        advance(binding, BindingState::Unbinding)
                    }
                    Some(Err(error)) => Some(self.set_back(binding, error)),
                }
            }
        }
    }

    /// Whether the consumer has stopped using this provider.
    fn is_released_by(&self, consumer: &Service) -> bool {
        if consumer.removal.is_some() {
            return consumer.slots.is_empty()
                && consumer.tasks.is_empty()
                && consumer.bindings.is_empty();
        }
        if self.service.removal.is_some_and(|removal| removal.force) {
            return true;
        }
        let uses =
            |revision: u32| consumer.template(revision).bound_to.contains(&self.service.name);
        // While its rollout runs, it may yet go back to a revision that needs the binding.
        !consumer.needs.contains_key(&self.service.id)
            && !consumer.rollout.is_active()
            && !consumer.tasks.values().any(|task| task.end.is_none() && uses(task.revision))
    }

    /// The consumer may have declared the binding anew while it was being undone.
    fn unbound(&mut self, id: ServiceId, binding: &Binding) -> Option<Binding> {
        if binding.has_effect() {
            self.event(EventKind::Binding, format!("unbound {}", binding.consumer));
        }
        let consumer = self.catalog.services.get(&id)?;
        let wanted = consumer.removal.is_none() && consumer.needs.contains_key(&self.service.id);
        wanted.then(|| Binding::new(mix(&[binding.id.0]).into(), binding.consumer.clone()))
    }

    /// The result of the binding's current attempt, which is asked for if it is due.
    fn run(
        &mut self,
        binding: &Binding,
        command: &[String],
        host: Option<&Task>,
    ) -> Option<&'a Result<String, String>> {
        let id = JobId::of(binding);
        if let Some(result) = self.input.results.get(&id) {
            return Some(result);
        }
        if let Some(Setback { error, retry_at, .. }) = binding.setback.clone() {
            self.wait(Waiting::Retry {
                consumer: binding.consumer.clone(),
                state: binding.state,
                error,
            });
            if !self.has_passed(retry_at) {
                return None;
            }
        }
        match host.and_then(|task| Some((task.node?, task.id))) {
            None => self.wait(Waiting::HealthyTask(binding.state)),
            Some(_) if self.outcome.jobs.len() >= JOBS => {}
            Some((node, task)) => {
                let environment = BTreeMap::from([
                    ("MESH_BINDING".into(), binding.id.to_string()),
                    ("MESH_CONSUMER".into(), binding.consumer.to_string()),
                ]);
                let (command, timeout) = (command.to_vec(), self.service.settings.bindings.timeout);
                self.outcome.jobs.push(Job { id, node, task, command, environment, timeout });
            }
        }
        None
    }

    fn set_back(&mut self, binding: Binding, error: &str) -> Binding {
        let error = text::clip(error, 2048);
        if binding.setback.as_ref().is_none_or(|setback| setback.error != error) {
            self.event(
                EventKind::Binding,
                format!("{} {} failed: {error}", binding.state, binding.consumer),
            );
        }
        let pause = (FIRST_RETRY * 2u32.pow(binding.attempts().min(8))).min(LONGEST_RETRY);
        let setback = Setback {
            attempts: binding.attempts().saturating_add(1),
            error,
            retry_at: self.now + pause,
        };
        Binding { setback: Some(setback), ..binding }
    }
}

/// A `KEY=VALUE` line of a command's output. Other lines are chatter, such as psql's.
pub fn variable(line: &str) -> Option<(String, String)> {
    let (name, value) = line.split_once('=')?;
    let is_name = name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    (is_name && !value.contains('\0')).then(|| (name.into(), value.into()))
}
