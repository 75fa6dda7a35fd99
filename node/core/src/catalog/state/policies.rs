//! Which policy answers which hook.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Catalog;
use crate::{
    codec::Since,
    ids::{Digest, ServiceName},
    model::Service,
    policy::{BUILT_IN, Hook, Module, PolicyChoice},
};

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
    /// A WASI command answers every hook, but is stored with only the six that level 1 can encode.
    pub fn may_have(&self, hook: Hook) -> bool {
        let mut first = Hook::ALL.iter().filter(|it| it.is_of_first_contract());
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

    /// Whether a policy other than the built-in one decides, or a shadow is asked.
    pub fn is_consulted(&self, service: &Service, hook: Hook) -> bool {
        self.is_chosen(service, hook) || self.shadow(service, hook).is_some()
    }

    /// The mesh's defaults and shadows.
    pub(crate) fn choices(&self) -> impl Iterator<Item = (&Hook, &PolicyChoice)> {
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

/// Who has chosen the policy `name`, and for which hook.
pub fn policy_users(catalog: &Catalog, name: &str) -> Vec<(String, Hook)> {
    let services = catalog
        .services_by_name()
        .flat_map(|it| it.settings.choices().map(|choice| (Some(&it.name), choice)));
    let all = services.chain(catalog.policies.choices().map(|choice| (None, choice)));
    let describe =
        |user: Option<&ServiceName>| user.map_or("the mesh's default".into(), |it| it.to_string());
    let users = all.filter(|(_, (_, choice))| choice.is_named(name));
    users.map(|(user, (hook, _))| (describe(user), *hook)).collect()
}
