//! Adding and removing policies, and choosing the mesh's defaults.

use std::sync::Arc;

use super::{Write, facts, webhooks};
use crate::{
    catalog::{MeshPolicy, PolicyCommand, PolicyModule, Rejection, Result, refuse, reject, state},
    codec::Feature,
    ids::check_name,
    model::check_project_pattern,
    model::{AlertKind, CatalogEvent, Service},
    policy::{APPROVAL, Hook, MAX_POLICIES_PER_HOOK, Module, PolicyChoice},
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
    let keeps_old = write.catalog.has(Feature::TeamPolicies);
    let policies = Arc::make_mut(&mut write.catalog.policies);
    let is_required = policies
        .more_defaults
        .values()
        .flatten()
        .any(|it| it.is_required && it.choice.is_named(name));
    match policies.added.insert(name.into(), module.clone()) {
        None if is_required => {
            refuse!(
                "the shipped policy `{name}` is required, and a module of that name would hide \
                 it; choose another name"
            );
        }
        Some(old) if keeps_old && old != *module => {
            drop(policies.replaced.insert(name.into(), old))
        }
        _ => {}
    }
    end_holds(write);
    write.event(None, CatalogEvent::PolicyAdded(name.into(), module.digest));
    Ok(())
}

pub fn remove(write: &mut Write, name: &str) -> Result<()> {
    if Arc::make_mut(&mut write.catalog.policies).added.remove(name).is_none() {
        return Err(Rejection::NotFound(format!("there is no policy `{name}`")));
    }
    Arc::make_mut(&mut write.catalog.policies).replaced.remove(name);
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
    let policies = Arc::make_mut(&mut write.catalog.policies);
    policies.defaults.insert(hook, choice);
    policies.more_defaults.remove(&hook);
    end_holds(write);
    write.event(None, CatalogEvent::DefaultPolicySet(hook, name.into()));
}

pub fn change(write: &mut Write, command: &PolicyCommand) -> Result<()> {
    match command {
        PolicyCommand::SetDefault { hook, policy, keeps_others } => {
            add_default(write, *hook, policy, *keeps_others)
        }
        PolicyCommand::RemoveDefault { hook, name } => remove_default(write, *hook, name),
        PolicyCommand::Undo(name) => {
            let Some(old) = write.catalog.policies.replaced.get(name).cloned() else {
                reject!(
                    NotFound,
                    "policy `{name}` has no earlier module; `meshnode policy ls` shows those"
                );
            };
            add(write, name, &old)
        }
        PolicyCommand::SetFact { key, value, expires_at, authority } => {
            facts::set(write, key, value, *expires_at, *authority)
        }
        PolicyCommand::RemoveFact(key) => facts::remove(write, key),
        PolicyCommand::RecordDenial { service, policy, reason } => {
            write.event(Some(service), CatalogEvent::Denied(policy.into(), reason.into()));
            Ok(())
        }
    }
}

fn add_default(
    write: &mut Write,
    hook: Hook,
    policy: &MeshPolicy,
    keeps_others: bool,
) -> Result<()> {
    policy
        .projects
        .iter()
        .try_for_each(|it| check_project_pattern(it))
        .map_err(Rejection::Invalid)?;
    let mut all = write.catalog.policies.defaults_for(hook);
    all.retain(|it| keeps_others && it != policy);
    if all.len() >= MAX_POLICIES_PER_HOOK {
        refuse!("{hook} has {MAX_POLICIES_PER_HOOK} defaults already; remove one with `--remove`");
    }
    all.push(policy.clone());
    replace_defaults(write, hook, all);
    if policy.choice.is_named(APPROVAL) {
        webhooks::extend_full_subscriptions(write, AlertKind::ApprovalNeeded);
    }
    let name = policy.choice.module.name().into();
    write.event(None, CatalogEvent::DefaultPolicyAdded(hook, name, policy.is_required));
    Ok(())
}

fn remove_default(write: &mut Write, hook: Hook, name: &str) -> Result<()> {
    let all = write.catalog.policies.defaults_for(hook);
    let (removed, kept): (Vec<_>, _) = all.into_iter().partition(|it| it.choice.is_named(name));
    if removed.is_empty() {
        reject!(NotFound, "`{name}` is not a default for {hook}; `meshnode policy ls` lists those");
    }
    replace_defaults(write, hook, kept);
    write.event(None, CatalogEvent::DefaultPolicyRemoved(hook, name.into()));
    Ok(())
}

fn replace_defaults(write: &mut Write, hook: Hook, all: Vec<MeshPolicy>) {
    let policies = Arc::make_mut(&mut write.catalog.policies);
    policies.defaults.remove(&hook);
    policies.more_defaults.insert(hook, all);
    policies.more_defaults.retain(|_, it| !it.is_empty());
    end_holds(write);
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
