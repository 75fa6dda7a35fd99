//! Rolls back at the first failure, unless this release has run a migration: the old code may not
//! understand the database any more. A person can still undo it.

use mesh_policy::v2::on_failure::{Action, Answer, Question};

mesh_policy::v2::export!(on_failure);

fn on_failure(question: Question) -> Answer {
    let rollout = &question.context.rollout;
    // A migration that failed halfway may have changed the database too.
    match rollout.release.iter().find(|it| it.one_shot && (it.ran || it.failed > 0)) {
        Some(migration) => {
            let previous = rollout.previous.as_ref().map_or(0, |it| it.number);
            let why = format!(
                "{} has run since revision {previous}, so a rollback may be unsafe",
                migration.service
            );
            Answer::new(Action::Abort, why)
        }
        None => Answer::new(Action::Rollback, "No migration has run"),
    }
}
