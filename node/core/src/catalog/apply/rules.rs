//! The rules that depend on the version of meshnode: its shipped policies and its reserved ports.
//!
//! Replicas that each applied their own would diverge, so `check` enforces the current ones. But
//! version 0.1 enforced its rules while applying, and a level 1 log holds commands that they
//! refused. So below [`Feature::RulesCheckedByLeader`], `apply` enforces a frozen copy.

use crate::{
    catalog::{Catalog, Command, PolicyCommand, Rejection, Result},
    codec::Feature,
    model::ServiceSpec,
    policy::{BUILT_IN, Hook, Module},
    text,
};

pub struct Rules {
    pub shipped: &'static [(&'static str, &'static [Hook])],
    pub reserved_ports: &'static [u16],
}

impl Rules {
    /// The rules of version 0.1. Never edit them.
    const FIRST: Self = {
        use Hook::{Cleanup, OnDelete, OnDuplicate, OnFailure, OnNodeLost, Pace};
        Self {
            shipped: &[
                (BUILT_IN, &[OnFailure, Cleanup, OnDelete, OnNodeLost, OnDuplicate, Pace]),
                ("canary", &[Pace]),
                ("deploy-window", &[Pace]),
                ("protect", &[OnDelete]),
                ("quorum-guard", &[OnFailure, Pace]),
            ],
            reserved_ports: &[7421, 7422],
        }
    };

    pub fn check(&self, catalog: &Catalog, command: &Command) -> Result<()> {
        match command {
            Command::Deploy { services, .. } => services.iter().try_for_each(|spec| {
                self.check_spec(catalog, spec).map_err(|why| Rejection::invalid(&spec.name, why))
            }),
            Command::DefaultPolicy { hook, name, .. } => {
                self.check_choice(catalog, name, *hook).map_err(Rejection::Invalid)
            }
            Command::DefaultShadow(hook, Some(choice)) => {
                self.check_choice(catalog, choice.module.name(), *hook).map_err(Rejection::Invalid)
            }
            Command::Policy(PolicyCommand::SetDefault { hook, policy, .. }) => self
                .check_choice(catalog, policy.choice.module.name(), *hook)
                .map_err(Rejection::Invalid),
            // A name that was free in version 0.1 stays free, and then hides the shipped policy.
            Command::AddPolicy { name, .. } if Self::FIRST.hooks_of(name).is_some() => {
                Err(is_shipped(name))
            }
            Command::RemovePolicy(name)
                if !catalog.policies.added.contains_key(name) && self.hooks_of(name).is_some() =>
            {
                Err(is_shipped(name))
            }
            _ => Ok(()),
        }
    }

    fn check_spec(&self, catalog: &Catalog, spec: &ServiceSpec) -> Result<(), String> {
        spec.check_ports(self.reserved_ports)?;
        spec.check_policies()?;
        spec.check_schedule()?;
        spec.settings.choices().try_for_each(|(hook, choice)| match &choice.module {
            Module::Named(name) => self.check_choice(catalog, name, *hook),
            // The node that receives the module checks its hooks, as that needs the compiler.
            Module::File { .. } => Ok(()),
        })
    }

    fn check_choice(&self, catalog: &Catalog, name: &str, hook: Hook) -> Result<(), String> {
        let added = catalog.policies.added.get(name);
        match added.map(|module| &module.hooks[..]).or_else(|| self.hooks_of(name)) {
            Some(hooks) if hooks.contains(&hook) || added.is_some_and(|it| it.may_have(hook)) => {
                Ok(())
            }
            Some(hooks) => {
                Err(format!("policy `{name}` has no {hook} hook, only {}", text::list(hooks)))
            }
            None => Err(format!("there is no policy `{name}`; use `policy add`, or give a file")),
        }
    }

    fn hooks_of(&self, shipped: &str) -> Option<&'static [Hook]> {
        self.shipped.iter().find(|(name, _)| *name == shipped).map(|(_, hooks)| *hooks)
    }
}

/// Enforces version 0.1's rules, in a catalog that is still at its level.
pub fn check_level_1(catalog: &Catalog, command: &Command) -> Result<()> {
    match catalog.has(Feature::RulesCheckedByLeader) {
        true => Ok(()),
        false => Rules::FIRST.check(catalog, command),
    }
}

fn is_shipped(name: &str) -> Rejection {
    Rejection::Refused(format!("`{name}` is the name of a policy that ships with meshnode"))
}
