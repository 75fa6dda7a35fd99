//! Refuses to cascade into a consumer with a given label, and otherwise does as the file says.
//!
//! Settings: `label`, as `KEY` or `KEY=VALUE`. It is `protected` by default.

use mesh_policy::v2::on_delete::{Action, Answer, Question};
use serde::Deserialize;

mesh_policy::v2::export!(on_delete);
mesh_policy::extras::export_check!(mesh_policy::v2::Context::settings::<Settings>);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    label: Option<String>,
}

fn on_delete(question: Question) -> Answer {
    let label = match question.context.settings::<Settings>() {
        Ok(settings) => settings.label.unwrap_or_else(|| "protected".into()),
        Err(error) => {
            return Answer::new(Action::Refuse, format!("Invalid settings for protect: {error}"));
        }
    };
    let (key, wanted) =
        label.split_once('=').map_or((label.as_str(), None), |(key, value)| (key, Some(value)));
    let is_protected = mesh_policy::v2::label(&question.consumer.labels, key)
        .is_some_and(|value| wanted.is_none_or(|it| it == value));
    match question.configured_answer() {
        answer if answer.action == Action::Cascade && is_protected => Answer::new(
            Action::Refuse,
            format!("{} is protected by the label {label}", question.consumer.service),
        ),
        answer => answer,
    }
}

#[cfg(test)]
mod tests {
    use mesh_policy::v2::Label;

    use super::*;

    #[test]
    fn only_a_cascade_into_a_labelled_consumer_is_refused() {
        let action = |tier: &str, on_delete| {
            let mut question = Question { on_delete, ..Question::default() };
            question.context.settings = r#"{"label": "tier=gold"}"#.into();
            question.consumer.labels = vec![Label { key: "tier".into(), value: tier.into() }];
            super::on_delete(question).action
        };
        assert_eq!(action("gold", Action::Cascade), Action::Refuse);
        assert_eq!(action("gold", Action::Unbind), Action::Unbind);
        assert_eq!(action("tin", Action::Cascade), Action::Cascade);
    }
}
