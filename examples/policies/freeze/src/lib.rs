//! Holds every change for a person to resume, but for a secret's rotation and going back.

use mesh_policy::v2::{
    Trigger,
    pace::{Answer, Question},
};

mesh_policy::v2::export!(pace);

fn pace(question: Question) -> Answer {
    let rollout = &question.context.rollout;
    let is_exempt = matches!(rollout.trigger, Trigger::Secret | Trigger::Undo | Trigger::Rollback);
    if is_exempt || question.resumed || question.steps_taken > 0 {
        return question.configured_step();
    }
    let actor = rollout.actor.as_deref().unwrap_or("someone");
    Answer::pause(format!(
        "changes are frozen, and {actor} changed {}",
        rollout.revision.changes.join(", ")
    ))
}
