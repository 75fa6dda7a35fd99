//! Which policy answers which hook.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Catalog;
use crate::{
    codec::Since,
    ids::{Digest, ServiceName},
    model::{Service, is_among},
    policy::{BUILT_IN, Hook, Module, PolicyChoice},
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Policies {
    pub added: BTreeMap<String, PolicyModule>,
    pub defaults: BTreeMap<Hook, PolicyChoice>,
    pub shadows: Since<2, BTreeMap<Hook, PolicyChoice>>,
    /// The defaults that a hook has besides the one in `defaults`.
    pub more_defaults: Since<3, BTreeMap<Hook, Vec<MeshPolicy>>>,
    /// The module that each name had before its last `policy add`.
    pub replaced: Since<3, BTreeMap<String, PolicyModule>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MeshPolicy {
    pub choice: PolicyChoice,
    /// It is asked whatever a service chooses.
    pub is_required: bool,
    /// Empty for all.
    pub projects: BTreeSet<String>,
}

/// One of the policies that answer a question.
pub struct Asked {
    pub choice: PolicyChoice,
    pub is_required: bool,
    /// See [`Opinion::key`](crate::policy::Opinion::key).
    pub key: String,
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

impl Asked {
    pub fn built_in() -> Self {
        let choice = PolicyChoice { module: Module::Named(BUILT_IN.into()), settings: "{}".into() };
        Self { choice, is_required: false, key: BUILT_IN.into() }
    }
}

impl Policies {
    fn more_defaults_for<'a>(
        &'a self,
        project: &'a str,
        hook: Hook,
        is_required: bool,
    ) -> impl Iterator<Item = &'a PolicyChoice> {
        let all = self.more_defaults.get(&hook).into_iter().flatten();
        let applies = move |it: &&MeshPolicy| {
            it.is_required == is_required
                && (it.projects.is_empty() || is_among(project, &it.projects))
        };
        all.filter(applies).map(|it| &it.choice)
    }

    pub fn required<'a>(
        &'a self,
        project: &'a str,
        hook: Hook,
    ) -> impl Iterator<Item = &'a PolicyChoice> {
        self.more_defaults_for(project, hook, true)
    }

    pub fn requires(&self, service: &Service, hook: Hook) -> bool {
        self.required(&service.name.project, hook).next().is_some()
    }

    /// Whether a required policy has yet to let the service's latest revision start.
    pub fn holds_target(&self, service: &Service) -> bool {
        let rollout = &service.rollout;
        rollout.is_gated() && !rollout.goes_back() && self.requires(service, Hook::Pace)
    }

    /// Those that a service's own choice replaces.
    pub fn ordinary_defaults<'a>(
        &'a self,
        project: &'a str,
        hook: Hook,
    ) -> impl Iterator<Item = &'a PolicyChoice> {
        self.defaults.get(&hook).into_iter().chain(self.more_defaults_for(project, hook, false))
    }

    /// The service's own choices, or else the mesh's.
    fn ordinary<'a>(
        &'a self,
        service: &'a Service,
        hook: Hook,
    ) -> impl Iterator<Item = &'a PolicyChoice> {
        let has_own = service.settings.policies.contains_key(&hook);
        // `policy default HOOK builtin` has always been the way to have no default.
        let defaults = self.ordinary_defaults(&service.name.project, hook);
        let defaults = defaults.filter(move |it| !has_own && !it.is_named(BUILT_IN));
        service.settings.policies_for(hook).chain(defaults)
    }

    /// The required policies and then the ordinary ones, or else the built-in policy. Only the
    /// required ones are asked whether a rollout may start.
    pub fn asked(&self, service: &Service, hook: Hook, is_before_start: bool) -> Vec<Asked> {
        let required = self.required(&service.name.project, hook).map(|it| (it, true));
        let ordinary =
            self.ordinary(service, hook).filter(|_| !is_before_start).map(|it| (it, false));
        let mut all = Vec::<Asked>::new();
        for (choice, is_required) in required.chain(ordinary) {
            let name = choice.module.name();
            let is_namesake =
                |it: &&Asked| it.choice.module.name() == name && it.is_required == is_required;
            // No name has a NUL, not even a file's.
            let key = match (is_required, all.iter().filter(is_namesake).count()) {
                (false, 0) => name.into(),
                (_, earlier) => format!("{name}\0{is_required}\0{earlier}"),
            };
            all.push(Asked { choice: choice.clone(), is_required, key });
        }
        if all.is_empty() {
            all.push(Asked::built_in());
        }
        all
    }

    /// All of the mesh's own for `hook`, without the shadow.
    pub fn defaults_for(&self, hook: Hook) -> Vec<MeshPolicy> {
        let first = self.defaults.get(&hook).filter(|it| !it.is_named(BUILT_IN)).cloned();
        let first = first.map(|choice| MeshPolicy {
            choice,
            is_required: false,
            projects: BTreeSet::new(),
        });
        first
            .into_iter()
            .chain(self.more_defaults.get(&hook).into_iter().flatten().cloned())
            .collect()
    }

    pub fn shadow<'a>(&'a self, service: &'a Service, hook: Hook) -> Option<&'a PolicyChoice> {
        service.settings.shadows.get(&hook).or_else(|| self.shadows.get(&hook))
    }

    /// Whether any policy but the built-in one decides.
    pub fn is_chosen(&self, service: &Service, hook: Hook) -> bool {
        let required = self.required(&service.name.project, hook);
        required.chain(self.ordinary(service, hook)).any(|it| !it.is_named(BUILT_IN))
    }

    /// Whether a policy other than the built-in one decides, or a shadow is asked.
    pub fn is_consulted(&self, service: &Service, hook: Hook) -> bool {
        self.is_chosen(service, hook) || self.shadow(service, hook).is_some()
    }

    /// The mesh's defaults and shadows.
    pub fn choices(&self) -> impl Iterator<Item = (&Hook, &PolicyChoice)> {
        let more = self.more_defaults.iter();
        let more = more.flat_map(|(hook, all)| all.iter().map(move |it| (hook, &it.choice)));
        self.defaults.iter().chain(more).chain(&*self.shadows)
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
