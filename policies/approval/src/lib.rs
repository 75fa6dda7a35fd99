//! Holds a rollout until enough people have run `rollout approve`. Rollbacks never wait.
//!
//! Settings: `count`, 1 by default; and `others`, to leave out those whose change it is.

use std::{collections::BTreeSet, num::NonZeroU8, time::Duration};

use mesh_policy::{
    extras::{Shared, abstain, export_check},
    v2::{
        Context,
        pace::{Answer, Question},
    },
};
use serde::Deserialize;

mesh_policy::v2::export!(pace);
export_check!(Context::settings::<Settings>);

/// An approval ends the hold at once.
const HOLD: Duration = Duration::from_secs(86_400);

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Settings {
    count: NonZeroU8,
    others: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self { count: NonZeroU8::MIN, others: false }
    }
}

fn pace(Question { context, rolling_back, .. }: Question) -> Answer {
    let let_through = |reason: String| abstain(Answer::advance(1, reason));
    if rolling_back {
        return let_through("A rollback needs no approval".into());
    }
    let Settings { count, others } = match context.settings() {
        Ok(settings) => settings,
        Err(error) => return Answer::pause(format!("Invalid settings for approval: {error}")),
    };
    let Shared { approvals, authors, .. } = context.shared();
    let authors = authors.iter().chain(&context.rollout.actor).filter(|_| others);
    let excluded = BTreeSet::from_iter(authors.map(|it| person(it)));
    let people = BTreeSet::from_iter(
        approvals.iter().map(|it| person(it)).filter(|it| !excluded.contains(it)),
    );
    if people.len() >= count.get().into() {
        return let_through(format!("Approved by {}", Vec::from_iter(people).join(", ")));
    }
    let besides = match Vec::from_iter(excluded).join(" or ") {
        names if names.is_empty() => names,
        names => format!(", not counting {names}, whose change it is"),
    };
    Answer::hold(HOLD, format!("The rollout has {} of {count} approvals{besides}", people.len()))
}

/// `ada@web-1` and `ada@web-2` are one person.
fn person(actor: &str) -> &str {
    actor.rsplit_once('@').map_or(actor, |(user, _)| user)
}

#[cfg(test)]
mod tests {
    use mesh_policy::extras::has_abstained;

    use super::*;

    fn passes(settings: &str, approvals: &[&str], rolling_back: bool) -> bool {
        let mut question = Question { rolling_back, ..Question::default() };
        question.context.settings = settings.into();
        question.context.extra = format!(r#"{{"approvals": {approvals:?}}}"#);
        question.context.rollout.actor = Some("ops@n1".into());
        pace(question);
        has_abstained()
    }

    #[test]
    fn it_counts_each_person_once_and_with_others_not_the_one_who_deployed() {
        assert!(!passes("{}", &[], false) && passes("{}", &[], true));
        assert!(passes("{}", &["ops@n1"], false));
        assert!(!passes(r#"{"others": true}"#, &["ops@n1", "ops@n2"], false));
        assert!(passes(r#"{"others": true}"#, &["ops@n1", "credential:lead"], false));
        assert!(!passes(r#"{"count": 2}"#, &["dev@n1", "dev@n2"], false));
        assert!(passes(r#"{"count": 2}"#, &["dev@n1", "ops@n2"], false));
    }
}
