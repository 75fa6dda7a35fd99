//! Denies privileged containers, mounts of host paths, and images that are not pinned.

use mesh_policy::v2::admit::{Action, Answer, Command, Question, Service};
use serde::Deserialize;

mesh_policy::v2::export!(admit);
mesh_policy::extras::export_check!(mesh_policy::v2::Context::settings::<Settings>);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Settings {
    /// Projects, or services as `PROJECT/NAME`, that may do anything.
    exempt: Vec<String>,
    /// A tag is not enough.
    require_digest: bool,
    /// A process has all the rights of the daemon's user, unless it sets `user`.
    deny_processes: bool,
    /// Warn instead of denying, for example while introducing the policy.
    warn: bool,
}

fn admit(question: Question) -> Answer {
    let Some(after) = &question.after else {
        return Answer::new(Action::Allow, "Removals are not restricted");
    };
    let settings: Settings = match question.context.settings() {
        Ok(settings) => settings,
        Err(error) => {
            return Answer::new(Action::Deny, format!("Invalid settings for restricted: {error}"));
        }
    };
    let (project, service) = (&question.context.project, &question.context.service);
    if settings.exempt.iter().any(|it| it == project || *it == format!("{project}/{service}")) {
        return Answer::new(Action::Allow, "The service is exempt");
    }
    let violations = violations(after, &settings);
    // A service that already runs can still be scaled, restarted and given a new secret.
    let is_maintenance =
        matches!(question.command, Command::Scale | Command::Restart | Command::SetContent);
    match violations.is_empty() {
        true => Answer::new(Action::Allow, "The service meets the restrictions"),
        false => Answer::new(
            if settings.warn || is_maintenance { Action::Warn } else { Action::Deny },
            violations.join(". "),
        ),
    }
}

fn violations(service: &Service, settings: &Settings) -> Vec<String> {
    let privileges = service
        .privileges
        .iter()
        .map(|key| format!("`{key}` gives the service privileges on its host"));
    let mounts = service
        .host_mounts
        .iter()
        .map(|path| format!("The service mounts the host path {path}; use a named volume"));
    let image = match &service.image {
        None => settings
            .deny_processes
            .then(|| "The service runs as a process; give it an `image`".into()),
        Some(image) if image.contains('@') => None,
        Some(image) if settings.require_digest => {
            Some(format!("The image {image} is not pinned; add its digest"))
        }
        Some(image) => {
            let tag =
                image.rsplit('/').next().and_then(|name| name.split_once(':')).map(|(_, tag)| tag);
            (tag.unwrap_or("latest") == "latest")
                .then(|| format!("The image {image} is not pinned; add a version tag"))
        }
    };
    privileges.chain(mounts).chain(image).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_image_with_a_version_or_a_digest_is_pinned() {
        let action = |image: &str| {
            let after = Some(Service { image: Some(image.into()), ..Service::default() });
            admit(Question { after, ..Question::default() }).action
        };
        assert_eq!(["a", "a:latest", "host:5000/a"].map(action), [Action::Deny; 3]);
        assert_eq!(["a:1", "host:5000/a:1", "a@sha256:00"].map(action), [Action::Allow; 3]);
    }
}
