//! Which answer is followed when a hook has several policies: the most cautious.

use super::{
    decision::{Answer, Opinion},
    hooks::{Action, Hook, Question},
};

impl Hook {
    /// Its actions, from the most cautious to the least. Those in one group are compared by their
    /// numbers alone.
    pub fn by_caution(self) -> &'static [&'static [Action]] {
        use Action::*;
        match self {
            Self::OnFailure => &[&[Abort], &[Rollback], &[Retry], &[Continue], &[Accept]],
            Self::Cleanup => &[&[Preserve], &[Delete]],
            Self::OnDelete => &[&[Refuse], &[Unbind], &[Cascade]],
            Self::OnNodeLost => &[&[Stay], &[Wait], &[Reschedule]],
            Self::OnDuplicate => &[&[KeepBoth], &[KeepOriginal], &[KeepReplacement]],
            Self::Pace => &[&[Pause], &[Hold], &[Advance]],
            Self::Judge => &[&[Rollback], &[Abort], &[Wait], &[Pass]],
            Self::Placement => &[&[Place]],
            Self::Scale => &[&[Hold, Set]],
            Self::Admit => &[&[Deny], &[Warn], &[Allow]],
            Self::Elect => &[&[Wait], &[Promote]],
        }
    }
}

/// Between equal actions: the longest wait, the fewest slots, the smallest share, the most
/// replicas, and a placement that names nodes. Less is more cautious.
fn boldness(question: &Question, answer: &Answer) -> f64 {
    match (question, answer.action) {
        (Question::Scale(question), _) => {
            let set = answer.replicas.filter(|_| answer.action == Action::Set);
            -f64::from(set.unwrap_or(question.replicas))
        }
        (Question::Judge(_), Action::Wait) => answer.share.unwrap_or(f64::MAX),
        (_, Action::Wait | Action::Hold) => -answer.seconds,
        (_, Action::Advance) => answer.slots.into(),
        (_, Action::Place) => answer.node_at(0).is_none().into(),
        _ => 0.0,
    }
}

/// The index of the opinion to follow, or `None` if all abstain. Of equal ones, a failure wins, so
/// that it is reported, and then the first.
pub fn most_cautious(question: &Question, opinions: &[Opinion]) -> Option<usize> {
    let order = question.hook().by_caution();
    let is_rollback = matches!(question, Question::Pace(it) if it.rolling_back);
    let rank = |(index, opinion): (usize, &Opinion)| {
        let Opinion { answer, error, is_required, .. } = opinion;
        // A service cannot drop a required freeze, so that must never keep it from rolling back.
        if is_rollback && *is_required && answer.action != Action::Advance {
            return None;
        }
        let group = order.iter().position(|it| it.contains(&answer.action))?;
        Some((group, boldness(question, answer), error.is_none(), index))
    };
    let ranks = opinions.iter().enumerate().filter_map(rank);
    let best = ranks.min_by(|a, b| a.partial_cmp(b).unwrap_or(std::cmp::Ordering::Equal));
    best.map(|(.., index)| index)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// An answer that has a reason comes from a required policy.
    fn winner(question: Value, answers: Value) -> Option<usize> {
        let question: Question = serde_json::from_value(question).unwrap();
        let opinion = |answer: &Value| {
            let mut answer = answer.clone();
            let is_required =
                answer.as_object_mut().unwrap().insert("reason".into(), "".into()).is_some();
            let answer = Answer::read(question.hook(), answer).unwrap();
            let (policy, key, digest, settings, memo, error, output, has_won) = Default::default();
            Opinion {
                policy,
                key,
                digest,
                is_required,
                settings,
                memo,
                answer,
                error,
                output,
                has_won,
            }
        };
        most_cautious(&question, &Vec::from_iter(answers.as_array().unwrap().iter().map(opinion)))
    }

    #[test]
    fn the_order_has_each_action_of_its_hook_once() {
        for hook in Hook::ALL {
            let (mut ordered, mut actions) = (hook.by_caution().concat(), hook.actions().to_vec());
            ordered.sort();
            actions.sort();
            assert_eq!(ordered, actions, "{hook}");
        }
    }

    #[test]
    fn equal_actions_are_compared_by_their_numbers() {
        let (advance, abstain) =
            (|n| json!({"action": "advance", "slots": n}), json!({"action": "abstain"}));
        let hold = |seconds| json!({"action": "hold", "seconds": seconds});
        let pace = |answers| winner(json!({"hook": "pace"}), answers);
        assert_eq!(pace(json!([advance(3), abstain, advance(2), advance(2)])), Some(2));
        assert_eq!(pace(json!([advance(1), hold(5), hold(60)])), Some(2));
        assert_eq!(pace(json!([abstain, abstain])), None);
        let waits =
            json!([{"action": "wait"}, {"action": "pass"}, {"action": "wait", "share": 0.5}]);
        assert_eq!(winner(json!({"hook": "judge"}), waits), Some(2));
        let scale = |count| {
            let answers = json!([{"action": "hold"}, {"action": "set", "replicas": count}]);
            winner(json!({"hook": "scale", "replicas": 4}), answers)
        };
        assert_eq!([scale(3), scale(5)], [Some(0), Some(1)]);
    }

    #[test]
    fn no_required_policy_holds_up_a_rollback() {
        let answers =
            json!([{"action": "pause", "reason": "required"}, {"action": "advance", "slots": 1}]);
        let pace = |rolling_back| {
            winner(json!({"hook": "pace", "rolling_back": rolling_back}), answers.clone())
        };
        assert_eq!([pace(false), pace(true)], [Some(0), Some(1)]);
    }
}
