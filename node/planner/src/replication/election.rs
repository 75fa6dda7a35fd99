//! Which copies can become the primary without losing a commit.

use std::time::Duration;

use mesh_core::{
    ids::SlotNo,
    model::{Member, Replication},
    policy::ElectionCause,
    time::Timestamp,
};

use super::{
    choice,
    copies::{Copies, ReportedCopy},
};
use crate::Outbox;

/// How long a copy on a live node is waited for, where the election could do without it.
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

pub fn hold(
    copies: &Copies,
    new: &mut Replication,
    cause: ElectionCause,
    since: Timestamp,
    out: &mut Outbox,
) {
    let mut safe = safe_candidates(copies);
    let is_due = |slot| copies.is_alive(slot) && copies.answer(slot).is_none();
    let has_no_choice = safe.iter().all(|it| it.member.slot == new.primary);
    let may_do_better =
        !new.timelines.is_synchronous || cause == ElectionCause::Unhealthy && has_no_choice;
    if may_do_better && new.needed_slots().any(is_due) && !out.has_passed(since + ANSWER_TIMEOUT) {
        return;
    }
    let request = new.pending_switchover().cloned();
    safe.retain(|it| request.as_ref().and_then(|it| it.to).is_none_or(|to| to == it.member.slot));
    if !safe.is_empty() {
        if let Some(copy) = choice::choose(copies, new, cause, &safe, out) {
            let may_lose = !new.timelines.is_synchronous;
            choice::promote(copies, new, &copy, cause, may_lose, out);
        }
    } else if let Some(request) = request
        && out.has_passed(request.at.max(since) + ANSWER_TIMEOUT)
    {
        match (request.force, forced_candidate(copies, request.to)) {
            (true, Some(copy)) => {
                choice::promote(copies, new, &copy, cause, true, out);
                new.quorum.is_protected = false;
                new.quorum.change_to(new.quorum.waits, new.quorum.counted.clone());
            }
            _ => choice::refuse_switchover(new, explain(copies, request.to)),
        }
    }
}

fn answers<'d>(copies: &Copies<'d>) -> Vec<ReportedCopy<'d>> {
    copies.draft.slots().filter_map(|slot| copies.answer(slot)).collect()
}

/// The witnesses that may hold a commit which no copy that has answered does. A wiped one has not
/// answered: it may have acknowledged anything.
fn silent_witnesses(copies: &Copies) -> Vec<SlotNo> {
    let Replication { primary, quorum, timelines, .. } = copies.replication;
    let has_answered = |member: &Member| {
        let answer = copies.answer(member.slot).filter(|it| it.member == *member);
        match timelines.is_synchronous {
            true => answer.is_some_and(|it| timelines.rank(&it.position).is_some()),
            false => {
                answer.is_some() || copies.is_lost(member.slot) && copies.answer(*primary).is_some()
            }
        }
    };
    quorum.witnesses.iter().filter(|it| !has_answered(it)).map(|it| it.slot).collect()
}

fn safe_candidates<'d>(copies: &Copies<'d>) -> Vec<ReportedCopy<'d>> {
    let Replication { primary, quorum, timelines, .. } = copies.replication;
    let (answers, rank) = (answers(copies), |it: &ReportedCopy| timelines.rank(&it.position));
    if copies.is_catalog_behind() {
        // The record says nothing of the latest terms, so every copy has to answer.
        let is_complete = answers.len() == copies.draft.service.slots.len();
        return highest(answers, |it| is_complete.then(|| unchecked_rank(it)));
    }
    let last = copies.answer(*primary);
    let is_complete =
        silent_witnesses(copies).is_empty() && (quorum.is_protected || last.is_some());
    if !timelines.is_synchronous {
        // If every copy has restarted empty, nothing is left to protect.
        let empty = last.filter(|_| is_complete && answers.iter().all(|it| it.position.is_empty()));
        let mut safe = highest(answers, |it| rank(it).filter(|_| is_complete));
        safe.extend(empty);
        return safe;
    }
    let replicas = answers.into_iter().filter(|it| it.member.slot != *primary).collect();
    let mut safe = highest(replicas, |it| rank(it).filter(|_| is_complete && quorum.is_protected));
    // The last primary has every commit that it acknowledged, and can acknowledge no more.
    safe.extend(last.filter(|it| rank(it).is_some()));
    safe
}

/// For a copy that may be no part of the recorded history.
fn unchecked_rank(copy: &ReportedCopy) -> (bool, u64, u64) {
    let position = copy.position;
    (!position.is_empty(), position.term, position.offset.unwrap_or(u64::MAX))
}

fn highest<'d, R: Ord>(
    mut copies: Vec<ReportedCopy<'d>>,
    rank: impl Fn(&ReportedCopy) -> Option<R>,
) -> Vec<ReportedCopy<'d>> {
    let best = copies.iter().filter_map(&rank).max();
    copies.retain(|it| best.is_some() && rank(it) == best);
    copies
}

/// What `switchover --force` would promote. An empty copy is never preferred to one with data.
fn forced_candidate<'d>(copies: &Copies<'d>, to: Option<SlotNo>) -> Option<ReportedCopy<'d>> {
    let (answers, timelines) = (answers(copies), &copies.replication.timelines);
    let has_no_data = answers.len() == copies.draft.service.slots.len()
        && answers.iter().all(|it| it.position.is_empty());
    let usable = answers.into_iter().filter(|it| has_no_data || !it.position.is_empty());
    let named = usable.filter(|it| to.is_none_or(|to| to == it.member.slot));
    named.max_by_key(|it| (timelines.rank(&it.position), unchecked_rank(it)))
}

/// Whether the election can be decided now.
pub fn has_safe_candidate(copies: &Copies) -> bool {
    !safe_candidates(copies).is_empty()
}

/// Why no copy is safe, or slot `to` is not, and what forcing it would risk.
pub fn explain(copies: &Copies, to: Option<SlotNo>) -> String {
    let (Replication { primary, quorum, .. }, name) =
        (copies.replication, &copies.draft.service.name);
    let (silent, last) = (silent_witnesses(copies), copies.describe(*primary));
    let is_wiped = copies.answer(*primary).is_some_and(|it| it.position.is_empty());
    let problem = match to {
        Some(to) if has_safe_candidate(copies) => {
            format!("{} may be missing commits that another copy has", copies.describe(to))
        }
        _ if copies.is_catalog_behind() => {
            "the catalog is older than the data, so every copy has to report its position".into()
        }
        _ if quorum.is_protected && !silent.is_empty() => format!(
            "the latest commits may be only on {last}, the last primary, and on {}, which {} not \
             reported a complete copy",
            copies.list(silent.iter().copied()),
            if silent.len() == 1 { "has" } else { "have" }
        ),
        _ if is_wiped => format!("{last}, the last primary, has lost its data"),
        _ => format!("the latest commits may be only on {last}, the last primary"),
    };
    let remedy = match forced_candidate(copies, to) {
        Some(copy) if copy.position.is_empty() => format!(
            "Restore a backup, or start with an empty database: `meshnode switchover {name} \
             --force`"
        ),
        Some(copy) => format!(
            "`meshnode switchover {name} {} --force` would promote {}, and lose the commits that \
             it does not have; a copy that returns with those is set aside",
            copy.member.slot,
            copies.describe(copy.member.slot)
        ),
        None => "No copy that has answered could be promoted, even by force".into(),
    };
    format!("{problem}. {}{remedy}", advice_on_left_copy(copies).unwrap_or_default())
}

/// A witness's slot may have moved on to another node, and then nothing runs on its copy.
fn advice_on_left_copy(copies: &Copies) -> Option<String> {
    let (draft, mut witnesses) = (copies.draft, copies.replication.quorum.witnesses.iter());
    let has_moved =
        |it: &&Member| copies.home(it.slot).is_some_and(|home| home.first_id() != it.node);
    let Member { slot, node } = *witnesses.find(has_moved)?;
    let node = draft.catalog.nodes.values().find(|it| it.first_id() == node)?.name();
    let volume = draft.service.target().local_volumes().find(|it| it.is_per_slot())?.name_in(slot);
    Some(format!(
        "Its earlier copy is on {node}: suspend the service, run `meshnode volume use {volume} \
         {node}`, and resume it. "
    ))
}
