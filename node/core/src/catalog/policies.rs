//! Which policy answers which hook.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{Catalog, Rejection, Write};
use crate::{
    codec::Since,
    ids::{Digest, check_name},
    model::{EventKind, Service},
    policy::{BUILT_IN, Hook, Module, PolicyChoice},
    text,
};

const MAX_POLICIES: usize = 256;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Policies {
    pub added: BTreeMap<String, PolicyModule>,
    pub defaults: BTreeMap<Hook, PolicyChoice>,
    pub shadows: Since<2, BTreeMap<Hook, PolicyChoice>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PolicyModule {
    pub digest: Digest,
    pub size: u64,
    pub hooks: Vec<Hook>,
}

impl PolicyModule {
    /// A WASI command answers any hook, and is stored with the first six, as release 1 has it.
    pub fn may_have(&self, hook: Hook) -> bool {
        let mut first = Hook::ALL.iter().filter(|it| it.is_of_first_format());
        self.hooks.contains(&hook) || first.all(|it| self.hooks.contains(it))
    }
}

impl Policies {
    fn chosen<'a>(&'a self, service: &'a Service, hook: Hook) -> Option<&'a PolicyChoice> {
        service.settings.policies.get(&hook).or_else(|| self.defaults.get(&hook))
    }

    /// The service's own choice, else the mesh's, else the built-in policy.
    pub fn choice(&self, service: &Service, hook: Hook) -> PolicyChoice {
        let built_in =
            || PolicyChoice { module: Module::Named(BUILT_IN.into()), settings: "{}".into() };
        self.chosen(service, hook).cloned().unwrap_or_else(built_in)
    }

    pub fn shadow<'a>(&'a self, service: &'a Service, hook: Hook) -> Option<&'a PolicyChoice> {
        service.settings.shadows.get(&hook).or_else(|| self.shadows.get(&hook))
    }

    /// Whether any policy but the built-in one decides.
    pub fn is_chosen(&self, service: &Service, hook: Hook) -> bool {
        self.chosen(service, hook).is_some_and(|it| !it.is_named(BUILT_IN))
    }

    /// The same, or there is a shadow.
    pub fn is_consulted(&self, service: &Service, hook: Hook) -> bool {
        self.is_chosen(service, hook) || self.shadow(service, hook).is_some()
    }

    /// The mesh's own, its shadows too.
    fn choices(&self) -> impl Iterator<Item = (&Hook, &PolicyChoice)> {
        self.defaults.iter().chain(&*self.shadows)
    }

    /// The blob behind `module`. A shipped policy has none.
    pub fn digest(&self, module: &Module) -> Option<Digest> {
        match module {
            Module::File { digest, .. } => Some(*digest),
            Module::Named(name) => self.added.get(name).map(|module| module.digest),
        }
    }
}

impl Catalog {
    /// Every blob that something refers to.
    pub fn blobs(&self) -> BTreeSet<Digest> {
        let choices = self.services.values().flat_map(|service| service.settings.choices());
        let chosen = choices.filter_map(|(_, choice)| self.policies.digest(&choice.module));
        chosen.chain(self.policies.added.values().map(|module| module.digest)).collect()
    }

    /// Every name of a policy that a service or the mesh has chosen.
    pub fn chosen_policies(&self) -> impl Iterator<Item = &str> {
        let choices = self.services.values().flat_map(|service| service.settings.choices());
        let choices = choices.chain(self.policies.choices()).map(|(_, choice)| choice);
        let named = choices.filter(|it| matches!(it.module, Module::Named(_)));
        named.map(|choice| choice.module.name()).collect::<BTreeSet<_>>().into_iter()
    }

    /// Who has chosen the policy `name`, and for which hook.
    pub fn policy_users(&self, name: &str) -> Vec<(String, Hook)> {
        let services = self
            .services_by_name()
            .flat_map(|it| it.settings.choices().map(|choice| (Some(&it.name), choice)));
        let all = services.chain(self.policies.choices().map(|choice| (None, choice)));
        let users = all.filter(|(_, (_, choice))| choice.is_named(name));
        users
            .map(|(user, (hook, _))| {
                (user.map_or("the mesh's default".into(), ToString::to_string), *hook)
            })
            .collect()
    }
}

impl Write {
    pub(super) fn add_policy(
        &mut self,
        name: &str,
        module: &PolicyModule,
    ) -> Result<(), Rejection> {
        check_name("policy", name).map_err(Rejection::Invalid)?;
        let added = &self.catalog.policies.added;
        if !added.contains_key(name) && added.len() >= MAX_POLICIES {
            let message = format!("the mesh has {MAX_POLICIES} policies already; remove one");
            return Err(Rejection::Refused(message));
        }
        let users = self.catalog.policy_users(name);
        if let Some((user, hook)) = users.iter().find(|(_, hook)| !module.may_have(*hook)) {
            return Err(Rejection::Refused(format!(
                "{user} uses `{name}` for {hook}, and the new module lacks that hook"
            )));
        }
        Arc::make_mut(&mut self.catalog.policies).added.insert(name.into(), module.clone());
        self.end_holds();
        self.event(
            EventKind::Policy,
            None,
            format!("policy {name} is now {}", module.digest.short()),
        );
        Ok(())
    }

    pub(super) fn remove_policy(&mut self, name: &str) -> Result<(), Rejection> {
        if Arc::make_mut(&mut self.catalog.policies).added.remove(name).is_none() {
            return Err(Rejection::NotFound(format!("there is no policy `{name}`")));
        }
        let users = self.catalog.policy_users(name);
        if !users.is_empty() {
            let users = text::list(users.iter().map(|(user, hook)| format!("{user} ({hook})")));
            return Err(Rejection::Refused(format!("policy `{name}` is in use by {users}")));
        }
        self.event(EventKind::Policy, None, format!("policy {name} was removed"));
        Ok(())
    }

    pub(super) fn default_policy(&mut self, hook: Hook, name: &str, settings: &str) {
        let choice = PolicyChoice { module: Module::Named(name.into()), settings: settings.into() };
        Arc::make_mut(&mut self.catalog.policies).defaults.insert(hook, choice);
        self.end_holds();
        self.event(EventKind::Policy, None, format!("the default for {hook} is now {name}"));
    }

    pub(super) fn default_shadow(&mut self, hook: Hook, choice: Option<&PolicyChoice>) {
        let shadows = &mut Arc::make_mut(&mut self.catalog.policies).shadows;
        shadows.remove(&hook);
        shadows.extend(choice.map(|it| (hook, it.clone())));
        let name = choice.map_or("none", |it| it.module.name());
        self.event(EventKind::Policy, None, format!("the shadow for {hook} is now {name}"));
    }

    /// Has `pace` asked anew, as a hold may have been worked out from what has just changed.
    pub(super) fn end_holds(&mut self) {
        for (id, service) in self.catalog.services.clone() {
            if service.rollout.steps.hold_until.is_some() {
                self.edit(id, |service| service.rollout.steps.hold_until = None);
            }
        }
    }
}
