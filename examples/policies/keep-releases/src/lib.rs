//! Keeps every revision that was deployed with the label `release`, and deletes the other old ones.

use mesh_policy::v2::{
    cleanup::{Action, Answer, Question},
    label,
};

mesh_policy::v2::export!(cleanup);

fn cleanup(question: Question) -> Answer {
    match question.details.labels.as_ref().map(|labels| label(labels, "release")) {
        Some(Some(release)) => Answer::new(Action::Preserve, format!("Keeping release {release}")),
        Some(None) => Answer::new(Action::Delete, "The revision has no `release` label"),
        None => Answer::new(Action::Preserve, "The revision's labels were not recorded"),
    }
}
