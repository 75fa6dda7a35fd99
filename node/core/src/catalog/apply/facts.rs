//! Setting and removing facts.

use std::sync::Arc;

use super::Write;
use crate::{
    catalog::{Authority, Fact, FactKey, Rejection, Result, refuse, reject},
    ids::check_name,
    model::{CatalogEvent, Reprieve, Service},
    time::Timestamp,
};

/// Every question has the mesh's and its project's.
const FACTS_PER_SCOPE: usize = 32;
const MAX_FACTS: usize = 1024;
const MAX_VALUE_BYTES: usize = 256;

pub fn set(
    write: &mut Write,
    key: &FactKey,
    value: &str,
    expires_at: Option<Timestamp>,
    authority: Authority,
) -> Result<()> {
    check_name("fact", &key.name).map_err(Rejection::Invalid)?;
    key.project.iter().try_for_each(|it| check_name("project", it)).map_err(Rejection::Invalid)?;
    if value.len() > MAX_VALUE_BYTES {
        reject!(Invalid, "a fact's value can have at most {MAX_VALUE_BYTES} bytes");
    }
    let (now, actor) = (write.now, write.actor.clone());
    let facts = Arc::make_mut(&mut write.catalog.facts.by_key);
    facts.retain(|_, it| it.holds_at(now));
    let fact = Fact { value: value.into(), expires_at, set_at: now, actor, authority };
    let before = facts.insert(key.clone(), fact);
    // Teams are counted apart, so that they cannot use up the room for a freeze.
    let is_team = |it: Authority| it == Authority::SomeProjects;
    let alike = || facts.iter().filter(|(_, it)| is_team(it.authority) == is_team(authority));
    if alike().filter(|(it, _)| it.project == key.project).count() > FACTS_PER_SCOPE
        || alike().count() > MAX_FACTS
    {
        refuse!(
            "the mesh and each project can have {FACTS_PER_SCOPE} facts, and all together \
             {MAX_FACTS}; remove one with `meshnode fact rm`"
        );
    }
    // A monitoring system may renew the same fact every few seconds.
    let is_shortened =
        |old: &Fact| expires_at.is_some_and(|new| old.expires_at.is_none_or(|it| new < it));
    if before.as_ref().is_none_or(|it| it.value != value || is_shortened(it)) {
        ask_again(write, key);
    }
    if before.is_none_or(|it| it.value != value) {
        write.event(None, CatalogEvent::FactSet(describe(key).into(), value.into()));
    }
    Ok(())
}

pub fn remove(write: &mut Write, key: &FactKey) -> Result<()> {
    let removed = Arc::make_mut(&mut write.catalog.facts.by_key).remove(key);
    if !removed.is_some_and(|it| it.holds_at(write.now)) {
        reject!(NotFound, "there is no fact {}; `meshnode fact ls` lists them", describe(key));
    }
    ask_again(write, key);
    write.event(None, CatalogEvent::FactRemoved(describe(key).into()));
    Ok(())
}

fn describe(FactKey { project, name }: &FactKey) -> String {
    project.as_ref().map_or(name.clone(), |project| format!("{name} of {project}"))
}

/// Ends every wait that a policy has asked for, in the services that see the fact.
fn ask_again(write: &mut Write, key: &FactKey) {
    let is_timed = |it: &Option<Reprieve>| matches!(it, Some(Reprieve::Until(_)));
    let waits = |it: &Service| {
        key.project.as_ref().is_none_or(|project| *project == it.name.project)
            && (it.rollout.steps.hold_until.is_some()
                || it.replication.as_ref().is_some_and(|it| it.held_until.is_some())
                || it.tasks.values().any(|it| is_timed(&it.reprieve)))
    };
    write.edit_all(waits, |service| {
        service.rollout.steps.hold_until = None;
        service.replication.iter_mut().for_each(|it| Arc::make_mut(it).held_until = None);
        for (id, _) in service.tasks.clone().iter().filter(|(_, it)| is_timed(&it.reprieve)) {
            service.tasks[id].reprieve = None;
        }
    });
}
