//! Pauses every update until someone resumes it, except secret rotations, undos and rollbacks.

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
        "Changes are frozen, and {actor} changed {}",
        rollout.revision.changes.join(", ")
    ))
}
