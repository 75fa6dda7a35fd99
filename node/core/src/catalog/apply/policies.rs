//! Adding and removing policies, and choosing the mesh's defaults.

use std::sync::Arc;

use super::Write;
use crate::{
    catalog::{PolicyModule, Rejection, Result, refuse, state},
    ids::check_name,
    model::{CatalogEvent, Service},
    policy::{Hook, Module, PolicyChoice},
    text,
};

const MAX_POLICIES: usize = 256;

pub fn add(write: &mut Write, name: &str, module: &PolicyModule) -> Result<()> {
    check_name("policy", name).map_err(Rejection::Invalid)?;
    let added = &write.catalog.policies.added;
    if !added.contains_key(name) && added.len() >= MAX_POLICIES {
        refuse!("the mesh has {MAX_POLICIES} policies already; remove one");
    }
    let users = state::policy_users(&write.catalog, name);
    if let Some((user, hook)) = users.iter().find(|(_, hook)| !module.may_have(*hook)) {
        refuse!("{user} uses `{name}` for {hook}, and the new module does not implement that hook");
    }
    Arc::make_mut(&mut write.catalog.policies).added.insert(name.into(), module.clone());
    end_holds(write);
    write.event(None, CatalogEvent::PolicyAdded(name.into(), module.digest));
    Ok(())
}

pub fn remove(write: &mut Write, name: &str) -> Result<()> {
    if Arc::make_mut(&mut write.catalog.policies).added.remove(name).is_none() {
        return Err(Rejection::NotFound(format!("there is no policy `{name}`")));
    }
    let users = state::policy_users(&write.catalog, name);
    if !users.is_empty() {
        let users = text::list(users.iter().map(|(user, hook)| format!("{user} ({hook})")));
        refuse!("policy `{name}` is in use by {users}");
    }
    write.event(None, CatalogEvent::PolicyRemoved(name.into()));
    Ok(())
}

pub fn set_default(write: &mut Write, hook: Hook, name: &str, settings: &str) {
    let choice = PolicyChoice { module: Module::Named(name.into()), settings: settings.into() };
    Arc::make_mut(&mut write.catalog.policies).defaults.insert(hook, choice);
    end_holds(write);
    write.event(None, CatalogEvent::DefaultPolicySet(hook, name.into()));
}

pub fn set_shadow(write: &mut Write, hook: Hook, choice: Option<&PolicyChoice>) {
    let shadows = &mut Arc::make_mut(&mut write.catalog.policies).shadows;
    shadows.remove(&hook);
    shadows.extend(choice.map(|it| (hook, it.clone())));
    let name = choice.map_or("none", |it| it.module.name());
    write.event(None, CatalogEvent::ShadowPolicySet(hook, name.into()));
}

/// Makes the planners ask `pace` again, as a hold may depend on what has just changed.
pub fn end_holds(write: &mut Write) {
    let is_held = |it: &Service| it.rollout.steps.hold_until.is_some();
    write.edit_all(is_held, |it| it.rollout.steps.hold_until = None);
}
