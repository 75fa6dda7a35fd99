//! The questions that a command raises for the `admit` policy.

use std::sync::Arc;

pub use super::admit_details::example_details;
use super::{admit_details::AdmitDetails, policies::changes};
use crate::{
    catalog::{Catalog, Command, ExpiryCommand, ServiceCommand},
    model::{ContentKind, Scale, Service},
    policy::{
        AdmitQuestion, CommandKind, Context, Hook, Label, PolicyChoice, Question, ServiceFacts,
        labels,
    },
    time::Timestamp,
};

/// The kind of `command`, if the `admit` policy has to be asked about it.
pub fn kind(catalog: &Catalog, command: &Command) -> Option<CommandKind> {
    let is_chosen = !catalog.policies.defaults_for(Hook::Admit).is_empty();
    let kind = match command {
        Command::Deploy { .. } => CommandKind::Deploy,
        Command::Scale(_) | Command::Suspend(..) => CommandKind::Scale,
        Command::Service(_, ServiceCommand::Undo { .. }) | Command::UndoRelease { .. } => {
            CommandKind::Undo
        }
        Command::Service(_, ServiceCommand::Restart | ServiceCommand::RestartSlot(_)) => {
            CommandKind::Restart
        }
        Command::Remove(_) | Command::Expiry(_, ExpiryCommand::Begin { .. }) => CommandKind::Remove,
        Command::SetContent { .. } => CommandKind::SetContent,
        _ => return None,
    };
    (is_chosen || catalog.policies.shadows.contains_key(&Hook::Admit)).then_some(kind)
}

/// One question for each service that differs in `after`, the catalog that the command would leave.
pub fn questions(
    catalog: &Catalog,
    after: &Catalog,
    command: CommandKind,
    actor: &str,
    dry_run: bool,
    now: Timestamp,
) -> Vec<(Arc<Service>, Question)> {
    let details = AdmitDetails::new(catalog, after, command);
    let question = |new: &Arc<Service>| {
        let old = catalog.services.get(&new.id);
        if old.is_some_and(|old| has_same_intent(old, new)) {
            return None;
        }
        let question = AdmitQuestion {
            context: Context {
                extra: details.of(old.map(|it| &**it), new).to_string(),
                ..Context::new(after, new, now)
            },
            command: if new.removal.is_some() { CommandKind::Remove } else { command },
            actor: actor.into(),
            dry_run,
            before: old.map(|it| describe(it)),
            after: new.removal.is_none().then(|| describe(new)),
            changes: old.map(|it| changes(new.target(), it.target())).unwrap_or_default(),
        };
        Some((new.clone(), Question::Admit(question)))
    };
    let changed =
        after.services_changed_since(catalog).filter_map(|(_, new)| after.services.get(&new?.id));
    let mut questions: Vec<_> = changed.filter_map(question).collect();
    questions.sort_by(|a, b| a.0.name.cmp(&b.0.name));
    questions
}

/// Ignores changes by its dependents or its supervisor, which the command did not ask for.
fn has_same_intent(a: &Service, b: &Service) -> bool {
    (a.scale, a.rollout.id, a.is_suspended) == (b.scale, b.rollout.id, b.is_suspended)
        && (&a.settings, &a.needs, &a.replacements) == (&b.settings, &b.needs, &b.replacements)
        && a.removal.is_some() == b.removal.is_some()
}

fn describe(service: &Service) -> ServiceFacts {
    let template = service.target();
    let stored = template.files.iter().filter_map(|file| file.stored.as_ref());
    let secrets = stored.filter(|(kind, _)| *kind == ContentKind::Secret);
    let policy = |(hook, choice): (&Hook, &PolicyChoice)| Label {
        key: hook.to_string(),
        value: choice.module.name().into(),
    };
    ServiceFacts {
        replicas: match service.scale {
            _ if *service.is_suspended => Some(0),
            Scale::Replicas(count) => Some(count),
            Scale::Global => None,
        },
        max_replicas: service.settings.scale_bounds.map(|it| it.max),
        policies: Hook::ALL
            .iter()
            .flat_map(|hook| service.settings.policies_for(*hook).map(move |it| policy((hook, it))))
            .collect(),
        labels: labels(&service.settings.labels),
        image: template.container().map(|it| it.image.name.clone()),
        program: template.argv().next().cloned(),
        user: template.user.clone(),
        environment: template.environment.keys().cloned().collect(),
        secrets: secrets.map(|(_, name)| name.clone()).collect(),
        privileges: template.privileges(),
        host_mounts: template.host_mounts(),
        ports: template.ports().map(|it| it.to_string()).collect(),
        hosts: template.networking.ingress.iter().map(|it| it.host.clone()).collect(),
        millicpus_limit: template.limits.millicpus,
        memory_limit: template.limits.memory,
        has_healthcheck: template.healthcheck.is_some(),
    }
}
