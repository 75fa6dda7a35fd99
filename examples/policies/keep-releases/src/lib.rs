//! Keeps every revision that was deployed with the label `release`, and deletes the other old ones.

use mesh_policy::v2::{
    cleanup::{Action, Answer, Question},
    label,
};

mesh_policy::v2::export!(cleanup);

fn cleanup(question: Question) -> Answer {
    match question.details.labels.as_ref().map(|labels| label(labels, "release")) {
        Some(Some(release)) => Answer::new(Action::Preserve, format!("it is release {release}")),
        Some(None) => Answer::new(Action::Delete, "it is no release"),
        None => Answer::new(Action::Preserve, "its labels were not recorded"),
    }
}
