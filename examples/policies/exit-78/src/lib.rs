//! Rolls back on exit status 78, which is a bad configuration. A task that lost the race for its
//! port is tried again, and one other failure is tolerated.

use mesh_policy::v2::on_failure::{Action, Answer, Question};

mesh_policy::v2::export!(on_failure);

const RETRIES: usize = 2;

fn on_failure(question: Question) -> Answer {
    let last_line = question.output.lines().last().unwrap_or_default();
    let earlier = question.earlier_failures.iter().filter(|it| it.slot == question.slot).count();
    if question.exit_status == Some(78) {
        Answer::new(Action::Rollback, format!("Invalid configuration: {last_line}"))
    } else if last_line.contains("Address already in use") && earlier < RETRIES {
        Answer::new(Action::Retry, "The task's port was in use")
    } else if question.failed == 1 {
        Answer::new(Action::Accept, "Tolerating one failure")
    } else {
        Answer::new(Action::Rollback, format!("{} slots have failed", question.failed))
    }
}
