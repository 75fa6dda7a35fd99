//! For etcd, ZooKeeper and the like: keeps a majority of the slots healthy through an update, and
//! rolls back at the first failure.

use std::time::Duration;

use mesh_policy::v2::{on_failure, pace};

mesh_policy::v2::export!(on_failure, pace);

fn on_failure(question: on_failure::Question) -> on_failure::Answer {
    let reason =
        format!("Slot {} {}, which puts the quorum at risk", question.slot, question.message);
    on_failure::Answer::new(on_failure::Action::Rollback, reason)
}

fn pace(question: pace::Question) -> pace::Answer {
    let configured = question.configured_step();
    let Some(wanted) = configured.slots else { return configured };
    let majority = question.total / 2 + 1;
    // Unhealthy slots are updated first, and are already down.
    let spare = question.remaining_unhealthy + question.healthy.saturating_sub(majority);
    match spare {
        1.. => pace::Answer::advance(
            wanted.min(spare),
            format!("{majority} of {} slots must stay healthy", question.total),
        ),
        0 if question.total > 2 => {
            let reason = format!(
                "Waiting for a spare slot: {} healthy, and the quorum is {majority}",
                question.healthy
            );
            pace::Answer::hold(Duration::from_secs(2), reason)
        }
        0 if question.resumed => pace::Answer::advance(1, "An operator has accepted the outage"),
        0 => pace::Answer::pause(
            "With fewer than three slots, any update loses the quorum. Run `meshnode rollout \
             resume` to accept the outage",
        ),
    }
}

#[cfg(test)]
mod tests {
    use pace::{Action, Question};

    use super::*;

    #[test]
    fn a_step_never_takes_the_majority_down() {
        let step = |total, healthy, remaining_unhealthy| {
            let answer = pace(Question {
                total,
                healthy,
                remaining: total,
                remaining_unhealthy,
                ..Question::default()
            });
            (answer.action, answer.slots)
        };
        assert_eq!(step(5, 5, 0), (Action::Advance, Some(2)));
        assert_eq!(step(4, 4, 0), (Action::Advance, Some(1)));
        assert_eq!(step(3, 2, 1), (Action::Advance, Some(1)));
        assert_eq!(step(3, 2, 0), (Action::Hold, None));
        assert_eq!(step(2, 2, 0), (Action::Pause, None));
    }
}
