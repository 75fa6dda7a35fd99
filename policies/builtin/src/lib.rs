//! meshnode's default behaviour: what the Compose file says, and nothing more.

use std::time::Duration;

use mesh_policy::v2::{
    Standby, admit, cleanup, elect, judge, on_delete, on_duplicate, on_failure, on_node_lost, pace,
    placement, scale,
};

mesh_policy::v2::export!(on_failure, cleanup, on_delete, on_node_lost, on_duplicate, pace);
mesh_policy::v2::export!(judge, placement, scale, admit, elect);

fn on_failure(question: on_failure::Question) -> on_failure::Answer {
    use on_failure::{Action, Answer};
    let counts = format!("{} of {} slots failed", question.failed, question.total);
    if f64::from(question.failed) / f64::from(question.total) > question.max_failure_ratio {
        let reason = format!("{counts}, more than `max_failure_ratio` allows");
        Answer::new(question.failure_action, reason)
    } else {
        Answer::new(Action::Continue, format!("{counts}, within `max_failure_ratio`"))
    }
}

fn cleanup(question: cleanup::Question) -> cleanup::Answer {
    use cleanup::{Action, Answer};
    match question.keep {
        None => Answer::new(Action::Preserve, "`cleanup` keeps every revision"),
        // Keep the latest failed revision for its logs. Older ones would push out stable revisions.
        Some(_) if !question.stable && question.newer > 0 => {
            Answer::new(Action::Delete, "The revision was never stable, and a newer one is kept")
        }
        Some(keep) => {
            let action = if question.newer < keep { Action::Preserve } else { Action::Delete };
            Answer::new(action, format!("`cleanup` keeps the newest {keep}"))
        }
    }
}

fn on_delete(question: on_delete::Question) -> on_delete::Answer {
    question.configured_answer()
}

fn on_node_lost(question: on_node_lost::Question) -> on_node_lost::Answer {
    use on_node_lost::{Answer, Reschedule};
    match (question.reschedule, question.standby()) {
        (Reschedule::Never, _) => Answer::stay("`reschedule` is never"),
        _ if let Some(others) = question.other_replicas() => replace_replica(&question, others),
        (_, Some(standby)) => fail_over(standby),
        (Reschedule::Always, None) => Answer::reschedule("`reschedule` is always"),
        (Reschedule::Auto, None) if question.has_local_state => {
            Answer::stay("The task has data on its node")
        }
        (Reschedule::Auto, None) => Answer::reschedule("The task has no data on its node"),
    }
}

/// A clone copies all the data, so a node gets time to reboot, unless writes are stopped meanwhile.
fn replace_replica(question: &on_node_lost::Question, others: u64) -> on_node_lost::Answer {
    use on_node_lost::Answer;
    const TIME_TO_REBOOT: Duration = Duration::from_secs(600);
    match TIME_TO_REBOOT.checked_sub(Duration::from_millis(question.lost_for_ms)) {
        _ if others == 0 => Answer::reschedule("No other replica is left"),
        Some(left) if !left.is_zero() => Answer::wait(
            left,
            "The replica's node may come back. After 10 minutes it is cloned anew",
        ),
        _ => Answer::reschedule("The replica's node has been lost for 10 minutes"),
    }
}

/// After `stay`, the question comes again when another copy is the best.
fn fail_over(Standby { copies, max_loss }: Standby) -> on_node_lost::Answer {
    use on_node_lost::Answer;
    let Some(best) = copies.first() else { return Answer::stay("No standby copy can be used") };
    let seconds = best.loss.as_millis().div_ceil(1000);
    let copy = format!("The copy on {} is missing up to {seconds}s of writes", best.node);
    match max_loss {
        Some(most) if best.loss <= most => Answer::reschedule(format!("{copy}, within `max_loss`")),
        Some(_) => Answer::stay(format!("{copy}, more than `max_loss` allows")),
        None => Answer::stay(format!("{copy}, and the volume has no `max_loss`")),
    }
}

fn on_duplicate(question: on_duplicate::Question) -> on_duplicate::Answer {
    on_duplicate::Answer::new(question.on_duplicate, "Following the `on_duplicate` setting")
}

fn pace(question: pace::Question) -> pace::Answer {
    question.configured_step()
}

fn elect(question: elect::Question) -> elect::Answer {
    use elect::{Answer, Cause};
    // The last primary needs no rewind, but it has had its chance if it is the cause.
    let keeps_previous = matches!(question.cause, Cause::Lost | Cause::Restarted);
    let rank = |it: &&elect::Candidate| {
        ((it.slot == question.previous) != keeps_previous, it.draining, it.tasks)
    };
    match question.candidates.iter().min_by_key(rank) {
        None => Answer::wait(Duration::from_secs(5), "There is no candidate"),
        Some(it) if it.slot == question.previous => {
            Answer::promote(it.slot, "The last primary is intact")
        }
        Some(it) => Answer::promote(
            it.slot,
            format!("{} runs the fewest tasks of the candidates' nodes", it.node.name),
        ),
    }
}

// These four change nothing, so a node calls them only to compare with a shadow policy.

fn judge(_: judge::Question) -> judge::Answer {
    judge::Answer::new(judge::Action::Pass, "No `judge` policy is set")
}

fn placement(_: placement::Question) -> placement::Answer {
    placement::Answer::new(placement::Action::Place, "Spreading the tasks over the nodes")
}

fn scale(question: scale::Question) -> scale::Answer {
    match question.context.shared().sleep {
        Some(sleep) => sleep.allow(),
        None => scale::Answer::hold("No `scale` policy is set"),
    }
}

fn admit(_: admit::Question) -> admit::Answer {
    admit::Answer::new(admit::Action::Allow, "No `admit` policy objects")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_acts_only_strictly_above_the_ratio() {
        use on_failure::{Action, Question};
        let action = |failed, total, max_failure_ratio| {
            let failure_action = Action::Rollback;
            on_failure(Question {
                failed,
                total,
                max_failure_ratio,
                failure_action,
                ..Question::default()
            })
            .action
        };
        assert_eq!(action(1, 10, 0.1), Action::Continue);
        assert_eq!(action(2, 10, 0.1), Action::Rollback);
        assert_eq!(action(3, 10, 0.3), Action::Continue);
        assert_eq!(action(29, 100, 0.29), Action::Continue);
        assert_eq!(action(1, 1000, 0.0), Action::Rollback);
    }

    #[test]
    fn cleanup_keeps_the_newest() {
        use cleanup::{Action, Question};
        let action = |newer, keep| {
            cleanup(Question { newer, keep, stable: true, ..Question::default() }).action
        };
        assert_eq!(action(1, Some(2)), Action::Preserve);
        assert_eq!(action(2, Some(2)), Action::Delete);
        assert_eq!(action(0, Some(0)), Action::Delete);
        assert_eq!(action(200, None), Action::Preserve);
    }

    #[test]
    fn the_delay_comes_between_steps_and_not_before_the_first() {
        use pace::{Action, Question};
        let answer = |since_last_step_ms| {
            pace(Question {
                since_last_step_ms,
                parallelism: 2,
                delay_ms: 3000,
                ..Question::default()
            })
        };
        assert_eq!(answer(None).slots, Some(2));
        assert_eq!(answer(Some(1000)).seconds, Some(2.0));
        assert_eq!(answer(Some(3000)).action, Action::Advance);
    }

    #[test]
    fn a_volume_fails_over_only_within_its_max_loss() {
        use on_node_lost::{Action, Question};
        let action = |copies: &str, max_loss: &str| {
            let mut question = Question { has_local_state: true, ..Question::default() };
            question.context.extra =
                format!(r#"{{"standby": {{"copies": [{copies}], "max_loss_ms": {max_loss}}}}}"#);
            on_node_lost(question).action
        };
        let copy = r#"{"node": "n2", "loss_ms": 30000}"#;
        assert_eq!(action(copy, "30000"), Action::Reschedule);
        assert_eq!(action(copy, "29999"), Action::Stay);
        assert_eq!(action(copy, "null"), Action::Stay);
        assert_eq!(action("", "30000"), Action::Stay);
    }

    #[test]
    fn the_idlest_node_is_elected_and_the_last_primary_only_if_it_was_not_at_fault() {
        use elect::{Candidate, Cause, Question};
        let slot = |cause| {
            let candidate = |(slot, tasks)| Candidate { slot, tasks, ..Candidate::default() };
            let candidates = [(1, 5), (2, 9), (3, 7)].map(candidate).into();
            elect(Question { cause, previous: 1, candidates, ..Question::default() }).slot
        };
        assert_eq!([slot(Cause::Lost), slot(Cause::Unhealthy)], [Some(1), Some(3)]);
    }

    #[test]
    fn local_state_stays_unless_the_file_says_always() {
        use on_node_lost::{Action, Question, Reschedule};
        let action = |has_local_state, reschedule| {
            on_node_lost(Question { has_local_state, reschedule, ..Question::default() }).action
        };
        assert_eq!(action(false, Reschedule::Auto), Action::Reschedule);
        assert_eq!(action(true, Reschedule::Auto), Action::Stay);
        assert_eq!(action(true, Reschedule::Always), Action::Reschedule);
        assert_eq!(action(false, Reschedule::Never), Action::Stay);
    }
}
