//! Which policy answers which hook.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{Catalog, Rejection, Write};
use crate::{
    ids::{Digest, check_name},
    model::{EventKind, Service},
    policy::{BUILT_IN, Context, Hook, Module, PolicyChoice, labels},
    text,
    time::Timestamp,
};

const MAX_POLICIES: usize = 256;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Policies {
    pub added: BTreeMap<String, PolicyModule>,
    pub defaults: BTreeMap<Hook, PolicyChoice>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PolicyModule {
    pub digest: Digest,
    pub size: u64,
    pub hooks: Vec<Hook>,
}

impl Policies {
    /// The service's own choice, else the mesh's, else the built-in policy.
    pub fn choice(&self, service: &Service, hook: Hook) -> PolicyChoice {
        let chosen = service.settings.policies.get(&hook).or_else(|| self.defaults.get(&hook));
        let built_in =
            || PolicyChoice { module: Module::Named(BUILT_IN.into()), settings: "{}".into() };
        chosen.cloned().unwrap_or_else(built_in)
    }

    /// The blob behind `module`. A shipped policy has none.
    pub fn digest(&self, module: &Module) -> Option<Digest> {
        match module {
            Module::File { digest, .. } => Some(*digest),
            Module::Named(name) => self.added.get(name).map(|module| module.digest),
        }
    }
}

impl Context {
    /// The policy host adds the UTC offset, as that takes the time zone database.
    pub fn new(catalog: &Catalog, service: &Service, hook: Hook, now: Timestamp) -> Self {
        Self {
            project: service.name.project.clone(),
            service: service.name.name.clone(),
            labels: labels(&service.settings.labels),
            settings: catalog.policies.choice(service, hook).settings,
            now_ms: now.0,
            utc_offset_seconds: 0,
        }
    }
}

impl Catalog {
    /// Every blob that something refers to.
    pub fn blobs(&self) -> BTreeSet<Digest> {
        let choices = self.services.values().flat_map(|service| service.settings.policies.values());
        let chosen = choices.filter_map(|choice| self.policies.digest(&choice.module));
        chosen.chain(self.policies.added.values().map(|module| module.digest)).collect()
    }

    /// Every name of a policy that a service or the mesh has chosen.
    pub fn chosen_policies(&self) -> impl Iterator<Item = &str> {
        let choices = self.services.values().flat_map(|service| service.settings.policies.values());
        let named = choices
            .chain(self.policies.defaults.values())
            .filter(|it| matches!(it.module, Module::Named(_)));
        named.map(|choice| choice.module.name()).collect::<BTreeSet<_>>().into_iter()
    }

    /// Who has chosen the policy `name`, and for which hook.
    pub fn policy_users(&self, name: &str) -> Vec<(String, Hook)> {
        let services =
            self.services_by_name().map(|it| (it.name.to_string(), &it.settings.policies));
        let choosers = services.chain([("the mesh's default".into(), &self.policies.defaults)]);
        let mut users = Vec::new();
        for (user, choices) in choosers {
            let hooks = choices.iter().filter(|(_, choice)| choice.is_named(name));
            users.extend(hooks.map(|(hook, _)| (user.clone(), *hook)));
        }
        users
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
        if let Some((user, hook)) = users.iter().find(|(_, hook)| !module.hooks.contains(hook)) {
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

    /// Has `pace` asked anew, as a hold may have been worked out from what has just changed.
    pub(super) fn end_holds(&mut self) {
        for (id, service) in self.catalog.services.clone() {
            if service.rollout.steps.hold_until.is_some() {
                self.edit(id, |service| service.rollout.steps.hold_until = None);
            }
        }
    }
}
