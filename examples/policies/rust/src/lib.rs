//! Tolerates one failed slot, and rolls back at the second.

use mesh_policy::v2::on_failure::{Action, Answer, Question};

mesh_policy::v2::export!(on_failure);

fn on_failure(question: Question) -> Answer {
    if question.failed < 2 {
        Answer::new(Action::Continue, "Tolerating the first failure")
    } else {
        let reason = format!("Second failure: slot {} {}", question.slot, question.message);
        Answer::new(Action::Rollback, reason)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_second_failure_rolls_back() {
        let action = |failed| on_failure(Question { failed, ..Question::default() }).action;
        assert_eq!(action(1), Action::Continue);
        assert_eq!(action(2), Action::Rollback);
    }
}
